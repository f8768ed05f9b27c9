//! Simulates ten years of two federated planes. The reconciler, the stored CA, the certificates,
//! the verifier and the rules by which proxies and peers take roots are the real ones; the network
//! is not.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_config::{Lifetimes, Namespace};
use borough_pki::{
    Authority, CertificateDer, Fingerprint, PendingKey, Roots, Side, Subject, Trust, TrustAnchors,
    ca::{AckStatus, AdminCommand, Party, Settings, TrustAck},
};
use fastrand::Rng;
use serde_json::json;
use tokio::time::Instant;

use super::{CaReconciler, Memory, config};
use crate::state::PeerRecord;

const DAY: Duration = Duration::from_secs(24 * 3600);
const LIFETIMES: Lifetimes = Lifetimes {
    leaf: DAY.saturating_mul(7),
    issuer: DAY.saturating_mul(60),
    root: DAY.saturating_mul(365),
};
const PROXIES: usize = 3;

type Chain = Vec<CertificateDer<'static>>;

struct World {
    random: Rng,
    sites: [Site; 2],
    /// Until this time the planes cannot reach each other, though their pods can.
    apart_until: SystemTime,
    csr: Vec<u8>,
    has_bridges: bool,
    totals: Totals,
}

#[derive(Debug, Default)]
struct Totals {
    rotations: usize,
    cut_writes: usize,
    /// How often a proxy, and a peer, came back knowing none of the roots in force.
    proxies_caught_up: usize,
    peers_caught_up: usize,
}

struct Site {
    settings: Settings,
    store: Arc<Memory>,
    reconciler: Option<CaReconciler>,
    down_until: SystemTime,
    /// The CA as of the plane's last step, and so what its trust ConfigMap says.
    ca: Arc<Authority>,
    peer: PeerRecord,
    peers_ack: Option<TrustAck>,
    proxies: Vec<Proxy>,
    is_forced: bool,
}

struct Proxy {
    anchors: TrustAnchors,
    trust: Trust,
    ack: TrustAck,
    chain: Chain,
    expiry: SystemTime,
    /// Until this time the proxy reaches other pods, but neither its plane nor Kubernetes.
    away_until: SystemTime,
}

fn shop() -> [Namespace; 1] {
    ["shop".parse().unwrap()]
}

fn roots_of(ca: &Authority) -> Roots {
    Roots::new(
        ca.trust_domain(),
        ca.root_set().sequence,
        ca.roots().iter().map(|root| root.to_vec()),
    )
    .unwrap()
}

impl Site {
    fn new(ca: &Authority, peer: &Authority, now: SystemTime) -> Self {
        let store = Arc::<Memory>::default();
        store.secret.lock().ca = Some(ca.to_stored());
        let roots = roots_of(peer).to_bundle();
        let spec = json!({"trustDomain": peer.trust_domain(), "endpoint": "peer:1", "namespaces": shop(), "roots": roots});
        let peer = json!({"configMapUid": "", "spec": spec, "superseded": [], "absent": []});
        let proxy = |_| Proxy {
            anchors: TrustAnchors::new(ca.root_set()),
            trust: Trust::default(),
            ack: TrustAck::default(),
            chain: Chain::new(),
            expiry: now,
            away_until: now,
        };
        Self {
            settings: Settings {
                trust_domain: ca.trust_domain().clone(),
                lifetimes: LIFETIMES,
                ..config().ca_settings()
            },
            store,
            reconciler: None,
            down_until: now,
            ca: Arc::new(ca.clone()),
            peer: serde_json::from_value(peer).unwrap(),
            peers_ack: None,
            proxies: (0..PROXIES).map(proxy).collect(),
            is_forced: false,
        }
    }

    fn is_rotating(&self) -> bool {
        self.ca.rotation(&self.settings).is_some() || !self.store.secret.lock().commands.is_empty()
    }

    fn trust(&self, now: SystemTime) -> Trust {
        let own = self.ca.root_set().trust(self.ca.trust_domain(), shop()).unwrap();
        own.clone()
            .with_domain(self.peer.spec.trust_domain.clone(), &self.peer.anchors(now), shop())
            .unwrap_or(own)
    }

    /// Says whether the root in use has changed.
    async fn step(&mut self, now: SystemTime) -> bool {
        let proxies = self.proxies.iter().map(|proxy| AckStatus {
            party: Party::Namespace { namespace: shop()[0].clone() },
            ack: (proxy.away_until <= now).then(|| proxy.ack.clone()),
        });
        let peer = AckStatus {
            party: Party::Peer { name: "peer".parse().unwrap() },
            ack: self.peers_ack.clone(),
        };
        let acks: Vec<_> = proxies.chain([peer]).collect();
        let is_ready = self.reconciler.is_some();
        let reconciler = self.reconciler.get_or_insert_with(|| {
            CaReconciler::new(self.settings.clone(), self.store.clone(), true)
        });
        reconciler.step(is_ready.then_some(&acks), now).await;
        let before = std::mem::replace(&mut self.ca, reconciler.authority().unwrap());
        before.signing_root() != self.ca.signing_root()
    }
}

