//! Plays a conversation through the relay, in memory and on a paused clock.

#![allow(clippy::unwrap_used, reason = "a panic is a failed test")]

use std::time::Duration;

use borough_api::v1::SeriesKey;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use super::{Plan, Server, relay};
use crate::{metrics::Metrics, pipeline::Handler, upstream::Upstream};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Outcome {
    /// Successes and failures.
    pub(super) counts: (u64, u64),
    pub(super) connections: u64,
    pub(super) at_server: String,
    pub(super) at_client: String,
}

/// A step is `>` and the client's bytes or `<` and the server's; with no bytes it closes that side.
/// `~` and a number waits that many seconds.
pub(super) fn play(steps: &[&[u8]], piece: usize) -> Outcome {
    play_with(Handler::default(), steps, piece)
}

/// Each step's bytes are written `piece` at a time.
pub(super) fn play_with(handler: Handler, steps: &[&[u8]], piece: usize) -> Outcome {
    let metrics = Metrics::new(None);
    let (mut app, mut client) = duplex(1 << 20);
    let (server, mut far) = duplex(1 << 20);
    let upstream = Upstream::over(Box::new(server), metrics.tentative(SeriesKey::default()));
    let plan = Plan { server: Server::Connected(upstream), handler };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let (at_client, at_server) = runtime.block_on(async {
        let settle = async || tokio::time::sleep(Duration::from_millis(1)).await;
        let relaying = tokio::spawn(async move { relay(&mut client, plan).await });
        for (side, bytes) in steps.iter().filter_map(|step| step.split_first()) {
            let stream = if *side == b'>' { &mut app } else { &mut far };
            if *side == b'~' {
                tokio::time::sleep(Duration::from_secs(
                    str::from_utf8(bytes).unwrap().parse().unwrap(),
                ))
                .await;
                continue;
            }
            if bytes.is_empty() {
                let _ = stream.shutdown().await;
            }
            for piece in bytes.chunks(piece) {
                let _ = stream.write_all(piece).await;
                settle().await;
            }
            settle().await;
        }
        relaying.abort();
        let heard = async |mut stream: DuplexStream| {
            let mut bytes = Vec::new();
            stream.read_to_end(&mut bytes).await.unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        };
        (heard(app).await, heard(far).await)
    });
    let delta = metrics.stats.harvest(false).pop().unwrap_or_default();
    Outcome {
        counts: (delta.successes, delta.failures),
        connections: delta.connections_opened,
        at_server,
        at_client,
    }
}
