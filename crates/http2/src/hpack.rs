//! HPACK, the compression of fields (RFC 7541).

mod decoder;
mod encoder;
mod huffman;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    decoder::{Decoder, spells_name},
    encoder::Encoder,
};

/// The size of a dynamic table unless a setting changes it. This end never does.
const TABLE_SIZE: usize = 4096;

/// How a representation or a string begins: the pattern in the high bits of its first byte, and how
/// many low bits of that byte begin an integer.
#[derive(Clone, Copy)]
struct Prefix {
    pattern: u8,
    bits: u8,
}

const INDEXED: Prefix = Prefix { pattern: 0x80, bits: 7 };
const WITH_INDEXING: Prefix = Prefix { pattern: 0x40, bits: 6 };
const SIZE_UPDATE: Prefix = Prefix { pattern: 0x20, bits: 5 };
const NEVER_INDEXED: Prefix = Prefix { pattern: 0x10, bits: 4 };
const WITHOUT_INDEXING: Prefix = Prefix { pattern: 0x00, bits: 4 };
const HUFFMAN_STRING: Prefix = Prefix { pattern: 0x80, bits: 7 };
const PLAIN_STRING: Prefix = Prefix { pattern: 0x00, bits: 7 };

impl Prefix {
    /// The low bits. An integer that fills them goes on in further bytes.
    fn mask(self) -> u8 {
        (1 << self.bits) - 1
    }

    fn begins(self, byte: u8) -> bool {
        byte & !self.mask() == self.pattern
    }
}
