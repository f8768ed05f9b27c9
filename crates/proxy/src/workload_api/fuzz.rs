//! The body of a call to the Workload API, from an app that sends anything.

use borough_api::spiffe::ValidateJwtsvidRequest;

pub fn workload_api_request(body: &[u8]) -> Option<ValidateJwtsvidRequest> {
    super::grpc::decode(body).ok()
}
