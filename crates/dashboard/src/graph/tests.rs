use super::{layout::layout, *};
use crate::query::Window;

/// `NAMESPACE/NAME` is a Deployment and `NAMESPACE/sa/NAME[@PEER]` an identity. A Deployment runs
/// as the account that has its name, less any digits.
fn end(text: &str) -> (Option<Resource>, String) {
    let (text, peer) = text.split_once('@').unwrap_or((text, ""));
    let (namespace, name) = text.split_once('/').unwrap();
    let (kind, name) = name
        .strip_prefix("sa/")
        .map_or(("Deployment", name), |account| ("ServiceAccount", account));
    let id =
        format!("spiffe://{peer}/ns/{namespace}/sa/{}", name.trim_end_matches(char::is_numeric));
    let [kind, namespace, name, peer] = [kind, namespace, name, peer].map(String::from);
    (Some(Resource { kind, namespace, name, peer }), id)
}

fn seen(edges: &[(&str, &str, u64)]) -> EdgesResponse {
    let edges = edges.iter().map(|&(client, server, requests)| {
        let (client, client_spiffe_id) = end(client);
        let (server, server_spiffe_id) = end(server);
        Edge { client, server, client_spiffe_id, server_spiffe_id, requests, ..Default::default() }
    });
    EdgesResponse { edges: edges.collect(), ..Default::default() }
}

fn list(answers: &[&EdgesResponse]) -> Vec<String> {
    let line = |call: Flow| {
        let [client, server] =
            [call.client, call.server].map(|end| crate::view::names::full_name(&end.0.unwrap()));
        format!("{client} > {server} {} {}", call.security.word(), call.requests)
    };
    calls(answers).into_iter().map(line).collect()
}

#[test]
fn a_call_between_two_readable_namespaces_is_one_edge_and_counts_once() {
    let a = seen(&[("a/web", "b/sa/api", 9)]);
    let b = seen(&[("a/sa/web", "b/api", 8)]);
    assert_eq!(list(&[&a, &b]), ["a/web > b/api mTLS 9"]);
    assert_eq!(list(&[&b]), ["a/sa/web > b/api mTLS 8"]);
}

#[test]
fn an_identity_that_several_workloads_share_is_never_given_to_one() {
    let a = seen(&[("a/web1", "b/sa/api", 3), ("a/web2", "b/sa/api", 4)]);
    let b = seen(&[("a/sa/web", "b/api", 7)]);
    assert_eq!(list(&[&a, &b]), ["a/web1 > b/api mTLS 3", "a/web2 > b/api mTLS 4"]);

    let b = seen(&[("a/sa/web", "b/api1", 2), ("a/sa/web", "b/api2", 5)]);
    let lines = list(&[&a, &b]);
    assert!(lines.len() == 4 && lines.iter().all(|line| line.contains("/sa/")), "{lines:?}");
}

#[test]
fn a_peers_namespace_is_not_taken_for_ours_of_the_same_name() {
    let a = seen(&[("a/web", "b/sa/api", 1)]);
    let b = seen(&[("a/sa/web", "b/api", 1), ("a/sa/web@east", "b/api", 5)]);
    assert_eq!(list(&[&a, &b]), ["a/web > b/api mTLS 1", "a/sa/web@east > b/api Federated 5"]);
}

#[test]
fn plaintext_stays_apart_from_mtls_between_the_same_workloads() {
    let mut a = seen(&[("a/web", "a/api", 1), ("a/web", "a/api", 2)]);
    (a.edges[1].client_spiffe_id, a.edges[1].server_spiffe_id) = Default::default();
    assert_eq!(list(&[&a]), ["a/web > a/api mTLS 1", "a/web > a/api Plaintext 2"]);
}

#[test]
fn callers_stand_left_and_a_long_edge_passes_no_node() {
    let layout = layout(4, &[(0, 1), (1, 2), (0, 2), (3, 2)]);
    assert_eq!(Vec::from_iter(layout.nodes.iter().map(|place| place.0)), [0, 1, 2, 1]);
    assert!(layout.routes[2].len() == 3 && !layout.nodes.contains(&layout.routes[2][1]));
}

#[test]
fn every_graph_of_four_nodes_is_laid_out_with_no_overlap_cycles_and_loops_included() {
    for bits in 0..1_u32 << 16 {
        let edges = (0..16).filter(|bit| bits >> bit & 1 == 1).map(|bit| (bit / 4, bit % 4));
        let edges: Vec<_> = edges.collect();
        let nodes = layout(4, &edges).nodes;
        assert!((1..4).all(|node| !nodes[..node].contains(&nodes[node])), "{edges:?}");
        assert!(edges.iter().all(|&(a, b)| a == b || nodes[a].0 != nodes[b].0), "{edges:?}");
    }
}

#[test]
fn a_hostile_name_stays_text_in_the_drawing() {
    let hostile = "a/\"><script>";
    let calls =
        calls(&[&seen(&[(hostile, "a/api", 1), ("a/api", hostile, 1), (hostile, hostile, 1)])]);
    let drawing = draw(&Vec::from_iter(&calls), &HashMap::new(), Window::default()).into_string();
    assert!(drawing.contains("&lt;script&gt;") && !drawing.contains("<script"), "{drawing}");
}
