//! Why the plane refuses a request. The serving layer turns this into a gRPC or an HTTP status.

use borough_cluster::tokens::TokenError;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct RequestError {
    kind: ErrorKind,
    message: String,
}

/// The audit log and the metrics show these names, so they must stay as they are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    Unauthenticated,
    PermissionDenied,
    InvalidArgument,
    NotFound,
    FailedPrecondition,
    ResourceExhausted,
    Unavailable,
}

impl RequestError {
    pub(crate) fn unauthenticated(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Unauthenticated, message: message.into() }
    }

    pub(crate) fn permission_denied(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::PermissionDenied, message: message.into() }
    }

    pub(crate) fn invalid_argument(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::InvalidArgument, message: message.into() }
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::NotFound, message: message.into() }
    }

    pub(crate) fn failed_precondition(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::FailedPrecondition, message: message.into() }
    }

    pub(crate) fn resource_exhausted(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::ResourceExhausted, message: message.into() }
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Unavailable, message: message.into() }
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }
}

impl From<TokenError> for RequestError {
    fn from(error: TokenError) -> Self {
        match error {
            TokenError::Unavailable(_) => Self::unavailable(error.to_string()),
            _ => Self::unauthenticated(error.to_string()),
        }
    }
}
