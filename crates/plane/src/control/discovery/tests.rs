use borough_api::{
    catalog::digest::{MAX_HELD_DIGESTS, MAX_SERVICES_IN_USE},
    v1::{ServiceChange, ServicesInUse},
};
use prost::Message;

use super::*;
use crate::{directory::fixtures::*, limits::MAX_REQUEST_BYTES};

fn view_of(directory: Directory) -> Arc<SharedView> {
    SharedView::of(Arc::new(directory), None, &KnownParts::default())
}

fn shared_view(count: usize) -> Arc<SharedView> {
    let services = (0..count).map(|index| service(&format!("s{index:062}")));
    view_of(directory(vec![pod("lone-0")], services.collect(), vec![]))
}

fn advance(shared_view: &SharedView, sent: &mut Sent) -> Vec<Bytes> {
    let entry = shared_view.directory.pods().next().unwrap();
    shared_view.advance_proxy(sent, entry, Capabilities::all())
}

fn decoded(messages: &[Bytes]) -> Vec<WatchResponse> {
    messages.iter().map(|bytes| WatchResponse::decode(&bytes[5..]).unwrap()).collect()
}

fn change_of(key: &str, messages: &[Bytes]) -> ServiceChange {
    let mut changes = decoded(messages).into_iter().flat_map(|message| message.services);
    changes.find(|change| change.service == key).unwrap()
}

#[test]
fn the_first_state_comes_in_parts_and_later_only_what_changed() {
    let mut sent = Sent::default();
    let mut shapes = |shared_view: &SharedView| -> Vec<_> {
        let shape = |it: &WatchResponse| {
            (it.services.len().min(2), it.digest.is_some(), it.trust.is_some(), it.synced)
        };
        decoded(&advance(shared_view, &mut sent)).iter().map(shape).collect()
    };
    let first = shared_view(150);
    let of_bank = (1, true, false, false);
    let of_shop = [(2, false, false, false), (2, true, false, false)];
    assert_eq!(shapes(&first), [of_bank, of_shop[0], of_shop[1], (0, false, true, true)]);
    assert_eq!(shapes(&first), []);
    assert_eq!(shapes(&shared_view(151)), [(1, true, false, false), (0, false, false, true)]);
}

#[test]
fn proxies_that_are_equally_far_share_their_messages_and_one_that_is_behind_gets_its_own() {
    let [mut one, mut two, mut late]: [Sent; 3] = Default::default();
    let states = [1, 2, 3].map(shared_view);
    advance(&states[0], &mut late);
    for state in &states[1..] {
        assert_eq!(advance(state, &mut one)[0].as_ptr(), advance(state, &mut two)[0].as_ptr());
    }
    assert_eq!(decoded(&advance(&states[2], &mut late))[0].services.len(), 2);
}

#[test]
fn only_a_proxy_that_can_use_a_gateway_hears_of_it_and_of_the_endpoints_behind_one() {
    let shop = directory(vec![pod("web-1"), gateway_pod("g1")], vec![], vec![]);
    let shared_view = view_of(with_east(&shop));
    let told = |capabilities| {
        let entry = shared_view.directory.pods().next().unwrap();
        let messages = shared_view.advance_proxy(&mut Sent::default(), entry, capabilities);
        let gateway = decoded(&messages).pop().unwrap().gateway;
        let endpoints = change_of("pay/api@east", &messages).put;
        (endpoints.len(), gateway.map(|gateway| gateway.replicas.len()))
    };
    assert_eq!(told(Capabilities::all()), (1, Some(1)));
    assert_eq!(told(Capabilities::of_proxy(&[])), (0, None));
}

#[test]
fn an_endpoint_is_sent_with_the_zone_of_its_slice() {
    let slices = vec![slice("web", 8080, &[("web-1", true)])];
    let shared_view = view_of(directory(vec![pod("web-1")], vec![service("web")], slices));
    let web = change_of("shop/web", &advance(&shared_view, &mut Sent::default()));
    assert_eq!(web.put[0].zone, "west-1a");
}

#[test]
fn the_largest_request_of_a_proxy_is_within_the_limit() {
    let request = WatchRequest {
        capabilities: Capabilities::all().names(),
        has_view: true,
        held_digests: vec![StateDigest::default().into(); MAX_HELD_DIGESTS],
        in_use: Some(ServicesInUse { key_hashes: vec![u32::MAX; MAX_SERVICES_IN_USE] }),
    };
    assert!(wire::framed(&request).len() <= MAX_REQUEST_BYTES);
}
