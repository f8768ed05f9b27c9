//! The Egress documents that select the pod, in memory and in the file that the launcher reads.

use std::{fs, io, net::IpAddr, num::NonZeroU16, path::PathBuf};

use borough_api::v1::{CompiledEgress, CompiledEgressRule, PodEgress};
use borough_config::{
    Capability,
    document::{EgressRule, EgressSpec, PolicyMode},
    egress::EgressInForce,
};
use borough_takeover::egress::{EgressSnapshot, FILE};

use crate::files;

pub(super) struct Documents {
    folder: PathBuf,
    snapshot: EgressSnapshot,
    /// The plane's message that both the snapshot and the file were made from.
    applied: Option<PodEgress>,
}

impl Documents {
    pub(super) fn restore(folder: PathBuf, pod_ip: IpAddr) -> Self {
        let stored = EgressSnapshot::read(&folder);
        let documents = stored.map(|stored| stored.documents).unwrap_or_default();
        Self { folder, snapshot: EgressSnapshot { pod_ip, documents }, applied: None }
    }

    pub(super) fn in_force(&self) -> &[EgressInForce] {
        &self.snapshot.documents
    }

    /// Returns whether they may have changed. If the file cannot be written, the next view tries again.
    pub(super) fn update(&mut self, message: &PodEgress) -> bool {
        if self.applied.as_ref() == Some(message) {
            return false;
        }
        self.snapshot.documents = message.documents.iter().map(decode).collect();
        let stored = self.store();
        if let Err(error) = &stored {
            tracing::error!(%error, "cannot record the pod's Egress documents");
        }
        self.applied = stored.is_ok().then(|| message.clone());
        true
    }

    fn store(&self) -> io::Result<()> {
        let path = self.folder.join(FILE);
        if self.snapshot.documents.is_empty() {
            return match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            };
        }
        fs::create_dir_all(&self.folder)?;
        files::put(&path, &serde_json::to_vec(&self.snapshot)?)
    }
}

/// A rule that cannot be read in full is left out, and so allows nothing.
fn decode(compiled: &CompiledEgress) -> EgressInForce {
    let allow = Vec::from_iter(compiled.allow.iter().filter_map(decode_rule));
    if allow.len() < compiled.allow.len() {
        tracing::warn!(egress = compiled.name, "a rule needs a newer proxy, and allows nothing");
    }
    let mode = if compiled.is_audit { PolicyMode::Audit } else { PolicyMode::Enforce };
    EgressInForce {
        name: compiled.name.clone(),
        spec: EgressSpec { mode, allow, ..EgressSpec::default() },
        is_broken: compiled.is_broken,
    }
}

fn decode_rule(rule: &CompiledEgressRule) -> Option<EgressRule> {
    if rule.requires.iter().any(|name| Capability::named(name).is_none()) {
        return None;
    }
    let port = |&number: &u32| NonZeroU16::new(number.try_into().ok()?);
    Some(EgressRule {
        hosts: rule.hosts.iter().map(|host| host.parse().ok()).collect::<Option<_>>()?,
        networks: rule
            .networks
            .iter()
            .map(|network| network.parse().ok())
            .collect::<Option<_>>()?,
        ports: rule.ports.iter().map(port).collect::<Option<_>>()?,
    })
}
