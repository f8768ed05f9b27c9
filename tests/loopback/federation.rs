//! Calls between the pods of planes that have different CAs.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::ensure;
use borough_api::v1::StatRequest;
use borough_cluster::Store;
use borough_config::document::{Body, DATA_KEY, Document, FederationSpec};
use borough_demo::{
    ADMIN,
    sandbox::{Pod, Process, Sandbox, ServiceSpec, eventually},
};
use borough_pki::{
    Authority, PendingKey, Subject, Trust,
    tls::{self, Keyring},
};
use hickory_proto::{op::ResponseCode, rr::RecordType};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    membership::lab,
    mesh::*,
    tcp::{assert_reset, pass},
    tunnel::open,
};

const ACCEPTED: Option<u8> = Some(0);
const NOT_EXPORTED: Option<u8> = Some(3);

/// Another plane, whose pod `teller` is also behind the Service `teller`.
pub struct Other {
    pub sandbox: Sandbox,
    pub plane: Option<Process>,
    pub teller: Pod,
    _proxy: Process,
    _dir: Option<TempDir>,
}

impl Other {
    pub async fn beside(mesh: &Mesh, namespace: &str) -> Self {
        Self::start(
            mesh.sandbox.neighbour(format!("{namespace}/main").parse().unwrap(), ADMIN).unwrap(),
            None,
        )
        .await
    }

    pub async fn of(sandbox: Sandbox) -> Self {
        Self::start(sandbox, None).await
    }

    /// With the same names as ours, in a cluster of its own.
    async fn in_another_cluster() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut sandbox = Sandbox::create(dir.path(), "shop/main".parse().unwrap(), ADMIN).unwrap();
        sandbox.plane.trust_domain = "east.example".parse().unwrap();
        Self::start(sandbox, Some(dir)).await
    }

    async fn start(mut sandbox: Sandbox, dir: Option<TempDir>) -> Self {
        sandbox.put_service(ServiceSpec::of("teller", SERVICE_PORT, APP_PORT)).unwrap();
        let plane = sandbox.start_plane().await.unwrap();
        let namespace = sandbox.plane.plane.namespace.clone();
        let (teller, proxy) =
            start_pod(&mut sandbox, namespace.as_str(), "teller", &[APP_PORT]).await;
        Self { sandbox, plane: Some(plane), teller, _proxy: proxy, _dir: dir }
    }

    /// What its admin can make with its CA's key: a certificate of any name. A member's has its present epoch.
    pub async fn sign(&self, mesh: &Mesh, domain: &str, mut subject: Subject) -> Arc<Keyring> {
        if let Subject::Pod { namespace, epoch, .. } = &mut subject {
            let offer = stored_state(&self.sandbox)["offers"][namespace.as_str()].take();
            *epoch = offer["epoch"].as_str().map(|text| text.parse().unwrap());
        }
        let stored = std::fs::read(self.sandbox.folder.ca_file(&self.sandbox.plane.plane)).unwrap();
        let mut stored: serde_json::Value = serde_json::from_slice(&stored).unwrap();
        stored["trustDomain"] = json!(domain);
        let keyring =
            keyring_from(&Authority::from_stored(stored.to_string().as_bytes()).unwrap(), &subject);
        keyring.trust.store(mesh.trust().await.into());
        keyring
    }
}

pub fn keyring_from(ca: &Authority, subject: &Subject) -> Arc<Keyring> {
    let key = PendingKey::generate().unwrap();
    let now = SystemTime::now();
    let chain = ca.issue(subject, key.csr(), Duration::from_secs(3600), now).unwrap();
    let trust = Trust::default().with_domain(ca.trust_domain().clone(), &ca.roots(), []).unwrap();
    let keyring = Keyring::anonymous(trust);
    keyring
        .credential
        .store(Some(Arc::new(key.certified(chain, &keyring.trust.load(), now).unwrap())));
    keyring
}

