//! The plane's control port, called as a proxy calls it.

use std::time::{Duration, SystemTime};

use borough_api::{
    Token, channel,
    v1::{
        CertifyRequest, PodPolicy, ReportRequest, WatchRequest, WatchResponse,
        discovery_service_client::DiscoveryServiceClient,
        identity_service_client::IdentityServiceClient, report_service_client::ReportServiceClient,
    },
};
use borough_cluster::{
    folder::{Folder, TokenSpec},
    model::Account,
};
use borough_config::ports;
use borough_demo::sandbox::ServiceSpec;
use borough_pki::tls::Keyring;
use tonic::{Code, Streaming};

use crate::mesh::*;

#[tokio::test]
async fn only_a_live_pods_own_token_for_this_plane_gets_a_certificate() {
    let mesh = Mesh::start().await;
    let good = mesh.sandbox.token_spec(&mesh.web).unwrap();
    let mint = |spec: TokenSpec| mesh.sandbox.folder.mint(spec).unwrap();
    let keyring = mesh.certify(&mint(good.clone())).await.unwrap();
    let holder = keyring.credential.load().as_ref().unwrap().holder().clone();
    assert_eq!(holder.id.to_string(), "spiffe://main.shop.borough/ns/shop/sa/web");
    assert_eq!(holder.pod_uid, Some(mesh.web.uid.clone()));

    let dir = tempfile::tempdir().unwrap();
    let with = |change: &dyn Fn(&mut TokenSpec)| {
        let mut spec = good.clone();
        change(&mut spec);
        mint(spec)
    };
    let elsewhere = Account { namespace: "bank".parse().unwrap(), ..good.account.clone() };
    let unknown = Code::Unauthenticated;
    let denied = Code::PermissionDenied;
    for (token, code, cause) in [
        (
            with(&|spec| {
                (spec.issued, spec.lifetime) =
                    (SystemTime::now() - Duration::from_secs(601), Duration::from_secs(600))
            }),
            unknown,
            "expired",
        ),
        (
            with(&|spec| spec.audience = "https://kubernetes.default.svc".into()),
            unknown,
            "audience",
        ),
        (with(&|spec| spec.audience = "borough.mesh/api/shop/main".into()), unknown, "audience"),
        (
            with(&|spec| spec.audience = "borough.mesh/identity/shop/green".into()),
            unknown,
            "audience",
        ),
        (Folder::create(dir.path()).unwrap().mint(good.clone()).unwrap(), unknown, "not signed"),
        (Token::new("junk").unwrap(), unknown, "not a ServiceAccount token"),
        (with(&|spec| spec.pod_uid = None), denied, "not bound to a pod"),
        (
            with(&|spec| spec.pod_uid = Some("gone".parse().unwrap())),
            denied,
            "no pod with UID gone",
        ),
        (with(&|spec| spec.pod_uid = Some(mesh.api.uid.clone())), denied, "runs as web"),
        (with(&|spec| spec.account = elsewhere.clone()), denied, "bank is not a member"),
    ] {
        let status = mesh.certify(&token).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(cause), "{cause}: {status}");
        assert!(!status.message().contains(token.expose()));
    }
}

