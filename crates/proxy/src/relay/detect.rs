//! Tells HTTP/2 from all else, without making a server that speaks first wait.

use std::{io, time::Duration};

use tokio::io::AsyncReadExt;

use super::Stream;

const FIRST_BUFFER: usize = 1024;
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// Fewer bytes of the preface could be all that another protocol has to say.
const TELLING_PREFIX: usize = 4;
/// How long bytes that look like the start of HTTP/2 are held back.
const HOLD_LIMIT: Duration = Duration::from_secs(3);

/// The first bytes of a connection, read and not yet passed on.
#[derive(Default)]
pub(super) struct Opening {
    pub(super) from_client: Vec<u8>,
    pub(super) from_server: Vec<u8>,
}

/// Reads from both sides until either has shown what this is.
pub(super) async fn opening(
    client: &mut impl Stream,
    server: &mut impl Stream,
) -> io::Result<Opening> {
    let mut opening = Opening {
        from_client: Vec::with_capacity(FIRST_BUFFER),
        from_server: Vec::with_capacity(FIRST_BUFFER),
    };
    loop {
        let holding = !opening.from_client.is_empty() || !opening.from_server.is_empty();
        let count = tokio::select! {
            biased;
            count = client.read_buf(&mut opening.from_client) => count?,
            count = server.read_buf(&mut opening.from_server), if opening.from_server.len() < FIRST_BUFFER => count?,
            () = async { tokio::time::sleep(HOLD_LIMIT).await }, if holding => 0,
        };
        if count == 0 || !opening.may_become_http2() {
            return Ok(opening);
        }
    }
}

impl Opening {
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
                (TELLING_PREFIX..PREFACE.len()).contains(&length)
                    && PREFACE.starts_with(&self.from_client)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncWriteExt, duplex},
        time::Instant,
    };

    use super::*;

    const SETTINGS: &[u8] = b"\0\0\x06\x04\0\0\0\0\0\0\x05\0\0\x40\0";

    /// Whether it is HTTP/2 and how many whole seconds that took, when the client's parts come a second apart.
    async fn detect(greeting: &[u8], parts: &[&[u8]]) -> (bool, u64) {
        let ((mut app, mut client), (mut far, mut server)) = (duplex(64), duplex(64));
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
            opening = opening(&mut client, &mut server) => (opening.unwrap().is_http2(), started.elapsed().as_secs()),
            () = speak => unreachable!(),
        }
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
