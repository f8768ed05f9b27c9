//! Refuses an API server that would be reached over the network in plain HTTP.
//!
//! kube sends a login's token whatever the scheme is, and every ticket comes back the same way.

use std::net::IpAddr;

use http::{Uri, uri::Scheme};
use kube::Config;

/// Plain HTTP is allowed to this machine alone, where `kubectl proxy` listens.
pub(super) fn refuse(config: &Config) -> Result<(), String> {
    let server = &config.cluster_url;
    if server.scheme() == Some(&Scheme::HTTPS) {
        return Ok(());
    }
    match [server].into_iter().chain(&config.proxy_url).find(|hop| !is_loopback(hop)) {
        // The host alone is quoted, since a URL can hold a password.
        Some(hop) => Err(format!(
            "its server is not https://, so tokens would go to {} in the clear. Use the server's HTTPS address, or `kubectl proxy` on this machine",
            hop.host().unwrap_or_default()
        )),
        None => Ok(()),
    }
}

fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_allowed(server: &str, proxy: Option<&str>) -> bool {
        let mut config = Config::new(server.parse().unwrap());
        config.proxy_url = proxy.map(|proxy| proxy.parse().unwrap());
        refuse(&config).is_ok()
    }

    #[test]
    fn an_api_server_in_plain_http_is_refused_unless_it_is_on_this_machine() {
        for server in
            ["https://api.test", "http://127.0.0.1:8001", "http://[::1]", "http://localhost"]
        {
            assert!(is_allowed(server, None), "{server}");
        }
        for server in
            ["http://api.test", "http://192.0.2.1", "http://localhost.test", "api.test:80"]
        {
            assert!(!is_allowed(server, None), "{server}");
        }
    }

    #[test]
    fn plain_http_is_refused_through_a_proxy_on_another_machine() {
        assert!(!is_allowed("http://localhost", Some("http://proxy.test")));
        assert!(is_allowed("http://localhost", Some("socks5://localhost:1080")));
        assert!(is_allowed("https://api.test", Some("http://proxy.test")));
    }
}
