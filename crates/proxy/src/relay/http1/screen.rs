//! Holds a conversation to its guard: each request, and the whole of it once it is no longer HTTP.

use borough_config::policy::{Refusal, Traffic};
use http::StatusCode;

use super::{Admit, Body, Conversation, Meter, Speech, Turn, head::Request};

/// As long as `Upgrade`, so that nothing moves.
const NO_UPGRADE: &[u8] = b"X-Unset";

#[derive(Default)]
pub(super) struct Screen {
    /// Of the last request, on a guarded connection.
    method: String,
    target: String,
    /// A WebSocket stays under the route that opened it.
    is_websocket: bool,
    has_judged_bytes: bool,
    noted: Option<Refusal>,
}

impl Screen {
    pub(super) fn note_request(&mut self, request: &Request<'_>, meter: &Meter) {
        if meter.guard.is_some() {
            request.method.clone_into(&mut self.method);
            request.target.clone_into(&mut self.target);
            self.is_websocket = request.asks_for_websocket();
        }
    }

    pub(super) fn note_other_protocol(&mut self) {
        self.is_websocket = false;
    }

    pub(super) fn note_redirect(&self, location: &str, meter: &Meter) {
        meter.guard.iter().for_each(|guard| guard.note_redirect(self.request(), location));
    }

    /// Where those headers are in `head`. After an upgrade to HTTP/2 no route could be seen, and
    /// refusing it would shut out Java's client, which always asks.
    pub(super) fn upgrades_to_undo(
        request: &Request<'_>,
        head: &[u8],
        meter: &Meter,
    ) -> Vec<usize> {
        request
            .other_upgrades()
            .filter(|_| meter.is_strict())
            .map(|name| name.as_ptr().addr() - head.as_ptr().addr())
            .collect()
    }

    fn request(&self) -> Traffic<'_> {
        Traffic::Request { method: &self.method, target: &self.target }
    }
}

pub(super) fn undo_upgrade(from_name: &mut [u8]) {
    from_name[..NO_UPGRADE.len()].copy_from_slice(NO_UPGRADE);
}

impl Conversation<'_> {
    /// Ends what is under way, if the Policies as they are now refuse it.
    pub(in crate::relay) fn review(&mut self) {
        let Screen { method, target, is_websocket, noted, .. } = &mut self.screen;
        let request = Traffic::Request { method, target };
        let is_refused = match (&self.speech, &mut self.call) {
            (_, Some(call)) => self.meter.refuses(request, &mut call.attempt.exchange.refusal),
            (Speech::Http, None) => {
                self.upload != Body::Ended && self.meter.refuses_connection(request, noted)
            }
            (Speech::Other, None) => self
                .meter
                .refuses_connection(if *is_websocket { request } else { Traffic::Any }, noted),
            (Speech::Unknown(_), None) => false,
        };
        match self.call {
            _ if !is_refused => {}
            Some(_) => drop(self.refuse(StatusCode::FORBIDDEN)),
            None => self.turn = Some(Turn::Abort),
        }
    }

    /// Judges bytes that are not HTTP, before the first of them go on.
    pub(super) fn screen_bytes(&mut self, admit: Admit, are_clients: bool) -> Admit {
        if !matches!((&admit, &self.speech), (Admit::Pass(_), Speech::Other))
            || self.screen.has_judged_bytes
        {
            return admit;
        }
        // A TCP probe of a server that speaks first is no call.
        if !are_clients && self.meter.guard.as_ref().is_some_and(|guard| guard.is_kubelet()) {
            return if self.meter.is_strict() { self.abort() } else { admit };
        }
        self.screen.has_judged_bytes = true;
        self.review();
        if self.turn.is_some() { Admit::Wait } else { admit }
    }

    fn abort(&mut self) -> Admit {
        self.turn = Some(Turn::Abort);
        Admit::Wait
    }
}
