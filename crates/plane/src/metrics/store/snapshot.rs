//! Packs the store into one Secret's worth of bytes, and unpacks it at the next start.
//!
//! Each member has a fair share of the room. One that needs more gives up detail, the least useful
//! first, and what it gives up is marked as lost.

use std::{
    io::{self, Read},
    sync::atomic::Ordering,
    time::Duration,
};

use borough_api::v1::{ShareResponse, StoredMetrics, share_response::Message};
use borough_config::Namespace;
use flate2::read::DeflateDecoder;
use prost::Message as _;

use super::{
    MetricsStore,
    handover::Handover,
    intake::Intake,
    packing::{Hosts, MAX_UNPACKED_BYTES, PLANS, Packer, Plan, pack},
};
use crate::directory::Directory;

const VERSION: u32 = 1;
/// Kubernetes refuses a Secret with more than 1 MiB of data. The rest is for the list of members.
const ROOM: usize = 960 << 10;
/// Stands in for the size of a member that other replicas hold.
const TYPICAL_POD_BYTES: usize = 8 << 10;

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

/// The replicas that hold the members which this one does not.
#[async_trait::async_trait]
pub(crate) trait OtherHolders: Sync {
    /// Has one of them call [`MetricsStore::pack_for_writer`].
    async fn pack(&self, member: &Namespace, room: usize, age: Duration) -> Option<Vec<u8>>;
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

    #[cfg(test)]
    pub(crate) async fn snapshot(&self) -> Vec<u8> {
        self.snapshot_within(ROOM).await
    }

    #[cfg(test)]
    pub(crate) async fn snapshot_within(&self, room: usize) -> Vec<u8> {
        self.pack_all(room, None).await
    }

    /// It lets the plane serve between one pod and the next. A member that no holder gives is stored as lost.
    pub(crate) async fn snapshot_with(&self, others: Option<&dyn OtherHolders>) -> Vec<u8> {
        self.pack_all(ROOM, others).await
    }

    /// One member's part of a snapshot that another replica began `age` ago. `None` if it is not held.
    pub(crate) async fn pack_for_writer(
        &self,
        namespace: &Namespace,
        room: usize,
        age: Duration,
    ) -> Option<Vec<u8>> {
        let handover = self.handover();
        if !self.holds(namespace) {
            return None;
        }
        if self.shards.get(namespace).is_none() {
            return Packer::new(usize::MAX, self.now()).finish();
        }
        let now = self.now().saturating_sub(age);
        self.pack_member(&handover, namespace, room.min(ROOM), now, false).await
    }

    /// By the first plan that fits.
    async fn pack_member(
        &self,
        handover: &Handover<'_>,
        namespace: &Namespace,
        share: usize,
        now: Duration,
        is_stopping: bool,
    ) -> Option<Vec<u8>> {
        let shard = self.shards.get(namespace)?;
        let has_hosts = shard.lock().usage.hosts.series > 0;
        // A plane that is stopping has no time for the plans that its last checkpoint found too large.
        let mut too_large = if is_stopping { shard.lock().plans_too_large } else { 0 };
        for (place, &(plan, hosts)) in PLANS.iter().enumerate().skip(too_large) {
            // With no hosts, such a plan is the same as the next.
            if hosts == Hosts::Named && !has_hosts {
                continue;
            }
            if let Some(packed) = pack(handover, namespace, plan, hosts, share, now).await {
                if !is_stopping {
                    shard.lock().plans_too_large = too_large;
                }
                return Some(packed);
            }
            too_large = place + 1;
        }
        None
    }

    async fn pack_all(&self, mut room: usize, others: Option<&dyn OtherHolders>) -> Vec<u8> {
        let handover = self.handover();
        let now = self.now();
        let is_complete = self.is_sealed.load(Ordering::SeqCst);
        let members = self.shards.all().into_iter().filter_map(|(namespace, shard)| {
            let member = shard.lock();
            let bytes = if member.is_held() {
                member.usage.bytes + member.usage.hosts.bytes
            } else {
                member.pods.len() * TYPICAL_POD_BYTES
            };
            member.uid.is_some().then_some((bytes, namespace))
        });
        let mut by_size = Vec::from_iter(members);
        // The small ones come first, and leave what they do not need to the others.
        by_size.sort();
        let mut members = Vec::new();
        for (index, (_, namespace)) in by_size.iter().enumerate() {
            let share = room / (by_size.len() - index);
            let mut packed = None;
            if self.holds(namespace) {
                packed = self.pack_member(&handover, namespace, share, now, is_complete).await;
            } else if let Some(others) = others {
                packed = others.pack(namespace, share, self.now() - now).await;
            }
            if packed.is_none() {
                packed = pack(&handover, namespace, Plan::Nothing, Hosts::Merged, share, now).await;
            }
            room = room.saturating_sub(packed.as_ref().map_or(0, Vec::len));
            members.extend(packed);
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
        self.hold_all();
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