/// With the UID of our own pod `web`.
pub fn workload(mesh: &Mesh, namespace: &str) -> Subject {
    Subject::Pod {
        namespace: namespace.parse().unwrap(),
        account: "web".parse().unwrap(),
        uid: mesh.web.uid.clone(),
        epoch: None,
    }
}

pub async fn trust(
    ours: &Sandbox,
    name: &str,
    theirs: &Sandbox,
    namespaces: &[&str],
    exports: &[&str],
) -> FederationSpec {
    let spec = ours.federation_for(theirs, namespaces, exports).await.unwrap();
    ours.trust(name, spec.clone()).unwrap();
    spec
}

/// Each lists the other's own namespace, and exports its one Service.
pub async fn federated() -> (Mesh, Other, FederationSpec) {
    let mesh = Mesh::start().await;
    let bank = Other::beside(&mesh, "bank").await;
    let spec = trust(&mesh.sandbox, "bank", &bank.sandbox, &["bank"], &["shop/api"]).await;
    trust(&bank.sandbox, "shop", &mesh.sandbox, &["shop"], &["bank/teller"]).await;
    document_status(&mesh.sandbox, "bank", "Federated").await;
    (mesh, bank, spec)
}

/// Waits until api's proxy gives this verdict.
pub async fn until_verdict(mesh: &Mesh, keyring: &Arc<Keyring>, port: u16, expected: Option<u8>) {
    let given = eventually(async || {
        let verdict = open(mesh, keyring, tls::TUNNEL, port).await;
        ensure!(verdict == expected, "{verdict:?}");
        Ok(())
    });
    given.await.unwrap();
    while has_caller(&mesh.app).await {}
}

async fn until_withheld(pod: &Pod, name: &str) {
    let withheld = eventually(async || {
        ensure!(pod.resolve(name).await.is_err());
        Ok(())
    });
    withheld.await.unwrap();
}

#[tokio::test]
async fn a_peers_ca_counts_only_for_its_own_domain_and_its_listed_namespaces() {
    let (mesh, bank, _) = federated().await;
    let third = Other::beside(&mesh, "third").await;
    trust(&mesh.sandbox, "third", &third.sandbox, &["third"], &["shop/api"]).await;
    for (signer, domain, namespace) in
        [(&bank, "main.bank.borough", "bank"), (&third, "main.third.borough", "third")]
    {
        until_verdict(
            &mesh,
            &signer.sign(&mesh, domain, workload(&mesh, namespace)).await,
            APP_PORT,
            ACCEPTED,
        )
        .await;
    }
    for (domain, subject) in [
        ("main.bank.borough", workload(&mesh, "bank-lab")),
        ("main.bank.borough", workload(&mesh, "shop")),
        ("main.bank.borough", workload(&mesh, "third")),
        ("main.bank.borough", Subject::Plane { dns_names: vec![] }),
        ("main.shop.borough", workload(&mesh, "shop")),
        ("main.third.borough", workload(&mesh, "third")),
    ] {
        let keyring = bank.sign(&mesh, domain, subject.clone()).await;
        assert_eq!(
            open(&mesh, &keyring, tls::TUNNEL, APP_PORT).await,
            None,
            "{domain} {subject:?}"
        );
    }
    assert!(!has_caller(&mesh.app).await);
}

#[tokio::test]
async fn trust_is_not_transitive_and_gives_the_peers_people_no_sight() {
    let (mesh, bank, _) = federated().await;
    let third = Other::beside(&mesh, "third").await;
    trust(&bank.sandbox, "third", &third.sandbox, &["third"], &["bank/teller", "shop/api"]).await;
    trust(&third.sandbox, "bank", &bank.sandbox, &["bank", "shop"], &[]).await;
    connection(&third.teller, "teller.bank", &listen_in(&bank.teller, APP_PORT)).await;
    connection(&bank.teller, "api.shop", &mesh.app).await;

    let imports = third.sandbox.client(ADMIN).peers().await.unwrap().peers.remove(0).imports;
    assert_eq!(imports.iter().map(|it| it.service.as_str()).collect::<Vec<_>>(), ["bank/teller"]);
    let keyring = third.sign(&mesh, "main.third.borough", workload(&mesh, "third")).await;
    assert_eq!(open(&mesh, &keyring, tls::TUNNEL, APP_PORT).await, None);

    let plane = &bank.sandbox.plane.plane;
    let ticket = bank
        .sandbox
        .folder
        .login(ADMIN)
        .ticket(plane, &plane.namespace, borough_config::Right::Stat)
        .await
        .unwrap();
    assert!(mesh.admin().with_token(ticket).stat(StatRequest::default()).await.is_err());
}

