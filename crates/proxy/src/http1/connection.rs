//! What an HTTP/1 connection keeps from one request to the next, and its choice of upstream for each.

use std::{io, pin::Pin, sync::Arc};

use tokio::time::{Instant, Sleep, sleep};

use crate::{
    balance::{Attempts, Host, Rank},
    io::{IDLE_LIMIT, Pipe, Stream},
    pipeline::{Failure, Handler, LocalReply},
    upstream::{Dialer, Meters, Upstream},
};

pub(crate) struct Connection<'a> {
    pub(super) client: &'a mut dyn Stream,
    pub(super) handler: &'a Handler,
    /// The upstream of the current request, or else of the last.
    pub(super) upstream: Option<Upstream>,
    /// Leads to the backend of that upstream. `None` on the way in.
    dialer: Option<Arc<Dialer>>,
    pub(super) to_server: Pipe,
    pub(super) to_client: Pipe,
    /// False until the first whole head has come. Until then it may be any protocol.
    pub(super) is_http: bool,
    /// Set once the server has agreed to another protocol, after the whole of the request for it.
    pub(super) has_switched: bool,
    /// Set once the client and its upstream belong together: after authentication that is bound to the
    /// connection, or after either side has said that it will close. The upstream then never goes to
    /// the pool, and the client's connection ends with it.
    pub(super) is_pinned: bool,
    /// Set once the client has been told that the connection ends. No route leads it elsewhere then.
    pub(super) is_closing: bool,
    /// Whether the present request, or else the last, could be sent twice. Only such a one goes on a
    /// connection that an earlier client has left, as its server may close that at any moment.
    pub(super) is_repeatable: bool,
    /// When the proxy answered the last request itself, if it did.
    pub(super) local_reply_at: Option<Instant>,
    pub(super) alarm: Pin<Box<Sleep>>,
}

/// What becomes of a connection that takes no more requests.
pub(super) enum Next {
    Close,
    /// The client has closed between two requests, or has asked to and has its response. The server has
    /// heard of neither.
    ClientDone,
    /// The server has closed, and has seen nothing of any request that the client has sent since its
    /// last response.
    CloseUnprocessed,
    Reset(io::ErrorKind),
    /// The client's head is refused before it becomes a request.
    Refuse(LocalReply),
    /// The proxy's own reply is the last that the client is sent.
    Reply(Vec<u8>),
    Opaque {
        websocket: Option<Box<str>>,
    },
}

impl<'a> Connection<'a> {
    /// `from_client` and `from_server` have been read already.
    pub(crate) fn new(
        client: &'a mut dyn Stream,
        handler: &'a Handler,
        upstream: Option<Upstream>,
        mut from_client: Vec<u8>,
        mut from_server: Vec<u8>,
    ) -> Box<Self> {
        from_client.shrink_to_fit();
        from_server.shrink_to_fit();
        Box::new(Self {
            client,
            handler,
            upstream,
            dialer: handler.router.as_ref().map(|router| router.own.clone()),
            to_server: Pipe::new(from_client).charged_to(&handler.account),
            to_client: Pipe::new(from_server).charged_to(&handler.account),
            is_http: false,
            has_switched: false,
            is_pinned: false,
            is_closing: false,
            is_repeatable: false,
            local_reply_at: None,
            alarm: Box::pin(sleep(IDLE_LIMIT)),
        })
    }

    /// Whether the next request may go on another upstream than the present one.
    pub(super) fn can_change_upstream(&self) -> bool {
        self.dialer.is_some() && !self.is_pinned
    }

    pub(super) fn pinned_to(&self) -> Option<&Dialer> {
        self.dialer.as_deref().filter(|_| self.is_pinned)
    }

    /// Whether the client would send a request again if it were told that the server never got it.
    pub(super) fn client_resends(&self) -> bool {
        self.handler.client_resends && !self.is_pinned
    }

    /// Closes the upstream in good order, and readies the pipes for another.
    pub(super) fn drop_upstream(&mut self) {
        if let Some(upstream) = self.take_upstream() {
            upstream.close_in_background();
        }
    }

    /// Between two requests, closes an upstream whose gateway is stopping. The client notices nothing.
    pub(super) fn leave_draining_upstream(&mut self) {
        let is_spent =
            |upstream: &Upstream| upstream.is_draining() && upstream.idle_since.is_some();
        if self.upstream.as_ref().is_some_and(is_spent) && self.can_change_upstream() {
            self.drop_upstream();
        }
    }

    /// Makes `upstream` the one for the next attempt.
    pub(super) async fn check_out(
        &mut self,
        dialer: Option<&Arc<Dialer>>,
        attempts: &Attempts,
    ) -> Result<Meters, Failure> {
        let has_leftovers = !self.to_client.held().is_empty();
        if has_leftovers || self.upstream.as_ref().is_some_and(Upstream::has_just_closed) {
            self.drop_upstream();
        }
        if let Some(dialer) = dialer.filter(|_| !self.is_closing) {
            self.turn_to(dialer);
            if !self.is_pinned && !self.keeps_upstream(attempts) {
                self.choose_upstream(dialer, attempts).await?;
            }
        }
        let upstream = self.upstream.as_ref().ok_or(Failure::Unprocessed)?;
        Ok(upstream.meters.clone())
    }

