//! The Egress documents that select the pod. They are kept in a file, so that they hold while the proxy
//! is away, and in a proxy that has restarted.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
};

use borough_config::{
    HostName,
    document::{EgressSpec, PolicyMode},
    egress::{self, EgressDecision, EgressInForce, OutsideCall},
};
use hickory_proto::op::{Message, ResponseCode};
use serde::{Deserialize, Serialize};

use crate::{
    lookups::{self, Resolved},
    marks,
    snapshot::MeshSnapshot,
};

/// It exists only while an Egress selects the pod.
pub const FILE: &str = "egress.json";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EgressSnapshot {
    pub pod_ip: IpAddr,
    pub documents: Vec<EgressInForce>,
}

impl EgressSnapshot {
    /// `None` if no Egress selects the pod. A file that cannot be read allows nothing.
    pub fn read(folder: &Path) -> Option<Self> {
        let stored = match fs::read(folder.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            bytes => bytes.ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()),
        };
        Some(stored.unwrap_or_else(Self::unreadable))
    }

    /// Decides as the proxy would, by the files that it has left in `folder`.
    pub fn refuses(&self, address: SocketAddr, mesh: &MeshSnapshot, folder: &Path) -> bool {
        let ip = address.ip();
        let is_exempt = stays_in_pod(ip, self.pod_ip)
            || mesh.is_of_member(ip)
            || mesh.nameservers.contains(&address);
        if is_exempt || !self.is_enforcing() {
            return false;
        }
        let names = lookups::names_of(ip, folder);
        let call = OutsideCall { address, names: &names };
        matches!(egress::decide(&self.documents, &call), EgressDecision::Refused(_))
    }

    /// For an answer that the proxy does not see, and so cannot record. The app could keep a new address
    /// of a listed name for ever, and every dial of it would be refused. So the answer keeps only the
    /// addresses that are recorded, and fails if there is none. Returns whether it has changed.
    pub fn keep_recorded(&self, answer: &mut Message, folder: &Path) -> bool {
        let Some(Resolved { names, .. }) = Resolved::of(answer) else { return false };
        if !self.is_enforcing() || !names.iter().any(|name| self.lists(name)) {
            return false;
        }
        let recorded = lookups::read(folder);
        let counts = |address: IpAddr| {
            recorded.iter().any(|(at, name)| *at == address.to_canonical() && self.lists(name))
        };
        let before = answer.answers.len();
        answer.answers.retain(|record| record.data.ip_addr().is_none_or(counts));
        let has_changed = answer.answers.len() < before;
        if has_changed && answer.answers.iter().all(|record| record.data.ip_addr().is_none()) {
            answer.answers.clear();
            answer.metadata.response_code = ResponseCode::ServFail;
        }
        has_changed
    }

    fn is_enforcing(&self) -> bool {
        self.documents.iter().any(EgressInForce::is_enforcing)
    }

    fn lists(&self, name: &HostName) -> bool {
        let rules = self.documents.iter().flat_map(|egress| &egress.spec.allow);
        rules.flat_map(|rule| &rule.hosts).any(|pattern| pattern.matches(name))
    }

    fn unreadable() -> Self {
        let spec = EgressSpec { mode: PolicyMode::Enforce, ..EgressSpec::default() };
        let broken = EgressInForce { name: String::new(), spec, is_broken: true };
        Self { pod_ip: Ipv4Addr::UNSPECIFIED.into(), documents: vec![broken] }
    }
}

/// Whether a dial of `ip` ends in the pod or at a stand-in. In the demo's sandbox the pods themselves
/// have loopback addresses, and most of that range stands for the network.
pub fn stays_in_pod(ip: IpAddr, pod_ip: IpAddr) -> bool {
    let is_loopback = match ip {
        IpAddr::V4(ip) if pod_ip.is_loopback() => matches!(ip.octets(), [127, 0, ..]),
        ip => ip.is_loopback(),
    };
    is_loopback || ip == pod_ip || ip.is_unspecified() || marks::is_stand_in(ip)
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::lookups::tests::answer;

    /// In which the pod may call `listed.test` at 443, and has looked that name and another up.
    fn folder(mode: &str) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let allow = serde_json::json!([{"hosts": ["listed.test"], "ports": [443]}]);
        let spec = serde_json::json!({"selector": {}, "mode": mode, "allow": allow});
        let spec = serde_json::from_value(spec).unwrap();
        let documents = vec![EgressInForce { name: "web".into(), spec, is_broken: false }];
        let snapshot = EgressSnapshot { pod_ip: [10, 244, 0, 5].into(), documents };
        fs::write(folder.path().join(FILE), serde_json::to_vec(&snapshot).unwrap()).unwrap();
        let lookups = "192.0.2.1 listed.test\n192.0.2.2 other.test\n";
        fs::write(folder.path().join(lookups::FILE), lookups).unwrap();
        folder
    }

    fn refuses(folder: &TempDir, address: &str) -> bool {
        let mesh = MeshSnapshot {
            unmeshed: [[10, 96, 0, 8].into(), [192, 0, 2, 9].into()].into(),
            foreign: [[192, 0, 2, 9].into()].into(),
            nameservers: vec![([10, 96, 0, 10], 53).into()],
            ..MeshSnapshot::default()
        };
        let egress = EgressSnapshot::read(folder.path()).unwrap();
        egress.refuses(address.parse().unwrap(), &mesh, folder.path())
    }

    #[test]
    fn the_files_refuse_what_the_proxy_would() {
        let folder = folder("enforce");
        for allowed in ["192.0.2.1:443", "10.96.0.8:1", "10.96.0.10:53", "127.5.0.1:1"] {
            assert!(!refuses(&folder, allowed), "{allowed}");
        }
        for refused in
            ["192.0.2.1:80", "192.0.2.11:443", "192.0.2.2:443", "192.0.2.9:443", "10.96.0.10:9153"]
        {
            assert!(refuses(&folder, refused), "{refused}");
        }
    }

    #[test]
    fn an_egress_in_audit_refuses_nothing() {
        assert!(!refuses(&folder("audit"), "192.0.2.2:443"));
    }

    #[test]
    fn a_garbled_file_allows_nothing() {
        let folder = folder("audit");
        fs::write(folder.path().join(FILE), "{").unwrap();
        assert!(refuses(&folder, "192.0.2.1:443"));
    }

    #[test]
    fn with_no_proxy_a_listed_name_resolves_only_to_addresses_that_count() {
        let folder = folder("enforce");
        let egress = EgressSnapshot::read(folder.path()).unwrap();
        let kept = |name: &str, addresses: &[&str]| {
            let records = Vec::from_iter(addresses.iter().map(|address| (name, *address)));
            let mut answer = answer(name, &records);
            egress.keep_recorded(&mut answer, folder.path());
            (answer.metadata.response_code, answer.answers.len())
        };
        assert_eq!(kept("listed.test.", &["192.0.2.1", "192.0.2.3"]), (ResponseCode::NoError, 1));
        assert_eq!(kept("listed.test.", &["192.0.2.3"]), (ResponseCode::ServFail, 0));
        assert_eq!(kept("listed.test.", &[]), (ResponseCode::NoError, 0));
        assert_eq!(kept("other.test.", &["192.0.2.3"]), (ResponseCode::NoError, 1));
    }
}
