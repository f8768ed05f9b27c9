//! The one pipeline through which every kind of document goes.
//!
//! [`Documents::admit`] picks a kind's ConfigMaps, parses them, the oldest first, and asks that
//! kind's [`Rules`] whether each counts. A rejected document keeps its last valid version for as
//! long as its ConfigMap lives, and a [`LastValidStore`] keeps those versions through a restart.
//!
//! To add a kind, implement [`Rules`] for it. If a broken edit must not take it out of force, also
//! put its records in the [`Contents`] of a store.

pub(crate) mod controller;
#[cfg(test)]
pub(crate) mod fixtures;
mod member_storage;
mod pipeline;
mod record;
mod source;
mod store;
mod watch;

pub(crate) use self::{
    member_storage::MemberStorage,
    pipeline::{AdmissionResult, Documents, Rejection, Rules},
    record::{Record, Records, Spec, adopt_records, merge_records},
    source::Source,
    store::{Contents, LastValidStore, Storage, decode},
    watch::DocumentWatch,
};
