//! Gives each of the [`Counters`] a number, by which slots know it. The numbers are never stored or sent.

use borough_api::{latency, statuses::Status};
use borough_config::policy::{Reason, Refusal};

use super::{Counters, layout::CounterId};

const SUMS: usize = 12;
const FIRST_BUCKET: CounterId = SUMS as CounterId;
const FIRST_REFUSAL: CounterId = FIRST_BUCKET + latency::BUCKETS as CounterId;
const FIRST_STATUS: CounterId = FIRST_REFUSAL + 2 * Reason::ALL.len() as CounterId;
/// gRPC's codes are all under this, and HTTP's all over it.
const NO_RESPONSE: u16 = 99;

/// The counts that are not zero, in the order of their IDs.
pub(super) fn numbered(counters: &Counters) -> Vec<(CounterId, u64)> {
    let Counters {
        requests,
        failures,
        refused_requests,
        latency_micros,
        tcp,
        latency,
        refusals,
        statuses,
    } = counters;
    let mut only_sums = Counters {
        requests: *requests,
        failures: *failures,
        refused_requests: *refused_requests,
        latency_micros: *latency_micros,
        tcp: *tcp,
        ..Counters::default()
    };
    let mut counts = Vec::with_capacity(SUMS + latency.len() + refusals.len() + statuses.len());
    counts.extend((0..FIRST_BUCKET).zip(sums(&mut only_sums).map(|sum| *sum)));
    for (&bucket, &count) in latency {
        counts.push((FIRST_BUCKET + bucket as CounterId, count));
    }
    for (refusal, &count) in refusals {
        if let Some(reason) = Reason::ALL.iter().position(|reason| *reason == refusal.reason) {
            let place = 2 * reason + usize::from(refusal.is_enforced);
            counts.push((FIRST_REFUSAL + place as CounterId, count));
        }
    }
    for (&status, &count) in statuses {
        counts.push((FIRST_STATUS + status_number(status), count));
    }
    counts.retain(|(_, count)| *count > 0);
    counts.sort_unstable();
    counts
}

pub(super) fn counters(counts: &[(CounterId, u64)]) -> Counters {
    let mut counters = Counters::default();
    for &(id, count) in counts {
        match id {
            ..FIRST_BUCKET => *sums(&mut counters)[usize::from(id)] = count,
            FIRST_BUCKET..FIRST_REFUSAL => {
                counters.latency.insert((id - FIRST_BUCKET).into(), count);
            }
            FIRST_REFUSAL..FIRST_STATUS => {
                let place = usize::from(id - FIRST_REFUSAL);
                let refusal =
                    Refusal { reason: Reason::ALL[place / 2], is_enforced: place % 2 == 1 };
                counters.refusals.insert(refusal, count);
            }
            FIRST_STATUS.. => {
                counters.statuses.insert(status_of(id - FIRST_STATUS), count);
            }
        }
    }
    counters
}

fn status_number(status: Status) -> u16 {
    match status {
        Status::Grpc(code) => code.into(),
        Status::NoResponse => NO_RESPONSE,
        Status::Http(code) => code,
    }
}

fn status_of(number: u16) -> Status {
    match number {
        ..NO_RESPONSE => Status::Grpc(number as u8),
        NO_RESPONSE => Status::NoResponse,
        _ => Status::Http(number),
    }
}

/// The requests must come first.
fn sums(counters: &mut Counters) -> [&mut u64; SUMS] {
    let Counters { requests, failures, refused_requests, latency_micros, tcp, .. } = counters;
    [
        requests,
        failures,
        refused_requests,
        latency_micros,
        &mut tcp.open,
        &mut tcp.opened,
        &mut tcp.failed,
        &mut tcp.request_bytes,
        &mut tcp.response_bytes,
        &mut tcp.same_zone_bytes,
        &mut tcp.cross_zone_bytes,
        &mut tcp.other_cluster_bytes,
    ]
}

#[cfg(test)]
mod tests {
    use borough_api::v1::TcpFigures;

    use super::*;

    #[test]
    fn every_counter_comes_back_from_its_number() {
        let refusals = Reason::ALL
            .into_iter()
            .flat_map(|reason| [false, true].map(|is_enforced| Refusal { reason, is_enforced }));
        let statuses = [0, 16].map(Status::Grpc).into_iter().chain([100, 999].map(Status::Http));
        let all = Counters {
            requests: u64::MAX - 1,
            failures: 2,
            latency: (0..latency::BUCKETS as u32).zip(1..).collect(),
            latency_micros: 5,
            tcp: TcpFigures {
                open: 6,
                opened: 7,
                failed: 8,
                request_bytes: 9,
                response_bytes: 10,
                same_zone_bytes: 1,
                cross_zone_bytes: 2,
                other_cluster_bytes: 3,
            },
            refusals: refusals.zip(1..).collect(),
            refused_requests: 12,
            statuses: statuses.chain([Status::NoResponse]).zip(1..).collect(),
        };
        assert_eq!(counters(&numbered(&all)), all);
    }
}
