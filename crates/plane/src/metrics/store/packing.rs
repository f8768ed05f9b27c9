//! Packs one member's metrics for a snapshot, with as much detail as a plan keeps.

use std::{collections::HashMap, io::Write, sync::Arc, time::Duration};

use borough_api::v1::{ShareResponse, share_response::Message};
use borough_config::Namespace;
use flate2::{Compression, write::DeflateEncoder};
use prost::Message as _;

use super::handover::{Extent, Handover, Part, member_message};
use crate::metrics::{
    key::Key,
    losses::{Detail, Losses},
    observer::Observer,
    series::{self, ALWAYS, HOUR, MAX_WINDOW, Series},
};

/// The most that one member takes before it is compressed.
pub(super) const MAX_UNPACKED_BYTES: usize = 16 << 20;
const QUARTER_HOUR: Duration = Duration::from_secs(900);

/// What is kept of a member's series. Each is tried in turn, until one fits. The names of hosts never
/// cost the mesh's series any detail.
pub(super) const PLANS: [(Plan, Hosts); 9] = [
    (Plan::ByPod, Hosts::Named),
    (Plan::ByPod, Hosts::Merged),
    (Plan::ByWorkload { peers: MAX_WINDOW, totals: MAX_WINDOW }, Hosts::Named),
    (Plan::ByWorkload { peers: MAX_WINDOW, totals: MAX_WINDOW }, Hosts::Merged),
    (Plan::ByWorkload { peers: HOUR, totals: MAX_WINDOW }, Hosts::Merged),
    (Plan::ByWorkload { peers: Duration::ZERO, totals: MAX_WINDOW }, Hosts::Merged),
    (Plan::ByWorkload { peers: Duration::ZERO, totals: HOUR }, Hosts::Merged),
    (Plan::ByWorkload { peers: Duration::ZERO, totals: QUARTER_HOUR }, Hosts::Merged),
    (Plan::Nothing, Hosts::Merged),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hosts {
    Named,
    /// Each observer's calls outside the mesh are kept as one series.
    Merged,
}

#[derive(Clone, Copy)]
pub(super) enum Plan {
    ByPod,
    /// How far back the far ends and routes are kept, and how far back any counts.
    ByWorkload {
        peers: Duration,
        totals: Duration,
    },
    Nothing,
}

/// Compresses the messages of one member. Each method returns `None` once they no longer fit.
pub(super) struct Packer {
    encoder: DeflateEncoder<Vec<u8>>,
    share: usize,
    unpacked: usize,
    /// The time that ages count back from.
    now: Duration,
}

/// `None` if the member takes more than `share` under this plan.
pub(super) async fn pack(
    handover: &Handover<'_>,
    namespace: &Namespace,
    plan: Plan,
    hosts: Hosts,
    share: usize,
    now: Duration,
) -> Option<Vec<u8>> {
    let (uid, mut losses) = handover.member(namespace)?;
    let parts = handover.parts(namespace.clone(), move || now);
    let parts =
        parts.map(move |part| if hosts == Hosts::Merged { merge_hosts(part) } else { part });
    match plan {
        Plan::ByPod => {
            let mut packer = Packer::new(share, now);
            packer.add(String::new(), member_message(namespace, uid, &losses, now))?;
            packer.add_parts(parts).await
        }
        Plan::ByWorkload { peers, totals } => {
            let parts = by_workload(parts, peers, totals, &mut losses, now).await?;
            let mut packer = Packer::new(share, now);
            packer.add(String::new(), member_message(namespace, uid, &losses, now))?;
            packer.add_parts(parts.into_iter()).await
        }
        Plan::Nothing => {
            losses.note(Detail::Totals, now);
            // This one message is always stored, or the member's metrics would pass for whole.
            let mut packer = Packer::new(usize::MAX, now);
            packer.add(String::new(), member_message(namespace, uid, &losses, now))?;
            packer.finish()
        }
    }
}

fn merge_hosts(mut part: Part) -> Part {
    let mut merged = None;
    for (key, series) in part.series.extract_if(.., |(key, _)| key.is_outside()) {
        let (_, sum) = merged.get_or_insert_with(|| (key.without_peer(), Series::default()));
        sum.absorb(&series, ALWAYS);
    }
    part.series.extend(merged);
    part
}

/// Merges all series under their workloads. Each pod keeps its record, with its sequence number.
/// `None` as soon as there is far too much.
async fn by_workload(
    parts: impl Iterator<Item = Part>,
    peers: Duration,
    totals: Duration,
    losses: &mut Losses,
    now: Duration,
) -> Option<Vec<Part>> {
    let totals_from = series::window_start(totals, now);
    let peers_from = if peers.is_zero() { Duration::MAX } else { series::window_start(peers, now) };
    losses.note(Detail::Pods, now);
    let mut kept = Vec::new();
    let mut merged = HashMap::<Observer, HashMap<Key, Series>>::new();
    let mut bytes = 0;
    for mut part in parts {
        let all = std::mem::take(&mut part.series);
        if let Some(observer) = &part.observer {
            let set = merged.entry(observer.without_pod()).or_default();
            for (key, series) in all {
                if series.starts_before(totals_from) {
                    losses.note(Detail::Totals, totals_from);
                }
                if series.starts_before(peers_from) {
                    losses.note(Detail::Peers, peers_from.min(now));
                }
                let coarse = (key.without_peer(), totals_from..peers_from);
                let fine = (Key { peer: key.peer.without_pod(), ..key }, peers_from..Duration::MAX);
                for (key, span) in [coarse, fine].into_iter().filter(|(_, span)| !span.is_empty()) {
                    let key_bytes = key.bytes();
                    let sum = set.entry(key).or_insert_with(|| {
                        bytes += key_bytes;
                        Series::default()
                    });
                    let before = sum.bytes();
                    sum.absorb(&series, span);
                    bytes += sum.bytes() - before;
                }
            }
        }
        if bytes > MAX_UNPACKED_BYTES {
            return None;
        }
        if part.pod.is_some() {
            kept.push(part);
        }
        tokio::task::yield_now().await;
    }
    kept.extend(merged.into_iter().map(|(observer, set)| Part {
        pod: None,
        observer: Some(Arc::new(observer)),
        series: set.into_iter().filter(|(_, series)| !series.is_empty()).collect(),
    }));
    Some(kept)
}

impl Packer {
    pub(super) fn new(share: usize, now: Duration) -> Self {
        Self {
            encoder: DeflateEncoder::new(Vec::new(), Compression::default()),
            share,
            unpacked: 0,
            now,
        }
    }

    async fn add_parts(mut self, parts: impl Iterator<Item = Part>) -> Option<Vec<u8>> {
        let now = self.now;
        for part in parts {
            for (pod_uid, message) in part.into_messages(Extent::Everything, move || now) {
                self.add(pod_uid, message)?;
            }
            tokio::task::yield_now().await;
        }
        self.finish()
    }

    fn add(&mut self, pod_uid: String, message: Message) -> Option<()> {
        let bytes =
            ShareResponse { pod_uid, message: Some(message) }.encode_length_delimited_to_vec();
        self.unpacked += bytes.len();
        self.encoder.write_all(&bytes).ok()?;
        (self.unpacked <= MAX_UNPACKED_BYTES && self.encoder.get_ref().len() <= self.share)
            .then_some(())
    }

    pub(super) fn finish(self) -> Option<Vec<u8>> {
        self.encoder.finish().ok().filter(|packed| packed.len() <= self.share)
    }
}
