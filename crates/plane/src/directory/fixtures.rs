//! Objects in memory, for tests.

use std::{sync::Arc, time::SystemTime};

use borough_api::{
    catalog::{self, Catalog},
    v1::Endpoint,
};
use borough_cluster::model::{
    Account, Listed, Pod, Service, ServicePort, Slice, SliceEndpoint, Snapshot, TargetPort,
    Workload,
};
use borough_config::keys;
use borough_pki::{Authority, PeerIdentity, Roots};
use serde_json::json;

use super::{CaSnapshot, Directory, FederatedPeer, Member, build};
use crate::config::Config;

pub(crate) fn config() -> Config {
    Config::new("shop/main".parse().unwrap(), "example.test/borough:dev".into())
}

/// A meshed pod of `shop`. `web-1` has the UID `web-1`, and belongs to the Deployment `web`.
pub(crate) fn pod(name: &str) -> Pod {
    let app = name.split('-').next().unwrap();
    Pod {
        name: name.into(),
        uid: name.parse().unwrap(),
        account: Account { namespace: "shop".parse().unwrap(), name: app.parse().unwrap() },
        workload: Workload { kind: "Deployment".into(), name: app.into() },
        labels: [("app".into(), app.into())].into(),
        address: Some([10, 0, 0, 1].into()),
        plane: Some(config().plane),
        finished: false,
        ports: vec![(Some("http".into()), 8080)],
        probed_ports: [].into(),
        loopback_ports: [].into(),
        opaque_ports: [].into(),
        proxy_protocol_ports: [].into(),
        has_other_ports: false,
        on_host_network: false,
        other_address: None,
        node: None,
        node_addresses: vec![],
        probes: vec![],
        opens_any_port: true,
        has_started: true,
        is_ready: true,
        is_terminating: false,
        proxy_image: None,
        inject_request: None,
        workload_api: None,
        wants_workers: false,
    }
}

pub(crate) fn service(app: &str) -> Service {
    let port =
        ServicePort { name: String::new(), port: 80, target: TargetPort::Name("http".into()) };
    Service {
        name: app.into(),
        selector: [("app".into(), app.into())].into(),
        ports: vec![port],
        ..Service::default()
    }
}

pub(crate) fn slice(service: &str, port: u16, pods: &[(&str, bool)]) -> Slice {
    let endpoints = pods.iter().map(|&(uid, ready)| SliceEndpoint {
        pod_uid: uid.parse().ok(),
        address: None,
        ready,
        hostname: None,
        zone: Some("west-1a".into()),
        topology: Default::default(),
    });
    Slice {
        service: service.into(),
        ports: [(String::new(), port)].into(),
        endpoints: endpoints.collect(),
        zones: [].into(),
    }
}

pub(crate) fn snapshot(pods: Vec<Pod>, services: Vec<Service>, slices: Vec<Slice>) -> Snapshot {
    fn listed<T>(objects: Vec<T>) -> Listed<T> {
        Some(
            objects
                .into_iter()
                .enumerate()
                .map(|(index, object)| (index.to_string(), Arc::new(object)))
                .collect(),
        )
    }
    Snapshot {
        pods: listed(pods),
        services: listed(services),
        slices: listed(slices),
        config_maps: listed(vec![]),
        ..Snapshot::default()
    }
}

/// Each pod is in its own namespace, and the Services are in `shop`.
pub(crate) fn directory(pods: Vec<Pod>, services: Vec<Service>, slices: Vec<Slice>) -> Directory {
    let (home, away) = pods.into_iter().partition(|pod| pod.account.namespace.as_str() == "shop");
    let mut directory = Directory::new(&config(), Default::default());
    for (namespace, snapshot) in
        [("shop", snapshot(home, services, slices)), ("bank", snapshot(away, vec![], vec![]))]
    {
        let namespace = namespace.parse().unwrap();
        let member = build::member(&config(), &[].into(), &namespace, &snapshot).unwrap();
        directory = directory.with_member(&namespace, member).unwrap();
    }
    directory
}

/// A meshed pod of the other member, `bank`.
pub(crate) fn bank_pod(name: &str) -> Pod {
    let mut pod = pod(name);
    pod.account.namespace = "bank".parse().unwrap();
    pod
}

/// The directory after a namespace with this UID, and with no pods yet, has become the member of that name.
pub(crate) fn with_namespace_uid(directory: &Directory, namespace: &str, uid: &str) -> Directory {
    let member = Member { namespace_uid: uid.into(), is_listed: true, ..Member::default() };
    directory.with_member(&namespace.parse().unwrap(), member).unwrap()
}

/// A ready pod of the plane's gateway, with this name and UID.
pub(crate) fn gateway_pod(name: &str) -> Pod {
    let labels =
        [(keys::PLANE_NAMESPACE, "shop"), (keys::PLANE_NAME, "main"), (keys::ROLE, "gateway")];
    let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let mut pod = Pod { labels, plane: None, ..pod(name) };
    pod.account.name = config().plane.gateway_account();
    pod
}

/// The one endpoint of [`east`], as its plane sends it. Its address is that of every local pod.
pub(crate) fn east_endpoint() -> Endpoint {
    Endpoint {
        pod_uid: "api-1".into(),
        address: "10.0.0.1".into(),
        other_address: "fd00::1".into(),
        zone: "west-1a".into(),
        spiffe_id: "spiffe://east/ns/pay/sa/api".into(),
        target_ports: [(80, 8080)].into(),
        ..Endpoint::default()
    }
}

/// A peer behind a gateway. It exports `pay/api`, and `shop/web` is exported to it.
pub(crate) fn east() -> FederatedPeer {
    let now = SystemTime::now();
    let ca = Authority::generate("east".parse().unwrap(), now).unwrap();
    let roots = Roots::new(ca.trust_domain(), 1, [ca.roots()[0].to_vec()]).unwrap();
    let spec = json!({
        "trustDomain": "east",
        "endpoint": "east.test:443",
        "gateway": true,
        "namespaces": ["pay"],
        "exports": ["shop/web"],
        "roots": roots.to_bundle(),
    });
    let record = json!({"configMapUid": "", "spec": spec, "superseded": [], "absent": []});
    let endpoints = [("api-1".to_owned(), east_endpoint())].into();
    let api = Arc::new(catalog::Service { endpoints, ..catalog::Service::default() });
    let imports = Catalog([("pay/api".into(), api)].into());
    FederatedPeer::new(serde_json::from_value(record).unwrap(), roots, imports, now)
}

/// The directory with this as its one peer, under the name `east`.
pub(crate) fn with_peer(directory: &Directory, peer: FederatedPeer) -> Directory {
    directory.with_peers([("east".parse().unwrap(), peer)].into()).unwrap()
}

pub(crate) fn with_east(directory: &Directory) -> Directory {
    with_peer(directory, east())
}

pub(crate) fn with_revoked(directory: &Directory, revocation: &str) -> Directory {
    let ca = CaSnapshot { revoked: [revocation.parse().unwrap()].into(), ..CaSnapshot::default() };
    Directory { ca: Arc::new(ca), ..directory.clone() }
}

/// The holder of a certificate with this SPIFFE ID.
pub(crate) fn identity(id: &str, pod_uid: Option<&str>) -> PeerIdentity {
    PeerIdentity {
        id: id.parse().unwrap(),
        pod_uid: pod_uid.map(|uid| uid.parse().unwrap()),
        epoch: None,
        gateway_of: None,
        not_after: SystemTime::now(),
    }
}
