//! Sends counters, tapped requests, port clashes and the roots that are held to the plane.

use std::{collections::VecDeque, time::Duration};

use borough_api::batch;
use borough_api::v1::{
    CaptureReport, CounterReport, Hello, ReportRequest, SeriesDelta, TracingReport, TrustReport,
    report_request::Message as Say, report_response::Message as Reply,
    report_service_client::ReportServiceClient,
};
use borough_config::{Capabilities, VERSION};
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use super::{Failure, Handles, Shared, svids};

const INTERVAL: Duration = Duration::from_secs(1);
/// While the plane is away, the oldest reports go once this many series wait.
const MAX_WAITING_SERIES: usize = 8192;

/// The reports that the plane has not acknowledged.
pub(super) struct Backlog {
    instance: u64,
    last_sequence: u64,
    reports: VecDeque<(Instant, CounterReport)>,
}

/// Returns once `drained` has fired and the plane holds the last report.
pub(super) async fn send(
    channel: Channel,
    backlog: &mut Backlog,
    shared: &Shared,
    Handles { metrics, capture, workload_api, .. }: Handles<'_>,
    drained: &CancellationToken,
) -> Result<(), Failure> {
    let (outbox, requests) = mpsc::channel(4);
    let say = async |message: Say| {
        outbox
            .send(ReportRequest { message: Some(message) })
            .await
            .or(Err("the plane ended the reports"))
    };
    let hello = Hello {
        version: VERSION.to_owned(),
        instance: backlog.instance,
        capabilities: Capabilities::all().names(),
    };
    say(Say::Hello(hello)).await?;
    let mut replies =
        ReportServiceClient::new(channel).report(ReceiverStream::new(requests)).await?.into_inner();

    backlog.add(metrics.stats.harvest(true));
    backlog.ask_for_answer();
    let mut ticks = tokio::time::interval(INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut sent = 0;
    let mut reported_trust = TrustReport::default();
    let mut reported_capture = CaptureReport::default();
    let mut reported_tracing = TracingReport::default();
    let mut last_harvest_done = false;
    loop {
        while let Some(report) = backlog.next_after(sent) {
            sent = report.sequence;
            say(Say::Counters(report)).await?;
        }
        if last_harvest_done && backlog.reports.is_empty() {
            return Ok(());
        }
        tokio::select! {
            reply = replies.message() => match reply?.ok_or("the plane ended the reports")?.message {
                Some(Reply::Acknowledged(sequence)) => backlog.acknowledge(sequence),
                Some(Reply::Taps(taps)) => metrics.taps.replace(taps.orders),
                None => {}
            },
            batches = metrics.taps.batches() => for batch in batches {
                say(Say::Tap(batch)).await?;
            },
            _ = ticks.tick() => {
                backlog.add(metrics.stats.harvest(false));
                for batch in metrics.taps.take_batches() {
                    say(Say::Tap(batch)).await?;
                }
                let mut trust = shared.trust_report.lock().clone();
                svids::add_apps_root(&mut trust, shared, workload_api);
                if trust != reported_trust {
                    reported_trust = trust.clone();
                    say(Say::Trust(trust)).await?;
                }
                let current = capture.report();
                if current != reported_capture {
                    reported_capture = current.clone();
                    say(Say::Capture(current)).await?;
                }
                let tracing = metrics.tracer.report();
                if tracing != reported_tracing {
                    reported_tracing = tracing.clone();
                    say(Say::Tracing(tracing)).await?;
                }
            }
            () = drained.cancelled(), if !last_harvest_done => {
                backlog.add(metrics.stats.harvest(false));
                backlog.push(CounterReport { is_last: true, ..Default::default() });
                last_harvest_done = true;
            }
        }
    }
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self { instance: fastrand::u64(..), last_sequence: 0, reports: VecDeque::new() }
    }

    pub(super) fn add(&mut self, series: Vec<SeriesDelta>) {
        if series.is_empty() {
            return self.ask_for_answer();
        }
        for series in batch::by_size(series) {
            let is_due = (self.last_sequence + 1).is_multiple_of(batch::REPORTS_PER_ANSWER);
            self.push(CounterReport { series, needs_no_answer: !is_due, ..Default::default() });
        }
        let mut waiting: usize = self.reports.iter().map(|(_, report)| report.series.len()).sum();
        while waiting > MAX_WAITING_SERIES
            && let Some((_, oldest)) = self.reports.pop_front()
        {
            waiting -= oldest.series.len();
        }
    }

    /// The plane acknowledges only the reports that ask for it. When no later report may come, an
    /// empty one asks, so that the backlog does not keep what the plane already has.
    fn ask_for_answer(&mut self) {
        if self.reports.back().is_some_and(|(_, last)| last.needs_no_answer) {
            self.push(CounterReport::default());
        }
    }

    fn push(&mut self, mut report: CounterReport) {
        self.last_sequence += 1;
        report.sequence = self.last_sequence;
        self.reports.push_back((Instant::now(), report));
    }

    fn next_after(&self, sequence: u64) -> Option<CounterReport> {
        let (made, report) = self
            .reports
            .get(self.reports.partition_point(|(_, report)| report.sequence <= sequence))?;
        Some(CounterReport { age_millis: made.elapsed().as_millis() as u64, ..report.clone() })
    }

    fn acknowledge(&mut self, sequence: u64) {
        self.reports
            .drain(..self.reports.partition_point(|(_, report)| report.sequence <= sequence));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_backlog_keeps_the_newest_reports_with_their_age_until_they_are_acknowledged() {
        let mut backlog = Backlog::new();
        for _ in 0..3 {
            backlog.add(vec![SeriesDelta::default(); MAX_WAITING_SERIES / 2]);
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        let oldest = |backlog: &Backlog| {
            backlog.next_after(0).map(|report| (report.sequence, report.age_millis))
        };
        assert_eq!(oldest(&backlog), Some((2, 2000)));
        backlog.acknowledge(2);
        assert_eq!(oldest(&backlog), Some((3, 1000)));
        backlog.acknowledge(3);
        assert_eq!(oldest(&backlog), None);
    }

    #[test]
    fn a_busy_proxy_asks_for_few_answers_and_one_that_falls_quiet_asks_once() {
        let mut backlog = Backlog::new();
        for count in [1, 1, 1, 1, 1, 1, 0, 0] {
            backlog.add(vec![SeriesDelta::default(); count]);
        }
        let asking = backlog.reports.iter().filter(|(_, report)| !report.needs_no_answer);
        assert_eq!(Vec::from_iter(asking.map(|(_, report)| report.sequence)), [5, 7]);
    }
}
