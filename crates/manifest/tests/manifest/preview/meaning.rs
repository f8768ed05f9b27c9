//! The pods that restart, and who gains or loses trust and access.

use borough_config::{PlaneRef, Right};
use borough_manifest::{
    Consent, OwnersRights, ProjectConsent, Subject, enroll, grant,
    preview::{Reason, Report},
    to_yaml,
};

use serde_json::json;

use super::{reasons, report, report_with};

const DOCUMENTS: &str = include_str!("../../../../../examples/documents.yaml");

fn document(kind: &str, metadata: &str, spec: &str) -> String {
    format!(
        "---\n{{apiVersion: borough.mesh/v1, kind: {kind}, metadata: {{{metadata}}}, spec: {{{spec}}}}}\n"
    )
}

fn policy(name: &str, selector: &str, allow: &str) -> String {
    document(
        "Policy",
        &format!("name: {name}"),
        &format!("selector: {{{selector}}}, allow: [{allow}]"),
    )
}

/// Each effect starts as its expectation does, up to a `…`, and has what follows that.
#[track_caller]
fn assert_means(report: &Report, expected: &[&str]) {
    let said: Vec<_> = report
        .effects
        .iter()
        .map(|effect| format!("{} {}", effect.label(), effect.message))
        .collect();
    let fits = |(said, expected): (&String, &&str)| match expected.split_once('…') {
        Some((start, rest)) => said.starts_with(start) && said.contains(rest),
        None => said == expected,
    };
    assert!(said.len() == expected.len() && said.iter().zip(expected).all(fits), "{said:#?}");
}

fn replaced(old: &str, new: &str) -> Report {
    report_with(old, Some(old), new, |live| live)
}

#[test]
fn an_egress_says_which_pods_it_confines_and_what_it_lists() {
    let egress = |mode: &str, hosts: &str| {
        let spec = format!(
            "selector: {{app: web}}, mode: {mode}, allow: [{{hosts: [{hosts}], ports: [443]}}]"
        );
        document("Egress", "name: web", &spec)
    };
    assert_means(
        &report(&egress("audit", "a.test"), &egress("enforce", "a.test")),
        &[
            "gained an Egress lists a.test for the pods of team-a with app=web, at port 443",
            "gained the pods of team-a with app=web may call…only what an Egress lists",
            "lost the Egress web audits…",
        ],
    );
    assert_means(
        &report(&egress("enforce", "a.test, b.test"), &egress("enforce", "b.test, c.test")),
        &["gained an Egress lists c.test…", "lost an Egress lists a.test…"],
    );
}

#[test]
fn a_changed_template_restarts_the_pods_that_its_controller_rolls() {
    for (kind, spec, expected) in [
        ("Deployment", "replicas: 3", "restart 3 pods of Deployment team-a/web"),
        ("Deployment", "replicas: 1, strategy: {type: Recreate}", "restart 1 pod…all at once"),
        ("Deployment", "replicas: 3, paused: true", "changed …when it is resumed"),
        ("Deployment", "replicas: 0", "changed …as new ones start"),
        (
            "StatefulSet",
            "replicas: 3, updateStrategy: {rollingUpdate: {partition: 1}}",
            "restart 2 pods…",
        ),
        (
            "StatefulSet",
            "replicas: 3, updateStrategy: {type: OnDelete}",
            "changed …as they are replaced",
        ),
    ] {
        let old = format!(
            "{{apiVersion: apps/v1, kind: {kind}, metadata: {{name: web}}, spec: {{{spec}, template: {{spec: {{containers: [{{image: old}}]}}}}}}}}"
        );
        assert_means(&report(&old, &old.replace("old", "new")), &[expected]);
        assert_means(&report(&old, &old.replace("name: web", "name: web, labels: {a: b}")), &[]);
    }
}

#[test]
fn scaling_restarts_nothing() {
    let old = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {replicas: 3}}";
    assert_means(&report(old, &old.replace('3', "1")), &["lost 2 pods of Deployment team-a/web"]);
}