#[tokio::test]
async fn a_peer_reaches_only_exported_ports_and_loses_them_with_the_export() {
    let second = APP_PORT + 1;
    let mesh = Mesh::start_with(|sandbox, _, _| {
        let ports = vec![(SERVICE_PORT, APP_PORT), (SERVICE_PORT + 2, second)];
        sandbox.put_service(ServiceSpec { ports, ..ServiceSpec::of("api", 0, 0) }).unwrap();
    })
    .await;
    let bank = Other::beside(&mesh, "bank").await;
    let private = listen_in(&mesh.api, second);
    trust(&bank.sandbox, "shop", &mesh.sandbox, &["shop"], &[]).await;
    let keyring = bank.sign(&mesh, "main.bank.borough", workload(&mesh, "bank")).await;
    trust(&mesh.sandbox, "bank", &bank.sandbox, &["bank"], &[]).await;
    until_verdict(&mesh, &keyring, APP_PORT, NOT_EXPORTED).await;

    trust(&mesh.sandbox, "bank", &bank.sandbox, &["bank"], &[&format!("shop/api:{SERVICE_PORT}")])
        .await;
    let (_client, server) = connection(&bank.teller, "api.shop", &mesh.app).await;
    assert_eq!(open(&mesh, &keyring, tls::TUNNEL, second).await, NOT_EXPORTED);
    assert!(!has_caller(&private).await);
    assert_eq!(open(&mesh, &mesh.keyring_of(&mesh.web).await, tls::TUNNEL, second).await, ACCEPTED);

    trust(&mesh.sandbox, "bank", &bank.sandbox, &["bank"], &[]).await;
    assert_reset(server).await;
}

#[tokio::test]
async fn a_members_service_is_exported_only_if_its_annotation_agrees() {
    let (mut mesh, bank, _) = federated().await;
    mesh.sandbox.offer(&lab()).unwrap();
    mesh.sandbox.enroll(&lab(), "lena").unwrap();
    let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[APP_PORT]).await;
    let service = |peer: &str| ServiceSpec {
        namespace: Some(lab()),
        export_to: vec![peer.into()],
        ..ServiceSpec::of("job", SERVICE_PORT, APP_PORT)
    };
    mesh.sandbox.put_service(service("other")).unwrap();
    trust(&mesh.sandbox, "bank", &bank.sandbox, &["bank"], &["lab/job", "lab/missing", "shop/api"])
        .await;
    trust(&bank.sandbox, "shop", &mesh.sandbox, &["shop", "lab"], &[]).await;
    document_status(&mesh.sandbox, "bank", "NotExported").await;

    let exports = mesh.admin().peers().await.unwrap().peers.remove(0).exports;
    assert!(
        exports[0].obstacle.contains("has not agreed")
            && exports[0].obstacle == exports[1].obstacle
    );
    let lenas = mesh
        .sandbox
        .client("lena")
        .in_namespace(lab())
        .peers()
        .await
        .unwrap()
        .peers
        .remove(0)
        .exports;
    assert!(lenas.len() == 2 && lenas[1].obstacle.contains("no such Service"), "{lenas:?}");

    mesh.sandbox.put_service(service("bank")).unwrap();
    let (client, _server) = connection(&bank.teller, "job.lab", &listen_in(&job, APP_PORT)).await;
    mesh.sandbox.put_service(service("other")).unwrap();
    assert_reset(client).await;
}

