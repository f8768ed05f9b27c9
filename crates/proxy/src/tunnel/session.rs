//! One connection inside a tunnel, as a plain stream of bytes.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::timeout,
};

use super::{Tunnel, Verdict, wire::SessionId};
use crate::relay::{Stream, Wire};

const VERDICT_TIME_LIMIT: Duration = Duration::from_secs(5);

/// Dropped before it is shut down, it resets the far app's connection.
pub(crate) struct Session {
    pub(super) tunnel: Arc<Tunnel>,
    pub(super) id: SessionId,
}

impl Session {
    pub(crate) fn tunnel(&self) -> &Tunnel {
        &self.tunnel
    }

    pub(crate) fn answer(&self, verdict: Verdict) {
        let mut switch = self.tunnel.switch.lock();
        switch.answer(self.id, verdict);
        if verdict == Verdict::Retired {
            switch.retire();
        }
    }

    /// The outer error is the tunnel's, and another tunnel might do better.
    pub(super) async fn verdict(&self, port: u16) -> io::Result<io::Result<()>> {
        let verdict = poll_fn(|cx| self.tunnel.switch.lock().poll_verdict(self.id, cx));
        match timeout(VERDICT_TIME_LIMIT, verdict).await?? {
            Verdict::Accepted => Ok(Ok(())),
            Verdict::Retired => Err(Verdict::Retired.to_error(port)),
            refusal => Ok(Err(refusal.to_error(port))),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.tunnel.switch.lock().close(self.id);
    }
}

impl Wire for Session {
    fn stream(&mut self) -> &mut dyn Stream {
        self
    }

    fn finish(self: Box<Self>) {}
}

impl AsyncRead for Session {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.tunnel.switch.lock().poll_read(self.id, cx, out)
    }
}

impl AsyncWrite for Session {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let mut switch = self.tunnel.switch.lock();
        let written = switch.poll_write(self.id, cx, data);
        self.tunnel.send_ahead(&mut switch);
        written
    }

    /// The tunnel's task sends it, once the other sessions that are ready have had their say.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.tunnel.switch.lock().end(self.id))
    }
}