#[test]
fn members_and_trust_are_gained_and_lost() {
    let all = [
        "namespace team-a-staging is a member…",
        "plane team-a/main trusts peer team-b…for namespace team-b",
        "peer team-b…may call Service team-a/api",
    ];
    for (report, change) in [(replaced("", DOCUMENTS), "gained"), (replaced(DOCUMENTS, ""), "lost")]
    {
        assert_means(
            &report,
            &all.map(|statement| format!("{change} {statement}")).each_ref().map(String::as_str),
        );
    }
    let moved = DOCUMENTS.replace("namespaces: [team-b]", "namespaces: [team-c]");
    assert_means(
        &replaced(DOCUMENTS, &moved),
        &["gained …for namespace team-c", "lost …for namespace team-b"],
    );
}

#[test]
fn a_federation_that_the_plane_would_reject_fails_and_opens_nothing() {
    let rival = report(DOCUMENTS, &DOCUMENTS.replace("name: team-b", "name: rival"));
    assert_eq!(reasons(&rival), [Reason::Rejected]);
    assert_means(&rival, &[]);
    let trust = "{apiVersion: v1, kind: ConfigMap, metadata: {name: borough.team-a.main.trust}, data: {format: '1', trust-domain: main.team-b.borough, roots.pem: '', proxy-image: a}}";
    assert_eq!(reasons(&report(trust, DOCUMENTS)), [Reason::Rejected]);
}

#[test]
fn the_first_policy_closes_its_pods_and_the_last_one_opens_them() {
    let api = policy("api", "app: api", "{from: [{serviceAccount: web}], ports: [80]}");
    let closed = [
        "lost …from every member's workloads",
        "kept calls to the pods of team-a with app=api from account team-a/web, at port 80",
    ];
    assert_means(&replaced("", &api), &closed);
    assert_means(&replaced(&api, ""), &["gained …callers in plaintext"]);
    let audit = api.replace("allow:", "mode: audit, allow:");
    assert_means(&replaced("", &audit), &["changed a Policy in audit refuses nothing…"]);
    assert_means(&replaced(&api, &audit), &["gained …callers in plaintext", "changed …audit"]);
}

#[test]
fn only_what_no_other_rule_covers_is_gained_or_lost() {
    let web = "from: [{serviceAccount: web}]";
    let route = |route: &str| format!("{web}, routes: [{{{route}}}]");
    for (old, new, expected) in [
        (
            web.to_owned(),
            "from: [{namespace: team-a}]".to_owned(),
            &["gained …from namespace team-a, at every port"][..],
        ),
        (
            format!("{web}, ports: [80, 81]"),
            format!("{web}, ports: [81, 82]"),
            &["gained …at port 82", "lost …at port 80"],
        ),
        (route("pathPrefix: /v1"), route("path: /v1/a"), &["lost …for any method under /v1"]),
        (route("pathPrefix: /v1"), route("pathPrefix: /v10"), &["gained …/v10", "lost …/v1"]),
        (route("methods: [GET]"), route("methods: [GET, PUT]"), &["gained …, for PUT"]),
        (
            "from: [{plaintext: 10.0.0.0/8}]".into(),
            "from: [{plaintext: 10.1.0.0/16}]".into(),
            &["lost …plaintext 10.0.0.0/8"],
        ),
        (
            "from: [{peer: b, namespace: b}]".into(),
            "from: [{peer: b}]".into(),
            &["gained …from peer b, at"],
        ),
    ] {
        let [old, new] = [old, new].map(|rule| policy("api", "app: api", &format!("{{{rule}}}")));
        assert_means(&report(&old, &new), expected);
    }
}

#[test]
fn pods_that_another_policy_selects_are_told_apart() {
    let rule = "{from: [{serviceAccount: web}]}";
    let live = policy("api", "app: api", rule) + &policy("old", "tier: old", rule);
    let expected =
        ["lost …with app=api from account team-a/web", "kept …with app=api,tier=old stay"];
    assert_means(&report(&live, &policy("api", "app: api", "")), &expected);
}