impl World {
    fn sign(&self, site: usize, subject: Subject, now: SystemTime) -> Chain {
        let mut chain =
            self.sites[site].ca.issue(&subject, &self.csr, LIFETIMES.leaf, now).unwrap();
        chain.truncate(if self.has_bridges { usize::MAX } else { 2 });
        chain
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    fn days(&mut self, most: u32) -> Duration {
        (most * DAY).mul_f64(self.random.f64())
    }

    /// Injects random faults and rotations. A forced rotation may cut off an absent proxy, as the
    /// manual says, so one is forced only when it is a peer that cannot be reached.
    fn disturb(&mut self, index: usize, now: SystemTime) {
        let absence = self.days(400);
        let downtime = self.days(2);
        let parting = self.days(80);
        let [leaves, crashes, parts, rotates] = [40, 60, 150, 200].map(|count| self.one_in(count));
        let is_apart = now < self.apart_until;
        let forces = self.one_in(25);
        let cut = self.one_in(3).then(|| self.random.bool());
        let site = &mut self.sites[index];
        let proxy = self.random.usize(1..PROXIES);
        // After a write whose answer was lost, `ca` may be older than what is stored.
        site.is_forced &= site.reconciler.is_none() || site.is_rotating();
        if leaves && !site.is_forced && site.proxies[proxy].away_until <= now {
            site.proxies[proxy].away_until = now + absence;
        }
        if crashes {
            site.reconciler = None;
            site.down_until = now + downtime;
        }
        if parts && now > self.apart_until + 30 * DAY {
            self.apart_until = now + parting;
        }
        let force = forces
            && is_apart
            && site.proxies.iter().all(|proxy| proxy.away_until <= now || proxy.expiry < now);
        if (rotates || force) && !site.is_rotating() {
            site.store.submit(&AdminCommand::Rotate { force, own_root: false });
            site.is_forced = force;
        }
        *site.store.cut.lock() = cut;
    }

    async fn run_plane(&mut self, index: usize, now: SystemTime) {
        let site = &mut self.sites[index];
        let was_armed = site.store.cut.lock().is_some();
        self.totals.rotations += usize::from(site.step(now).await);
        if was_armed && site.store.cut.lock().is_none() {
            self.totals.cut_writes += 1;
            site.reconciler = None;
        }
    }

    fn serve_proxies(
        &mut self,
        index: usize,
        plane: &Chain,
        now: SystemTime,
    ) -> Result<(), String> {
        let ca = self.sites[index].ca.clone();
        let trust = self.sites[index].trust(now);
        let held = [ca.roots(), self.sites[index].peer.anchors(now)].concat();
        for number in 0..PROXIES {
            let is_mounted = self.one_in(2);
            let is_prompt = self.one_in(2) || self.sites[index].is_forced;
            let proxy = &mut self.sites[index].proxies[number];
            if now < proxy.away_until {
                continue;
            }
            if !proxy.anchors.in_force().roots.iter().any(|root| ca.roots().contains(root)) {
                self.totals.proxies_caught_up += 1;
            }
            let connects = |anchors: &TrustAnchors| {
                anchors.in_force().trust(ca.trust_domain(), []).unwrap().verify(
                    plane,
                    Side::Server,
                    now,
                )
            };
            if is_mounted
                || (*proxy.anchors.in_force() != ca.root_set() && connects(&proxy.anchors).is_err())
            {
                assert!(!proxy.anchors.update_from_config_map(ca.root_set()));
                connects(&proxy.anchors)
                    .map_err(|error| format!("a proxy cannot verify its plane: {error}"))?;
            }
            assert!(
                proxy.anchors.update_from_plane(ca.root_set(), &proxy.anchors.verified_roots())
            );
            proxy.trust = trust.clone();
            proxy.ack.roots = held.iter().map(|root| Fingerprint::of(root)).collect();

            let is_due = proxy.expiry < now + LIFETIMES.leaf / 2;
            if is_due || (proxy.ack.signed_under != Some(ca.signing_root()) && is_prompt) {
                let account = "web".parse().unwrap();
                let uid = "u1".parse().unwrap();
                let chain = self.sign(
                    index,
                    Subject::Pod { namespace: shop()[0].clone(), account, uid, epoch: None },
                    now,
                );
                let proxy = &mut self.sites[index].proxies[number];
                proxy.chain = chain;
                proxy.expiry = ca.issuer_expiry().min(now + LIFETIMES.leaf);
                proxy.ack.signed_under = Some(ca.signing_root());
            }
        }
        Ok(())
    }

    fn follow(&mut self, index: usize, other: &Chain, now: SystemTime) -> Result<(), String> {
        let site = &self.sites[index];
        let sent = roots_of(&self.sites[1 - index].ca);
        site.trust(now)
            .verify(other, Side::Server, now)
            .map_err(|error| format!("a plane cannot verify its peer: {error}"))?;
        let known = site.peer.anchors(now);
        self.totals.peers_caught_up +=
            usize::from(!sent.iter().any(|root| known.contains(&root.der)));
        let connected = || site.proxies.iter().filter(|proxy| proxy.away_until <= now);
        let held = known.iter().map(|root| Fingerprint::of(root));
        let roots =
            held.filter(|root| connected().all(|proxy| proxy.ack.roots.contains(root))).collect();
        self.sites[1 - index].peers_ack = Some(TrustAck { roots, signed_under: None });
        self.sites[index].peer.follow(&sent);
        Ok(())
    }

    /// A proxy is live while its certificate has not expired.
    fn check(&self, now: SystemTime) -> Result<(), String> {
        let live =
            || self.sites.iter().flat_map(|site| &site.proxies).filter(|proxy| now < proxy.expiry);
        let mut trusts: Vec<_> = live().map(|proxy| &proxy.trust).collect();
        trusts.dedup();
        for (trust, caller) in
            trusts.iter().flat_map(|trust| live().map(move |caller| (trust, caller)))
        {
            trust
                .verify(&caller.chain, Side::Client, now)
                .map_err(|error| format!("a proxy cannot verify another: {error}"))?;
        }
        Ok(())
    }

    async fn tick(&mut self, now: SystemTime) -> Result<(), String> {
        let mut planes = [None, None];
        for (index, plane) in planes.iter_mut().enumerate() {
            self.disturb(index, now);
            if self.sites[index].down_until <= now {
                self.run_plane(index, now).await;
                let chain = self.sign(index, Subject::Plane { dns_names: vec![] }, now);
                self.serve_proxies(index, plane.insert(chain), now)?;
            }
        }
        match planes {
            [Some(first), Some(second)] if self.apart_until <= now => {
                self.follow(0, &second, now)?;
                self.follow(1, &first, now)?;
            }
            _ => self.sites.iter_mut().for_each(|site| site.peers_ack = None),
        }
        self.check(now)
    }
}

async fn ten_years(seed: u64, has_bridges: bool) -> Result<Totals, String> {
    let started = Instant::now();
    let origin = SystemTime::UNIX_EPOCH + 21_000 * DAY;
    let [a, b] = ["a", "b"]
        .map(|name| Authority::with_own_root(name.parse().unwrap(), &LIFETIMES, origin).unwrap());
    let mut world = World {
        random: Rng::with_seed(seed),
        sites: [Site::new(&a, &b, origin), Site::new(&b, &a, origin)],
        apart_until: origin,
        csr: PendingKey::generate().unwrap().csr().to_vec(),
        has_bridges,
        totals: Totals::default(),
    };
    while started.elapsed() < 3653 * DAY {
        let failure = world.tick(origin + started.elapsed()).await;
        failure.map_err(|cause| {
            format!("seed {seed}, day {}: {cause}", started.elapsed().as_secs() / DAY.as_secs())
        })?;
        let is_busy = world.sites.iter().any(Site::is_rotating) && world.one_in(2);
        let seconds = world.random.u64(1..if is_busy { 60 } else { 6 * DAY.as_secs() });
        tokio::time::advance(Duration::from_secs(seconds)).await;
    }
    Ok(world.totals)
}

/// Set `BOROUGH_SEED` to try another history.
#[tokio::test(start_paused = true)]
async fn for_ten_years_all_live_parties_can_verify_each_other() {
    let seed = std::env::var("BOROUGH_SEED").map_or(1, |seed| seed.parse().unwrap());
    let totals = ten_years(seed, true).await.unwrap();
    eprintln!("{totals:?}");
    let Totals { rotations, cut_writes, proxies_caught_up, peers_caught_up } = totals;
    assert!(rotations >= 28 && cut_writes >= 50 && proxies_caught_up > 0 && peers_caught_up > 0);
}

#[tokio::test(start_paused = true)]
async fn the_simulation_finds_the_outage_that_bridges_prevent() {
    assert!(ten_years(1, false).await.unwrap_err().contains("cannot verify"));
}
