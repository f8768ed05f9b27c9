//! Translates between gRPC and the plane's own types: the caller's proofs in, and errors out.

use std::{sync::Arc, time::SystemTime};

use borough_api::Token;
use borough_pki::Verified;
use tonic::{Code, Request, Status};

use crate::{
    access::Credentials,
    error::{ErrorKind, RequestError},
};

pub(crate) fn credentials<T>(request: &Request<T>) -> Credentials {
    Credentials { token: Token::of_request(request), origin: request.extensions().get().cloned() }
}

/// The client certificate of the request's connection, if it has one that has not expired.
pub(crate) fn client_certificate<T>(request: &Request<T>) -> Result<&Arc<Verified>, RequestError> {
    let Some(verified) = request.extensions().get::<Arc<Verified>>() else {
        return Err(RequestError::unauthenticated("this service needs a client certificate"));
    };
    if SystemTime::now() > verified.peer.not_after {
        return Err(RequestError::unauthenticated("the connection's certificate has expired"));
    }
    Ok(verified)
}

impl From<RequestError> for Status {
    fn from(error: RequestError) -> Self {
        let code = match error.kind() {
            ErrorKind::Unauthenticated => Code::Unauthenticated,
            ErrorKind::PermissionDenied => Code::PermissionDenied,
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::FailedPrecondition => Code::FailedPrecondition,
            ErrorKind::ResourceExhausted => Code::ResourceExhausted,
            ErrorKind::Unavailable => Code::Unavailable,
        };
        Self::new(code, error.message())
    }
}
