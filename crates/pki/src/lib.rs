//! Identities, the CA, the one verifier, and TLS configuration. No I/O: the time is an argument.

mod anchoring;
pub mod ca;
mod credential;
mod id;
mod peer;
mod roots;
pub mod tls;
mod trust;

pub use anchoring::{Anchoring, Grounds, RootSet};
pub use ca::{Authority, IssueError, StoredCaError, Subject};
pub use credential::{Credential, CredentialError, PendingKey};
pub use id::{InvalidSpiffeId, Principal, SpiffeId};
pub use peer::{Issued, NotAnSvid, Peer};
pub use roots::{BadRoots, Fingerprint, MAX_ROOTS, Root, Roots};
pub use rustls::pki_types::CertificateDer;
pub use trust::{Distrust, InvalidRoots, Side, Trust, Verified};

#[cfg(test)]
mod tests;
