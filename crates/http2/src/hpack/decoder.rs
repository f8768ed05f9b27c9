//! Reads field blocks.

use super::{
    HUFFMAN_STRING, INDEXED, NEVER_INDEXED, Prefix, SIZE_UPDATE, TABLE_SIZE, WITH_INDEXING,
    WITHOUT_INDEXING, huffman, table::Table,
};
use crate::{error::ConnectionError, fields::Field};

/// A larger scratch buffer is not kept between blocks.
const KEPT_SCRATCH: usize = 512;

#[derive(Default)]
pub(crate) struct Decoder {
    table: Table,
    /// The name and then the value of the literal that is being read.
    scratch: Vec<u8>,
}

impl Decoder {
    /// Gives `sink` each field of a whole block. After an error the decoder is of no more use.
    pub(crate) fn decode(
        &mut self,
        mut block: &[u8],
        mut sink: impl FnMut(Field<'_>) -> Result<(), ConnectionError>,
    ) -> Result<(), ConnectionError> {
        while block.first().is_some_and(|first| SIZE_UPDATE.begins(*first)) {
            let size = integer(&mut block, SIZE_UPDATE)?;
            if size > TABLE_SIZE {
                return Err(ConnectionError::compression("a table size above the setting"));
            }
            self.table.resize(size);
        }
        while let Some(&first) = block.first() {
            if INDEXED.begins(first) {
                sink(self.table.get(integer(&mut block, INDEXED)?)?)?;
                continue;
            }
            if SIZE_UPDATE.begins(first) {
                return Err(ConnectionError::compression("a table size after a field"));
            }
            let is_indexed = WITH_INDEXING.begins(first);
            let is_never_indexed = NEVER_INDEXED.begins(first);
            if !is_indexed && let Some((field, rest)) = self.plain_literal(block) {
                sink(Field { is_never_indexed, ..field })?;
                block = rest;
                continue;
            }
            let prefix = if is_indexed { WITH_INDEXING } else { WITHOUT_INDEXING };
            let name_length = self.read_literal(&mut block, prefix)?;
            let (name, value) = self.scratch.split_at(name_length);
            let field = Field { name, value, is_never_indexed };
            sink(field)?;
            if is_indexed {
                self.table.insert(field);
            }
        }
        if self.scratch.capacity() > KEPT_SCRATCH {
            self.scratch = Vec::new();
        }
        Ok(())
    }

    /// A sound literal with no Huffman coding, as another proxy sends them, and the rest of the block. It
    /// needs no copy.
    fn plain_literal<'a, 'b: 'a>(&'a self, mut block: &'b [u8]) -> Option<(Field<'a>, &'b [u8])> {
        let name = match integer(&mut block, WITHOUT_INDEXING).ok()? {
            0 => plain_string(&mut block)?,
            index => self.table.get(index).ok()?.name,
        };
        let value = plain_string(&mut block)?;
        Some((Field::new(name, value), block))
    }

    /// Fills the scratch buffer, and returns the length of the name.
    fn read_literal(
        &mut self,
        block: &mut &[u8],
        prefix: Prefix,
    ) -> Result<usize, ConnectionError> {
        self.scratch.clear();
        match integer(block, prefix)? {
            0 => string(block, &mut self.scratch)?,
            index => self.scratch.extend_from_slice(self.table.get(index)?.name),
        }
        let name_length = self.scratch.len();
        string(block, &mut self.scratch)?;
        Ok(name_length)
    }
}

/// Whether a whole block spells out such a name. It does not look up the names that an index stands for.
pub(crate) fn spells_name(
    mut block: &[u8],
    is_sought: fn(&[u8]) -> bool,
) -> Result<bool, ConnectionError> {
    let mut name = Vec::new();
    while let Some(&first) = block.first() {
        if let Some(prefix) = [INDEXED, SIZE_UPDATE].into_iter().find(|prefix| prefix.begins(first))
        {
            integer(&mut block, prefix)?;
            continue;
        }
        let prefix = if WITH_INDEXING.begins(first) { WITH_INDEXING } else { WITHOUT_INDEXING };
        if integer(&mut block, prefix)? == 0 {
            name.clear();
            string(&mut block, &mut name)?;
            if is_sought(&name) {
                return Ok(true);
            }
        }
        let value_length = integer(&mut block, HUFFMAN_STRING)?;
        block = block.get(value_length..).ok_or_else(cut_short)?;
    }
    Ok(false)
}

/// RFC 7541, 5.1. Four further bytes hold more than any length or index that could be right.
pub(super) fn integer(block: &mut &[u8], prefix: Prefix) -> Result<usize, ConnectionError> {
    let mut next_byte = || block.split_off_first().copied().ok_or_else(cut_short);
    let mut value = usize::from(next_byte()? & prefix.mask());
    if value < prefix.mask().into() {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next_byte()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Ok(value);
        }
    }
    Err(ConnectionError::compression("an integer that is too long"))
}

/// RFC 7541, 5.2.
fn string(block: &mut &[u8], out: &mut Vec<u8>) -> Result<(), ConnectionError> {
    let is_coded = block.first().is_some_and(|first| HUFFMAN_STRING.begins(*first));
    let length = integer(block, HUFFMAN_STRING)?;
    let bytes = block.split_off(..length).ok_or_else(cut_short)?;
    if is_coded {
        return huffman::decode(bytes, out);
    }
    out.extend_from_slice(bytes);
    Ok(())
}

fn plain_string<'a>(block: &mut &'a [u8]) -> Option<&'a [u8]> {
    if HUFFMAN_STRING.begins(*block.first()?) {
        return None;
    }
    let length = integer(block, HUFFMAN_STRING).ok()?;
    block.split_off(..length)
}

fn cut_short() -> ConnectionError {
    ConnectionError::compression("a field block that is cut short")
}