    /// Whether the upstream is to the pod's own app, which is about to close it for being idle.
    pub(super) fn is_about_to_close(&self) -> bool {
        let idle_since = self.upstream.as_ref().and_then(|upstream| upstream.idle_since);
        let port = self.handler.app_port.as_ref().zip(idle_since);
        port.is_some_and(|(port, idle_since)| port.is_about_to_close(idle_since))
    }

    /// Leaves the upstream, to the pool if another client may use it.
    pub(super) fn release_upstream(&mut self) {
        let has_leftovers = !self.to_client.held().is_empty();
        match self.dialer.clone() {
            Some(dialer) if !self.is_pinned && !has_leftovers => self.give_back_upstream(&dialer),
            _ => self.drop_upstream(),
        }
    }

    /// Offers the upstream to the app's next connection, and returns whether it is kept for that.
    pub(super) fn keep_upstream(&mut self) -> bool {
        let is_clean = self.is_repeatable && !self.is_pinned && self.to_client.held().is_empty();
        let is_wanted =
            |upstream: &mut Upstream| upstream.idle_since.is_some() && upstream.is_worth_keeping();
        let Some(dialer) = self.dialer.as_ref().filter(|_| is_clean) else { return false };
        let Some(upstream) = self.upstream.take_if(is_wanted) else { return false };
        self.upstream = dialer.pool().keep(upstream);
        self.upstream.is_none()
    }

    /// Leaves the present upstream if it is another backend's.
    fn turn_to(&mut self, dialer: &Arc<Dialer>) {
        if self.dialer.as_ref().is_some_and(|present| !Arc::ptr_eq(present, dialer)) {
            self.release_upstream();
            self.dialer = Some(dialer.clone());
            self.is_pinned = false;
        }
    }

    /// Whether the request stays on the present upstream with no choice of endpoint. A connection that
    /// was just dialled has had its endpoint chosen by that dial.
    fn keeps_upstream(&self, attempts: &Attempts) -> bool {
        self.upstream.as_ref().is_some_and(|upstream| {
            let host = upstream.meters.host.as_ref();
            let is_sticky = !attempts.is_balanced() && host.is_none_or(|host| !host.is_spare());
            (upstream.idle_since.is_none() || is_sticky)
                && host.is_none_or(|host| host.is_healthy())
        })
    }

    async fn choose_upstream(
        &mut self,
        dialer: &Dialer,
        attempts: &Attempts,
    ) -> Result<(), Failure> {
        let mut search = dialer.search();
        loop {
            let rank =
                |host: &Arc<Host>| Rank { was_tried: attempts.has_tried(host), ..Rank::default() };
            let Some(host) = search.next(rank) else {
                // With no mesh, an open connection goes on working after its pod has left the Service.
                // That does not hold for a fallback's pod, where the calls may no longer be allowed to go.
                if !self.has_lost_fallback()
                    && self.upstream.as_mut().is_some_and(Upstream::is_reusable)
                {
                    return Ok(());
                }
                if search.await_new_endpoints().await {
                    continue;
                }
                break;
            };
            if self.is_connected_to(&host) {
                return Ok(());
            }
            // The pool's other connections may be just as near their servers' idle timeouts.
            let pooled =
                (!attempts.has_resent()).then(|| self.take_pooled(dialer, &host)).flatten();
            let upstream = match pooled {
                Some(upstream) => Ok(upstream),
                // Boxed, so that a request does not carry the size of a handshake.
                None => Box::pin(dialer.dial(host.clone(), attempts.next_deadline())).await,
            };
            match upstream {
                Ok(mut upstream) => {
                    upstream.charge_to(&self.handler.account);
                    self.give_back_upstream(dialer);
                    self.upstream = Some(upstream);
                    return Ok(());
                }
                Err(error) => search.note_failure(host, error),
            }
        }
        Err(Failure::Local(LocalReply::of_failed_dial(&search.give_up())))
    }

    fn take_pooled(&self, dialer: &Dialer, host: &Arc<Host>) -> Option<Upstream> {
        let pool = dialer.pool();
        let may_inherit = self.is_repeatable && self.upstream.is_none();
        may_inherit.then(|| pool.take_kept(host)).flatten().or_else(|| pool.take(host))
    }

    fn has_lost_fallback(&self) -> bool {
        let host = self.upstream.as_ref().and_then(|upstream| upstream.meters.host.as_ref());
        host.is_some_and(|host| host.fallback.is_some() && host.is_gone())
    }

    fn is_connected_to(&self, host: &Arc<Host>) -> bool {
        let connected = self.upstream.as_ref().and_then(|upstream| upstream.meters.host.as_ref());
        connected.is_some_and(|connected| Arc::ptr_eq(connected, host))
    }

    /// An upstream that has served no request may hold the first bytes of this one, so it is closed.
    fn give_back_upstream(&mut self, dialer: &Dialer) {
        match self.take_upstream() {
            Some(upstream) if upstream.idle_since.is_some() => dialer.pool().put(upstream),
            Some(upstream) => upstream.close_in_background(),
            None => {}
        }
    }

    fn take_upstream(&mut self) -> Option<Upstream> {
        self.to_server.rewind();
        self.to_client.change_source();
        self.upstream.take()
    }
}
