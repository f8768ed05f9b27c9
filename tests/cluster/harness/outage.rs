//! Kills the API server, which disturbs every other test.

use std::{fs, thread, time::Duration};

use anyhow::ensure;

use super::{environment, user::operator, wait::eventually};

/// The API server is down until this is dropped.
struct Outage;

impl Drop for Outage {
    fn drop(&mut self) {
        let _ = fs::remove_file(environment::api_outage_file());
    }
}

/// Returns once it is back.
pub fn without_api_server(length: Duration) {
    let outage = Outage;
    fs::write(environment::api_outage_file(), "").unwrap();
    let probe = || operator("get --raw /readyz --request-timeout 2s").attempt();
    eventually("the API server is down", || {
        ensure!(probe().is_err());
        Ok(())
    });
    thread::sleep(length);
    assert!(probe().is_err());
    drop(outage);
    eventually("the API server is back", probe);
}
