//! One connection inside a tunnel, as a plain stream of bytes.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::timeout,
};

use super::{
    OpenReply, Tunnel,
    wire::{Notice, SessionId, Version},
};
use crate::{
    io::{Stream, buffers},
    memory::Account,
    metrics::ConnectionMetrics,
};

const REPLY_TIME_LIMIT: Duration = Duration::from_secs(5);

/// Dropping a session that was not shut down resets the far app's connection.
pub(crate) struct Session {
    pub(super) tunnel: Arc<Tunnel>,
    pub(super) id: SessionId,
}

impl Session {
    pub(crate) fn tunnel(&self) -> &Tunnel {
        &self.tunnel
    }

    /// Moves the data that waits to be read to this account.
    pub(crate) fn charge_to(&self, account: &Account) {
        self.tunnel.mux.lock().charge_to(self.id, account);
    }

    pub(crate) fn answer(&self, reply: OpenReply) {
        let mut mux = self.tunnel.mux.lock();
        mux.answer(self.id, reply);
        if reply == OpenReply::Retired {
            mux.retire();
        }
    }

    /// Ready once some hop of its path is about to close.
    pub(crate) fn poll_draining(&self, cx: &Context<'_>) -> Poll<()> {
        self.tunnel.mux.lock().poll_draining(self.id, cx)
    }

    /// Tells the far end that some hop of its path is about to close.
    pub(crate) fn announce_draining(&self) {
        self.tunnel.mux.lock().send_notice(self.id, Notice::Drain);
    }

    /// Whether it may carry another connection of the app after its first. That is known once it is accepted.
    pub(crate) fn may_be_reused(&self) -> bool {
        self.tunnel.version != Version::V2 && !self.tunnel.mux.lock().forbids_reuse(self.id)
    }

    /// Only for a session that [may be reused](Self::may_be_reused).
    pub(crate) fn announce_reuse(&self) {
        self.tunnel.mux.lock().send_notice(self.id, Notice::Reused);
    }

    /// This has to come before the answer. A caller of version 2 reuses nothing, and takes no notices.
    pub(crate) fn forbid_reuse(&self) {
        if self.tunnel.version != Version::V2 {
            self.tunnel.mux.lock().send_notice(self.id, Notice::NoReuse);
        }
    }

    /// Has each further connection that the caller announces counted.
    pub(crate) fn count_reuse_in(&self, metrics: Arc<ConnectionMetrics>) {
        self.tunnel.mux.lock().count_reuse_in(self.id, metrics);
    }

    /// Whether the far end has closed it, and reads no more.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.tunnel.mux.lock().is_cut_off(self.id)
    }

    /// Waits for the far end's reply. The outer error means that the tunnel failed, so another might
    /// work. The inner one is a refusal of this call.
    pub(super) async fn accepted(&self, port: u16) -> io::Result<io::Result<()>> {
        let reply = poll_fn(|cx| self.tunnel.mux.lock().poll_reply(self.id, cx));
        match timeout(REPLY_TIME_LIMIT, reply).await?? {
            OpenReply::Accepted => Ok(Ok(())),
            OpenReply::Retired => Err(OpenReply::Retired.to_error(port)),
            refusal => Ok(Err(refusal.to_error(port))),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.tunnel.mux.lock().close(self.id);
    }
}

impl Stream for Session {
    fn take_chunk(&mut self) -> Option<Vec<u8>> {
        self.tunnel.mux.lock().take_chunk(self.id)
    }
}

impl AsyncRead for Session {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.tunnel.mux.lock().poll_read(self.id, cx, out)
    }
}

impl AsyncWrite for Session {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut mux = self.tunnel.mux.lock();
        // The header of data that is not staged takes a record of its own, which costs more than a small copy.
        if data.len() > buffers::SMALL_REST
            && let Some(stream) = self.tunnel.stream.lock().as_mut()
            && stream.has_sent_all()
        {
            let count = ready!(mux.poll_turn(self.id, cx, data.len()))?;
            mux.outbox.pass_through(self.id, &data[..count], |bytes| stream.seal(bytes))?;
            return Poll::Ready(Ok(count));
        }
        let written = mux.poll_write(self.id, cx, data);
        self.tunnel.send_ahead(&mut mux);
        written
    }

    /// There is nothing to wait for: the driver sends the data once the other ready sessions have written.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.tunnel.mux.lock().end(self.id))
    }
}
