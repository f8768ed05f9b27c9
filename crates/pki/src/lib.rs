//! Identities, the CA, the one verifier, and TLS configuration. No I/O: the time is an argument.

pub mod ca;
mod credential;
mod id;
mod peer;
mod roots;
pub mod tls;
mod trust;
mod trust_anchors;

pub use ca::{Authority, IssueError, StoredCaError, Subject};
pub use credential::{Credential, CredentialError, PendingKey};
pub use id::{InvalidSpiffeId, Principal, SpiffeId};
pub use peer::{Issued, NotAnSvid, PeerIdentity};
pub use roots::{BadRoots, Fingerprint, MAX_ROOTS, Root, Roots};
pub use rustls::pki_types::CertificateDer;
pub use trust::{Distrust, InvalidRoots, Side, Trust, Verified};
pub use trust_anchors::{RootSet, TrustAnchors, VerifiedRoots};

#[cfg(test)]
mod tests;
