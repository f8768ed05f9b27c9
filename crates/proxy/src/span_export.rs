//! Sends the pod's spans to its collector, one batch at a time. No request waits for anything here.

mod client;
mod dial;
mod otlp;
#[cfg(test)]
mod tests;

use std::{future::pending, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use borough_api::{text, v1::TracedPod};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTracePartialSuccess;
use tokio::time::{sleep, timeout};

use self::client::{Client, Export, ExportError};
use crate::{
    capture::Names,
    trace::{Queue, Recorder, Tracer},
};

const MAX_BATCH: usize = 256;
/// Spans gather for this long, unless they fill a batch.
const BATCH_DELAY: Duration = Duration::from_secs(1);
/// For one attempt, with its dial.
const EXPORT_TIME_LIMIT: Duration = Duration::from_secs(5);
/// A batch is given up after so many, in case it is itself the cause of the failures.
const MAX_ATTEMPTS: u32 = 8;
/// Jitter makes each pause up to twice as long.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(LONGEST_PAUSE)
    .with_jitter()
    .without_max_times();
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A collector may ask for a longer pause, up to this.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(60);

/// Follows the tracer's settings. It holds nothing while tracing is off.
pub(crate) async fn run(tracer: &Tracer, names: &Arc<Names>) -> ! {
    let mut recorders = tracer.subscribe();
    loop {
        let recorder = recorders.borrow_and_update().clone();
        let exporting = async {
            match &recorder {
                Some(recorder) => Box::pin(export_for(recorder, names)).await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = exporting => {}
            _ = recorders.changed() => {}
        }
    }
}

/// It never returns.
async fn export_for(Recorder { settings, queue, .. }: &Recorder, names: &Arc<Names>) {
    queue.set_error("");
    let pod = settings.pod.clone().unwrap_or_default();
    match Client::new(&settings.collector.clone().unwrap_or_default(), names.clone()) {
        Ok(mut client) => keep_exporting(queue, &pod, &mut client).await,
        Err(cause) => {
            report(queue, &format!("this proxy cannot use the collector's settings: {cause}"));
            pending().await
        }
    }
}

async fn keep_exporting(queue: &Queue, pod: &TracedPod, client: &mut impl Export) -> ! {
    let mut pauses = BACKOFF.build();
    let mut attempts = 0;
    loop {
        if attempts == 0 {
            until_batch_is_due(queue, client).await;
        }
        let is_last_chance = queue.stopping.is_cancelled();
        let count = queue.len().min(MAX_BATCH);
        let error = match export_oldest(queue, count, pod, client).await {
            Ok(partial) => {
                settle(queue, count, &partial);
                pauses = BACKOFF.build();
                attempts = 0;
                continue;
            }
            Err(error) => error,
        };
        report(queue, &error.cause);
        attempts += 1;
        if is_last_chance || !error.may_pass || attempts == MAX_ATTEMPTS {
            queue.remove_oldest(if is_last_chance { queue.len() } else { count }, 0);
            attempts = 0;
        }
        let pause = pauses.next().unwrap_or(LONGEST_PAUSE);
        let pause = pause.max(error.retry_after.min(LONGEST_ASKED_PAUSE));
        queue.stopping.run_until_cancelled(sleep(pause)).await;
    }
}

async fn until_batch_is_due(queue: &Queue, client: &mut impl Export) {
    let gathering = async {
        queue.until_holding(1).await;
        let _ = timeout(BATCH_DELAY, queue.until_holding(MAX_BATCH)).await;
    };
    queue.stopping.run_until_cancelled(gathering).await;
    if queue.len() == 0 {
        // A proxy that stops waits for the sessions in its tunnels, and must not wait for an idle one.
        client.disconnect();
        queue.until_holding(1).await;
    }
}

async fn export_oldest(
    queue: &Queue,
    count: usize,
    pod: &TracedPod,
    client: &mut impl Export,
) -> Result<ExportTracePartialSuccess, ExportError> {
    let request = || otlp::request(pod, queue.map_oldest(count, |span| otlp::span(span, pod)));
    let answered = timeout(EXPORT_TIME_LIMIT, client.export(request)).await;
    answered.unwrap_or_else(|_| {
        let seconds = EXPORT_TIME_LIMIT.as_secs();
        Err(ExportError::passing(format!("it has not answered within {seconds} seconds")))
    })
}

/// Removes a batch that the collector has answered. OTLP forbids sending the rejected part again.
fn settle(queue: &Queue, count: usize, partial: &ExportTracePartialSuccess) {
    let rejected = usize::try_from(partial.rejected_spans).unwrap_or_default().min(count);
    queue.remove_oldest(count, count - rejected);
    if rejected > 0 {
        report(queue, &format!("it has rejected some spans: {}", partial.error_message));
    } else {
        queue.set_error("");
    }
}

/// Shows an error in the proxy's status, and logs it once.
fn report(queue: &Queue, cause: &str) {
    let cause = text::printable(cause);
    if queue.set_error(&cause) {
        tracing::warn!(%cause, "cannot export spans to the collector");
    }
}
