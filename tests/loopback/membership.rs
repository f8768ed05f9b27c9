//! Namespaces that join and leave a plane.

use anyhow::ensure;
use borough_api::{
    Client,
    v1::{
        Resource, StatRequest, TapRequest, member::State, tap_request::Peer, tap_response::Message,
    },
};
use borough_cluster::Store;
use borough_config::{Namespace, Right};
use borough_demo::{
    ADMIN, app,
    sandbox::{PodSpec, ServiceSpec, eventually},
};
use borough_pki::tls;
use serde_json::json;
use tonic::Code;

use crate::{
    mesh::*,
    tcp::{assert_reset, pass},
    tunnel::open,
};

pub fn lab() -> Namespace {
    "lab".parse().unwrap()
}

pub async fn with_lab() -> Mesh {
    let mesh = Mesh::start().await;
    mesh.sandbox.offer(&lab()).unwrap();
    mesh.sandbox.enroll(&lab(), "lena").unwrap();
    document_status(&mesh.sandbox, "lab", "Joined").await;
    mesh
}

async fn members(client: &Client) -> Vec<(String, State)> {
    client
        .members()
        .await
        .unwrap()
        .members
        .iter()
        .map(|it| (it.namespace.clone(), it.state()))
        .collect()
}

pub async fn restart_plane(mesh: &mut Mesh) {
    mesh.plane = None;
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
}

#[tokio::test]
async fn an_offer_alone_or_consent_alone_does_nothing() {
    let mut mesh = Mesh::start().await;
    let eager: Namespace = "eager".parse().unwrap();
    mesh.sandbox.enroll(&eager, "eve").unwrap();
    mesh.sandbox.offer(&lab()).unwrap();
    document_status(&mesh.sandbox, "lab", "Offered").await;
    assert_eq!(
        members(&mesh.admin()).await,
        [("lab".into(), State::Offered), ("shop".into(), State::Member)]
    );
    for namespace in [lab(), eager] {
        assert!(!mesh.sandbox.folder.trust_dir(&mesh.sandbox.plane.plane, &namespace).exists());
        let pod = mesh
            .sandbox
            .add_pod(PodSpec { namespace: Some(namespace), ..PodSpec::meshed("job", &[]) })
            .unwrap();
        let token = mesh.sandbox.folder.mint(mesh.sandbox.token_spec(&pod).unwrap()).unwrap();
        assert_eq!(mesh.certify(&token).await.unwrap_err().code(), Code::PermissionDenied);
    }
}

#[tokio::test]
async fn leaving_closes_connections_both_ways_and_voids_certificates_and_nothing_else() {
    for by_withdrawal in [true, false] {
        let mut mesh = with_lab().await;
        let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[APP_PORT]).await;
        let service = ServiceSpec {
            namespace: Some(lab()),
            ..ServiceSpec::of("job", SERVICE_PORT, APP_PORT)
        };
        mesh.sandbox.put_service(service).unwrap();
        let jobs_app = listen_in(&job, APP_PORT);
        let certified = mesh.keyring_of(&job).await;
        let calling = connection(&job, "api.shop", &mesh.app).await;
        let called = connection(&mesh.web, "job.lab", &jobs_app).await;
        let (mut client, mut server) = mesh.connection().await;
        let (mut inner_client, mut inner_server) = connection(&job, "job", &jobs_app).await;

        if by_withdrawal {
            mesh.sandbox.withdraw(&lab())
        } else {
            mesh.sandbox.delete("Member-lab")
        }
        .unwrap();
        for stream in [calling.0, calling.1, called.0, called.1] {
            assert_reset(stream).await;
        }
        eventually(async || {
            ensure!(open(&mesh, &certified, tls::TUNNEL, APP_PORT).await.is_none());
            Ok(())
        })
        .await
        .unwrap();
        pass(&mut client, &mut server, "shop goes on").await;
        pass(&mut inner_client, &mut inner_server, "so does lab, by itself").await;
    }
}

#[tokio::test]
async fn a_proxy_that_was_away_when_its_namespace_left_stops_accepting_the_others() {
    let mut mesh = with_lab().await;
    let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[]).await;
    let (client, _server) = connection(&job, "api.shop", &mesh.app).await;
    // With the plane's own proxies cut off for good, only job's proxy can close the connection.
    mesh.plane = None;
    mesh.sandbox.delete_pod(&mesh.api).unwrap();
    mesh.sandbox.withdraw(&lab()).unwrap();
    restart_plane(&mut mesh).await;
    assert_reset(client).await;
}

