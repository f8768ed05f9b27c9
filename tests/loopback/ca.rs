//! The CA rotates, follows a Secret and is repaired, with real proxies and peers around it.

use std::{fs, path::PathBuf, time::SystemTime};

use anyhow::{Context, ensure};
use borough_cluster::Store;
use borough_config::Lifetimes;
use borough_demo::sandbox::{Pod, Sandbox, eventually};
use borough_pki::{
    Authority, Subject,
    ca::{AdminCommand, Party, Reason, Report, Settings, Source, Step, Summary},
    tls,
};

use crate::{federation::*, mesh::*, tcp::pass};

pub const ROTATE: AdminCommand = AdminCommand::Rotate { force: false, own_root: false };

pub async fn report_where(sandbox: &Sandbox, condition: impl Fn(&Report) -> bool) -> Report {
    let found = eventually(async || {
        let stored = fs::read(sandbox.folder.store_file(&sandbox.plane.plane, Store::CaReport))?;
        let report = Report::from_bytes(&stored).context("it cannot be read")?;
        ensure!(condition(&report), "{report:?}");
        Ok(report)
    });
    found.await.unwrap()
}

pub async fn ca_where(sandbox: &Sandbox, condition: impl Fn(&Summary) -> bool) -> Summary {
    report_where(sandbox, |report| report.ca.as_ref().is_some_and(&condition)).await.ca.unwrap()
}

/// Returns the cause if the plane refuses.
pub async fn order(sandbox: &Sandbox, order: AdminCommand) -> Result<(), String> {
    let id = format!("{:?}", SystemTime::UNIX_EPOCH.elapsed().unwrap());
    sandbox
        .folder
        .ca_admin(sandbox.plane.plane.clone())
        .submit(&id, &order.to_bytes())
        .await
        .unwrap();
    report_where(sandbox, |report| report.orders.contains_key(&id))
        .await
        .orders
        .remove(&id)
        .flatten()
        .map_or(Ok(()), Err)
}

pub fn stored(sandbox: &Sandbox) -> Authority {
    Authority::from_stored(&fs::read(sandbox.folder.ca_file(&sandbox.plane.plane)).unwrap())
        .unwrap()
}

/// From now on the pod's trust ConfigMap changes only when [`remount`] says.
pub fn freeze_mount(pod: &mut Pod) -> PathBuf {
    let live = std::mem::replace(&mut pod.proxy.trust_dir, pod.proxy.state_dir.join("mounted"));
    remount(pod, &live);
    live
}

pub fn remount(pod: &Pod, live: &std::path::Path) {
    fs::create_dir_all(&pod.proxy.trust_dir).unwrap();
    for key in ["trust-domain", "roots.pem", "proxy-image", "sequence", "lineage", "format"] {
        fs::copy(live.join(key), pod.proxy.trust_dir.join(key)).unwrap();
    }
}

