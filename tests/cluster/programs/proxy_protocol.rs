//! HAProxy and nginx read the header of the PROXY protocol, and the kubelet probes them through it.

use borough_config::keys;
use serde_json::json;

use crate::harness::{app::App, shared::SharedTenant};

/// Debian 12's HAProxy checks the layout of every TLV, but is too old to show their values.
const HAPROXY: &str = r#"cat >/tmp/config <<'END'
global
  maxconn 100
frontend who
  mode http
  timeout client 1m
  bind :8080 accept-proxy
  http-request return status 200 content-type text/plain lf-string "%[src]"
END
exec /usr/sbin/haproxy -db -f /tmp/config"#;

const NGINX: &str = r#"cat >/tmp/config <<'END'
daemon off;
pid /tmp/pid;
error_log stderr;
events {}
http {
  access_log off;
  client_body_temp_path /tmp/body;
  proxy_temp_path /tmp/proxy;
  fastcgi_temp_path /tmp/fastcgi;
  uwsgi_temp_path /tmp/uwsgi;
  scgi_temp_path /tmp/scgi;
  server {
    listen 8080 proxy_protocol;
    return 200 "$proxy_protocol_addr,$proxy_protocol_tlv_0xe0,$proxy_protocol_tlv_ssl_cn,$proxy_protocol_tlv_ssl_verify";
  }
}
END
exec /opt/nginx/sbin/nginx -e stderr -c /tmp/config"#;

fn server(name: &str, tag: &str, script: &str) -> App {
    let probe = json!({"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5});
    App::program(name, tag)
        .container("command", json!(["sh", "-c", script]))
        .container("readinessProbe", probe)
        .annotation(keys::PROXY_PROTOCOL_PORTS, "8080")
        .service(80, 8080)
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn haproxy_and_nginx_learn_who_calls_from_the_header() {
    let tenant = SharedTenant::join();
    tenant.deploy(&[
        server("told-haproxy", "haproxy", HAPROXY),
        server("told-nginx", "nginx-mainline", NGINX),
    ]);
    tenant.deploy(&[App::shell("known"), App::shell("nameless").unmeshed()]);
    let get = |server: &str| format!("curl -fsS -m 10 http://{server}/");

    let address = tenant.pod_ip("known");
    let id = tenant.spiffe_id("known");
    tenant.await_output("known", &get("told-haproxy"), &address);
    tenant.await_output("known", &get("told-nginx"), &format!("{address},{id},{id},0"));

    let address = tenant.pod_ip("nameless");
    let direct = |server: &str| get(&format!("{}:8080", tenant.pod_ip(server)));
    tenant.await_output("nameless", &direct("told-haproxy"), &address);
    tenant.await_output("nameless", &direct("told-nginx"), &format!("{address},,,"));

    // The caller's own header reaches nginx as the start of a request, which is refused.
    let url = format!("http://{}:8080/", tenant.pod_ip("told-nginx"));
    let forging =
        format!("curl -s -m 10 --haproxy-protocol -o /dev/null -w '%{{http_code}}' {url}");
    tenant.await_output("nameless", &forging, "400");
    tenant.await_finding("ok", &["port 8080 of", "told-nginx", "PROXY protocol"]);
}
