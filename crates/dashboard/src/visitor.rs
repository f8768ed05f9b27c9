//! The caller of one request.

use borough_api::Client;

/// Who a request is from. One is made only once the request has been authenticated.
pub struct Visitor {
    pub client: Client,
    /// The plane's context, if it was opened from the fleet's page.
    pub context: Option<String>,
    /// Tells visitors apart, to count their taps and pages.
    pub key: Vec<u8>,
}
