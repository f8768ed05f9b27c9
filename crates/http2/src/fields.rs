//! The fields of a head or of trailers, as plain bytes in one buffer.

use std::fmt;

use crate::{
    budget::{Budget, Charge},
    error::Malformed,
};

/// In the buffer each field begins with the lengths of its name and of its value, in four bytes each.
const PREFIX: usize = 8;
/// The bit of a name's length that marks a field as never indexed.
const NEVER_INDEXED: u32 = 1 << 31;
/// What a list costs beside its buffer: its place in a queue, and the allocator's own record.
const OVERHEAD: usize = 128;

/// Visible ASCII, but for capitals and the colon.
static MAY_BE_IN_NAME: [bool; 256] = {
    let mut allowed = [false; 256];
    let mut byte = 0;
    while byte < 256 {
        allowed[byte] = matches!(byte as u8, b'!'..=b'9' | b';'..=b'@' | b'['..=b'~');
        byte += 1;
    }
    allowed
};

/// A list of fields in their order. No field in it breaks a rule of RFC 9113, 8.2.
#[derive(Default)]
pub struct Fields {
    bytes: Vec<u8>,
    /// Set if the fields came from a peer.
    charge: Option<Charge>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Field<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    /// The sender asks that no hop puts the field into a compression table (RFC 7541, 6.2.3).
    pub is_never_indexed: bool,
}

impl Fields {
    pub fn iter(&self) -> impl Iterator<Item = Field<'_>> {
        let mut rest = self.bytes.as_slice();
        std::iter::from_fn(move || {
            let field = first_field(rest)?;
            rest = &rest[field.stored_size()..];
            Some(field)
        })
    }

    /// The value of the first field of this name, which is in lower case.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().find(|field| field.name == name.as_bytes()).map(|field| field.value)
    }

    /// Adds a field after the others, or a pseudo-header after the other pseudo-headers.
    pub fn add(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), Malformed> {
        let field = Field::new(name.as_bytes(), value.as_ref());
        field.check()?;
        self.insert(field);
        Ok(())
    }

    /// Adds the fields of `other`, which must have no pseudo-header. Unlike `add`, it has nothing to check.
    pub fn extend(&mut self, other: &Self) {
        if self.bytes.capacity() - self.bytes.len() < other.bytes.len() {
            self.bytes.reserve_exact(other.bytes.len());
            self.charge_again();
        }
        self.bytes.extend_from_slice(&other.bytes);
    }

    /// Replaces every field of this name with one, which is never indexed if any of those was.
    pub fn set(&mut self, name: &str, value: impl AsRef<[u8]>) -> Result<(), Malformed> {
        let mut field = Field::new(name.as_bytes(), value.as_ref());
        field.check()?;
        field.is_never_indexed =
            self.iter().any(|old| old.name == field.name && old.is_never_indexed);
        self.remove(name);
        self.insert(field);
        Ok(())
    }

    /// Removes every field of this name.
    pub fn remove(&mut self, name: &str) {
        self.retain(|field| field.name != name.as_bytes());
    }

    /// Removes the fields that `keep` refuses, and gives their memory back if it is much.
    pub fn retain(&mut self, mut keep: impl FnMut(Field<'_>) -> bool) {
        let mut read = 0;
        let mut written = 0;
        while let Some(field) = first_field(&self.bytes[read..]) {
            let size = field.stored_size();
            if keep(field) {
                if read != written {
                    self.bytes.copy_within(read..read + size, written);
                }
                written += size;
            }
            read += size;
        }
        self.bytes.truncate(written);
        if self.shrink() {
            self.charge_again();
        }
    }

    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), charge: None }
    }

    /// Adds a field that has passed [`Field::check`], at the very end.
    pub(crate) fn append(&mut self, field: Field<'_>) {
        let mark = if field.is_never_indexed { NEVER_INDEXED } else { 0 };
        let lengths = u64::from(field.name.len() as u32 | mark) << 32 | field.value.len() as u64;
        self.bytes.reserve(field.stored_size());
        self.bytes.extend_from_slice(&lengths.to_ne_bytes());
        self.bytes.extend_from_slice(field.name);
        self.bytes.extend_from_slice(field.value);
    }

    pub(crate) fn charge_to(&mut self, budget: &Budget) {
        self.shrink();
        self.charge = Some(budget.charge(self.bytes.capacity() + OVERHEAD));
    }

    fn insert(&mut self, field: Field<'_>) {
        let capacity = self.bytes.capacity();
        let place = if field.is_pseudo() {
            self.iter().take_while(Field::is_pseudo).map(|field| field.stored_size()).sum()
        } else {
            self.bytes.len()
        };
        self.append(field);
        self.bytes[place..].rotate_right(field.stored_size());
        if self.bytes.capacity() != capacity {
            self.charge_again();
        }
    }

    /// Returns whether there was enough spare room to be worth giving back.
    fn shrink(&mut self) -> bool {
        let is_worth_it = self.bytes.capacity() - self.bytes.len() > 1024;
        if is_worth_it {
            self.bytes.shrink_to_fit();
        }
        is_worth_it
    }

    fn charge_again(&mut self) {
        if let Some(old) = self.charge.take() {
            self.charge_to(old.budget());
        }
    }
}

