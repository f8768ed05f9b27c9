//! A plane of two replicas, with `web` connected to the first and `api` to the second.

use std::{fs, time::Duration};

use anyhow::ensure;
use borough_api::{
    Client,
    v1::{
        AskRequest, GreetRequest, ShareRequest, StatRequest, StatResponse, TapRequest,
        ask_request::Question, replica_service_client::ReplicaServiceClient, tap_response::Message,
    },
};
use borough_config::ports;
use borough_demo::{
    app,
    sandbox::{PodSpec, Process, eventually},
};
use borough_pki::{
    Authority, Subject,
    ca::AdminCommand,
    tls::{self, Keyring},
};
use tonic::{Code, Status, body::Body};
use tower::ServiceExt;

use crate::{
    federation::{Other, keyring_from, trust, until_verdict},
    membership::{lab, with_lab},
    mesh::*,
    tunnel::open,
};

struct Pair {
    mesh: Mesh,
    replicas: [Option<Process>; 2],
}

impl Pair {
    async fn start() -> Self {
        let mut mesh = Mesh::lay_out(|sandbox, _, _| sandbox.scale(2).unwrap());
        let replicas = [
            Some(mesh.sandbox.start_replica(0).await.unwrap()),
            Some(mesh.sandbox.start_replica(1).await.unwrap()),
        ];
        mesh.api.proxy.plane_address = mesh.sandbox.replica_address(1, ports::CONTROL).to_string();
        mesh.api_proxy = Some(mesh.api.start_proxy().await.unwrap());
        mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
        tokio::spawn(app::serve_http(std::mem::replace(&mut mesh.app, listen_in(&mesh.api, 0))));
        let pair = Self { mesh, replicas };
        pair.until_counts([0, 1], 0, 0).await;
        pair
    }

    fn client(&self, replica: u8) -> Client {
        self.mesh
            .admin()
            .with_address(&self.mesh.sandbox.replica_address(replica, ports::API).to_string())
    }

    async fn call(&self, times: usize) {
        for _ in 0..times {
            assert_eq!(app::get(self.mesh.dial().await, "api", "/").await.unwrap(), 200);
        }
    }

    async fn stat(&self, replica: u8) -> anyhow::Result<StatResponse> {
        let window = Duration::from_secs(600).try_into().ok();
        Ok(self
            .client(replica)
            .stat(StatRequest { target: deployment("api"), window, ..Default::default() })
            .await?)
    }

    async fn until_counts(
        &self,
        replicas: impl IntoIterator<Item = u8>,
        requests: u64,
        unheard: u32,
    ) {
        for replica in replicas {
            let counted = eventually(async || {
                let stat = self.stat(replica).await?;
                ensure!(
                    (stat.rows[0].requests, stat.unheard_proxies) == (requests, unheard),
                    "replica {replica}: {stat:?}"
                );
                Ok(())
            });
            counted.await.unwrap();
        }
    }

    fn writer(&self) -> String {
        let lease =
            fs::read_to_string(self.mesh.sandbox.folder.lease_file(&self.mesh.sandbox.plane.plane))
                .unwrap();
        lease.split_once(' ').unwrap().1.to_owned()
    }
}

#[tokio::test]
async fn either_replica_counts_each_request_once_and_the_figures_outlast_a_restart_of_each() {
    let mut pair = Pair::start().await;
    pair.call(7).await;
    pair.until_counts([0, 1], 7, 0).await;
    let edges = async |pair: &Pair, replica| {
        pair.client(replica).edges(Default::default()).await.unwrap().edges
    };
    let before = edges(&pair, 1).await;

    for replica in [1, 0] {
        pair.replicas[usize::from(replica)].take().unwrap().stop().await.unwrap();
        pair.replicas[usize::from(replica)] =
            Some(pair.mesh.sandbox.start_replica(replica).await.unwrap());
        assert_eq!(pair.stat(replica).await.unwrap().rows[0].requests, 7);
    }
    assert_eq!(edges(&pair, 0).await[0].client, before[0].client);
    pair.call(2).await;
    pair.until_counts([0, 1], 9, 0).await;
}