#[tokio::test]
async fn delisting_or_deleting_closes_both_directions_with_no_help_from_the_peer() {
    for by_deleting in [false, true] {
        let (mesh, mut bank, spec) = federated().await;
        let tellers_app = listen_in(&bank.teller, APP_PORT);
        let inbound = connection(&bank.teller, "api.shop", &mesh.app).await;
        let outbound = connection(&mesh.web, "teller.bank", &tellers_app).await;
        let (mut client, mut server) = mesh.connection().await;
        bank.plane = None;

        match by_deleting {
            true => mesh.sandbox.delete("Federation-bank").unwrap(),
            false => mesh
                .sandbox
                .trust("bank", FederationSpec { namespaces: [].into(), ..spec })
                .unwrap(),
        }
        for stream in [inbound.0, inbound.1, outbound.0, outbound.1] {
            assert_reset(stream).await;
        }
        pass(&mut client, &mut server, "our own goes on").await;
        if let Ok(stream) = bank.teller.connect("api.shop", SERVICE_PORT).await {
            assert_reset(stream).await;
        }
        assert!(!has_caller(&mesh.app).await);
    }
}

#[tokio::test]
async fn a_name_that_led_to_a_peer_never_leads_to_plaintext_after_a_restart_of_the_proxy_either() {
    let (mut mesh, bank, _) = federated().await;
    connection(&mesh.web, "teller.bank", &listen_in(&bank.teller, APP_PORT)).await;
    mesh.sandbox.delete("Federation-bank").unwrap();
    until_withheld(&mesh.web, "teller.bank").await;
    mesh.web_proxy = None;
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());

    let cluster_dns = tokio::net::UdpSocket::bind(mesh.sandbox.cluster_dns()).await.unwrap();
    for name in ["teller.bank", "teller.bank.bank.borough"] {
        assert_eq!(
            mesh.web.ask(name, RecordType::A).await.unwrap().metadata.response_code,
            ResponseCode::ServFail
        );
    }
    assert!(
        tokio::time::timeout(Duration::from_millis(1), cluster_dns.recv(&mut [0; 512]))
            .await
            .is_err()
    );
    let reported = eventually(async || {
        ensure!(
            mesh.admin()
                .health()
                .await?
                .proxies
                .iter()
                .any(|proxy| proxy.withdrawn == ["bank/teller"])
        );
        Ok(())
    });
    reported.await.unwrap();
}

#[tokio::test]
async fn a_namespace_that_leaves_the_peer_is_trusted_no_longer() {
    let (mesh, bank, _) = federated().await;
    bank.sandbox.offer(&lab()).unwrap();
    bank.sandbox.enroll(&lab(), "lena").unwrap();
    document_status(&bank.sandbox, "lab", "Joined").await;
    trust(&mesh.sandbox, "bank", &bank.sandbox, &["bank", "lab"], &["shop/api"]).await;
    let keyring = bank.sign(&mesh, "main.bank.borough", workload(&mesh, "lab")).await;
    until_verdict(&mesh, &keyring, APP_PORT, ACCEPTED).await;
    bank.sandbox.withdraw(&lab()).unwrap();
    until_verdict(&mesh, &keyring, APP_PORT, None).await;
    assert_eq!(mesh.admin().peers().await.unwrap().peers[0].absent_namespaces, ["lab"]);
}

#[tokio::test]
async fn imports_balance_follow_the_peer_and_outlast_both_planes() {
    let (mut mesh, mut bank, _) = federated().await;
    let (second, _proxy) = start_pod(&mut bank.sandbox, "bank", "teller", &[APP_PORT]).await;
    let apps = [listen_in(&bank.teller, APP_PORT), listen_in(&second, APP_PORT)];
    let reach_both = async |pod: &Pod| {
        let mut reached = [false; 2];
        let both = eventually(async || {
            let _client = pod.connect("teller.bank", SERVICE_PORT).await?;
            tokio::select! {
                _ = apps[0].accept() => reached[0] = true,
                _ = apps[1].accept() => reached[1] = true,
                () = tokio::time::sleep(Duration::from_secs(2)) => {}
            }
            ensure!(reached == [true; 2]);
            Ok(())
        });
        both.await.unwrap();
    };
    reach_both(&mesh.web).await;
    let stored = eventually(async || {
        let stored = std::fs::read(
            mesh.sandbox.folder.store_file(&mesh.sandbox.plane.plane, Store::Imports),
        )?;
        ensure!(String::from_utf8_lossy(&stored).contains(second.uid.as_str()));
        Ok(())
    });
    stored.await.unwrap();

    (bank.plane, mesh.plane) = (None, None);
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    document_status(&mesh.sandbox, "bank", "NotConnected").await;
    let (late, _proxy) = start_pod(&mut mesh.sandbox, "shop", "late", &[]).await;
    reach_both(&late).await;
}

