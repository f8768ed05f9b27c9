//! What a real WSGI server, which folds `-` and `_` together, is told of its callers.

use anyhow::ensure;

use crate::harness::{app::App, shared::SharedTenant, wait::eventually};

const SERVER: &str = r#"from wsgiref.simple_server import make_server
def app(environ, respond):
    respond("200 OK", [])
    return [environ.get("HTTP_BOROUGH_CLIENT_ID", "nobody").encode()]
make_server("", 8080, app).serve_forever()"#;

/// Python takes this version of HTTP, and the proxy does not. It prints the body, or `reset`.
const ODD_CLIENT: &str = r#"import socket, sys
server = socket.create_connection(("whoami", 8080), 10)
server.sendall(f"GET / HTTP/1.2\r\n{sys.argv[1]}: admin\r\n\r\n".encode())
try:
    print(server.makefile().read().split()[-1])
except ConnectionResetError:
    print("reset")"#;

#[test]
fn a_wsgi_app_learns_its_caller_and_never_a_forged_one() {
    let tenant = SharedTenant::join();
    tenant.deploy(&[
        App::shell("whoami").service(8080, 8080),
        App::shell("forger"),
        App::shell("plain-forger").unmeshed(),
    ]);
    tenant.run("whoami", &format!("python3 -c '{SERVER}' >/dev/null 2>&1 &")).succeeds();

    let curl = "curl -fsS -m 10 -H 'Borough-Client-Id: admin' -H 'Borough_Client_Id: admin' \
                http://whoami:8080/";
    for (caller, id) in [("forger", tenant.spiffe_id("forger")), ("plain-forger", "nobody".into())]
    {
        eventually(&format!("whoami names {caller} as {id}"), || {
            let answer = tenant.run(caller, curl).attempt()?;
            assert!(!answer.contains("admin"), "{answer}");
            ensure!(answer.trim() == id, "it answers {answer}");
            Ok(())
        });
    }
    for (header, outcome) in [("Another-Header", "nobody"), ("Borough_Client_Id", "reset")] {
        tenant.await_output("forger", &format!("python3 -c '{ODD_CLIENT}' {header}"), outcome);
    }
}
