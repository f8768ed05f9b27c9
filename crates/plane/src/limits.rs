//! The limits that more than one part of the plane enforces.

pub(crate) const MAX_OFFERS: usize = 100;
pub(crate) const MAX_PEERS: usize = 32;
/// The size limit of every request that a caller with no client certificate may send.
pub(crate) const MAX_REQUEST_BYTES: usize = 4096;
