//! What `cargo xtask e2e` hands to the tests.

use std::{env, process, time::SystemTime};

pub const BOROUGH: &str = env!("CARGO_BIN_EXE_borough");

pub fn admin_kubeconfig() -> String {
    // Without the runner's own variable, KUBECONFIG is likely someone's everyday cluster.
    image();
    required("KUBECONFIG")
}

pub fn image() -> String {
    required("BOROUGH_E2E_IMAGE")
}

/// The same build, under another tag.
pub fn next_image() -> String {
    required("BOROUGH_E2E_NEXT_IMAGE")
}

/// The API server is down while this file exists.
pub fn api_outage_file() -> String {
    required("BOROUGH_E2E_API_OUTAGE")
}

pub fn soak_minutes() -> u64 {
    required("BOROUGH_SOAK_MINUTES").parse().unwrap()
}

pub fn busybox() -> String {
    required("BOROUGH_E2E_BUSYBOX")
}

pub fn runtimes() -> String {
    required("BOROUGH_E2E_RUNTIMES")
}

pub fn audit_log() -> String {
    required("BOROUGH_E2E_AUDIT_LOG")
}

pub fn in_repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// A name that no other test or run has, as runs may share a cluster.
pub fn unique(stem: &str) -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    format!("e2e-{stem}-{:x}-{:x}", process::id(), now.subsec_nanos())
}

fn required(name: &str) -> String {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.unwrap_or_else(|| panic!("{name} is not set; run these tests with `cargo xtask e2e`"))
}