pub fn corporate(name: &str) -> String {
    format!("{}/crates/pki/src/tests/corporate/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// As cert-manager writes it.
fn put_issuer(sandbox: &Sandbox, certificate: &str, key: &str) {
    let dir = sandbox.folder.secret_dir(&sandbox.plane.plane.namespace, "issuer");
    fs::create_dir_all(&dir).unwrap();
    for (name, file) in [("tls.crt", certificate), ("tls.key", key), ("ca.crt", "root.crt")] {
        fs::copy(corporate(file), dir.join(name)).unwrap();
    }
}

/// With no second try.
async fn call(mesh: &Mesh, caller: &Pod, name: &str) {
    let mut client = caller.connect(name, SERVICE_PORT).await.unwrap();
    pass(&mut soon(mesh.app.accept()).await.unwrap().0, &mut client, "hello").await;
}

#[tokio::test]
async fn no_call_fails_through_rotations_with_the_plane_killed_at_each_step() {
    let (mut mesh, bank, _) = federated().await;
    let first = stored(&mesh.sandbox);
    let old = mesh.keyring_of(&mesh.web).await;
    let mut open = [mesh.connection().await, connection(&bank.teller, "api.shop", &mesh.app).await];
    for kill_at in [None, Some(Step::Publishing), Some(Step::Retiring)] {
        let mut kill_at = kill_at;
        let before = stored(&mesh.sandbox).roots();
        order(&mesh.sandbox, ROTATE).await.unwrap();
        soon(async {
            loop {
                call(&mesh, &mesh.web, "api").await;
                call(&mesh, &bank.teller, "api.shop").await;
                for (client, server) in &mut open {
                    pass(client, server, "still here").await;
                }
                let roots = stored(&mesh.sandbox).roots();
                let step = if roots[0] == before[0] { Step::Publishing } else { Step::Retiring };
                if roots.len() == 1 {
                    break assert!(kill_at.is_none() && roots != before);
                } else if kill_at.take_if(|it| *it == step).is_some() {
                    mesh.plane = None;
                    mesh.plane = Some(mesh.sandbox.spawn_plane().unwrap());
                }
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        })
        .await;
    }
    // It knows only the first root, and so verifies api through three bridges.
    until_verdict(&mesh, &old, APP_PORT, None).await;
    assert!(mesh.raw_tunnel(&old, tls::TUNNEL).await.is_ok());
    assert_ne!(stored(&mesh.sandbox).signing_issuer(), first.signing_issuer());
}

#[tokio::test]
async fn an_absent_proxy_and_peer_are_named_hold_it_up_until_forced_and_then_catch_up() {
    let (mut mesh, mut bank, _) = federated().await;
    connection(&bank.teller, "api.shop", &mesh.app).await;
    (mesh.web_proxy, bank.plane) = (None, None);
    freeze_mount(&mut mesh.web);
    let before = stored(&mesh.sandbox).roots();
    order(&mesh.sandbox, ROTATE).await.unwrap();
    let held = ca_where(&mesh.sandbox, |ca| {
        ca.behind.len() == 2 && ca.behind.iter().all(|it| it.reason == Reason::NotConnected)
    })
    .await;
    assert!(matches!(&held.behind[0].party, Party::Peer { name } if name.as_str() == "bank"));
    assert!(
        matches!(&held.behind[1].party, Party::Proxy { pod_uid, .. } if *pod_uid == mesh.web.uid)
    );
    assert!(
        stored(&mesh.sandbox).roots()[0] == before[0]
            && mesh.admin().health().await.unwrap().ca_is_rotating
    );

    order(&mesh.sandbox, AdminCommand::Rotate { force: true, own_root: false }).await.unwrap();
    ca_where(&mesh.sandbox, |ca| ca.rotation.is_none()).await;
    assert!(!stored(&mesh.sandbox).roots().contains(&before[0]));
    call(&mesh, &bank.teller, "api.shop").await;
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    bank.plane = Some(bank.sandbox.start_plane().await.unwrap());
    ca_where(&mesh.sandbox, |ca| ca.behind_count == Some(0)).await;
    call(&mesh, &mesh.web, "api").await;
}

#[tokio::test]
async fn a_followed_secret_is_used_as_it_changes_and_a_bad_one_changes_nothing() {
    let mut mesh = Mesh::start_with(|sandbox, _, _| {
        sandbox.plane.issuer_secret = "issuer".parse().ok();
        put_issuer(sandbox, "p256.crt", "p256.sec1.key");
    })
    .await;
    let uses = |name: &'static str| {
        move |ca: &Summary| {
            ca.source == Source::Imported && ca.certificates[0].subject.ends_with(name)
        }
    };
    assert!(
        ca_where(&mesh.sandbox, uses("p256")).await.certificates[1]
            .subject
            .ends_with("Example Root")
    );
    assert!(order(&mesh.sandbox, ROTATE).await.unwrap_err().contains("follows the Secret issuer"));
    let (mut client, mut server) = mesh.connection().await;

    put_issuer(&mesh.sandbox, "rsa.crt", "p256.sec1.key");
    report_where(&mesh.sandbox, |it| {
        it.concerns.iter().any(|it| it.detail.contains("does not match"))
    })
    .await;
    call(&mesh, &mesh.web, "api").await;

    // A proxy that is away does not keep it from use.
    let (_, away) = start_pod(&mut mesh.sandbox, "shop", "away", &[]).await;
    drop(away);
    put_issuer(&mesh.sandbox, "rsa.crt", "rsa.pkcs1.key");
    let ca = ca_where(&mesh.sandbox, |ca| uses("rsa")(ca) && ca.behind.len() == 1).await;
    assert_eq!(ca.rotation.unwrap().step, Step::Retiring);
    call(&mesh, &mesh.web, "api").await;
    pass(&mut client, &mut server, "still here").await;
}

#[tokio::test]
async fn planes_under_one_corporate_root_trust_each_other_no_more_than_any_two() {
    let mesh = Mesh::start().await;
    let bank = Other::beside(&mesh, "bank").await;
    for (sandbox, name) in [(&mesh.sandbox, "p256"), (&bank.sandbox, "p384")] {
        let [own, root, key] = [&format!("{name}.crt"), "root.crt", &format!("{name}.pkcs8.key")]
            .map(|file| fs::read_to_string(corporate(file)).unwrap());
        order(sandbox, AdminCommand::Import { certificates: own + &root, key }).await.unwrap();
        ca_where(sandbox, |ca| ca.rotation.is_none() && ca.source == Source::Imported).await;
    }
    until_verdict(&mesh, &mesh.keyring_of(&mesh.web).await, APP_PORT, Some(0)).await;
    for domain in ["main.shop.borough", "main.bank.borough"] {
        let sibling = bank.sign(&mesh, domain, workload(&mesh, "shop")).await;
        assert_eq!(crate::tunnel::open(&mesh, &sibling, tls::TUNNEL, APP_PORT).await, None);
    }
}

#[tokio::test]
async fn a_running_plane_that_loses_its_secret_goes_on_says_so_and_writes_it_back_when_told() {
    let mesh = Mesh::start().await;
    let roots = stored(&mesh.sandbox).roots();
    assert!(order(&mesh.sandbox, AdminCommand::WriteBack).await.unwrap_err().contains("is sound"));
    // A refusal is reported before its command is removed, and that command would repair the damage.
    let cluster = mesh.sandbox.folder.cluster(mesh.sandbox.plane.plane.clone());
    let is_removed = eventually(async || {
        let secret = cluster.read_ca().await?.context("there is no Secret")?;
        ensure!(secret.commands.is_empty(), "the command is still there");
        Ok(())
    });
    is_removed.await.unwrap();
    fs::write(mesh.sandbox.folder.ca_file(&mesh.sandbox.plane.plane), "{").unwrap();
    let told =
        eventually(async || mesh.admin().health().await?.ca_concerns.pop().context("no concern"))
            .await
            .unwrap();
    assert!(
        told.is_failure
            && told.remedy.ends_with("borough ca restore --from-plane --plane shop/main")
    );
    mesh.keyring_of(&mesh.web).await;
    order(&mesh.sandbox, AdminCommand::WriteBack).await.unwrap();
    assert_eq!(stored(&mesh.sandbox).roots(), roots);
}

#[tokio::test]
async fn a_plane_whose_whole_ca_has_expired_waits_and_is_repaired_with_no_restart() {
    let mesh = Mesh::lay_out(|_, _, _| ());
    let plane = &mesh.sandbox.plane;
    let file = mesh.sandbox.folder.ca_file(&mesh.sandbox.plane.plane);
    let expired = Authority::generate(
        plane.trust_domain.clone(),
        SystemTime::now() - 2 * plane.lifetimes.root,
    );
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, expired.unwrap().to_stored()).unwrap();
    let _running = [
        mesh.sandbox.spawn_plane().unwrap(),
        mesh.api.spawn_proxy().unwrap(),
        mesh.web.spawn_proxy().unwrap(),
    ];
    report_where(&mesh.sandbox, |it| {
        it.concerns.iter().any(|it| it.is_failure && it.detail.contains("expired"))
    })
    .await;
    order(&mesh.sandbox, ROTATE).await.unwrap();
    connection(&mesh.web, "api", &mesh.app).await;
}

#[test]
fn an_independent_spiffe_library_takes_leaves_bridges_and_roots() {
    let now = SystemTime::now();
    let first = Authority::generate("shop.example".parse().unwrap(), now).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let csr = rcgen::CertificateParams::default().serialize_request(&key).unwrap();
    let pod = Subject::Pod {
        namespace: "shop".parse().unwrap(),
        account: "web".parse().unwrap(),
        uid: "u1".parse().unwrap(),
        epoch: None,
    };
    let parse = |chain: &[borough_pki::CertificateDer]| {
        spiffe::X509Svid::parse_from_der(
            &chain.iter().flat_map(|it| it.to_vec()).collect::<Vec<_>>(),
            &key.serialize_der(),
        )
    };
    for (ca, length) in [(rotated(&first), 3), (first, 2)] {
        for (subject, path) in [
            (&pod, "/ns/shop/sa/web"),
            (&Subject::Plane { dns_names: vec!["localhost".into()] }, "/plane"),
        ] {
            let chain = ca.issue(subject, csr.der(), Lifetimes::DEFAULT.leaf, now).unwrap();
            let svid = parse(&chain).unwrap();
            assert_eq!(
                (svid.spiffe_id().to_string(), svid.cert_chain().len()),
                (format!("spiffe://shop.example{path}"), length)
            );
            assert!(parse(&chain[1..]).is_err());
        }
        let domain = spiffe::TrustDomain::new("shop.example").unwrap();
        assert_eq!(
            spiffe::X509Bundle::parse_from_der(domain, &ca.roots()[0]).unwrap().authorities().len(),
            1
        );
    }
}

#[tokio::test]
async fn a_proxy_whose_root_was_retired_while_it_could_not_connect_gets_a_new_certificate() {
    let mut mesh = Mesh::start().await;
    mesh.web_proxy = None;
    freeze_mount(&mut mesh.web);
    mesh.web_proxy = Some(mesh.web.start_proxy().await.unwrap());
    mesh.plane = None;
    let rotated = rotated(&stored(&mesh.sandbox));
    fs::write(mesh.sandbox.folder.ca_file(&mesh.sandbox.plane.plane), rotated.to_stored()).unwrap();
    mesh.plane = Some(mesh.sandbox.start_plane().await.unwrap());
    order(&mesh.sandbox, AdminCommand::RotateIssuer).await.unwrap();
    ca_where(&mesh.sandbox, |ca| ca.behind_count == Some(0)).await;
    call(&mesh, &mesh.web, "api").await;
}

/// With nobody to wait for.
fn rotated(ca: &Authority) -> Authority {
    let plane = "shop/main".parse().unwrap();
    let trust_domain = ca.trust_domain().clone();
    let now = SystemTime::now();
    let settings = Settings {
        plane,
        trust_domain,
        lifetimes: Lifetimes::DEFAULT,
        issuer_secret: None,
        jwt_issuer: None,
    };
    let mut ca = ROTATE.carry_out("1", Some(ca), true, &settings, now).unwrap();
    while let Some((next, _)) = ca.advance(&settings, None, Some(&[]), now).unwrap() {
        ca = next;
    }
    ca
}