#[test]
fn grants_and_consent_are_told() {
    let (plane, member): (PlaneRef, _) = ("team-a/main".parse().unwrap(), "shop".parse().unwrap());
    let tap = grant(&plane, Right::Tap, &member, &Subject::User("vic".into())).unwrap();
    assert_means(
        &replaced(&to_yaml(&[tap]), ""),
        &["lost user vic may stat and tap namespace shop…"],
    );

    let consent = |consent| to_yaml(&enroll(&plane, &member, &consent).unwrap());
    let plain = consent(Consent::default());
    assert_means(&replaced("", &plain), &["gained namespace shop consents to plane team-a/main"]);
    let project = ProjectConsent {
        project: "shop".parse().unwrap(),
        owners: OwnersRights::Edit,
        accepts_act_as_owner: true,
    };
    let wide = consent(Consent {
        auto_inject: true,
        project: Some(project),
        claims: true,
        gateway_routes: true,
    });
    let expected = [
        "gained namespace shop consents to Project shop…",
        "gained account shop/borough.team-a.main.agent has edit…",
        "gained …accepts actAsOwner",
        "gained …follows the HTTPRoutes and GRPCRoutes of shop",
        "gained …may change every workload",
        "gained …outputs of Claims",
        "gained the owners…have edit in shop",
    ];
    assert_means(&replaced(&plain, &wide), &expected);
}

#[test]
fn a_project_says_who_gains_and_loses() {
    let project = |spec| document("Project", "name: shop", spec);
    let old = project(
        "namespaces: [shop-dev], owners: [{kind: User, name: ann}], serviceAccounts: [{name: gitops}]",
    );
    let new = project(
        "namespaces: [shop-dev, shop-prod], readers: [{kind: User, name: ann}], serviceAccounts: [{name: gitops, actAsOwner: true}, {name: other}], mayOffer: {prefix: shop-, max: 2}",
    );
    let expected = [
        "gained namespace shop-prod is a member…",
        "gained account gitops…is an owner",
        "gained account shop-dev/gitops is an owner…",
        "gained account shop-prod/gitops is an owner…",
        "gained …may offer up to 2 namespaces that start with shop-",
        "gained …have their rights in shop-prod",
        "gained user ann is a reader…",
        "lost user ann is an owner…",
    ];
    assert_means(&report(&old, &new), &expected);

    let roster = "{apiVersion: v1, kind: ConfigMap, metadata: {name: borough.team-a.main.roster.shop}, data: {shop-new: '', bank: ''}}";
    assert_means(
        &report(&new, roster),
        &[
            "gained namespace shop-new…",
            "gained account shop-new/gitops is an owner…",
            "gained …rights in shop-new",
        ],
    );
}

#[test]
fn templates_and_claims_say_who_may_claim_and_which_instances_change() {
    let template = document(
        "Template",
        "name: db, namespace: store",
        "claimants: {namespaces: [team-a]}, parameters: {size: {type: integer, minimum: 1, maximum: 5}}, objects: [{apiVersion: v1, kind: ConfigMap, metadata: {name: '${instance}'}}]",
    );
    let claim = |name, size| {
        document(
            "Claim",
            &format!("name: {name}"),
            &format!("template: store/db, parameters: {{size: {size}}}"),
        )
    };
    let moved = template.replace("[team-a]", "[team-b]");
    assert_means(
        &report(&template, &moved),
        &["gained …team-b may claim", "lost …team-a may claim"],
    );
    assert_means(
        &report(&template, &template.replace("ConfigMap", "Service")),
        &["changed every instance…"],
    );

    let claimed = template.clone() + &claim("a", 1);
    assert_means(&report(&template, &claim("a", 1)), &["gained Claim team-a/a has an instance…"]);
    assert_means(&report(&claimed, &claim("a", 2)), &["changed …is updated, for size"]);
    assert_means(&replaced(&claimed, &template), &["lost Claim team-a/a has an instance…"]);
    assert_means(
        &report(&claimed, &claim("b", 1)),
        &["gained …", "cannot know …than the 1 allowed"],
    );
    assert_means(&report("", &claim("a", 1)), &["gained …", "cannot know …no Template store/db"]);
    let elsewhere = claim("a", 1).replace("store/db", "store/cache");
    assert_means(
        &report(&claimed, &elsewhere),
        &["changed …Any of store/db stays", "cannot know …no Template store/cache"],
    );
    for (live, size) in [(&template, 6), (&moved, 1)] {
        assert_eq!(reasons(&report(live, &claim("a", size))), [Reason::Rejected]);
    }
}