#[tokio::test]
async fn a_tap_covers_the_other_replicas_proxies_and_says_when_it_does_not() {
    let mut pair = Pair::start().await;
    let mut tap = pair
        .client(0)
        .tap(TapRequest { target: deployment("api"), ..Default::default() })
        .await
        .unwrap();
    let calls = async {
        loop {
            pair.call(1).await;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let heard = async { while !matches!(tap.next().await.unwrap(), Message::Event(_)) {} };
    tokio::select! {
        () = calls => {}
        () = soon(heard) => {}
    }

    // Here a proxy knows one replica only, so `api` stays unheard until its own is back.
    pair.replicas[1] = None;
    soon(async { while tap.next().await.unwrap() != Message::UnheardProxies(1) {} }).await;
    assert_eq!(pair.stat(0).await.unwrap().unheard_proxies, 1);
    assert!(!pair.client(0).health().await.unwrap().replicas[1].error.is_empty());
    pair.replicas[1] = Some(pair.mesh.sandbox.start_replica(1).await.unwrap());
    soon(async { while tap.next().await.unwrap() != Message::UnheardProxies(0) {} }).await;
}

#[tokio::test]
async fn a_replica_makes_up_for_the_last_reports_and_older_ones_keep_its_figures_partial() {
    let pair = Pair::start().await;
    let go_deaf_for_a_call = async |before| {
        // Neither lists the other, so neither listens.
        pair.mesh.sandbox.scale(0).unwrap();
        pair.until_counts([0], before, 1).await;
        pair.call(1).await;
        pair.until_counts([1], before + 1, 1).await;
    };
    go_deaf_for_a_call(0).await;
    pair.mesh.sandbox.scale(2).unwrap();
    pair.until_counts([0], 1, 0).await;

    go_deaf_for_a_call(1).await;
    // Longer than a report is kept for replay.
    tokio::time::sleep(Duration::from_secs(11)).await;
    pair.call(1).await;
    pair.until_counts([1], 3, 1).await;
    pair.mesh.sandbox.scale(2).unwrap();
    let partial = eventually(async || {
        ensure!(pair.client(0).health().await?.proxies.iter().all(|it| it.connected));
        let stat = pair.stat(0).await?;
        ensure!(stat.rows[0].requests == 2 && stat.unheard_proxies > 0, "{stat:?}");
        Ok(())
    });
    partial.await.unwrap();
}

#[tokio::test]
async fn only_the_writer_stores_and_when_it_dies_the_other_does() {
    let mut pair = Pair::start().await;
    let sandbox = &pair.mesh.sandbox;
    let first = pair.mesh.sandbox.plane.plane.pod_name(0);
    sandbox.offer(&lab()).unwrap();
    sandbox.enroll(&lab(), "lena").unwrap();
    let joined = eventually(async || {
        let documents = pair.client(1).health().await?.documents;
        ensure!(documents.first().is_some_and(|it| it.reason == "Joined"), "{documents:?}");
        let events = fs::read_to_string(
            sandbox.folder.events_file(&sandbox.plane.plane.namespace, &documents[0].config_map),
        )?;
        ensure!(events.contains("Joined"));
        Ok(documents[0].config_map.clone())
    });
    let config_map = joined.await.unwrap();
    let home = sandbox.plane.plane.namespace.clone();
    assert_eq!(pair.writer(), first);

    pair.replicas[0] = None;
    let mut late = pair.mesh.sandbox.add_pod(PodSpec::meshed("late", &[])).unwrap();
    late.proxy.plane_address = pair.mesh.api.proxy.plane_address.clone();
    let _proxy = late.start_proxy().await.unwrap();
    let sandbox = &pair.mesh.sandbox;
    let revocation = format!("shop/pod/{}", late.uid).parse().unwrap();
    sandbox
        .folder
        .ca_admin(sandbox.plane.plane.clone())
        .submit("1", &AdminCommand::Revoke { revocation, pod: None }.to_bytes())
        .await
        .unwrap();
    let revoked = eventually(async || {
        ensure!(pair.client(1).health().await?.proxies.iter().any(|it| it.revoked));
        Ok(())
    });
    revoked.await.unwrap();
    assert_ne!(pair.writer(), first);
    let events = fs::read_to_string(sandbox.folder.events_file(&home, &config_map)).unwrap();
    assert_eq!(events.matches("Joined").count(), 1, "{events}");
}

#[tokio::test]
async fn a_rotation_completes_with_the_acknowledgements_of_both_replicas_proxies() {
    let pair = Pair::start().await;
    let sandbox = &pair.mesh.sandbox;
    let before = pair.mesh.admin().trust_record().await.unwrap().roots_pem;
    sandbox
        .folder
        .ca_admin(sandbox.plane.plane.clone())
        .submit("1", &AdminCommand::Rotate { force: false, own_root: false }.to_bytes())
        .await
        .unwrap();
    let rotated = eventually(async || {
        pair.call(1).await;
        ensure!(!pair.mesh.admin().trust_record().await?.roots_pem.contains(&before));
        Ok(())
    });
    rotated.await.unwrap();
}

#[tokio::test]
async fn both_replicas_serve_a_member_that_rejoins_in_the_same_epoch() {
    let mut pair = Pair::start().await;
    let spec = PodSpec { namespace: Some(lab()), ..PodSpec::meshed("job", &[]) };
    let job = pair.mesh.sandbox.add_pod(spec).unwrap();
    let mesh = &pair.mesh;
    mesh.sandbox.offer(&lab()).unwrap();
    let token = mesh.sandbox.folder.mint(mesh.sandbox.token_spec(&job).unwrap()).unwrap();
    let mut earlier = None;
    for _ in 0..2 {
        mesh.sandbox.enroll(&lab(), "lena").unwrap();
        // The first replica issues it, and the second tells `api` whom to accept.
        let keyring = eventually(async || Ok(mesh.certify(&token).await?)).await.unwrap();
        until_verdict(mesh, &keyring, APP_PORT, Some(0)).await;
        if let Some(earlier) = earlier.replace(keyring.clone()) {
            assert_eq!(open(mesh, &earlier, tls::TUNNEL, APP_PORT).await, None);
        }
        mesh.sandbox.withdraw(&lab()).unwrap();
        document_status(&mesh.sandbox, "lab", "Left").await;
        until_verdict(mesh, &keyring, APP_PORT, None).await;
    }
}

#[tokio::test]
async fn nobody_but_a_replica_is_told_what_the_proxies_say() {
    let mesh = Mesh::start().await;
    let bank = Other::beside(&mesh, "bank").await;
    trust(&mesh.sandbox, "bank", &bank.sandbox, &["bank"], &[]).await;
    document_status(&mesh.sandbox, "bank", "NotConnected").await;
    for (keyring, code) in [
        (Keyring::anonymous(mesh.trust().await), Code::Unauthenticated),
        (mesh.keyring_of(&mesh.web).await, Code::PermissionDenied),
        (
            bank.sign(&mesh, "main.bank.borough", Subject::Plane { dns_names: vec![] }).await,
            Code::PermissionDenied,
        ),
    ] {
        let mut client = ReplicaServiceClient::new(mesh.channel(&keyring, ports::CONTROL));
        assert_eq!(
            client.share(tokio_stream::once(ShareRequest::default())).await.unwrap_err().code(),
            code
        );
        assert_eq!(client.ask(AskRequest::default()).await.unwrap_err().code(), code);
        assert_eq!(client.greet(GreetRequest::default()).await.unwrap_err().code(), code);

        // Had the plane read this request, it would have complained of the missing message.
        let unread = http::Request::post("/borough.v1.ReplicaService/Ask")
            .header("content-type", "application/grpc");
        let channel = mesh.channel(&keyring, ports::CONTROL);
        let refusal = channel.oneshot(unread.body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(Status::from_header_map(refusal.headers()).unwrap().code(), code);
    }
}

#[tokio::test]
async fn a_replica_does_not_answer_about_another_namespace_of_its_members_name() {
    let mesh = with_lab().await;
    let sandbox = &mesh.sandbox;
    let stored = fs::read(sandbox.folder.ca_file(&sandbox.plane.plane)).unwrap();
    let replica = Subject::Plane { dns_names: vec![] };
    let keyring = keyring_from(&Authority::from_stored(&stored).unwrap(), &replica);
    let mut client = ReplicaServiceClient::new(mesh.channel(&keyring, ports::CONTROL));
    let about = |namespace: &str, uid: &str| AskRequest {
        namespace: namespace.into(),
        namespace_uid: uid.into(),
        question: Some(Question::Stat(StatRequest::default())),
    };
    // The plane's own namespace goes by no UID.
    client.ask(about("shop", "")).await.unwrap();
    for (namespace, uid) in [("lab", "later"), ("lab", ""), ("stranger", "")] {
        assert_eq!(client.ask(about(namespace, uid)).await.unwrap_err().code(), Code::Unavailable);
    }
}