#[tokio::test]
async fn an_invalid_change_leaves_trust_as_it_was_after_a_restart_too() {
    let (mut mesh, bank, spec) = federated().await;
    let (mut client, mut server) = connection(&bank.teller, "api.shop", &mesh.app).await;
    let document = Document::Federation(Body::new("bank".parse().unwrap(), spec));
    let mut objects = borough_manifest::render(&mesh.sandbox.plane.plane, &document).unwrap();
    let text = &mut objects[0]["data"][DATA_KEY];
    *text = json!(text.as_str().unwrap().replace("- bank\n", "- '*'\n"));
    mesh.sandbox.apply("Federation-bank", objects).unwrap();
    document_status(&mesh.sandbox, "bank", "Rejected").await;

    mesh.plane = None;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    let status = document_status(&mesh.sandbox, "bank", "Rejected").await;
    assert!(
        status.detail.contains("no wildcards") && status.remedy.contains("stays in force"),
        "{status:?}"
    );
    assert_eq!(mesh.admin().peers().await.unwrap().peers[0].namespaces, ["bank"]);
    pass(&mut client, &mut server, "as it was").await;
}

#[tokio::test]
async fn planes_of_two_clusters_federate_and_a_remote_service_takes_no_local_name() {
    let mesh = Mesh::start().await;
    let mut east = Other::in_another_cluster().await;
    east.sandbox
        .put_service(ServiceSpec {
            name: "api".into(),
            ..ServiceSpec::of("teller", SERVICE_PORT, APP_PORT)
        })
        .unwrap();
    trust(&mesh.sandbox, "east", &east.sandbox, &["shop"], &["shop/api"]).await;
    trust(&east.sandbox, "west", &mesh.sandbox, &["shop"], &["shop/api"]).await;
    let easts_app = listen_in(&east.teller, APP_PORT);

    for (caller, name, app) in [
        (&mesh.web, "api.shop.east.borough", &easts_app),
        (&east.teller, "api.shop.west.borough", &mesh.app),
        (&mesh.web, "api", &mesh.app),
    ] {
        let (mut client, mut server) = connection(caller, name, app).await;
        pass(&mut client, &mut server, name).await;
    }
    assert_eq!(
        mesh.admin().peers().await.unwrap().peers[0].imports[0].hosts,
        ["api.shop.east.borough"]
    );
    let service = Some(borough_api::v1::Resource {
        kind: "Service".into(),
        name: "api".into(),
        ..Default::default()
    });
    mesh.row(StatRequest { target: service, ..Default::default() }, |row| {
        row.tcp.is_some_and(|tcp| tcp.opened == 2)
    })
    .await;
}

#[tokio::test]
async fn a_port_clash_gives_an_import_no_answer_and_not_its_real_address() {
    let (mut mesh, _bank, _) = federated().await;
    let (clashing, _proxy) =
        start_pod(&mut mesh.sandbox, "shop", "clashing", &[SERVICE_PORT]).await;
    let reported = eventually(async || {
        ensure!(clashing.resolve("teller.bank").await.is_err());
        let mut clashes =
            mesh.admin().health().await?.proxies.into_iter().flat_map(|proxy| proxy.clashes);
        ensure!(clashes.any(|clash| clash.service == "bank/teller" && clash.unreachable));
        Ok(())
    });
    reported.await.unwrap();
}
