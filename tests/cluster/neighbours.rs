//! A second tenant, with a plane of its own, gets nothing from the first.

use borough_pki::PendingKey;

use crate::harness::{
    app::App,
    grpc::Call,
    mtls::{self, Caller},
    tenant::Tenant,
    user::grant_command,
    wait::eventually,
};

#[test]
fn a_neighbour_gets_no_telemetry_no_certificate_and_no_tunnel() {
    let (ours, theirs) = (Tenant::with_plane("ours"), Tenant::with_plane("theirs"));
    ours.deploy(&[App::mesh_only_site("api").service(80, 8080), App::idle("web")]);
    theirs.deploy(&[App::idle("web")]);
    assert_ne!(ours.roots(), theirs.roots());

    gets_no_telemetry(&ours, &theirs);
    gets_no_certificate(&ours, &theirs);
    let callers = [&ours, &theirs].map(|tenant| Caller::certified(tenant, (tenant, "web")));
    gets_no_discovery(&ours, &callers);
    gets_no_tunnel(&ours, &theirs, &callers);

    let stat = || theirs.admin.borough("stat -n").arg(&ours.namespace);
    ours.admin.shell(&grant_command(&stat().fails().stderr())).succeeds();
    eventually("the grant lets the neighbour in", || stat().attempt());
}

fn gets_no_telemetry(ours: &Tenant, theirs: &Tenant) {
    let namespace = &ours.namespace;
    for (command, right) in [("stat", "stat"), ("edges", "stat"), ("tap", "tap")] {
        let refused = theirs.admin.borough(&format!("{command} -n {namespace}")).fails();
        refused.assert_says(&format!("borough grant {right} -n {namespace} "));
        assert_eq!(refused.stdout(), "");
    }

    // Any pod can dial the plane's Service, so our port-forward gives the neighbour nothing extra.
    Call::stat(ours).token(&theirs.ticket("stat")).refused("Unauthenticated");
    for (right, call) in
        [("stat", Call::stat as fn(_) -> _), ("stat", Call::edges), ("tap", Call::tap)]
    {
        // An account of its own, named and addressed as our ticket is.
        let account = ours.object(right);
        theirs.admin.kubectl("delete serviceaccount --ignore-not-found").arg(&account).succeeds();
        theirs.admin.kubectl("create serviceaccount").arg(&account).succeeds();
        let mint = format!("create token {account} --audience {}", ours.audience("api"));
        call(ours).token(&theirs.admin.kubectl(&mint).succeeds()).refused("PermissionDenied");
    }
    Call::stat(ours)
        .token(&theirs.pod_token("web", &ours.audience("api")))
        .refused("PermissionDenied");
    Call::stat(ours).token(&theirs.kubernetes_token("web")).refused("PermissionDenied");
}

fn gets_no_certificate(ours: &Tenant, theirs: &Tenant) {
    let key = PendingKey::generate().unwrap();
    let certify =
        |audience| Call::certify(ours, key.csr()).token(&theirs.pod_token("web", audience));
    let [for_us, for_them] = [ours, theirs].map(|tenant| tenant.audience("identity"));
    let message = certify(&for_us).refused("PermissionDenied");
    assert!(message.contains("not a member"), "{message}");
    certify(&for_them).refused("Unauthenticated");
}

fn gets_no_discovery(ours: &Tenant, [own, neighbour]: &[Caller; 2]) {
    own.open_control(ours).unwrap();
    let error = neighbour.open_control(ours).unwrap_err();
    assert!(mtls::is_alert(&error), "{error:?}");
    Call::discover(ours).refused("Unauthenticated");
}

fn gets_no_tunnel(ours: &Tenant, theirs: &Tenant, [own, neighbour]: &[Caller; 2]) {
    own.assert_accepted((ours, "api"));
    neighbour.assert_refused((ours, "api"));

    let url = format!("http://api.{}.svc/cgi-bin/who", ours.namespace);
    eventually("our own pod reaches the app", || ours.fetch("web", &url).attempt());
    theirs.fetch("web", &url).fails().assert_says("Connection refused");
}
