//! Decodes the Huffman code of RFC 7541, appendix B.

use crate::error::ConnectionError;

/// The length of each symbol's code. The code is canonical: its codes count upwards in order of length,
/// and then of symbol. So the lengths define it.
const LENGTHS: [u8; 257] = [
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30, 28,
    28, 28, 28, 28, 28, 28, 28, 28, 6, 10, 10, 12, 13, 6, 8, 11, 10, 10, 8, 11, 8, 6, 6, 6, 5, 5,
    5, 6, 6, 6, 6, 6, 6, 6, 7, 8, 15, 6, 12, 10, 13, 6, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7,
    7, 7, 7, 7, 7, 7, 7, 7, 8, 7, 8, 13, 19, 13, 14, 6, 15, 5, 6, 5, 6, 5, 6, 6, 6, 5, 7, 7, 6, 6,
    6, 5, 6, 7, 6, 5, 5, 6, 7, 7, 7, 7, 7, 15, 11, 14, 13, 28, 20, 22, 20, 20, 22, 22, 22, 23, 22,
    23, 23, 23, 23, 23, 24, 23, 24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24, 22,
    21, 20, 22, 22, 23, 23, 21, 23, 22, 22, 24, 21, 22, 23, 23, 21, 21, 22, 21, 23, 22, 23, 23, 20,
    22, 22, 22, 23, 22, 22, 23, 26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25, 19,
    21, 26, 27, 27, 26, 27, 24, 21, 21, 26, 26, 28, 27, 27, 27, 20, 24, 20, 21, 22, 21, 21, 23, 22,
    22, 25, 25, 24, 24, 26, 23, 26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27, 27, 27, 26, 30,
];
const END_OF_STRING: u16 = 256;
const LONGEST: u8 = 30;

#[derive(Clone, Copy)]
struct Code {
    /// The code in the high bits, with zeros after it.
    bits: u32,
    length: u8,
    symbol: u16,
}

/// Every code, in ascending order.
static CODES: [Code; 257] = {
    let mut codes = [Code { bits: 0, length: 0, symbol: 0 }; 257];
    let mut count = 0;
    let mut bits = 0u32;
    let mut length = 1;
    while length <= LONGEST {
        let mut symbol = 0;
        while symbol <= END_OF_STRING {
            if LENGTHS[symbol as usize] == length {
                codes[count] = Code { bits, length, symbol };
                count += 1;
                bits = bits.wrapping_add(1 << (32 - length));
            }
            symbol += 1;
        }
        length += 1;
    }
    codes
};

/// For each byte, the first code that input beginning with it can have. That is its only one if the
/// code is no longer than a byte, as those of letters and digits are.
static BY_FIRST_BYTE: [Code; 256] = {
    let mut codes = [CODES[0]; 256];
    let mut place = 0;
    let mut byte = 0;
    while byte < 256 {
        while CODES[place + 1].bits <= (byte as u32) << 24 {
            place += 1;
        }
        codes[byte] = CODES[place];
        byte += 1;
    }
    codes
};

/// Appends at most 8 bytes to `out` for every 5 of `coded`.
pub(super) fn decode(mut coded: &[u8], out: &mut Vec<u8>) -> Result<(), ConnectionError> {
    out.reserve(coded.len() * 8 / 5);
    // The `count` high bits of `bits` have been read and not yet decoded.
    let mut bits = 0u64;
    let mut count = 0;
    loop {
        if count < LONGEST {
            if let Some((word, rest)) = coded.split_first_chunk() {
                bits |= u64::from(u32::from_be_bytes(*word)) << (32 - count);
                count += 32;
                coded = rest;
            } else {
                for byte in std::mem::take(&mut coded) {
                    bits |= u64::from(*byte) << (56 - count);
                    count += 8;
                }
            }
        }
        let code = code_at((bits >> 32) as u32);
        if code.length > count {
            break;
        }
        if code.symbol == END_OF_STRING {
            return Err(ConnectionError::compression("the end-of-string symbol"));
        }
        out.push(code.symbol as u8);
        bits <<= code.length;
        count -= code.length;
    }
    if count >= 8 || bits.leading_ones() != u32::from(count) {
        return Err(ConnectionError::compression("a string with wrong padding"));
    }
    Ok(())
}

/// The code that `bits` begins with.
fn code_at(bits: u32) -> Code {
    let short = BY_FIRST_BYTE[(bits >> 24) as usize];
    if short.length <= 8 {
        return short;
    }
    CODES[CODES.partition_point(|code| code.bits <= bits) - 1]
}
