use std::sync::Arc;

use borough_api::v1::{
    Direction, Exchange, OutsideTarget, SeriesKey, TapBatch, TapRequest, TappedRequest,
    tap_request::Peer, tap_response::Message,
};

use super::{BACKLOG, MAX_TAPS_PER_CALLER, MAX_TAPS_PER_NAMESPACE, OpenTap, Reader, Taps};
use crate::{
    access::{Credentials, TapPermit},
    error::{ErrorKind, RequestError},
    metrics::fixtures::*,
};

fn open(
    taps: &Taps,
    namespace: &str,
    request: TapRequest,
) -> Result<(Arc<OpenTap>, Reader), RequestError> {
    taps.open(&TapPermit::assume(namespace), Credentials::default(), request, &shop())
}

fn deliver(taps: &Taps, from: &str, id: u64, count: usize) {
    let exchange = Exchange { path: "/a\x1b[2J".into(), ..Default::default() };
    let request =
        TappedRequest { key: Some(key(Direction::Inbound, "web-1")), exchange: Some(exchange) };
    let shop = shop();
    let batch = TapBatch { id, requests: vec![request; count], dropped: 0 };
    taps.deliver(shop.pod(&from.parse().unwrap()).unwrap(), batch, &shop);
}

/// The paths that wait for the reader, and the number that it is told were dropped.
fn drain(tap: &OpenTap, reader: &mut Reader) -> (Vec<String>, u64) {
    let mut paths = Vec::new();
    let mut dropped = 0;
    for _ in 0..2 {
        tap.report_dropped();
        while let Ok(response) = reader.try_recv() {
            match response.unwrap().message.unwrap() {
                Message::Event(event) => paths.push(event.exchange.unwrap().path),
                Message::Dropped(count) => dropped += count,
                Message::Started(_) | Message::UnheardProxies(_) => {}
            }
        }
    }
    (paths, dropped)
}

#[test]
fn only_the_targets_proxies_get_the_order_and_only_while_it_is_open() {
    let taps = Taps::default();
    let shop = shop();
    let request = TapRequest {
        target: Some(resource("service/api")),
        peer: Some(Peer::From(resource("deployment/web"))),
        ..Default::default()
    };
    let (tap, _reader) = open(&taps, "shop", request).unwrap();
    let orders = |pod: &str| taps.orders(shop.pod(&pod.parse().unwrap()).unwrap(), &shop).orders;
    assert_eq!([orders("web-1"), orders("teller-1")], [[], []]);
    let order = orders("api-1").remove(0);
    assert_eq!((order.direction(), order.service.as_str()), (Direction::Inbound, "shop/api"));
    assert_eq!(order.peers.unwrap().uids, ["web-1"]);

    taps.close(tap.id);
    assert_eq!(orders("api-1"), []);
}

#[test]
fn a_refused_call_outside_the_mesh_shows_its_host_if_that_is_one() {
    let shop = shop();
    let web = shop.pod(&"web-1".parse().unwrap()).unwrap();
    let (tap, _reader) = open(&Taps::default(), "shop", TapRequest::default()).unwrap();
    for (host, shown) in [("ads.test", "ads.test:80"), ("<b>", "(other)")] {
        let key = SeriesKey {
            direction: Direction::Outbound.into(),
            outside: Some(OutsideTarget { host: host.into(), port: 80 }),
            ..SeriesKey::default()
        };
        let request = TappedRequest { key: Some(key), exchange: Some(Exchange::default()) };
        let event = super::event(&tap.scope, web, request, &shop).unwrap();
        assert_eq!(event.server.unwrap().workload.unwrap().name, shown);
    }
}

#[test]
fn a_proxy_cannot_feed_another_namespaces_tap_or_put_escapes_in_its_own() {
    let taps = Taps::default();
    let (tap, mut reader) = open(&taps, "shop", TapRequest::default()).unwrap();
    deliver(&taps, "teller-1", tap.id, 1);
    deliver(&taps, "api-1", tap.id, 1);
    assert_eq!(drain(&tap, &mut reader), (vec!["/a[2J".to_owned()], 0));
}

#[test]
fn what_the_rate_limit_or_a_slow_reader_loses_is_counted() {
    for (max_per_second, most) in [(1, 100), (1000, BACKLOG)] {
        let taps = Taps::default();
        let (tap, mut reader) =
            open(&taps, "shop", TapRequest { max_per_second, ..Default::default() }).unwrap();
        deliver(&taps, "api-1", tap.id, 5000);
        let (paths, dropped) = drain(&tap, &mut reader);
        assert!((1..=most).contains(&paths.len()), "{}", paths.len());
        assert_eq!(paths.len() as u64 + dropped, 5000);
    }
}

#[test]
fn taps_are_limited_in_rate_and_in_number_per_namespace() {
    let taps = Taps::default();
    let kind = |namespace, request| open(&taps, namespace, request).err().map(|error| error.kind());
    assert_eq!(
        kind("shop", TapRequest { max_per_second: 1001, ..Default::default() }),
        Some(ErrorKind::InvalidArgument)
    );
    assert_eq!(
        kind("shop", TapRequest { target: Some(resource("pod/teller-1")), ..Default::default() }),
        Some(ErrorKind::NotFound)
    );
    let peer = Some(Peer::To(resource("service/apu")));
    assert_eq!(kind("shop", TapRequest { peer, ..Default::default() }), Some(ErrorKind::NotFound));
    for _ in 0..MAX_TAPS_PER_NAMESPACE {
        assert_eq!(kind("shop", TapRequest::default()), None);
    }
    assert_eq!(kind("shop", TapRequest::default()), Some(ErrorKind::ResourceExhausted));
    assert_eq!(kind("bank", TapRequest::default()), None);
}

#[test]
fn one_caller_cannot_take_all_the_taps_of_a_namespace() {
    let taps = Taps::default();
    let open_as = |user: &str, namespace| {
        let mut permit = TapPermit::assume(namespace);
        permit.holder = Some(user.into());
        taps.open(&permit, Credentials::default(), TapRequest::default(), &shop())
            .map(|(tap, _)| tap.id)
    };
    let ids: Vec<_> = (0..MAX_TAPS_PER_CALLER).map(|_| open_as("vic", "shop").unwrap()).collect();
    assert_eq!(open_as("vic", "bank").unwrap_err().kind(), ErrorKind::ResourceExhausted);
    open_as("lena", "shop").unwrap();
    taps.close(ids[0]);
    open_as("vic", "shop").unwrap();
}