#[tokio::test]
async fn a_restart_of_the_plane_closes_no_connection_of_a_member() {
    let mut mesh = with_lab().await;
    let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[]).await;
    let (mut client, mut server) = connection(&job, "api.shop", &mesh.app).await;
    restart_plane(&mut mesh).await;
    assert!(members(&mesh.admin()).await.contains(&("lab".into(), State::Member)));
    for client in [mesh.admin(), mesh.sandbox.client("lena").in_namespace(lab())] {
        let reconnected = eventually(async || {
            ensure!(client.health().await?.proxies.iter().all(|proxy| proxy.connected));
            Ok(())
        });
        reconnected.await.unwrap();
    }
    pass(&mut client, &mut server, "still open").await;
}

#[tokio::test]
async fn a_member_that_cannot_be_listed_after_a_restart_stays_trusted_and_is_not_called_in_plaintext()
 {
    let mut mesh = with_lab().await;
    let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[APP_PORT]).await;
    let service =
        ServiceSpec { namespace: Some(lab()), ..ServiceSpec::of("job", SERVICE_PORT, APP_PORT) };
    mesh.sandbox.put_service(service).unwrap();
    let jobs_app = listen_in(&job, APP_PORT);
    let (mut client, mut server) = connection(&mesh.web, "job.lab", &jobs_app).await;

    // With this, even whether it consents cannot be asked.
    mesh.plane = None;
    let broken = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "r", "namespace": "lab"}, "rules": 1});
    mesh.sandbox.apply("broken", vec![broken]).unwrap();
    restart_plane(&mut mesh).await;
    document_status(&mesh.sandbox, "lab", "Degraded").await;
    let (late, _proxy) = start_pod(&mut mesh.sandbox, "shop", "late", &[]).await;
    crate::capture::serve_cluster_dns(&mesh).await;
    let withheld = late.resolve("job.lab").await.unwrap_err().to_string();
    assert!(withheld.contains("Server Failure"), "{withheld}");
    let reconnected = eventually(async || {
        ensure!(mesh.admin().health().await?.proxies.iter().all(|proxy| proxy.connected));
        Ok(())
    });
    reconnected.await.unwrap();
    pass(&mut client, &mut server, "still open").await;
    connection(&mesh.web, "job.lab", &jobs_app).await;

    mesh.sandbox.delete("broken").unwrap();
    connection(&late, "job.lab", &jobs_app).await;
}

#[tokio::test]
async fn a_namespace_that_was_made_again_must_be_offered_again_after_a_restart_too() {
    let mut mesh = with_lab().await;
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "lab"}});
    mesh.sandbox.apply("namespace", vec![namespace]).unwrap();
    document_status(&mesh.sandbox, "lab", "Replaced").await;

    mesh.sandbox.offer(&lab()).unwrap();
    restart_plane(&mut mesh).await;
    document_status(&mesh.sandbox, "lab", "Replaced").await;
    let lenas = mesh.sandbox.client("lena").in_namespace(lab());
    assert!(lenas.stat(StatRequest::default()).await.unwrap_err().is_refusal());

    mesh.sandbox.delete("Member-lab").unwrap();
    mesh.sandbox.offer(&lab()).unwrap();
    document_status(&mesh.sandbox, "lab", "Joined").await;
    lenas.stat(StatRequest::default()).await.unwrap();
}

#[tokio::test]
async fn a_plane_whose_state_is_damaged_does_not_start() {
    let mut mesh = with_lab().await;
    mesh.plane = None;
    std::fs::write(mesh.sandbox.folder.store_file(&mesh.sandbox.plane.plane, Store::State), "{")
        .unwrap();
    let error = format!("{:#}", mesh.sandbox.start_plane().await.err().unwrap());
    assert!(error.contains("borough.shop.main.state cannot be used"), "{error}");
}

#[tokio::test]
async fn a_broken_member_disturbs_no_other_and_only_its_admin_reads_why() {
    let mut mesh = with_lab().await;
    let broken = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "secret-plan", "namespace": "lab"}, "spec": 1});
    mesh.sandbox.apply("broken", vec![broken]).unwrap();
    let status = document_status(&mesh.sandbox, "lab", "Degraded").await;
    assert!(!format!("{status:?}").contains("secret-plan"));
    let health = mesh.sandbox.client("lena").in_namespace(lab()).health().await.unwrap();
    assert!(health.watch_errors[0].contains("secret-plan"));

    let (late, _proxy) = start_pod(&mut mesh.sandbox, "shop", "late", &[]).await;
    connection(&late, "api", &mesh.app).await;
}

