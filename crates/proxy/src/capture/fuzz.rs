//! What a proxy reads in its pod.

use borough_takeover::lookups::{self, Resolved};
use hickory_proto::op::Message;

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

/// `bytes` are a name server's answer. Returns whether it gives a name an address.
pub fn dns_answer(bytes: &[u8]) -> bool {
    // The file of lookups has a parser too.
    lookups::parse(&String::from_utf8_lossy(bytes)).for_each(drop);
    let Ok(answer) = Message::from_vec(bytes) else { return false };
    let Resolved { names, addresses } = Resolved::of(&answer).unwrap_or_default();
    for name in &names {
        for &address in &addresses {
            // No name can add a line of its own to that file.
            let line = lookups::line(address, name);
            assert_eq!(Vec::from_iter(lookups::parse(&line)), [(address, name.clone())]);
        }
    }
    !names.is_empty() && !addresses.is_empty()
}
