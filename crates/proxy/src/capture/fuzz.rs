//! What a proxy reads in its pod.

use super::{
    names::{Meshed, Zones},
    resolv::{Resolv, redirected},
};

/// `text` is a `resolv.conf`, and after its last tab a name that the app looks up. Returns whether the
/// file can be used.
pub fn pod_files(text: &str) -> bool {
    crate::authz::fuzz_kubelet(text);
    let Ok(resolv) = Resolv::parse(text) else { return false };
    let proxy = [127, 0, 0, 53].into();
    assert_eq!(
        Resolv::parse(&redirected(text, proxy)).map(|resolv| resolv.nameservers),
        Ok(vec![proxy])
    );
    let Ok(zones) = Zones::of(&resolv) else { return false };
    for name in zones.candidates(text.rsplit('\t').next().unwrap_or_default()) {
        assert!(!name.line().contains(['\r', '\n']) && Meshed::of_line(&name.line()) == name);
    }
    true
}
