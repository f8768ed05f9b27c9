//! Counts the connections that go from the app straight to a host outside the mesh.
//!
//! Each is known by its socket's cookie. The kernel reports a socket's totals when it closes, and is
//! asked now and then about those that are open. The reports cost a little for every socket of the pod,
//! so the proxy asks for them only while there is such a connection.

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc, time::Duration};

use borough_api::v1::SeriesKey;
use parking_lot::Mutex;
use tokio::time::{Instant, MissedTickBehavior};

use super::open::Listing;
use crate::{
    kernel::sockets::traffic::{self, ClosedSockets, Traffic},
    metrics::{ConnectionMetrics, Metrics},
    ports::Ports,
};

const INTERVAL: Duration = Duration::from_secs(5);
/// A connection that has ended is not listed, and is reported only once the app closes its socket. After
/// this many looks the proxy stops waiting, since the report may also be lost.
const MAX_LOOKS_MISSED: u32 = 6;
/// Past this, a dial counts as a connection with no bytes.
const MAX_FOLLOWED: usize = 8192;

pub(super) struct DirectCalls {
    metrics: Arc<Metrics>,
    ports: Arc<Ports>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: HashMap<u64, Call>,
    is_subscribed: bool,
    has_lost_reports: bool,
}

struct Call {
    metrics: ConnectionMetrics,
    /// `None` for a connection that was found among the sockets.
    dial: Option<(SocketAddr, SeriesKey)>,
    has_connected: bool,
    /// The bytes sent and received that are counted. One that was found starts at its first look, since
    /// the proxy may have counted the earlier bytes before a restart.
    counted: Option<(u64, u64)>,
    looks_missed: u32,
    _listing: Listing,
}

impl DirectCalls {
    pub(super) fn new(metrics: Arc<Metrics>, ports: Arc<Ports>) -> Arc<Self> {
        Arc::new(Self { metrics, ports, state: Mutex::default() })
    }

    pub(super) fn is_following(&self, cookie: u64) -> bool {
        self.state.lock().calls.contains_key(&cookie)
    }

    /// Must come before the dial, or the report of a short connection could be missed.
    pub(super) fn follow_dial(
        self: &Arc<Self>,
        cookie: u64,
        address: SocketAddr,
        key: SeriesKey,
        listing: Listing,
    ) {
        let call = Call {
            metrics: self.metrics.tentative(key.clone()),
            dial: Some((address, key)),
            has_connected: false,
            counted: Some((0, 0)),
            looks_missed: 0,
            _listing: listing,
        };
        self.follow(cookie, call);
    }

    pub(super) fn follow_found(
        self: &Arc<Self>,
        cookie: u64,
        metrics: ConnectionMetrics,
        listing: Listing,
    ) {
        let call = Call {
            metrics,
            dial: None,
            has_connected: true,
            counted: None,
            looks_missed: 0,
            _listing: listing,
        };
        self.follow(cookie, call);
    }

    fn follow(self: &Arc<Self>, cookie: u64, call: Call) {
        let mut state = self.state.lock();
        if !state.is_subscribed
            && let Ok(reports) = ClosedSockets::subscribe()
        {
            state.is_subscribed = true;
            tokio::spawn(self.clone().count(reports));
        }
        if state.is_subscribed && state.calls.len() < MAX_FOLLOWED {
            state.calls.insert(cookie, call);
        } else {
            drop(state);
            self.end(Call { has_connected: true, ..call });
        }
    }

    /// Returns once no call is left.
    async fn count(self: Arc<Self>, reports: ClosedSockets) {
        let mut looks = tokio::time::interval_at(Instant::now() + INTERVAL, INTERVAL);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut has_failed = false;
        loop {
            tokio::select! {
                report = reports.next(), if !has_failed => {
                    has_failed = report.is_err();
                    self.take_report(report.ok().flatten());
                }
                _ = looks.tick() => {
                    self.look();
                    let mut state = self.state.lock();
                    if state.calls.is_empty() {
                        *state = State::default();
                        return;
                    }
                }
            }
        }
    }

    /// `None` stands for reports that are lost.
    fn take_report(&self, report: Option<Traffic>) {
        let Some(traffic) = report else {
            self.state.lock().has_lost_reports = true;
            return;
        };
        let closed = self.state.lock().calls.remove(&traffic.cookie);
        if let Some(mut call) = closed {
            call.count(traffic);
            self.end(call);
        }
    }

    fn look(&self) {
        let mut state = self.state.lock();
        if state.calls.is_empty() {
            return;
        }
        for call in state.calls.values_mut() {
            call.looks_missed += 1;
        }
        // `check` says so if the sockets cannot be listed.
        let _ = traffic::of_open_sockets(|traffic| {
            if let Some(call) = state.calls.get_mut(&traffic.cookie) {
                call.count(traffic);
            }
        });
        let gone = state.calls.extract_if(|_, call| call.looks_missed >= MAX_LOOKS_MISSED);
        let gone = Vec::from_iter(gone.map(|(_, call)| call));
        let has_lost_reports = state.has_lost_reports;
        drop(state);
        for mut call in gone {
            // A short connection whose report is lost must not count as a failure.
            call.has_connected |= has_lost_reports;
            self.end(call);
        }
    }

    /// It takes the lock of the ports, whose holder may ask for this one's.
    fn end(&self, call: Call) {
        let Some((address, key)) = call.dial else { return };
        if call.has_connected {
            call.metrics.confirm();
            // Its socket may stay listed for a minute, and must not be counted again when it is found.
            self.ports.note_own_dial(address);
        } else {
            let error = io::Error::other(format!("the app's dial of {address} did not connect"));
            // The app has the kernel's own error, so the proxy's log has nothing to add.
            self.metrics.failed_quietly(key, &error);
        }
    }
}

impl Call {
    fn count(&mut self, traffic: Traffic) {
        self.looks_missed = 0;
        if !traffic.has_connected {
            return;
        }
        self.has_connected = true;
        self.metrics.confirm();
        let (sent, received) = self.counted.unwrap_or((traffic.sent, traffic.received));
        // The kernel clears the counts of a socket that the app closes with a reset.
        self.metrics.count_request_bytes(traffic.sent.saturating_sub(sent) as usize);
        self.metrics.count_response_bytes(traffic.received.saturating_sub(received) as usize);
        self.counted = Some((traffic.sent.max(sent), traffic.received.max(received)));
    }
}
