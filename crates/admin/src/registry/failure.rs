//! Why an image was not read.
//!
//! No case holds a registry's own words or a URL: the first may repeat the credentials that were
//! sent, and the second may be signed.

use std::{error::Error, io};

use borough_api::text::{printable, root_cause};
use oci_client::errors::{OciDistributionError, OciErrorCode};

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("that is not the name of an image")]
    Name,
    #[error("its registry cannot be reached: {0}")]
    Unreachable(String),
    #[error("its registry's certificate is not trusted: {0}. SSL_CERT_FILE can name its CA")]
    Untrusted(String),
    #[error("its registry did not answer in time")]
    Silent,
    #[error("its registry failed, with status {0}")]
    Broken(u16),
    #[error("{0}")]
    Refused(Refusal),
    #[error("its registry refused\n  {}", .0.join("\n  "))]
    AllRefused(Vec<String>),
    #[error("what its registry sent is not an image")]
    Malformed,
    #[error("what its registry sent does not match its digest")]
    Digest,
    #[error("its manifest or config is too large")]
    TooLarge,
    #[error("it is not built for {0}")]
    NoPlatform(String),
    #[error(
        "it runs one command on {0} and another on {1}, and the pod's nodeSelector has no \
         kubernetes.io/arch that settles which"
    )]
    PlatformsDiffer(String, String),
}

/// An answer that may be another with other credentials.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("access is denied")]
    Denied,
    /// Some registries say this of all that the caller may not see.
    #[error("there is no such image")]
    Unknown,
    #[error("there have been too many requests")]
    Throttled,
}

impl From<OciDistributionError> for Failure {
    fn from(error: OciDistributionError) -> Self {
        use OciDistributionError as Oci;
        match error {
            Oci::AuthenticationFailure(_) | Oci::UnauthorizedError { .. } => {
                Self::Refused(Refusal::Denied)
            }
            Oci::RegistryError { envelope, .. } => {
                Self::Refused(match envelope.errors.first().map(|error| &error.code) {
                    Some(OciErrorCode::Toomanyrequests) => Refusal::Throttled,
                    Some(
                        OciErrorCode::ManifestUnknown
                        | OciErrorCode::NameUnknown
                        | OciErrorCode::BlobUnknown
                        | OciErrorCode::NotFound,
                    ) => Refusal::Unknown,
                    _ => Refusal::Denied,
                })
            }
            Oci::ServerError { code: 403, .. } => Self::Refused(Refusal::Denied),
            Oci::ServerError { code: 404, .. } => Self::Refused(Refusal::Unknown),
            Oci::ServerError { code: 429, .. } => Self::Refused(Refusal::Throttled),
            Oci::ServerError { code, .. } => Self::Broken(code),
            Oci::DigestError(_) => Self::Digest,
            // The config has overrun the room that its manifest declared for it.
            Oci::IoError(error) if error.kind() == io::ErrorKind::WriteZero => Self::TooLarge,
            Oci::RequestError(error) => Self::of_request(&error.without_url()),
            _ => Self::Malformed,
        }
    }
}

impl Failure {
    fn of_request(error: &(dyn Error + 'static)) -> Self {
        let cause = printable(&root_cause(error));
        // rustls's error is inside I/O errors, which pass on only its text.
        if cause.contains("invalid peer certificate") {
            Self::Untrusted(cause)
        } else {
            Self::Unreachable(cause)
        }
    }
}
