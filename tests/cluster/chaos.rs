//! `cargo xtask chaos`: faults in an order that a seed chooses, under calls that must stay guarded.

mod faults;
mod invariants;
mod mesh;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::ensure;
use fastrand::Rng;

use self::{
    faults::{Deck, Disturbance, Fault},
    invariants::Counts,
    mesh::{ALWAYS, Mesh, NEVER, SERVER, SERVER_PORT, SOMETIMES, STRANGER, now},
};
use crate::harness::{
    environment,
    packets::Recording,
    tenant::{addresses, text},
    user::operator,
    wait::{KUBELET_PATIENCE, eventually, within},
};

/// A slot of `stat` and the delay of a report, so that a step's window has no request of the last.
const QUIET: Duration = Duration::from_secs(8);
const MAX_RESTARTS: u64 = 3;

struct Run {
    mesh: Mesh,
    lists_sometimes: bool,
    /// When no server may serve the caller `sometimes`. The last range can be open.
    delisted: Vec<Range<f64>>,
    faults: BTreeMap<Fault, usize>,
    counts: BTreeMap<Counts, usize>,
    roots: BTreeSet<String>,
}

#[test]
#[ignore = "it takes half an hour and disturbs the whole cluster, so only `cargo xtask chaos` runs it"]
fn no_fault_lets_a_caller_in_or_a_call_out_of_mutual_tls_or_a_count_go_in_silence() {
    let mut random = Rng::with_seed(environment::chaos_seed());
    let mesh = Mesh::start();
    let filter = format!("tcp port {SERVER_PORT} or tcp port {}", borough_config::ports::TUNNEL);
    let recording = Recording::matching(&filter);
    mesh.start_callers();
    let mut run = Run::new(mesh);
    run.await_recovery();
    run.mesh.pause_callers();

    let mut deck = Deck::new(random.fork());
    let started = Instant::now();
    while started.elapsed().as_secs() < environment::run_minutes() * 60 {
        let faults = deck.deal();
        eprintln!("at {} s: {faults:?}", started.elapsed().as_secs());
        run.step(&faults, random.fork());
    }

    let stranger = addresses(&run.mesh.member.pod(STRANGER));
    invariants::assert_no_meshed_call_was_in_plaintext(&recording.finish(), &stranger);
    run.report();
    // A plane that marked everything as partial, or never rotated, would pass all that is above.
    assert!(run.counts.contains_key(&Counts::Complete), "no step's counts were complete");
    assert!(run.roots.len() > 1, "the root never changed");
}

impl Run {
    fn new(mesh: Mesh) -> Self {
        Self {
            mesh,
            lists_sometimes: true,
            delisted: Vec::new(),
            faults: BTreeMap::new(),
            counts: BTreeMap::new(),
            roots: BTreeSet::new(),
        }
    }

    fn step(&mut self, faults: &[Fault], random: Rng) {
        thread::sleep(QUIET);
        let since = now();
        self.mesh.resume_callers();

        let mut disturbance = Disturbance::new(&self.mesh, random);
        for &fault in faults {
            if fault == Fault::ChangePolicy && !self.lists_sometimes {
                self.delisted.last_mut().unwrap().end = now();
            }
            disturbance.add(fault, &mut self.lists_sometimes);
            *self.faults.entry(fault).or_default() += 1;
        }
        disturbance.hold();

        self.await_recovery();
        self.mesh.pause_callers();
        let served = self.mesh.served();
        invariants::assert_no_unlisted_caller_was_served(&served, &self.delisted);
        let counts = invariants::assert_counts_add_up_or_are_partial(&self.mesh, &served, since);
        eprintln!("  {counts:?}");
        *self.counts.entry(counts).or_default() += 1;
        self.replace_often_killed_replicas();
    }

    /// The kubelet doubles its wait before each restart of a container, up to five minutes. The run
    /// would spend its time on that, and a new pod starts with no wait.
    fn replace_often_killed_replicas(&self) {
        let home = &self.mesh.home;
        for replica in self.mesh.replicas() {
            let restarts = replica["status"]["containerStatuses"][0]["restartCount"].as_u64();
            if restarts >= Some(MAX_RESTARTS) {
                home.admin.kubectl("delete pod").arg(text(&replica["metadata"]["name"])).succeeds();
                home.await_rollout("statefulset/borough-main");
                home.await_check();
            }
        }
    }

    /// The mesh must come back by itself, with the latest Policy at every server.
    fn await_recovery(&mut self) {
        let home = &self.mesh.home;
        eventually("the API server is back", || operator("get --raw /readyz").attempt());
        // This mends an edit that broke it, and changes nothing otherwise.
        self.mesh.apply_policy(self.lists_sometimes);
        let limit = KUBELET_PATIENCE.as_secs();
        for set in ["borough-main", SERVER] {
            let status = format!("rollout status statefulset/{set} --timeout {limit}s");
            home.admin.kubectl(&status).succeeds();
        }
        self.mesh.await_status(ALWAYS, 200);
        self.mesh.await_status(NEVER, 403);
        self.mesh.await_status(SOMETIMES, if self.lists_sometimes { 200 } else { 403 });
        let is_open = self.delisted.last().is_some_and(|range| range.end.is_infinite());
        if !self.lists_sometimes && !is_open {
            self.delisted.push(now()..f64::INFINITY);
        }

        within(KUBELET_PATIENCE, "a rotation ends", || {
            ensure!(home.roots().matches("BEGIN").count() == 1);
            Ok(())
        });
        self.roots.insert(home.roots());
        home.await_check();
    }

    fn report(&self) {
        eprintln!("faults: {:?}", self.faults);
        eprintln!("steps by their counts: {:?}", self.counts);
        eprintln!("{} roots; {} times delisted", self.roots.len(), self.delisted.len());
        for caller in [ALWAYS, SOMETIMES, NEVER, STRANGER] {
            let mut statuses = BTreeMap::<u16, usize>::new();
            for sent in self.mesh.sent_by(caller).unwrap() {
                *statuses.entry(sent.status).or_default() += 1;
            }
            eprintln!("{caller}, requests by status: {statuses:?}");
            assert!(caller == ALWAYS || statuses.contains_key(&403), "{caller} was never refused");
        }
    }
}
