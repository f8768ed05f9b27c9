use std::{collections::VecDeque, sync::Arc};

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Service};
use kube::client::Body;
use serde_json::{Map, Value, json};

use super::*;

/// An API server that gives prepared answers in order. A watch is quiet while a list is next.
#[derive(Clone, Default)]
struct Server {
    answers: Arc<Mutex<VecDeque<String>>>,
    queries: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// Follows `K` until all of `answers` are used, and a minute has passed.
    async fn answer<K: Followed>(&self, snapshot: &watch::Sender<Snapshot>, answers: &[String]) {
        self.answer_for::<K>(Duration::from_secs(60), snapshot, answers).await;
    }

    async fn answer_for<K: Followed>(
        &self,
        time: Duration,
        snapshot: &watch::Sender<Snapshot>,
        answers: &[String],
    ) {
        self.answers.lock().extend(answers.iter().cloned());
        let server = self.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let query = request.uri().query().unwrap();
            server.queries.lock().push(query.to_owned());
            let suits = |answer: &mut String| answer.contains("items") != query.contains("watch=");
            let answer = server.answers.lock().pop_front_if(suits);
            async {
                let Some(answer) = answer else { return std::future::pending().await };
                Ok::<_, Infallible>(http::Response::new(Body::from(answer.into_bytes())))
            }
        });
        let source = Source {
            client: Client::new(service, "shop"),
            namespace: "shop".parse().unwrap(),
            budget: Budget::default(),
        };
        let following = follow::<K>(&source, snapshot);
        assert!(tokio::time::timeout(time, following).await.is_err());
    }
}

async fn followed<K: Followed>(answers: &[String]) -> Snapshot {
    let snapshot = watch::Sender::default();
    Server::default().answer::<K>(&snapshot, answers).await;
    snapshot.borrow().clone()
}

fn pod(name: &str, version: u32) -> Value {
    let version = version.to_string();
    let metadata =
        json!({"name": name, "namespace": "shop", "uid": name, "resourceVersion": version});
    json!({"metadata": metadata, "spec": {"containers": []}})
}

fn running(mut pod: Value) -> Value {
    pod["status"] = json!({"podIP": "10.0.0.1"});
    pod
}

fn with_labels(count: usize, mut pod: Value) -> Value {
    pod["metadata"]["labels"] =
        Map::from_iter((0..count).map(|key| (key.to_string(), json!("")))).into();
    pod
}

fn list(items: impl IntoIterator<Item = Value>) -> String {
    json!({"metadata": {"resourceVersion": "1"}, "items": Vec::from_iter(items)}).to_string()
}

fn event(kind: &str, object: Value) -> String {
    format!("{}\n", json!({"type": kind, "object": object}))
}

fn failure(code: u16) -> String {
    event("ERROR", json!({"status": "Failure", "code": code, "message": "it broke"}))
}

