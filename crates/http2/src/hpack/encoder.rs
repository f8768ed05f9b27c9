//! Writes field blocks, with the static table alone and no Huffman coding.
//!
//! That costs bytes on the wire and saves time and memory. It also means that the size of one head
//! says nothing about the contents of another (RFC 7541, 7.1).

use super::{
    INDEXED, NEVER_INDEXED, PLAIN_STRING, Prefix, SIZE_UPDATE, TABLE_SIZE, WITHOUT_INDEXING,
    table::{self, Found},
};
use crate::fields::Fields;

#[derive(Default)]
pub(crate) struct Encoder {
    owes_size_update: bool,
}

impl Encoder {
    /// A peer that lowers its table's size expects to hear of it, even if the table is never used
    /// (RFC 7541, 4.2).
    pub(crate) fn note_table_size(&mut self, size: u32) {
        self.owes_size_update |= (size as usize) < TABLE_SIZE;
    }

    pub(crate) fn encode(&mut self, fields: &Fields, out: &mut Vec<u8>) {
        if std::mem::take(&mut self.owes_size_update) {
            integer(SIZE_UPDATE, 0, out);
        }
        for field in fields.iter() {
            let literal = if field.is_never_indexed { NEVER_INDEXED } else { WITHOUT_INDEXING };
            match table::find_static(field) {
                Found::Field(index) if !field.is_never_indexed => integer(INDEXED, index, out),
                Found::Field(index) | Found::Name(index) => {
                    integer(literal, index, out);
                    string(field.value, out);
                }
                Found::Nothing => {
                    integer(literal, 0, out);
                    string(field.name, out);
                    string(field.value, out);
                }
            }
        }
    }
}

#[inline]
pub(super) fn integer(prefix: Prefix, value: usize, out: &mut Vec<u8>) {
    match value.checked_sub(prefix.mask().into()) {
        None => out.push(prefix.pattern | value as u8),
        Some(rest) => long_integer(prefix, rest, out),
    }
}

/// `rest` is what does not fit the prefix.
#[inline(never)]
fn long_integer(prefix: Prefix, mut rest: usize, out: &mut Vec<u8>) {
    out.push(prefix.pattern | prefix.mask());
    while rest >= 0x80 {
        out.push(0x80 | rest as u8);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn string(bytes: &[u8], out: &mut Vec<u8>) {
    integer(PLAIN_STRING, bytes.len(), out);
    out.extend_from_slice(bytes);
}
