//! Identities, the CA, the one verifier, and TLS configuration. No I/O: the time is an argument.

mod app_svid;
pub mod ca;
mod credential;
mod crypto;
mod id;
pub mod jwt;
pub mod knock;
mod peer;
mod root_set;
mod roots;
pub mod tls;
mod trust;
mod trust_anchors;

pub use app_svid::AppSvid;
pub use ca::{Authority, IssueError, StoredCaError, Subject};
pub use credential::{Credential, CredentialError, PendingKey};
pub use id::{InvalidSpiffeId, Principal, SpiffeId};
pub use peer::{Issued, NotAnSvid, PeerIdentity};
pub use root_set::{InvalidRoots, RootSet};
pub use roots::{BadRoots, Fingerprint, MAX_ROOTS, Root, Roots};
pub use rustls::pki_types::CertificateDer;
pub use trust::{Distrust, Side, Trust, Verified};
pub use trust_anchors::{TrustAnchors, VerifiedRoots};

#[cfg(test)]
mod tests;
