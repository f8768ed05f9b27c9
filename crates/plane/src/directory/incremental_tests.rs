//! Holds the incremental updates of the directory to a rebuild from nothing.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use borough_cluster::model::{Listed, Pod, Service, Slice, Snapshot, TargetPort};
use borough_config::Namespace;
use fastrand::Rng;

use super::{
    Directory, DirectoryWriter, LastBuild, Siblings, build, changes::Changes, fixtures::*,
    rebuild_member, tests::peer,
};

const APPS: [&str; 3] = ["web", "db", "api"];

/// One member's objects, and what its worker keeps between two builds.
struct Tenant {
    namespace: Namespace,
    snapshot: Snapshot,
    last_build: LastBuild,
}

impl Tenant {
    fn new(namespace: &str) -> Self {
        Self {
            namespace: namespace.parse().unwrap(),
            snapshot: snapshot(vec![], vec![], vec![]),
            last_build: LastBuild::default(),
        }
    }

    fn random_event(&mut self, rng: &mut Rng) {
        match rng.u8(..3) {
            0 => {
                let pod = self.random_pod(rng);
                put_or_delete(rng, &mut self.snapshot.pods, pod.name.clone(), pod);
            }
            1 => {
                let service = random_service(rng);
                put_or_delete(rng, &mut self.snapshot.services, service.name.clone(), service);
            }
            _ => {
                let slice = self.random_slice(rng);
                let name = rng.u8(..4).to_string();
                put_or_delete(rng, &mut self.snapshot.slices, name, slice);
            }
        }
    }

    fn random_uid(&self, rng: &mut Rng) -> String {
        format!("{}-{}", self.namespace, rng.u8(..5))
    }

    fn random_pod(&self, rng: &mut Rng) -> Pod {
        let mut pod = pod(&self.random_uid(rng));
        pod.account.namespace = self.namespace.clone();
        pod.labels.insert("app".into(), random_app(rng).into());
        pod.address = is_usual(rng).then(|| random_address(rng));
        pod.node = Some(rng.u8(..2).to_string());
        pod.is_ready = rng.bool();
        pod.finished = !is_usual(rng);
        if !is_usual(rng) {
            pod.plane = "shop/green".parse().ok();
        }
        pod
    }

    fn random_slice(&self, rng: &mut Rng) -> Slice {
        let uids = Vec::from_iter((0..rng.u8(..4)).map(|_| self.random_uid(rng)));
        let pods = Vec::from_iter(uids.iter().map(|uid| (uid.as_str(), is_usual(rng))));
        let mut slice = slice(random_app(rng), rng.u16(8080..8082), &pods);
        for endpoint in &mut slice.endpoints {
            endpoint.address = Some(random_address(rng));
        }
        slice.zones.insert(rng.u8(..2).to_string(), format!("zone-{}", rng.u8(..2)));
        slice
    }
}

fn random_service(rng: &mut Rng) -> Service {
    let mut service = Service { name: random_app(rng).into(), ..service(random_app(rng)) };
    service.headless = !is_usual(rng);
    service.opted_out = !is_usual(rng);
    service.max_requests = rng.bool().then_some(9);
    service.ports[0].target = TargetPort::Number(rng.u16(8080..8082));
    if rng.u8(..4) == 0 {
        service.selector.clear();
    }
    service
}

fn put_or_delete<T>(rng: &mut Rng, objects: &mut Listed<T>, name: String, object: T) {
    let objects = objects.as_mut().unwrap();
    if is_usual(rng) {
        objects.insert(name, Arc::new(object));
    } else {
        objects.remove(&name);
    }
}

fn random_app(rng: &mut Rng) -> &'static str {
    APPS[rng.usize(..APPS.len())]
}

fn random_address(rng: &mut Rng) -> IpAddr {
    [10, 0, 0, rng.u8(..8)].into()
}

fn is_usual(rng: &mut Rng) -> bool {
    rng.u8(..6) > 0
}

