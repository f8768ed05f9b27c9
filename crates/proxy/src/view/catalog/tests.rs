use std::{
    net::{IpAddr, Ipv4Addr},
    pin::pin,
    task::{Context, Waker},
};

use borough_api::catalog;
use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::select,
    test_runner::RngSeed,
};

use super::*;

/// With spellings that must come back as they were, though they parse as an address or a UUID.
const UIDS: [&str; 6] = [
    "0b1c2d3e-4f50-4172-8394-a5b6c7d8e9fa",
    "0B1C2D3E-4F50-4172-8394-A5B6C7D8E9FA",
    "+b1c2d3e4-f50-4172-8394-a5b6c7d8e9fa",
    "10.0.0.1",
    "web-é",
    "",
];
/// The first four have the same 32 bits in the index.
const ADDRESSES: [&str; 7] = ["10.0.0.1", "::a00:1", "a00:1::", "A00:1::", "10.0.0.2", "x", ""];
const IDS: [&str; 4] = ["", "id", "spiffe://d/ns/shop/sa/web", "spiffe://d/ns/bank/sa/web"];
const KEYS: [&str; 5] = ["shop/*", "shop/web", "shop/web@east", "bank/web", "bank-2/web"];

fn text(choices: &'static [&'static str]) -> impl Strategy<Value = String> {
    select(choices).prop_map(String::from)
}

fn services() -> impl Strategy<Value = Arc<Service>> {
    let endpoint = (text(&UIDS), text(&ADDRESSES), text(&ADDRESSES), text(&IDS), 80..82u32);
    let endpoint = endpoint.prop_map(|(pod_uid, address, other_address, spiffe_id, port)| {
        let target_ports = [(80, port)].into();
        Endpoint { pod_uid, address, other_address, spiffe_id, target_ports, ..Default::default() }
    });
    let parts = (vec(endpoint, 0..4), vec(text(&ADDRESSES), 0..2), any::<bool>());
    parts.prop_map(|(endpoints, addresses, imported)| {
        let endpoints = endpoints.into_iter().map(|endpoint| (endpoint.pod_uid.clone(), endpoint));
        let spec = ServiceSpec { addresses, imported, ports: vec![80], ..Default::default() };
        Arc::new(Service { spec, endpoints: endpoints.collect() })
    })
}

fn catalogs() -> impl Strategy<Value = catalog::Catalog> {
    btree_map(text(&KEYS).prop_map(Arc::from), services(), 0..5).prop_map(catalog::Catalog)
}

/// The keys of the address's holders, by a search of all Services.
fn holders_in(catalog: &catalog::Catalog, address: IpAddr) -> BTreeSet<&str> {
    let is_it = |text: &String| text.parse() == Ok(address);
    let holders = catalog.0.iter().filter(|(key, service)| {
        let own_path = format!("/ns/{}/sa/", namespace_of(key));
        let mut pods = service.endpoints.values().filter(|pod| pod.spiffe_id.contains(&own_path));
        !service.spec.imported
            && (service.spec.addresses.iter().any(is_it)
                || pods.any(|pod| is_it(&pod.address) || is_it(&pod.other_address)))
    });
    holders.map(|(key, _)| &**key).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn after_any_changes_it_holds_what_the_plane_does(states in vec(catalogs(), 1..4)) {
        let mut sent = catalog::Catalog::default();
        let mut held = Catalog::default();
        for state in states {
            let mut editor = Editor::of(held);
            for change in sent.advance_to(&state).into_iter().flatten() {
                editor.apply(change);
            }
            held = editor.finish();
            let decoded = held.entries().map(|entry| (entry.key().into(), entry.service().clone()));
            prop_assert_eq!(&catalog::Catalog(decoded.collect()), &state);
            for address in ADDRESSES.iter().filter_map(|text| text.parse().ok()) {
                let holders = held.holders(address);
                let keys = BTreeSet::from_iter(holders.iter().map(|holder| holder.entry.key()));
                prop_assert_eq!(keys, holders_in(&state, address));
            }
        }
    }
}

