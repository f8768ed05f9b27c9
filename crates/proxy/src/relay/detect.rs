//! Tells HTTP/2 from all else, without making a server that speaks first wait.

use std::{
    future::{pending, poll_fn},
    io,
    pin::pin,
    task::{Context, Poll},
    time::Duration,
};

use borough_http2::PREFACE;
use tokio::{io::AsyncReadExt, time::sleep};

use crate::{http1, io::Stream, upstream::Upstream};

const FIRST_BUFFER: usize = 1024;
/// A shorter start of the preface is passed on at once, as it could be all that another protocol has to say.
const TELLING_PREFIX: usize = 4;
/// How long bytes that look like the start of HTTP/2 are held back.
const HOLD_LIMIT: Duration = Duration::from_secs(3);

/// The first bytes of a connection, read and not yet passed on.
#[derive(Default)]
pub(super) struct Opening {
    pub(super) from_client: Vec<u8>,
    pub(super) from_server: Vec<u8>,
    /// Set where a client would gain by having its HTTP/2 taken for plain TCP. Whatever could still become
    /// HTTP/2 is then held for as long as it takes.
    pub(super) must_find_http2: bool,
}

impl Opening {
    /// Reads from both sides until either has shown whether this is HTTP/2.
    pub(super) async fn detect(
        &mut self,
        client: &mut dyn Stream,
        mut upstream: Option<&mut Upstream>,
    ) -> io::Result<()> {
        self.from_client.reserve(FIRST_BUFFER);
        self.from_server.reserve(FIRST_BUFFER);
        loop {
            let is_holding = !self.from_client.is_empty() || !self.from_server.is_empty();
            if is_holding && !self.may_become_http2() {
                return Ok(());
            }
            let server = upstream.as_deref_mut().filter(|_| self.from_server.len() < FIRST_BUFFER);
            let count = tokio::select! {
                biased;
                count = client.read_buf(&mut self.from_client) => count?,
                count = read_from_server(server, &mut self.from_server) => count?,
                () = async { sleep(HOLD_LIMIT).await }, if is_holding && !self.must_find_http2 => 0,
            };
            if count == 0 {
                return Ok(());
            }
        }
    }

    /// Reads from the client alone, until it is clear whether it begins with HTTP of either version.
    pub(super) async fn read_start(&mut self, client: &mut dyn Stream) -> io::Result<bool> {
        loop {
            let verdict = match &self.from_client {
                _ if self.is_http2() => Some(true),
                start if PREFACE.starts_with(start) => None,
                start => http1::starts_with_request_line(start),
            };
            if let Some(is_http) = verdict {
                return Ok(is_http);
            }
            // A short first message of another protocol can look like the start of a method.
            let is_holding = !self.from_client.is_empty();
            self.from_client.reserve(FIRST_BUFFER);
            let count = tokio::select! {
                count = client.read_buf(&mut self.from_client) => count?,
                () = async { sleep(HOLD_LIMIT).await }, if is_holding => 0,
            };
            if count == 0 {
                return Ok(false);
            }
        }
    }

    /// Reads from the client once, and returns whether that has brought the first line of an HTTP/1 request.
    pub(super) async fn read_request_line(&mut self, client: &mut dyn Stream) -> io::Result<bool> {
        self.from_client.reserve(FIRST_BUFFER);
        client.read_buf(&mut self.from_client).await?;
        Ok(http1::starts_with_request_line(&self.from_client) == Some(true))
    }

    pub(super) fn is_http2(&self) -> bool {
        self.from_client.starts_with(PREFACE)
    }

    fn may_become_http2(&self) -> bool {
        match self.from_client.len() {
            // gRPC servers send their SETTINGS frame before they hear from the client.
            0 => {
                matches!(self.from_server[..], [0, 0, length, 4, 0, 0, 0, 0, 0, ..] if length % 6 == 0)
            }
            length => {
                (length >= TELLING_PREFIX || self.must_find_http2)
                    && length < PREFACE.len()
                    && PREFACE.starts_with(&self.from_client)
            }
        }
    }
}

/// Fails too when the server is trusted no longer.
async fn read_from_server(
    upstream: Option<&mut Upstream>,
    bytes: &mut Vec<u8>,
) -> io::Result<usize> {
    let Some(upstream) = upstream else { return pending().await };
    poll_fn(|cx: &mut Context<'_>| -> Poll<io::Result<usize>> {
        upstream.check_trust(cx)?;
        pin!(upstream.stream().read_buf(bytes)).poll(cx)
    })
    .await
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncWriteExt, duplex},
        time::Instant,
    };

    use super::*;
    use crate::metrics::ConnectionMetrics;

    const SETTINGS: &[u8] = b"\0\0\x06\x04\0\0\0\0\0\0\x05\0\0\x40\0";

    /// Whether it is HTTP/2 and how many whole seconds that took, when the client's parts come a second apart.
    async fn detect(greeting: &[u8], parts: &[&[u8]]) -> (bool, u64) {
        let (mut app, mut client) = duplex(64);
        let (mut far, server) = duplex(64);
        let mut upstream = Upstream::over(Box::new(server), ConnectionMetrics::unobserved());
        let mut opening = Opening::default();
        far.write_all(greeting).await.unwrap();
        let speak = async {
            for part in parts {
                app.write_all(part).await.unwrap();
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            std::future::pending().await
        };
        let started = Instant::now();
        tokio::select! {
            detected = opening.detect(&mut client, Some(&mut upstream)) => detected.unwrap(),
            () = speak => unreachable!(),
        }
        (opening.is_http2(), started.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn a_greeting_or_a_short_first_message_is_passed_on_at_once() {
        assert_eq!(detect(b"220 smtp\r\n", &[]).await, (false, 0));
        assert_eq!(detect(b"\0", &[]).await, (false, 0));
        assert_eq!(detect(b"", &[b"P"]).await, (false, 0));
        assert_eq!(detect(b"", &[b"POST / HT"]).await, (false, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn http2_is_found_when_the_server_speaks_first_or_the_preface_comes_in_parts() {
        assert_eq!(detect(SETTINGS, &[b"", PREFACE]).await, (true, 1));
        assert_eq!(detect(b"", &[&PREFACE[..9], &PREFACE[9..]]).await, (true, 1));
        assert_eq!(detect(SETTINGS, &[]).await, (false, HOLD_LIMIT.as_secs()));
    }
}
