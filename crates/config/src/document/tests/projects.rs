use super::*;

fn read(spec: Value) -> Result<Document, Flaw> {
    Document::read(
        &json!({"apiVersion": API_VERSION, "kind": "Project", "metadata": {"name": "shop"}, "spec": spec}),
    )
}

#[test]
fn an_account_is_promoted_only_if_that_is_written() {
    let accounts = json!([{"name": "gitops", "actAsOwner": true}, {"name": "builder"}]);
    let Ok(Document::Project(project)) = read(json!({"serviceAccounts": accounts})) else {
        panic!()
    };
    let namespace = "dev".parse().unwrap();
    assert_eq!(
        Vec::from_iter(project.spec.promoted_in(&namespace)),
        [Subject::account(&namespace, "gitops")]
    );
}

#[test]
fn a_project_that_could_mean_more_than_it_says_is_refused() {
    let many = Vec::from_iter((0..51).map(|index| format!("n{index}")));
    for (spec, words) in [
        (json!({"mayOffer": {"prefix": "", "max": 1}}), "start of a namespace's name"),
        (json!({"mayOffer": {"prefix": "shop-*", "max": 1}}), "no wildcard"),
        (json!({"mayOffer": {"prefix": "shop-"}}), "missing field `max`"),
        (json!({"mayOffer": {"prefix": "shop-", "max": 51}}), "50 is the most"),
        (json!({"namespaces": many}), "50 is the most"),
        (json!({"namespaces": ["kube-system"]}), "belongs to the cluster"),
        (json!({"owners": [{"kind": "Group", "name": "system:unauthenticated"}]}), "anyone at all"),
        (json!({"owners": [{"kind": "ServiceAccount", "name": "ci"}]}), "needs a namespace"),
        (json!({"readers": [{"kind": "User", "name": "a", "namespace": "b"}]}), "has no namespace"),
        (json!({"readers": [{"kind": "User", "name": "a\u{1b}"}]}), "control character"),
        (json!({"serviceAccounts": [{"name": "a", "actAsOwner": "yes"}]}), "expected a boolean"),
        (
            json!({"serviceAccounts": [{"name": "a", "actAsOwner": true}, {"name": "a"}]}),
            "given twice",
        ),
    ] {
        let flaw = read(spec).unwrap_err().to_string();
        assert!(flaw.contains(words), "{flaw}");
    }
}
