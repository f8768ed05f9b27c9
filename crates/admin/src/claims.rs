//! The words for the states of Claims and their instances.

use borough_api::v1::{DocumentStatus, Instance, document_status, instance};

pub fn state(claim: &DocumentStatus) -> &'static str {
    match claim.state() {
        document_status::State::Ready => "ready",
        document_status::State::Rejected => "refused",
        _ => "pending",
    }
}

pub fn instance_state(instance: &Instance) -> &'static str {
    match instance.state() {
        instance::State::Ready => "ready",
        instance::State::Refused => "refused",
        instance::State::Deleting => "deleting",
        instance::State::Orphaned => "orphaned",
        instance::State::Pending | instance::State::Unspecified => "pending",
    }
}