#[test]
fn the_owners_policies_are_read_as_the_plane_reads_them() {
    let holding = |text: &str, bytes| {
        let metadata =
            json!({"name": "borough.policies", "labels": {"borough.mesh/document": "policies"}});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"api.yaml": text}, "binaryData": bytes}).to_string()
    };
    let closed = policy("api", "app: api", "");
    let open = policy("api", "app: api", "{from: [{plaintext: 0.0.0.0/0}]}");
    let live = holding(&closed, json!({}));
    assert_means(&report(&live, &holding(&open, json!({}))), &["gained …0.0.0.0/0"]);
    let foreign = open.replace("name: api", "name: api, namespace: bank");
    for manifest in [holding(&foreign, json!({})), holding(&open, json!({"more": "YQ=="}))] {
        assert_eq!(reasons(&report(&live, &manifest)), [Reason::Rejected]);
    }
}

#[test]
fn too_many_changed_policies_are_not_weighed_against_each_other() {
    let many: String =
        (0..101).map(|index| policy(&format!("p{index}"), &format!("k{index}: a"), "")).collect();
    assert_means(&report("", &many), &["cannot know …too many of its Policies"]);
}

#[test]
fn a_route_says_whose_calls_it_takes_and_where_they_go() {
    let route = |backend: &str| {
        format!(
            "{{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {{name: a}}, spec: {{
                parentRefs: [{{kind: Service, name: api, port: 80}}], rules: [{{backendRefs: [{{name: {backend}, port: 80}}]}}]}}}}"
        )
    };
    let new = ["gained …routes the calls of every member to", "gained …/a sends requests to"];
    assert_means(&replaced("", &route("v1")), &new);
    let moved = ["gained …/v2", "lost …/v1", "changed …at once"];
    assert_means(&replaced(&route("v1"), &route("v2")), &moved);
    let foreign = ["gained …names bank/v1, which the plane will refuse", "lost …/v1", moved[2]];
    assert_means(&replaced(&route("v1"), &route("v1, namespace: bank")), &foreign);
}

fn rollout(name: &str, weight: u8) -> String {
    let spec = format!("service: api, canary: new, steps: [{{weight: {weight}}}]");
    document("Rollout", &format!("name: {name}"), &spec)
}

#[test]
fn a_changed_rollout_begins_again() {
    assert_means(&replaced("", &rollout("a", 5)), &["gained …divides the requests for api"]);
    let changed = replaced(&rollout("a", 5), &rollout("a", 10));
    assert_means(&changed, &["changed …begins again at its first step, with 10% for new"]);
}

#[test]
fn a_second_rollout_for_one_service_would_be_rejected() {
    let both = rollout("a", 5) + &rollout("b", 5);
    let previewed = report(&rollout("a", 5), &both);
    let failed = previewed.objects.iter().filter(|object| !object.failures.is_empty());
    let failed =
        Vec::from_iter(failed.map(|object| (object.id.name.as_str(), object.failures[0].reason)));
    assert_eq!(failed, [("borough.rollout.b", Reason::Rejected)]);
}

#[test]
fn a_service_says_where_it_falls_back_to_and_whose_backend_it_is() {
    let annotations = json!({
        "borough.mesh/fallback": "api.shop.east.borough",
        "borough.mesh/backend-for": "west/lab",
    });
    let metadata = json!({"name": "api", "annotations": annotations});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata});
    assert_means(
        &report("", &service.to_string()),
        &[
            "gained namespace lab of peer west may send other namespaces' calls to Service team-a/api",
            "gained Service team-a/api falls back to api.shop.east.borough",
        ],
    );
}

#[test]
fn opening_a_gateway_to_the_outside_is_an_effect() {
    let service = |spec: &str| {
        format!(
            "{{apiVersion: v1, kind: Service, metadata: {{name: gw, labels: {{borough.mesh/role: gateway}}}}, spec: {{{spec}, ports: [{{port: 7647}}]}}}}"
        )
    };
    let narrow = service("type: LoadBalancer, loadBalancerSourceRanges: [192.0.2.0/24]");
    assert_means(
        &replaced(&narrow, &service("type: LoadBalancer")),
        &[
            "gained the gateway team-a/gw has a load balancer for anyone",
            "lost the gateway team-a/gw has a load balancer for 192.0.2.0/24",
        ],
    );
}
