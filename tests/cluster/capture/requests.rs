//! What real clients and servers get from the request pipeline.

use anyhow::ensure;

use super::get;
use crate::harness::{app::App, shared::SharedTenant, tenant::text, wait::eventually};

/// Answers each request with the `X-A` header that it got, under the framing that its path names.
const ODD_SERVER: &str = r#"import http.server
FRAMINGS = {
    "/twice": b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
    "/both": b"Transfer-Encoding: chunked\r\nContent-Length: 7",
    "/identity": b"Transfer-Encoding: identity\r\nContent-Length: 7",
}
class Odd(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = " ".join(self.headers["X-A"].split()).encode()
        if self.path != "/identity":
            body = b"7\r\n" + body + b"\r\n0\r\n\r\n"
        self.wfile.write(b"HTTP/1.1 200 OK\r\n" + FRAMINGS[self.path] + b"\r\n\r\n" + body)
http.server.ThreadingHTTPServer(("", 8080), Odd).serve_forever()"#;

/// Accepts nothing, so the kernel stops answering dials once its queue is full.
const DEAF_SERVER: &str = r#"import socket, time
server = socket.create_server(("", 8081), backlog=0)
time.sleep(3600)"#;

fn in_background(python: &str) -> String {
    format!("python3 -c '{python}' >/dev/null 2>&1 &")
}

#[test]
fn one_curl_connection_reaches_every_pod_of_a_go_service() {
    let tenant = SharedTenant::join();
    tenant.deploy(&[App::hop("trio", "go").replicas(3), App::shell("soloist")]);
    let script = "curl -fsS -m 60 -o /dev/null -w '%{num_connects}' 'http://trio:8080/?[1-60]'";
    eventually("each pod has had requests from one connection", || {
        let requests = || {
            let rows = tenant.stat("pods");
            let of_trio = rows.iter().filter(|row| text(&row["name"]).starts_with("trio-"));
            Vec::from_iter(of_trio.map(|row| row["requests"].as_u64().unwrap()))
        };
        let before = requests();
        let dials = tenant.run("soloist", script).attempt()?;
        assert_eq!(dials.matches('1').count(), 1, "{dials}");
        let after = eventually("`stat` has those requests", || {
            let after = requests();
            ensure!(after.iter().sum::<u64>() >= before.iter().sum::<u64>() + 60, "{after:?}");
            Ok(after)
        });
        ensure!(
            before.len() == 3 && before.iter().zip(&after).all(|(old, new)| new > old),
            "{after:?}"
        );
        Ok(())
    });
}

#[test]
fn odd_but_real_http_gives_curl_what_it_gets_with_no_mesh() {
    let tenant = SharedTenant::join();
    let meshed = App::shell("odd").service(8080, 8080);
    let plain = App::shell("plain-odd").unmeshed();
    tenant.deploy(&[meshed, plain, App::shell("odd-caller")]);
    for (client, server) in [("plain-odd", "plain-odd"), ("odd-caller", "odd")] {
        tenant.run(server, &in_background(ODD_SERVER)).succeeds();
        let host = if client == server { "localhost" } else { server };
        for path in ["twice", "both", "identity"] {
            let folded = r#"-H "$(printf 'X-A: one\r\n two')""#;
            tenant.await_output(
                client,
                &get(&format!("{folded} http://{host}:8080/{path}")),
                "one two",
            );
        }
    }
    tenant.assert_meshed("odd-caller", "odd");
}

#[test]
fn a_launched_curl_gets_the_services_timeout_from_an_endpoint_that_answers_no_dial() {
    let tenant = SharedTenant::join();
    tenant.deploy(&[App::shell("deaf").service(8081, 8081), App::shell("deaf-caller")]);
    tenant.run("deaf", &in_background(DEAF_SERVER)).succeeds();
    tenant.admin.kubectl("annotate service deaf borough.mesh/timeout=300ms").succeeds();
    let script =
        "curl -s -m 10 -o /dev/null -w '%{http_code} %header{proxy-status}' http://deaf:8081/";
    tenant.await_output("deaf-caller", script, "504 borough; error=connection_timeout");
}