/// Each Service has an account and `pods` pods of its own, which are also among its namespace's.
fn shop(services: u32, pods: u32) -> Catalog {
    let mut editor = Editor::of(Catalog::default());
    for index in 0..services {
        let endpoint = |pod: u32, port: u32| Endpoint {
            pod_uid: format!("{index:08x}-4f50-4172-8394-{pod:012x}"),
            address: Ipv4Addr::from_bits(0x0a40_0000 + index * pods + pod).to_string(),
            spiffe_id: format!("spiffe://main.shop.borough/ns/shop/sa/app-{index}"),
            target_ports: [(port, 8080)].into(),
            zone: format!("west-{}", pod % 3),
            ..Default::default()
        };
        let addresses = vec![Ipv4Addr::from_bits(0x0a60_0000 + index).to_string()];
        let spec = ServiceSpec { by_address: true, addresses, ..Default::default() };
        let at_port = |port| (0..pods).map(|pod| endpoint(pod, port)).collect();
        editor.put(&format!("shop/app-{index}"), spec, at_port(80));
        let spec = Some(ServiceSpec { by_address: true, headless: true, ..Default::default() });
        let service = "shop/*".into();
        editor.apply(ServiceChange { service, spec, put: at_port(8080), ..Default::default() });
    }
    editor.finish()
}

fn has_grown(catalog: &Catalog) -> bool {
    let waiting = pin!(catalog.until_more_are_in_use());
    waiting.poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

fn size(catalog: &Catalog) -> usize {
    catalog.namespaces.values().map(|packed| packed.size()).sum()
}

#[test]
fn a_service_takes_under_100_bytes_and_each_pod_under_70() {
    for pods in [1, 2, 10] {
        let bytes = size(&shop(100, pods)) / 100;
        assert!(bytes < 100 + 70 * pods as usize, "{bytes} with {pods} pods");
    }
}

#[test]
fn what_changes_replace_does_not_pile_up() {
    let mut catalog = shop(10, 2);
    let first = size(&catalog);
    for port in 0..100 {
        catalog.edit("shop/app-0", |service| service.spec.ports = vec![port]);
    }
    assert!(size(&catalog) < first + 100);
}

#[test]
fn only_a_service_that_is_asked_for_is_in_use_and_only_until_it_is_deleted() {
    let catalog = shop(3, 1);
    assert_eq!(catalog.holders([10, 64, 0, 1].into()).len(), 2);
    assert_eq!(catalog.addresses().of_meshed_pods().count(), 3);
    assert_eq!(catalog.in_use().unwrap().key_hashes, [0; 0]);
    assert!(!has_grown(&catalog));

    catalog.get("shop/app-1");
    assert!(has_grown(&catalog));
    assert_eq!(catalog.in_use().unwrap().key_hashes, [key_hash("shop/app-1")]);

    let mut editor = Editor::of(catalog);
    editor.apply(ServiceChange {
        service: "shop/app-1".into(),
        removed: true,
        ..Default::default()
    });
    assert_eq!(editor.finish().in_use().unwrap().key_hashes, [0; 0]);
}

#[test]
fn a_proxy_that_uses_too_many_services_to_name_asks_for_all() {
    let catalog = shop(MAX_SERVICES_IN_USE as u32, 0);
    for entry in catalog.entries() {
        assert!(catalog.in_use().is_some());
        entry.service();
    }
    assert_eq!(catalog.in_use(), None);
}

#[test]
fn a_service_in_use_keeps_its_arc_through_a_change_of_another() {
    let mut catalog = shop(2, 1);
    let before = catalog.get("shop/app-0").unwrap().clone();
    catalog.edit("shop/app-1", |service| service.endpoints.clear());
    assert!(Arc::ptr_eq(&before, catalog.get("shop/app-0").unwrap()));
}

#[test]
fn the_addresses_of_a_service_that_has_opted_out_are_not_meshed() {
    let mut catalog = shop(2, 1);
    catalog.edit("shop/app-1", |service| service.spec.by_address = false);
    let addresses = catalog.addresses();
    let ip = |network, host| IpAddr::from([10, network, 0, host]);
    assert_eq!(Vec::from_iter(addresses.of_meshed_services()), [ip(96, 0)]);
    assert_eq!(Vec::from_iter(addresses.of_meshed_pods()), [ip(64, 0)]);
    assert_eq!(addresses.unmeshed(), [ip(64, 1), ip(96, 1)].into());
}

#[test]
fn a_pod_on_its_nodes_network_never_makes_that_node_a_members() {
    let node = IpAddr::from([10, 0, 0, 3]);
    for spiffe_id in IDS {
        let agent = Endpoint {
            pod_uid: "agent".into(),
            address: node.to_string(),
            spiffe_id: spiffe_id.into(),
            on_host_network: true,
            ..Default::default()
        };
        let spec = ServiceSpec { by_address: true, ..Default::default() };
        let service = Service { spec, endpoints: [("agent".into(), agent)].into() };
        let mut catalog = Catalog::default();
        catalog.insert("shop/agent", service.clone());
        // This packs the namespace anew.
        catalog.insert("shop/other", Service::default());
        assert_eq!(**catalog.get("shop/agent").unwrap(), service);
        assert!(!catalog.has_address(node) && catalog.holders(node).is_empty(), "{spiffe_id}");
    }
}
