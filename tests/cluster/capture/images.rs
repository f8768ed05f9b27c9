//! What an image sets up for itself still applies.

use super::{get, status_of};
use crate::harness::{app::App, shared::SharedTenant};

#[test]
fn an_images_own_http_proxy_applies() {
    let tenant = SharedTenant::join();
    let forward_proxy = App::hop("own-proxy", "nginx").service(8888, 8888);
    tenant.deploy(&[forward_proxy, App::shell_of("proxied", "opinionated")]);
    // curl ignores the variable in capitals, so this call is direct, and nginx has no such page.
    tenant.await_output("proxied", &status_of("http://own-proxy:8080/absent"), "404");

    let fetch = "import urllib.request; urllib.request.urlopen('http://own-proxy:8080/absent')";
    let script = format!("python3 -c \"{fetch}\" 2>&1 | grep -o 'HTTP Error [0-9]*'");
    tenant.await_output("proxied", &script, "HTTP Error 407");
    tenant.assert_meshed("proxied", "own-proxy");
}

#[test]
fn an_images_own_preloaded_libraries_are_loaded() {
    let tenant = SharedTenant::join();
    tenant.deploy(&[App::shell_of("preloading", "opinionated"), App::hop("preloaded-for", "go")]);
    let script = "python3 -c \"print(open('/proc/self/maps').read())\"";
    for command in [tenant.run("preloading", script), tenant.exec("preloading", script)] {
        let maps = command.succeeds();
        assert!(maps.contains("libanl.so"), "LD_PRELOAD does not apply: {maps}");
        assert!(maps.contains("libBrokenLocale.so"), "/etc/ld.so.preload does not apply: {maps}");
    }
    let url = format!("http://{}:8080/", tenant.pod_ip("preloaded-for"));
    tenant.await_output("preloading", &get(&url), "go");
    tenant.assert_meshed("preloading", "preloaded-for");
}
