//! Packs the store into one Secret's worth of bytes, and unpacks it at the next start.
//!
//! Each member has a fair share of the room. One that needs more gives up detail, the least useful
//! first, and what it gives up is marked as lost.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use borough_api::v1::{ShareResponse, StoredMetrics, share_response::Message};
use borough_config::Namespace;
use flate2::{Compression, read::DeflateDecoder, write::DeflateEncoder};
use prost::Message as _;

use super::{
    MetricsStore,
    handover::{Extent, Handover, Part, member_message},
    intake::Intake,
};
use crate::{
    directory::Directory,
    metrics::{
        key::Key,
        losses::{Detail, Losses},
        observer::Observer,
        series::{self, ALWAYS, HOUR, MAX_WINDOW, Series},
    },
};

const VERSION: u32 = 1;
/// Kubernetes refuses a Secret with more than 1 MiB of data. The rest is for the list of members.
const ROOM: usize = 960 << 10;
/// The most that one member takes before it is compressed.
const MAX_UNPACKED_BYTES: usize = 16 << 20;
const QUARTER_HOUR: Duration = Duration::from_secs(900);

/// What is kept of a member's series. Each is tried in turn, until one fits. The names of hosts never
/// cost the mesh's series any detail.
const PLANS: [(Plan, Hosts); 9] = [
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
enum Hosts {
    Named,
    /// Each observer's calls outside the mesh are kept as one series.
    Merged,
}

#[derive(Clone, Copy)]
enum Plan {
    ByPod,
    /// How far back the far ends and routes are kept, and how far back any counts.
    ByWorkload {
        peers: Duration,
        totals: Duration,
    },
    Nothing,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum SnapshotError {
    #[error("they have version {0}, and this release knows only {VERSION}")]
    Newer(u32),
    #[error("they are damaged: {0}")]
    Damaged(String),
}

/// The part of [`StoredMetrics`] that every release can read.
#[derive(prost::Message)]
struct Versioned {
    #[prost(uint32, tag = 1)]
    version: u32,
}

/// Compresses the messages of one member. Each method returns `None` once they no longer fit.
struct Packer {
    encoder: DeflateEncoder<Vec<u8>>,
    share: usize,
    unpacked: usize,
    /// The time that ages count back from.
    now: Duration,
}

/// Fails only for what a later release has stored.
pub(crate) fn check_version(stored: &[u8]) -> Result<(), SnapshotError> {
    match Versioned::decode(stored) {
        Ok(Versioned { version }) if version > VERSION => Err(SnapshotError::Newer(version)),
        _ => Ok(()),
    }
}

/// Whether the plane that stored this went on counting afterwards.
pub(crate) fn is_checkpoint(stored: &[u8]) -> bool {
    StoredMetrics::decode(stored).is_ok_and(|stored| !stored.is_complete)
}

impl MetricsStore {
    /// Takes no report from now on, so that the next snapshot has all that were acknowledged.
    pub(crate) fn seal(&self) {
        self.is_sealed.store(true, Ordering::SeqCst);
    }

    /// It lets the plane serve between one pod and the next.
    pub(crate) async fn snapshot(&self) -> Vec<u8> {
        self.snapshot_within(ROOM).await
    }

    pub(crate) async fn snapshot_within(&self, mut room: usize) -> Vec<u8> {
        let handover = self.handover();
        let now = self.now();
        let is_complete = self.is_sealed.load(Ordering::SeqCst);
        let members = self.shards.all().into_iter().filter_map(|(namespace, shard)| {
            let member = shard.lock();
            member.uid.is_some().then(|| (member.usage, namespace))
        });
        let mut by_size = Vec::from_iter(members);
        // The small ones come first, and leave what they do not need to the others.
        by_size
            .sort_by_key(|(usage, namespace)| (usage.bytes + usage.hosts.bytes, namespace.clone()));
        let mut members = Vec::new();
        for (index, (usage, namespace)) in by_size.iter().enumerate() {
            let share = room / (by_size.len() - index);
            // A plane that is stopping has no time for the plans that its last checkpoint found too large.
            let shard = self.shards.get(namespace).unwrap_or_default();
            let mut too_large = if is_complete { shard.lock().plans_too_large } else { 0 };
            for (place, &(plan, hosts)) in PLANS.iter().enumerate().skip(too_large) {
                // With no hosts, such a plan is the same as the next.
                if hosts == Hosts::Named && usage.hosts.series == 0 {
                    continue;
                }
                if let Some(packed) = pack(&handover, namespace, plan, hosts, share, now).await {
                    room = room.saturating_sub(packed.len());
                    members.push(packed);
                    break;
                }
                too_large = place + 1;
            }
            if !is_complete {
                shard.lock().plans_too_large = too_large.min(PLANS.len() - 1);
            }
        }
        let saved_at = (self.wall_origin + (now - self.origin)).as_millis() as u64;
        let coverage = Some(self.coverage(now));
        StoredMetrics { version: VERSION, saved_at, is_complete, coverage, members }.encode_to_vec()
    }

    /// Whatever cannot be taken, and whatever followed a snapshot that is not complete, is marked as lost.
    pub(crate) fn restore(
        &self,
        stored: &[u8],
        directory: &Directory,
    ) -> Result<(), SnapshotError> {
        let unpacked = self.unpack(stored, directory);
        if matches!(unpacked, Ok(true)) {
            self.has_complete_snapshot.store(true, Ordering::SeqCst);
        } else {
            self.note_loss();
        }
        unpacked.map(drop)
    }

    /// Marks every member's metrics as partial, up to now.
    pub(crate) fn note_loss(&self) {
        self.state.lock().lost_until = Some(self.now());
    }

    /// Returns whether the snapshot is complete.
    fn unpack(&self, stored: &[u8], directory: &Directory) -> Result<bool, SnapshotError> {
        check_version(stored)?;
        let stored = StoredMetrics::decode(stored).map_err(damaged)?;
        let coverage = stored.coverage.ok_or_else(|| damaged("they do not say what they cover"))?;
        let saved_at = self.origin.saturating_add(Duration::from_millis(stored.saved_at));
        let saved_at = saved_at.saturating_sub(self.wall_origin);
        // The last node's clock may have been ahead of this one's.
        let mut intake = Intake::of_snapshot(self, saved_at.min(self.now()));
        for packed in &stored.members {
            let unpacked = inflate(packed).map_err(damaged)?;
            let mut rest = &unpacked[..];
            while !rest.is_empty() {
                let next = ShareResponse::decode_length_delimited(&mut rest).map_err(damaged)?;
                if let Some(message) = next.message {
                    intake.take(next.pod_uid.parse().ok(), message, false, directory);
                }
            }
        }
        intake.take(None, Message::Synced(coverage), false, directory);
        Ok(stored.is_complete)
    }
}

/// `None` if the member takes more than `share` under this plan.
async fn pack(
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
    fn new(share: usize, now: Duration) -> Self {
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

    fn finish(self) -> Option<Vec<u8>> {
        self.encoder.finish().ok().filter(|packed| packed.len() <= self.share)
    }
}

fn inflate(packed: &[u8]) -> io::Result<Vec<u8>> {
    let mut unpacked = Vec::new();
    DeflateDecoder::new(packed).take(MAX_UNPACKED_BYTES as u64 + 1).read_to_end(&mut unpacked)?;
    if unpacked.len() > MAX_UNPACKED_BYTES {
        return Err(io::Error::other("a member's part is too large"));
    }
    Ok(unpacked)
}

fn damaged(cause: impl ToString) -> SnapshotError {
    SnapshotError::Damaged(cause.to_string())
}
