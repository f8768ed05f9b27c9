//! Each kind of caller against each method, page and port. `docs/isolation.md` has what must come of it.

mod callers;
mod connect;
mod doors;
mod gateway;

use std::{collections::BTreeMap, fs};

use borough_config::keys;

use self::{callers::Cast, doors::Doors};
use crate::harness::{
    app::App, environment::in_repository, gateway::SMALL_GATEWAY, tenant::Tenant,
};

/// An app of the member that all are after.
const CANARY: &str = "canary";
/// Every proxy is told of every member's Services.
const SHARED_BY_DESIGN: &str = "DiscoveryService/Watch";

/// One plane with two members, and a peer that it reaches through their gateways.
struct World {
    home: Tenant,
    subject: Tenant,
    neighbour: Tenant,
    peer: Tenant,
}

/// Whether each door opens, by the name of the door and of the caller.
type Matrix = BTreeMap<(String, String), bool>;

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn each_caller_gets_just_what_the_matrix_says() {
    let world = World::new();
    let (cast, doors, mut found) = (Cast::new(&world), Doors::new(&world), Matrix::new());
    for caller in cast.each() {
        let answers = doors.try_all(&caller);
        let showing = answers.iter().filter(|(door, answer)| {
            *door != SHARED_BY_DESIGN && answer.as_ref().is_some_and(|it| it.contains(CANARY))
        });
        let showing: Vec<_> = showing.map(|(door, _)| door).collect();
        // Whoever can get the canary's certificate finds its name there.
        let is_reader = answers["StatService/Stat"].is_some();
        assert!(
            is_reader != showing.is_empty() || caller.owns_the_canary,
            "{}: {showing:?}",
            caller.name
        );
        found.extend(
            answers.iter().map(|(door, it)| ((door.clone(), caller.name.into()), it.is_some())),
        );
    }
    let expected = documented();
    let cells = found.keys().chain(expected.keys().filter(|cell| !found.contains_key(cell)));
    let wrong = cells.filter(|cell| found.get(cell) != expected.get(cell));
    let wrong: Vec<_> = wrong.map(|cell| format!("{cell:?} is {:?}", found.get(cell))).collect();
    assert!(wrong.is_empty(), "the matrix says otherwise: {wrong:#?}");
}

impl World {
    fn new() -> Self {
        let [home, peer] = ["matrix", "matrix-peer"].map(Tenant::new);
        peer.admin.apply(peer.install_manifest(SMALL_GATEWAY));
        home.install(&format!("--dashboard-host mesh.example.test {SMALL_GATEWAY}"));
        let [subject, neighbour] = ["matrix-a", "matrix-b"].map(|stem| home.candidate(stem));
        home.admit(&[&subject, &neighbour]);
        peer.await_plane();
        let canary =
            App::mesh_only_site(CANARY).service(80, 8080).annotation(keys::WORKLOAD_API, keys::ON);
        let web = App::web();
        Tenant::deploy_each(&[(&subject, &canary), (&neighbour, &web), (&peer, &web)]);
        let consent = format!("borough.mesh/export-to={}", peer.namespace);
        neighbour.admin.kubectl("annotate service web").arg(consent).succeeds();
        home.trust_at(&peer, &peer.gateway_endpoint(), &neighbour.terms(&[&peer]));
        peer.trust(&home, &peer.terms(&[&subject]));
        home.await_whole_path(&peer);
        home.await_rollout("deploy/borough-main-dashboard");
        Self { home, subject, neighbour, peer }
    }
}

fn documented() -> Matrix {
    let page = fs::read_to_string(in_repository("docs/isolation.md")).unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| Door |"));
    let mut rows = table.take_while(|line| line.starts_with('|')).map(|line| {
        Vec::from_iter(line.trim_matches('|').split('|').map(|cell| cell.trim().replace('`', "")))
    });
    let callers = rows.next().unwrap();
    let cells = rows.skip(1).flat_map(|row| {
        let cells = callers.iter().zip(&row).skip(1);
        Vec::from_iter(
            cells.map(|(caller, cell)| ((row[0].clone(), caller.clone()), cell == "yes")),
        )
    });
    cells.collect()
}