#[tokio::test]
async fn each_admin_sees_their_own_member_and_of_the_others_only_names_and_identities() {
    let mut mesh = with_lab().await;
    mesh.sandbox.offer(&"waiting".parse().unwrap()).unwrap();
    document_status(&mesh.sandbox, "waiting", "Offered").await;
    let admin = mesh.admin();
    let lena = mesh.sandbox.client("lena").in_namespace(lab());
    let forwarded = admin.clone().with_token(mesh.sandbox.folder.user_token(ADMIN).unwrap());
    for (client, readable, hidden) in
        [(&admin, "shop", "lab"), (&forwarded, "shop", "lab"), (&lena, "lab", "shop")]
    {
        let survey =
            client.survey(async |member| member.stat(StatRequest::default()).await).await.unwrap();
        assert_eq!((survey.answers[0].0.as_str(), survey.refused[0].as_str()), (readable, hidden));
        assert_eq!((survey.answers.len(), survey.refused.len(), survey.failed.len()), (1, 1, 0));
        let elsewhere = client.in_namespace(hidden.parse().unwrap());
        assert!(
            elsewhere.health().await.unwrap_err().is_refusal()
                && elsewhere.peers().await.unwrap_err().is_refusal()
        );
    }
    let stranger = admin.clone().with_token(mesh.sandbox.folder.user_token("nobody").unwrap());
    for client in [&lena, &stranger] {
        assert_eq!(
            members(client).await,
            [("lab".into(), State::Member), ("shop".into(), State::Member)]
        );
    }
    assert!(
        admin.clone().with_token(borough_api::Token::new("junk").unwrap()).members().await.is_err()
    );

    mesh.sandbox.grant(Right::Tap, "vic").unwrap();
    let (job, _proxy) = start_pod(&mut mesh.sandbox, "lab", "job", &[]).await;
    drop(connection(&job, "api.shop", &mesh.app).await);
    let from = Resource {
        kind: "ServiceAccount".into(),
        namespace: "lab".into(),
        name: "job".into(),
        ..Default::default()
    };
    let request = TapRequest {
        target: deployment("api"),
        peer: Some(Peer::From(from.clone())),
        ..Default::default()
    };
    let mut tap = mesh.sandbox.client("vic").tap(request).await.unwrap();
    let Mesh { web, app: listener, .. } = mesh;
    tokio::spawn(app::serve_http(listener));
    let call = async {
        loop {
            for (pod, path) in [(&web, "/web"), (&job, "/job")] {
                app::get(pod.connect("api.shop", SERVICE_PORT).await.unwrap(), "api", path)
                    .await
                    .unwrap();
            }
        }
    };
    let first = async {
        loop {
            if let Message::Event(event) = tap.next().await.unwrap() {
                return event;
            }
        }
    };
    let event = soon(async {
        tokio::select! { never = call => never, event = first => event }
    })
    .await;
    let client = event.client.unwrap();
    assert_eq!(
        (event.exchange.unwrap().path.as_str(), client.pod.as_str(), client.workload),
        ("/job", "", Some(from))
    );
}

#[tokio::test]
async fn each_document_gets_an_event_and_one_outside_the_planes_namespace_does_not_count() {
    let mesh = with_lab().await;
    let sandbox = &mesh.sandbox;
    let plane = &mesh.sandbox.plane.plane;
    let offer = borough_config::document::Body::new("sneak".parse().unwrap(), Default::default());
    let mut misplaced =
        borough_manifest::render(plane, &borough_config::document::Document::Member(offer))
            .unwrap()
            .remove(1);
    misplaced["metadata"]["namespace"] = json!("lab");
    sandbox.enroll(&"sneak".parse().unwrap(), "eve").unwrap();
    sandbox.apply("misplaced", vec![misplaced]).unwrap();
    for (namespace, name, expected) in [
        (&plane.namespace, "lab", "Normal Joined"),
        (&lab(), "sneak", "Warning Rejected it counts only in"),
    ] {
        let recorded = eventually(async || {
            let events = std::fs::read_to_string(
                sandbox.folder.events_file(namespace, &format!("borough.shop.main.member.{name}")),
            )?;
            ensure!(events.contains(expected), "{events}");
            Ok(())
        });
        recorded.await.unwrap();
    }
    assert_eq!(members(&mesh.admin()).await.len(), 2);
}

#[tokio::test]
async fn a_trust_config_map_of_a_later_release_is_left_alone_until_it_is_emptied() {
    let mut mesh = with_lab().await;
    mesh.plane = None;
    let format_in = |namespace| {
        mesh.sandbox.folder.trust_dir(&mesh.sandbox.plane.plane, namespace).join("format")
    };
    let formats = [format_in(&mesh.api.namespace), format_in(&lab())];
    for format in &formats {
        std::fs::write(format, "2").unwrap();
    }
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    assert_eq!(std::fs::read_to_string(&formats[0]).unwrap(), "2");

    // The admin's client needs the roots, so the plane's own namespace is emptied first.
    std::fs::remove_file(&formats[0]).unwrap();
    document_status(&mesh.sandbox, "lab", "Degraded").await;
    assert_eq!(std::fs::read_to_string(&formats[1]).unwrap(), "2");

    std::fs::remove_file(&formats[1]).unwrap();
    document_status(&mesh.sandbox, "lab", "Joined").await;
    assert_eq!(std::fs::read_to_string(&formats[1]).unwrap(), "1");
}