#[tokio::test]
async fn a_request_with_no_token_or_no_proper_csr_is_refused() {
    let mesh = Mesh::start().await;
    let token = mesh.sandbox.folder.mint(mesh.sandbox.token_spec(&mesh.web).unwrap()).unwrap();
    let mut identity = IdentityServiceClient::new(
        mesh.channel(&Keyring::anonymous(mesh.trust().await), ports::CONTROL),
    );
    assert_eq!(
        identity.certify(CertifyRequest::default()).await.unwrap_err().code(),
        Code::Unauthenticated
    );
    for (length, code) in [(9, Code::InvalidArgument), (1 << 20, Code::OutOfRange)] {
        let request = token.request(CertifyRequest { csr: vec![0; length] });
        assert_eq!(identity.certify(request).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn discovery_and_reports_need_a_certificate_and_are_not_on_the_api_port() {
    let mesh = Mesh::start().await;
    let anonymous = mesh.channel(&Keyring::anonymous(mesh.trust().await), ports::CONTROL);
    let watch = DiscoveryServiceClient::new(anonymous.clone()).watch(WatchRequest::default()).await;
    assert_eq!(watch.unwrap_err().code(), Code::Unauthenticated);
    let report =
        ReportServiceClient::new(anonymous).report(tokio_stream::empty::<ReportRequest>()).await;
    assert_eq!(report.unwrap_err().code(), Code::Unauthenticated);

    let api_port = mesh.channel(&mesh.keyring_of(&mesh.web).await, ports::API);
    assert_eq!(
        DiscoveryServiceClient::new(api_port)
            .watch(WatchRequest::default())
            .await
            .unwrap_err()
            .code(),
        Code::Unimplemented
    );
}

#[tokio::test]
async fn a_pod_holds_only_a_few_streams_of_reports_and_another_pod_has_its_own() {
    let mesh = Mesh::start().await;
    let web = mesh.keyring_of(&mesh.web).await;
    let api = mesh.keyring_of(&mesh.api).await;
    let open = async |keyring| {
        let mut reports = ReportServiceClient::new(mesh.channel(keyring, ports::CONTROL));
        reports.report(tokio_stream::pending::<ReportRequest>()).await
    };
    let mut held = Vec::new();
    for keyring in [&web, &web, &web, &web, &web, &api] {
        held.push(open(keyring).await.map_err(|status| status.code()));
    }
    // The pod's own proxy may have the fourth.
    let refusals = [0, 1, 2, 4, 5].map(|index| held[index].as_ref().err().copied());
    assert_eq!(refusals, [None, None, None, Some(Code::ResourceExhausted), None]);
}

#[tokio::test]
async fn a_certificate_that_is_turned_down_is_always_told_from_a_plane_that_is_away() {
    let mut mesh = Mesh::start().await;
    let other = Mesh::start().await;
    let stranger = other.keyring_of(&other.web).await;
    stranger.trust.store(mesh.trust().await.into());
    let refusal = async |mesh: &Mesh| {
        let mut discovery = DiscoveryServiceClient::new(mesh.channel(&stranger, ports::CONTROL));
        discovery.watch(WatchRequest::default()).await.unwrap_err()
    };
    // The refusal races with the caller's first write, so one attempt would show little.
    for _ in 0..100 {
        let refusal = refusal(&mesh).await;
        assert!(channel::is_turned_down(&refusal), "{refusal:?}");
    }
    mesh.plane = None;
    assert!(!channel::is_turned_down(&refusal(&mesh).await));
}

/// The messages up to the next that is synced, as one.
async fn next_state(updates: &mut Streaming<WatchResponse>) -> WatchResponse {
    let mut all = WatchResponse::default();
    while !all.synced {
        let WatchResponse { trust, pod, services, synced, .. } =
            soon(updates.message()).await.unwrap().unwrap();
        (all.trust, all.pod, all.synced) = (trust.or(all.trust), pod.or(all.pod), synced);
        all.services.extend(services);
    }
    all
}

#[tokio::test]
async fn discovery_sends_only_what_changed_and_ends_when_the_pod_is_deleted() {
    let mut mesh =
        Mesh::start_with(|sandbox, _, _| sandbox.put_service(ServiceSpec::of("db", 1, 1)).unwrap())
            .await;
    let mut discovery = DiscoveryServiceClient::new(
        mesh.channel(&mesh.keyring_of(&mesh.web).await, ports::CONTROL),
    );
    let mut updates = discovery.watch(WatchRequest::default()).await.unwrap().into_inner();
    let first = next_state(&mut updates).await;
    assert!(first.trust.is_some() && first.pod.is_some());
    let names: Vec<_> = first.services.iter().map(|change| change.service.as_str()).collect();
    assert_eq!(names, ["shop/*", "shop/api", "shop/borough-main", "shop/db"]);

    let added = mesh.sandbox.add_pod(mesh.api.spec.clone()).unwrap();
    let update = next_state(&mut updates).await;
    let [every_pod, change] = &update.services[..] else { panic!("{update:?}") };
    assert_eq!((every_pod.service.as_str(), every_pod.put.len()), ("shop/*", 1));
    let [endpoint] = &change.put[..] else { panic!("{update:?}") };
    assert_eq!((&update.trust, &update.pod, &change.spec), (&None, &None, &None));
    assert_eq!(
        (endpoint.pod_uid.as_str(), endpoint.spiffe_id.as_str()),
        (added.uid.as_str(), "spiffe://main.shop.borough/ns/shop/sa/api")
    );

    mesh.sandbox.delete_pod(&added).unwrap();
    assert_eq!(next_state(&mut updates).await.services[0].dropped, [added.uid.as_str()]);

    mesh.sandbox.delete_pod(&mesh.web).unwrap();
    assert_eq!(soon(updates.message()).await.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(
        discovery.watch(WatchRequest::default()).await.unwrap_err().code(),
        Code::PermissionDenied
    );
}

const POLICY: &str = "{selector: {app: api}, mode: audit, allow: [{from: [{peer: east, namespace: \
    bank, serviceAccount: web}, {plaintext: 10.0.0.0/8}], ports: [80], routes: [{methods: [GET], \
    path: /a}, {pathPrefix: /b}]}, {from: [{serviceAccount: job}]}]}";

/// What api's proxy is told of [`POLICY`], which is applied while it watches, if it lists `capabilities`.
async fn policy_for(capabilities: &[&str]) -> PodPolicy {
    let mesh = Mesh::start().await;
    let channel = mesh.channel(&mesh.keyring_of(&mesh.api).await, ports::CONTROL);
    let capabilities = capabilities.iter().map(ToString::to_string).collect();
    let updates = DiscoveryServiceClient::new(channel)
        .watch(WatchRequest { capabilities, ..Default::default() })
        .await;
    let mut updates = updates.unwrap().into_inner();
    let before = next_state(&mut updates).await.pod.unwrap().policy;
    crate::policy::put(&mesh, POLICY);
    loop {
        let policy = next_state(&mut updates).await.pod.and_then(|pod| pod.policy);
        if let Some(policy) = policy.filter(|policy| Some(policy) != before.as_ref()) {
            return policy;
        }
    }
}

#[tokio::test]
async fn a_proxy_that_asks_for_compiled_policies_gets_no_json() {
    let policy =
        policy_for(&["policy.compiled", "policy.routes", "policy.of-a-later-release"]).await;
    assert!(policy.policies.is_empty());
    let [compiled] = &policy.compiled.unwrap().policies[..] else { panic!("not one Policy") };
    assert!(compiled.is_audit);
    assert_eq!(compiled.allow[0].routes[0].path(), "/a");
}

/// Such a proxy closes its pod over any field that its release did not have.
#[tokio::test]
async fn a_proxy_that_lists_no_capabilities_gets_the_json_of_its_release() {
    let policy = policy_for(&[]).await;
    assert_eq!(policy.compiled, None);
    let json = concat!(
        r#"{"name":"api","namespace":"shop","spec":{"selector":{"app":"api"},"mode":"audit","allow":["#,
        r#"{"from":[{"peer":"east","namespace":"bank","serviceAccount":"web"},{"plaintext":"10.0.0.0/8"}],"#,
        r#""ports":[80],"routes":[{"methods":["GET"],"path":"/a"},{"pathPrefix":"/b"}]},"#,
        r#"{"from":[{"serviceAccount":"job"}]}]},"isBroken":false}"#,
    );
    assert_eq!(policy.policies, [json]);
}

#[tokio::test]
async fn json_has_no_rule_that_its_proxy_could_not_read() {
    let policy = policy_for(&["nothing.that.the.plane.knows"]).await;
    let rules = r#""allow":[{"from":[]},{"from":[{"serviceAccount":"job"}]}]"#;
    assert!(policy.policies[0].contains(rules), "{policy:?}");
}
