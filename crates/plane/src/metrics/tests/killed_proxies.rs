//! A proxy that is killed takes its last second's counts with it.

use borough_api::v1::{CounterReport, Direction::Inbound, Hello, StatRequest};
use borough_config::Capabilities;

use super::{calls, read, rows};
use crate::{
    attest::Attested,
    directory::{Directory, fixtures::*},
    metrics::{fixtures::*, stat::stat, store::MetricsStore},
};

/// One stream of api-1's proxy, with one report.
fn stream(store: &MetricsStore, instance: u64, sequence: u64, is_last: bool) {
    let hello = Hello { instance, capabilities: Capabilities::all().names(), ..Default::default() };
    let report = CounterReport { sequence, is_last, ..Default::default() };
    let session = store.connect(&Attested::assume(&shop(), "api-1"), &hello);
    session.record(&report, &shop(), store.now());
}

/// Whether `stat` of `target` is partial while the pod's proxy is connected, or once the pod is gone.
fn is_partial(store: &MetricsStore, directory: &Directory, target: &str) -> bool {
    store.prune(directory, store.now()).for_each(drop);
    let request = StatRequest { target: Some(resource(target)), ..Default::default() };
    let answer = stat(&read(store, directory), directory, request).unwrap();
    answer.has_gaps || answer.unheard_proxies > 0
}

fn only_api() -> Directory {
    directory(vec![pod("api-1")], vec![], vec![])
}

fn no_pods() -> Directory {
    directory(vec![], vec![], vec![])
}

#[test]
fn a_proxy_that_is_started_again_at_once_leaves_a_gap_and_one_that_only_reconnects_does_not() {
    for (instance, leaves_gap) in [(1, false), (2, true)] {
        let store = MetricsStore::new();
        stream(&store, 1, 1, false);
        let hello = Hello { instance, ..Default::default() };
        let _connected = store.connect(&Attested::assume(&shop(), "api-1"), &hello);
        assert_eq!(is_partial(&store, &only_api(), "deployment/api"), leaves_gap);
    }
}

#[test]
fn no_report_counts_twice_when_a_replica_brings_back_the_stream_of_a_killed_proxy() {
    let store = MetricsStore::new();
    let (killed, running) = (1, 2);
    for (instance, sequence) in [(killed, 1), (running, 1), (killed, 1), (running, 1), (running, 2)]
    {
        let hello = Hello { instance, ..Default::default() };
        let series = vec![calls(key(Inbound, "web-1"), 1)];
        let report = CounterReport { sequence, series, ..Default::default() };
        let session = store.connect(&Attested::assume(&shop(), "api-1"), &hello);
        session.record(&report, &shop(), store.now());
    }
    assert_eq!(rows(&store, &shop(), "pod/api-1", None).unwrap(), "api-1=3");
}

#[test]
fn a_deleted_pod_leaves_a_gap_unless_its_last_report_has_come() {
    for has_come in [false, true] {
        let store = MetricsStore::new();
        stream(&store, 1, 1, false);
        stream(&store, 1, 2, has_come);
        assert_eq!(is_partial(&store, &no_pods(), "namespace"), !has_come);
    }
}
