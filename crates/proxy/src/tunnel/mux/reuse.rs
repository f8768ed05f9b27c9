//! The notices about a session that carries several HTTP/1 connections of its caller, one after another.

use std::sync::Arc;

use super::{Mux, slot};
use crate::{
    metrics::ConnectionMetrics,
    tunnel::wire::{Notice, SessionId},
};

impl Mux {
    pub(in crate::tunnel) fn forbids_reuse(&mut self, id: SessionId) -> bool {
        slot(&mut self.slots, id).forbids_reuse
    }

    pub(in crate::tunnel) fn count_reuse_in(
        &mut self,
        id: SessionId,
        metrics: Arc<ConnectionMetrics>,
    ) {
        slot(&mut self.slots, id).metrics = Some(metrics);
    }

    pub(super) fn note_reuse(&mut self, id: SessionId, notice: Notice) {
        let Some(Some(slot)) = self.slots.get_mut(usize::from(id)) else { return };
        match (notice, &slot.metrics) {
            (Notice::NoReuse, _) => slot.forbids_reuse = true,
            (Notice::Reused, Some(metrics)) => metrics.count_reuse(),
            _ => {}
        }
    }
}
