//! A bundle or a Federation that must not count is refused with its cause, and changes nothing.

use k8s_openapi::ByteString;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, SanType, date_time_ymd};
use serde_json::{Value, json};

use crate::harness::{
    federation::Planes,
    mtls::Caller,
    tenant::{Tenant, text},
};

/// What an admin might give to `federation trust`, or write in a ConfigMap.
struct Case {
    cause: &'static str,
    bundle: Value,
    name: String,
    listed: String,
}

#[test]
#[ignore = "it is slow, so `cargo xtask e2e --long` runs it"]
fn bad_input_is_refused_by_the_command_and_by_the_plane_and_trust_stays_as_it_was() {
    let Planes { ours, theirs, lab } = &Planes::new("bad");
    theirs.trust(ours, &theirs.terms(&[ours]));
    let good = ours.trust(theirs, &ours.terms(&[theirs]));
    let before = ours.await_imports(theirs, &[(theirs, "web")]);
    let [listed, unlisted] = [theirs, lab].map(|it| Caller::certified(theirs, (it, "web")));
    let mut held = listed.hold((ours, "web"));
    let assert_trust_stays = || {
        assert_eq!(json!(ours.peers()), json!([before]));
        listed.assert_accepted((ours, "web"));
        unlisted.assert_refused((ours, "web"));
    };

    let fingerprint = text(&before["roots"][0]["fingerprint"]);
    let expecting = |fingerprint: &str| {
        ours.trusting(theirs.bundle(), &ours.terms(&[theirs])).arg("--fingerprint").arg(fingerprint)
    };
    let mut expected = expecting(fingerprint).spawn();
    assert_eq!(expected.succeeds(), good);
    expected.assert_says(fingerprint);
    expecting(&"0".repeat(64)).fails().assert_says("not one that was expected");

    let key = KeyPair::generate().unwrap();
    let secret = json!(ByteString(key.serialize_der()));
    for case in cases(ours, theirs, lab, &key) {
        let flags = format!("--name {} --namespaces {}", case.name, case.listed);
        let refused = ours.trusting(&case.bundle, &flags).fails();
        refused.assert_says(case.cause);
        assert_eq!(refused.stdout(), "");

        let config_map = case.config_map(ours);
        ours.admin.apply(&config_map);
        ours.await_finding("failed", &[&format!("Federation {}", case.name), case.cause]);
        ours.await_event(text(&config_map["metadata"]["name"]), "Warning Rejected", case.cause);
        assert_trust_stays();
        let said = [
            refused.stderr(),
            ours.admin.borough("check").fails().stdout(),
            ours.admin.get("events").to_string(),
            ours.admin.kubectl("logs borough-main-0").succeeds(),
        ];
        assert!(!said.concat().contains(&text(&secret)[..64]), "the key is quoted");
    }

    ours.restart_plane();
    ours.await_finding("failed", &["no wildcards", "last valid version stays"]);
    ours.await_finding("failed", &["already has", "no effect"]);
    ours.await_finding("ok", &["1 of 1 connected"]);
    ours.await_imports(theirs, &[(theirs, "web")]);
    assert_trust_stays();
    held.assert_flows();

    ours.admin.kubectl("delete configmap").arg(ours.object("federation.rival")).succeeds();
    ours.admin.apply(good);
    ours.await_check();
}

/// Each lists the lab too, which would get in if any of it counted. The rival stays while the
/// others replace the good Federation in turn, each with another cause than the one before.
fn cases(ours: &Tenant, theirs: &Tenant, lab: &Tenant, key: &KeyPair) -> [Case; 7] {
    let bundle = |tenant: &Tenant| tenant.admin.borough("federation bundle -o json").json();
    let case = |cause| Case {
        cause,
        bundle: bundle(theirs),
        name: theirs.namespace.clone(),
        listed: format!("{},{}", theirs.namespace, lab.namespace),
    };
    let with_root = |cause, field: &str, value: Value| {
        let mut case = case(cause);
        case.bundle["spec"]["roots"]["keys"][0][field] = value;
        case
    };

    let mut root = CertificateParams::default();
    let domain = format!("spiffe://{}", theirs.trust_domain());
    root.subject_alt_names = vec![SanType::URI(domain.try_into().unwrap())];
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    root.not_after = date_time_ymd(2020, 1, 1);
    let expired = ByteString(root.self_signed(key).unwrap().der().to_vec());
    let secret = ByteString(key.serialize_der());
    [
        Case { name: "rival".into(), ..case("already has") },
        with_root("private key", "d", json!(secret)),
        with_root("expired at 2020-01-01", "x5c", json!([expired])),
        with_root("private key", "x5c", json!([secret])),
        Case { bundle: bundle(ours), ..case("own trust domain") },
        with_root("private key", "note", json!(key.serialize_pem())),
        Case { listed: format!("{},*", lab.namespace), ..case("no wildcards") },
    ]
}

impl Case {
    /// As someone would write it with no help from `borough`.
    fn config_map(&self, ours: &Tenant) -> Value {
        let mut document = self.bundle.clone();
        document["kind"] = "Federation".into();
        document["metadata"]["name"] = self.name.clone().into();
        document["spec"]["namespaces"] = self.listed.split(',').collect();
        document["spec"]["exports"] = json!([format!("{}/web", ours.namespace)]);
        let metadata = json!({
            "name": ours.object(&format!("federation.{}", self.name)),
            "labels": {borough_config::keys::DOCUMENT: "federation"},
        });
        let data = json!({"document.yaml": document.to_string()});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    }
}