impl<'a> Field<'a> {
    pub(crate) fn new(name: &'a [u8], value: &'a [u8]) -> Self {
        Self { name, value, is_never_indexed: false }
    }

    pub fn is_pseudo(&self) -> bool {
        self.name.first() == Some(&b':')
    }

    /// What the field counts for in a table and in a limit on heads (RFC 7541, 4.1).
    pub(crate) fn size(&self) -> usize {
        self.name.len() + self.value.len() + 32
    }

    /// The rules of RFC 9113, 8.2, with one exception: the value of an ordinary field may begin or end
    /// with white space. gRPC servers send such a `grpc-message`, and their clients take it.
    pub(crate) fn check(&self) -> Result<(), Malformed> {
        let name = self.name.strip_prefix(b":").unwrap_or(self.name);
        if name.is_empty() || !name.iter().all(|byte| MAY_BE_IN_NAME[usize::from(*byte)]) {
            return Err(Malformed("a field name that is empty or has a forbidden character"));
        }
        if has_nul_or_line_end(self.value) {
            return Err(Malformed("a field value with NUL, LF or CR"));
        }
        let is_blank = |end: Option<&u8>| matches!(end, Some(b' ' | b'\t'));
        if self.is_pseudo() && (is_blank(self.value.first()) || is_blank(self.value.last())) {
            return Err(Malformed("a pseudo-header with white space around its value"));
        }
        let is_connection_specific = match self.name {
            b"connection" | b"keep-alive" | b"proxy-connection" | b"transfer-encoding"
            | b"upgrade" => true,
            b"te" => !self.value.eq_ignore_ascii_case(b"trailers"),
            _ => false,
        };
        if is_connection_specific {
            return Err(Malformed("a connection-specific field"));
        }
        Ok(())
    }

    fn stored_size(&self) -> usize {
        PREFIX + self.name.len() + self.value.len()
    }
}

/// All three are low bytes, which few values have. So it first looks for any such, eight bytes at a time.
fn has_nul_or_line_end(value: &[u8]) -> bool {
    let is_surely_clean = value
        .last_chunk()
        .is_some_and(|last| !has_low_byte(last) && !value.as_chunks().0.iter().any(has_low_byte));
    !is_surely_clean && value.iter().any(|byte| matches!(byte, b'\0' | b'\n' | b'\r'))
}

/// Whether any byte is CR or less. Subtracting from such a byte sets its high bit, which was clear.
fn has_low_byte(bytes: &[u8; 8]) -> bool {
    let word = u64::from_ne_bytes(*bytes);
    let high_bits = u64::from_ne_bytes([0x80; 8]);
    word.wrapping_sub(u64::from_ne_bytes([b'\r' + 1; 8])) & !word & high_bits != 0
}

#[inline]
fn first_field(bytes: &[u8]) -> Option<Field<'_>> {
    let (lengths, rest) = bytes.split_first_chunk::<PREFIX>()?;
    let lengths = u64::from_ne_bytes(*lengths);
    let marked_length = (lengths >> 32) as u32;
    let (name, rest) = rest.split_at_checked((marked_length & !NEVER_INDEXED) as usize)?;
    let value = rest.get(..lengths as u32 as usize)?;
    Some(Field { name, value, is_never_indexed: marked_length & NEVER_INDEXED != 0 })
}

/// The copy counts against the same budget.
impl Clone for Fields {
    fn clone(&self) -> Self {
        let mut copy = Self { bytes: self.bytes.clone(), charge: None };
        if let Some(charge) = &self.charge {
            copy.charge_to(charge.budget());
        }
        copy
    }
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl fmt::Debug for Fields {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_list().entries(self.iter()).finish()
    }
}

/// It leaves the value out, as that may be a credential.
impl fmt::Debug for Field<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ({} bytes)", self.name.escape_ascii(), self.value.len())
    }
}
