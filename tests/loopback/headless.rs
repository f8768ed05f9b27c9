//! Names that stand for pods, and aliases of meshed names.

use std::net::IpAddr;

use anyhow::ensure;
use borough_demo::sandbox::{PodSpec, ServiceSpec, eventually};
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{Name, RData, Record, RecordType, rdata::CNAME},
};
use tokio::net::{TcpStream, UdpSocket};

use crate::{mesh::*, tcp::pass};

fn headless() -> ServiceSpec {
    ServiceSpec { address: None, ..ServiceSpec::of("api", APP_PORT, APP_PORT) }
}

#[tokio::test]
async fn a_pods_name_reaches_that_pod_alone_and_the_services_name_stands_for_each() {
    let mut others = Vec::new();
    let mut mesh = Mesh::start_with(|sandbox, _, api| {
        sandbox.put_service(headless()).unwrap();
        others.extend(
            [true, false].map(|meshed| sandbox.add_pod(PodSpec { meshed, ..api.clone() }).unwrap()),
        );
    })
    .await;
    let twin = &others[0];
    let plain = &others[1];
    let twins_app = listen_in(twin, APP_PORT);
    let _proxy = twin.start_proxy().await.unwrap();
    let name = |pod: &borough_demo::sandbox::Pod| format!("{}.api.shop", pod.name);

    let mut addresses = vec![IpAddr::from(plain.address)];
    for (pod, app) in [(twin, &twins_app), (&mesh.api, &mesh.app)] {
        addresses.push(mesh.web.resolve(&name(pod)).await.unwrap());
        for _ in 0..10 {
            let mut client = mesh.web.connect(&name(pod), APP_PORT).await.unwrap();
            let (mut server, caller) = soon(app.accept()).await.unwrap();
            assert_eq!(caller.ip(), pod.address, "it came through that pod's proxy");
            pass(&mut client, &mut server, "x").await;
        }
    }
    let answers = mesh.web.ask("api", RecordType::A).await.unwrap().answers;
    assert!(
        answers.len() == 3
            && answers.iter().all(|it| addresses.contains(&it.data.ip_addr().unwrap()))
    );
    assert_eq!(
        twin.resolve(&name(twin)).await.unwrap(),
        twin.address,
        "a pod may bind its own name"
    );

    mesh.sandbox.delete_pod(twin).unwrap();
    eventually(async || {
        ensure!(
            mesh.web.ask(&name(twin), RecordType::A).await?.metadata.response_code
                == ResponseCode::NXDomain
        );
        Ok(())
    })
    .await
    .unwrap();
    assert!(
        TcpStream::connect((addresses[1], APP_PORT)).await.is_err() && !has_caller(&mesh.app).await
    );
}

#[tokio::test]
async fn a_service_that_has_opted_out_leaves_its_pods_names_to_the_cluster() {
    let annotations = vec![("borough.mesh/capture".into(), "off".into())];
    let mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox.put_service(ServiceSpec { annotations, ..headless() }).unwrap()
    })
    .await;
    crate::capture::serve_cluster_dns(&mesh).await;
    for name in ["api".to_owned(), format!("{}.api.shop", mesh.api.name)] {
        assert_eq!(mesh.web.resolve(&name).await.unwrap(), crate::capture::REAL);
    }
}

#[tokio::test]
async fn an_external_name_of_a_meshed_service_leads_into_the_mesh() {
    let mesh = Mesh::start().await;
    let cluster_dns = UdpSocket::bind(mesh.sandbox.cluster_dns()).await.unwrap();
    let meshed = mesh.web.resolve("api").await.unwrap();
    for (target, expected) in
        [("api.shop.svc.sandbox.test.", meshed), ("db.example.", crate::capture::REAL.into())]
    {
        let answer = async {
            let mut query = [0; 512];
            let target = Name::from_ascii(target).unwrap();
            let (length, client) = cluster_dns.recv_from(&mut query).await.unwrap();
            let mut answer = Message::from_vec(&query[..length]).unwrap().into_response();
            answer.add_answer(Record::from_rdata(
                answer.queries[0].name.clone(),
                30,
                RData::CNAME(CNAME(target.clone())),
            ));
            answer.add_answer(Record::from_rdata(
                target,
                30,
                RData::A(crate::capture::REAL.into()),
            ));
            cluster_dns.send_to(&answer.to_vec().unwrap(), client).await.unwrap();
        };
        let answers = tokio::join!(mesh.web.ask("alias", RecordType::A), answer).0.unwrap().answers;
        assert_eq!(
            Vec::from_iter(answers.iter().map(|it| it.data.ip_addr())),
            [None, Some(expected)]
        );
    }
}
