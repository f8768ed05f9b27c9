//! What a request must be, before anyone asks who sent it.

use std::net::SocketAddr;

use borough_config::PublicHost;
use http::{Method, Request, StatusCode, header};

const MAX_TARGET_BYTES: usize = 2048;

/// The one name that a dashboard answers to. Any other may be a foreign site's, rebound by DNS.
pub struct Site {
    host: String,
    pub origin: String,
}

impl Site {
    pub fn loopback(address: SocketAddr) -> Self {
        Self::new("http", &address.to_string(), ":80")
    }

    pub fn public(host: &PublicHost) -> Self {
        Self::new("https", host.as_str(), ":443")
    }

    /// Browsers leave out the scheme's own port.
    fn new(scheme: &str, host: &str, default_port: &str) -> Self {
        let host = host.strip_suffix(default_port).unwrap_or(host);
        Self { host: host.to_owned(), origin: format!("{scheme}://{host}") }
    }

    pub fn check<B>(&self, request: &Request<B>) -> Result<(), (StatusCode, &'static str)> {
        let headers = request.headers();
        let target = request.uri();
        let all_are = |name: &str, allowed: &[&str]| {
            headers.get_all(name).iter().all(|value| {
                allowed
                    .iter()
                    .any(|expected| expected.as_bytes().eq_ignore_ascii_case(value.as_bytes()))
            })
        };
        let is_ours = headers.contains_key(header::HOST)
            && all_are("host", &[&self.host])
            && target.authority().is_none_or(|authority| authority == self.host.as_str());
        // Another site may link to a page, as a login does. It may not fetch or embed anything.
        let opens_a_page =
            headers.get("sec-fetch-dest").is_some_and(|destination| destination == "document");
        let is_foreign = !all_are("origin", &[&self.origin])
            || !(opens_a_page || all_are("sec-fetch-site", &["same-origin", "none"]));

        Err(if !is_ours {
            (
                StatusCode::MISDIRECTED_REQUEST,
                "This dashboard does not answer to that Host. Use the link that it printed, or have the login proxy pass on the host that it was installed with.",
            )
        } else if is_foreign {
            (StatusCode::FORBIDDEN, "This dashboard does not answer other sites.")
        } else if request.method() != Method::GET {
            (StatusCode::METHOD_NOT_ALLOWED, "This dashboard only reads: use GET.")
        } else if headers.contains_key(header::TRANSFER_ENCODING)
            || !all_are("content-length", &["0"])
        {
            (StatusCode::PAYLOAD_TOO_LARGE, "A request to this dashboard has no body.")
        } else if target.path_and_query().is_some_and(|path| path.as_str().len() > MAX_TARGET_BYTES)
        {
            (StatusCode::URI_TOO_LONG, "The address is over 2 KiB long.")
        } else {
            return Ok(());
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: (&str, &str) = ("host", "mesh.test");

    fn status(line: &str, headers: &[(&str, &str)]) -> u16 {
        let (method, target) = line.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(target);
        let request =
            headers.iter().fold(request, |builder, (name, value)| builder.header(*name, *value));
        let site = Site::public(&"mesh.test:443".parse().unwrap());
        site.check(&request.body(()).unwrap()).map_or_else(|(status, _)| status.as_u16(), |()| 200)
    }

    #[test]
    fn a_foreign_missing_or_second_host_is_refused() {
        assert_eq!(status("GET /", &[("host", "Mesh.test")]), 200);
        assert_eq!(status("GET /", &[]), 421);
        assert_eq!(status("GET /", &[("host", "mesh.test.other.test")]), 421);
        assert_eq!(status("GET /", &[("host", "mesh.test:81")]), 421);
        assert_eq!(status("GET /", &[HOST, ("host", "other.test")]), 421);
        assert_eq!(status("GET http://other.test/", &[HOST]), 421);
    }

    #[test]
    fn another_site_may_link_to_a_page_and_no_more() {
        let origin = |origin| status("GET /", &[HOST, ("origin", origin)]);
        let origins = ["https://mesh.test", "http://mesh.test", "https://other.test", "null"];
        assert_eq!(origins.map(origin), [200, 403, 403, 403]);
        let fetch = |(site, dest)| {
            status("GET /", &[HOST, ("sec-fetch-site", site), ("sec-fetch-dest", dest)])
        };
        assert_eq!([("same-origin", "empty"), ("cross-site", "document")].map(fetch), [200; 2]);
        assert_eq!([("same-site", "empty"), ("cross-site", "iframe")].map(fetch), [403; 2]);
    }

    #[test]
    fn other_methods_bodies_and_long_addresses_are_refused() {
        assert_eq!(["POST /", "HEAD /"].map(|line| status(line, &[HOST])), [405; 2]);
        assert_eq!(status("GET /", &[HOST, ("content-length", "1")]), 413);
        assert_eq!(status("GET /", &[HOST, ("transfer-encoding", "chunked")]), 413);
        assert_eq!(status(&format!("GET /?{}", "a".repeat(MAX_TARGET_BYTES)), &[HOST]), 414);
    }
}
