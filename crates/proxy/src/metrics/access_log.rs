//! A JSON line for each request and each connection. Traffic never waits for the log: what does not
//! fit is counted and dropped.

use std::{
    io::{self, BufWriter, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    time::{Duration, SystemTime},
};

use borough_api::v1::{self, Direction, Protocol, SeriesKey};
use serde_json::{Value, json};

const MAX_WAITING: usize = 4096;

/// Writes on a thread of its own, which ends when the last clone is dropped.
#[derive(Debug, Clone)]
pub struct AccessLog {
    entries: SyncSender<Box<(SeriesKey, Entry)>>,
    dropped: Arc<AtomicU64>,
}

pub(super) enum Entry {
    Request(v1::Exchange),
    Connection { started: SystemTime, duration: Duration, request_bytes: u64, response_bytes: u64 },
    Failure { at: SystemTime, cause: String },
}

impl AccessLog {
    pub fn to(out: impl Write + Send + 'static) -> io::Result<Self> {
        let (entries, waiting) = mpsc::sync_channel(MAX_WAITING);
        let dropped = Arc::<AtomicU64>::default();
        let counted = dropped.clone();
        std::thread::Builder::new().name("access-log".into()).spawn(move || {
            if let Err(error) = write_all(&waiting, &counted, BufWriter::new(out)) {
                tracing::error!(%error, "cannot write the access log; it ends here");
            }
        })?;
        Ok(Self { entries, dropped })
    }

    pub(super) fn offer(&self, key: &SeriesKey, entry: Entry) {
        if self.entries.try_send(Box::new((key.clone(), entry))).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

fn write_all(
    waiting: &Receiver<Box<(SeriesKey, Entry)>>,
    dropped: &AtomicU64,
    mut out: impl Write,
) -> io::Result<()> {
    for first in waiting {
        for entry in std::iter::once(first).chain(waiting.try_iter().take(MAX_WAITING)) {
            out.write_all(format!("{}\n", line(&entry.0, &entry.1)).as_bytes())?;
        }
        match dropped.swap(0, Relaxed) {
            0 => {}
            count => writeln!(out, "{}", json!({"type": "dropped", "count": count}))?,
        }
        out.flush()?;
    }
    Ok(())
}

fn line(key: &SeriesKey, entry: &Entry) -> Value {
    let (kind, time, fields) = match entry {
        Entry::Request(request) => {
            let time = request
                .started
                .and_then(|time| time.try_into().ok())
                .unwrap_or(SystemTime::UNIX_EPOCH);
            let [latency, duration] = [request.latency, request.duration]
                .map(|span| span.and_then(|span| span.try_into().ok()).map(millis));
            let protocol = match request.protocol() {
                Protocol::Grpc => "grpc",
                Protocol::Http2 => "http2",
                Protocol::Http1 => "http1",
                Protocol::Unspecified => "unknown",
            };
            (
                "request",
                time,
                json!({
                    "protocol": protocol,
                    "method": request.method,
                    "authority": request.authority,
                    "path": request.path,
                    "status": (request.status != 0).then_some(request.status),
                    "grpcStatus": request.grpc_status,
                    "success": request.success,
                    "refusal": (!request.refusal.is_empty()).then(|| json!({"reason": request.refusal, "enforced": !request.refusal_is_audit})),
                    "latencyMs": latency,
                    "durationMs": duration,
                    "traceId": (!request.trace_id.is_empty()).then_some(&request.trace_id),
                }),
            )
        }
        Entry::Connection { started, duration, request_bytes, response_bytes } => (
            "connection",
            *started,
            json!({"requestBytes": request_bytes, "responseBytes": response_bytes, "durationMs": millis(*duration)}),
        ),
        Entry::Failure { at, cause } => ("failure", *at, json!({"error": cause})),
    };
    let unless_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let mut line = json!({
        "type": kind,
        "time": humantime::format_rfc3339_millis(time).to_string(),
        "direction": if key.direction() == Direction::Inbound { "inbound" } else { "outbound" },
        "remoteId": unless_empty(&key.peer_spiffe_id),
        "remotePodUid": unless_empty(&key.peer_pod_uid),
        "remoteAddress": unless_empty(&key.peer_address),
        "service": unless_empty(&key.service),
    });
    if let Some(v1::OutsideTarget { host, port }) = &key.outside {
        line["outside"] = json!({"host": unless_empty(host), "port": (*port != 0).then_some(port)});
    }
    if let (Some(line), Value::Object(fields)) = (line.as_object_mut(), fields) {
        line.extend(fields);
    }
    line
}

fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;

    use super::*;

    #[test]
    fn a_stalled_reader_stalls_nobody_and_is_told_how_much_it_lost() {
        const OFFERED: u64 = 3 * MAX_WAITING as u64;
        let (reader, writer) = io::pipe().unwrap();
        let log = AccessLog::to(writer).unwrap();
        for _ in 0..OFFERED {
            log.offer(&SeriesKey::default(), Entry::Request(v1::Exchange::default()));
        }
        drop(log);
        let lines = io::BufReader::new(reader)
            .lines()
            .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let (written, lost) =
            lines.fold((0, 0), |(written, lost), line| match line["count"].as_u64() {
                Some(count) => (written, lost + count),
                None => (written + 1, lost),
            });
        assert!(lost > 0 && written + lost == OFFERED, "{written} and {lost}");
    }
}