#[test]
fn after_any_events_the_directory_is_what_a_rebuild_gives_and_no_proxy_misses_news_of_its_pod() {
    let config = config();
    let peers = BTreeMap::from([("east".parse().unwrap(), peer("same", &["shop/web", "shop/db"]))]);
    let empty = Directory::new(&config, Default::default()).with_peers(peers).unwrap();
    let green = Siblings::from([("shop/green".parse().unwrap(), "green".parse().unwrap())]);
    let rng = &mut Rng::with_seed(1);
    let mut tenants = ["shop", "bank"].map(Tenant::new);
    let mut siblings = Siblings::new();
    let mut directory = empty.clone();
    for event in 0..2000 {
        tenants[rng.usize(..2)].random_event(rng);
        if event % 200 == 199 {
            siblings = if siblings.is_empty() { green.clone() } else { Siblings::new() };
        }
        let mut rebuilt = empty.clone();
        for Tenant { namespace, snapshot, last_build } in &mut tenants {
            let whole = build::member(&config, &siblings, namespace, snapshot).unwrap();
            rebuilt = rebuilt.with_member(namespace, whole).unwrap();
            let member = rebuild_member(&config, &siblings, namespace, snapshot, last_build);
            if let Some(next) = directory.with_member(namespace, member.unwrap()) {
                assert_no_news_is_missed(&directory, &next);
                directory = next;
            }
        }
        assert_eq!(directory.members, rebuilt.members, "event {event}");
        assert_eq!(directory.catalog, rebuilt.catalog, "event {event}");
        assert_eq!(directory.exports, rebuilt.exports, "event {event}");
    }
}

fn assert_no_news_is_missed(before: &Directory, now: &Directory) {
    let changes = Changes::between(before, now);
    for entry in before.pods() {
        let Pod { account, uid, .. } = &*entry.pod;
        let told = now.pod(uid).map(|entry| now.local_pod(entry));
        let has_news = told != Some(before.local_pod(entry));
        assert!(!has_news || changes.concern(&account.namespace, uid), "{uid}");
    }
    let is_noticed =
        changes.is_for_everyone || changes.has_other_meshed_pods || !changes.services.is_empty();
    assert!(is_noticed || before.catalog_for_proxies() == now.catalog_for_proxies());
}

#[test]
fn a_build_shares_the_pods_and_services_that_an_event_has_not_touched() {
    let shop = config().plane.namespace;
    let slices = vec![slice("web", 8080, &[("web-1", true)]), slice("db", 8080, &[("db-1", true)])];
    let services = vec![service("web"), service("db")];
    let mut objects = snapshot(vec![pod("web-1"), pod("db-1")], services, slices);
    let mut last = LastBuild::default();
    let before = rebuild_member(&config(), &[].into(), &shop, &objects, &mut last).unwrap();
    objects.slices.as_mut().unwrap().remove("0");
    let now = rebuild_member(&config(), &[].into(), &shop, &objects, &mut last).unwrap();

    assert!(now.catalog.0["shop/web"].endpoints.is_empty());
    assert!(Arc::ptr_eq(&before.catalog.0["shop/db"], &now.catalog.0["shop/db"]));
    assert!(Arc::ptr_eq(&before.every_pod, &now.every_pod));
    assert!(
        before.pods.values().zip(now.pods.values()).all(|(one, other)| Arc::ptr_eq(one, other))
    );
}

#[test]
fn no_change_is_lost_when_members_are_written_from_several_threads() {
    let writer = DirectoryWriter::new(Directory::new(&config(), Default::default()));
    std::thread::scope(|scope| {
        for namespace in ["shop", "bank", "lab", "zoo"] {
            let writer = &writer;
            scope.spawn(move || {
                let namespace = namespace.parse().unwrap();
                for count in 1..=50 {
                    let services = (0..count).map(|index| service(&format!("s{index}")));
                    let objects = snapshot(vec![], services.collect(), vec![]);
                    let member = build::member(&config(), &[].into(), &namespace, &objects);
                    writer.put_member(&namespace, member.unwrap());
                }
            });
        }
    });
    assert_eq!(writer.reader().current().catalog.0.len(), 200);
}