fn names(snapshot: &Snapshot) -> Vec<&str> {
    snapshot.pods.iter().flat_map(|pods| pods.keys().map(String::as_str)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_list_goes_through_its_pages_and_each_watch_goes_on_from_the_last_version() {
    let first = json!({"items": [pod("a", 1)], "metadata": {"continue": "more"}}).to_string();
    let changes = event("ADDED", pod("c", 2)) + &event("DELETED", pod("a", 3));
    let cut_short = event("BOOKMARK", pod("", 4)) + r#"{"type":"ADDED","object":{"meta"#;
    let server = Server::default();
    let snapshot = watch::Sender::default();
    server.answer::<Pod>(&snapshot, &[first, list([pod("b", 1)]), changes, cut_short]).await;
    assert_eq!(names(&snapshot.borrow()), ["b", "c"]);
    let wanted = ["limit=", "continue=more", "Version=1", "Version=3", "Version=4"];
    let queries = server.queries.lock();
    assert_eq!(queries.len(), wanted.len());
    assert!(queries.iter().zip(wanted).all(|(query, part)| query.contains(part)), "{queries:?}");
}

#[tokio::test(start_paused = true)]
async fn a_pod_deleted_while_the_watch_was_broken_is_gone_after_the_next_whole_list() {
    let mut answers = vec![list([pod("a", 1), pod("b", 1)]), failure(500)];
    let whole = list([pod("b", 1)]);
    answers.push(whole[..whole.len() - 2].to_owned());
    let stale = followed::<Pod>(&answers).await;
    assert_eq!((names(&stale), stale.errors.len()), (vec!["a", "b"], 1));
    answers.push(whole);
    let current = followed::<Pod>(&answers).await;
    assert_eq!((names(&current), current.errors.len()), (vec!["b"], 0));
}

#[tokio::test(start_paused = true)]
async fn a_watch_whose_version_is_too_old_is_no_error() {
    assert!(followed::<Pod>(&[list([]), failure(410)]).await.errors.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_change_to_a_field_that_the_mesh_ignores_wakes_nobody() {
    for (kind, wakes) in [("MODIFIED", false), ("DELETED", true)] {
        let snapshot = watch::Sender::<Snapshot>::default();
        let mut reader = snapshot.subscribe();
        // The empty watch ends at once, and the next begins after a pause.
        let answers = [list([pod("a", 1)]), String::new(), event(kind, pod("a", 2))];
        let server = Server::default();
        let (_, listed) = tokio::join!(server.answer::<Pod>(&snapshot, &answers), reader.changed());
        listed.unwrap();
        assert_eq!(reader.has_changed().unwrap(), wakes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_large_only_in_what_the_mesh_ignores_is_held_as_any_other() {
    let mut large = running(pod("a", 1));
    let variable = json!({"name": "A", "value": "x".repeat(1 << 20)});
    large["spec"]["containers"] = json!([{"name": "app", "env": [variable]}]);
    let snapshot = followed::<Pod>(&[list([large])]).await;
    assert_eq!((names(&snapshot), snapshot.breaches.len()), (vec!["a"], 0));
}

#[tokio::test(start_paused = true)]
async fn past_the_limit_pods_that_do_not_run_are_left_out_and_one_that_runs_is_not() {
    let idle = (0..20).map(|number| with_labels(10_000, pod(&format!("idle-{number}"), 1)));
    let late = running(with_labels(11_000, pod("web", 2)));
    let snapshot = followed::<Pod>(&[list(idle), event("ADDED", late)]).await;
    assert!(names(&snapshot).contains(&"web") && names(&snapshot).len() < 18);
    assert!(snapshot.breaches["pods"].contains("over 16 MiB") && snapshot.withheld.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_shortage_is_over_once_the_pods_that_were_left_out_are_deleted() {
    let mut answers = vec![list([with_labels(30_000, pod("huge", 1)), pod("web", 1)])];
    let short = followed::<Pod>(&answers).await;
    assert!(names(&short) == ["web"] && short.breaches["pods"].contains("Pod huge"));
    answers.push(event("DELETED", pod("huge", 2)));
    answers.push(list([pod("web", 1)]));
    assert_eq!(followed::<Pod>(&answers).await.breaches, [].into());
}

#[tokio::test(start_paused = true)]
async fn a_shortage_that_ends_with_no_deletion_is_found_to_be_over() {
    let answers = [list([with_labels(30_000, pod("web", 1))]), list([pod("web", 2)])];
    let snapshot = watch::Sender::default();
    let time = MAX_RELIST_PAUSE + 2 * REVIEW_INTERVAL;
    Server::default().answer_for::<Pod>(time, &snapshot, &answers).await;
    assert_eq!(names(&snapshot.borrow()), ["web"]);
    assert!(snapshot.borrow().breaches.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_long_list_is_not_repeated_soon_after_each_deletion() {
    let pending = (0..=Pod::MAX_OBJECTS).map(|number| pod(&format!("job-{number}"), 1));
    let answers = [list(pending), event("DELETED", pod("job-0", 2)), list([])];
    let snapshot = followed::<Pod>(&answers).await;
    assert!(snapshot.breaches["pods"].contains("more than") && !names(&snapshot).is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_pods_of_completed_jobs_make_room_and_are_no_breach() {
    let completed = (0..=Pod::MAX_OBJECTS).map(|number| {
        let mut pod = pod(&format!("job-{number}"), 1);
        pod["status"] = json!({"phase": "Succeeded"});
        pod
    });
    let pending = with_labels(10, pod("web", 2));
    let snapshot = followed::<Pod>(&[list(completed), event("ADDED", pending)]).await;
    assert_eq!(names(&snapshot).len(), Pod::MAX_OBJECTS);
    assert!(names(&snapshot).contains(&"web") && snapshot.breaches.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_running_pod_that_cannot_be_held_withholds_all_pods_until_it_is_gone() {
    let huge = running(with_labels(30_000, pod("huge", 2)));
    let mut answers = vec![list([running(pod("web", 1))]), event("ADDED", huge)];
    let breached = followed::<Pod>(&answers).await;
    assert!(names(&breached).is_empty() && breached.withheld.contains("pods"));
    answers.push(list([running(pod("web", 1))]));
    let mended = followed::<Pod>(&answers).await;
    assert!(names(&mended) == ["web"] && mended.withheld.is_empty() && mended.breaches.is_empty());
}

#[tokio::test(start_paused = true)]
async fn too_many_services_are_all_withheld() {
    let services = (0..=Service::MAX_OBJECTS).map(|number| pod(&number.to_string(), 1));
    let snapshot = followed::<Service>(&[list(services)]).await;
    assert!(snapshot.withheld.contains("services") && snapshot.services.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_namespace_with_too_many_documents_is_not_held_in_memory() {
    let all = || (0..600).map(|number| pod(&number.to_string(), 1));
    let added = all().map(|object| event("ADDED", object)).collect();
    for answers in [vec![list(all())], vec![list([]), added]] {
        let snapshot = followed::<ConfigMap>(&answers).await;
        assert!(snapshot.cannot_list_documents() && snapshot.breaches.len() == 1);
        assert!(snapshot.config_maps.is_none_or(|held| held.len() <= 513));
    }
}
