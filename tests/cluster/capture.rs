//! What works with no mesh works with it, and in the same way.

mod addresses;
mod dials;
mod egress;
mod enforcement;
mod images;
mod proxy_down;
mod requests;
mod users;

use serde_json::Value;

use crate::harness::{tenant::Tenant, wait::eventually};

/// A script that prints the body, or fails.
fn get(url: &str) -> String {
    format!("curl -gfsS -m 10 {url}")
}

/// A script that prints the status, which is 000 if there is no answer.
fn status_of(url: &str) -> String {
    format!("curl -gs -m 10 -o /dev/null -w '%{{http_code}}' {url} || true")
}

/// Runs `peer.py` in a shell's pod, until it gives an outcome.
#[track_caller]
fn peer(tenant: &Tenant, shell: &str, words: &str) -> Value {
    eventually(&format!("`peer.py {words}` ends well in {shell}"), || {
        let output = tenant.run(shell, &format!("python3 /apps/peer.py {words}")).attempt()?;
        Ok(serde_json::from_str(&output)?)
    })
}

/// Waits until the call is answered, and returns the addresses that the client and the server saw.
#[track_caller]
fn await_call(tenant: &Tenant, shell: &str, host: &str, port: impl ToString) -> Value {
    let words = format!("call {host} {}", port.to_string());
    eventually(&format!("{shell} reaches {host}"), || {
        let seen = peer(tenant, shell, &words);
        anyhow::ensure!(seen["error"].is_null(), "{seen}");
        Ok(seen)
    })
}
