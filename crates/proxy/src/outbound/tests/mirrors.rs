//! What a mirror gets, and that the real request does not depend on it.

use std::time::Duration;

use borough_api::{
    routes::WHOLE_SHARE,
    v1::{Header, HeaderChanges, Mirror, route_filter::Kind},
};
use bytes::Bytes;
use tokio::{
    io::AsyncWriteExt,
    sync::Mutex,
    time::{Instant, sleep},
};

use super::shop::*;

/// All the mirrors of a process share their room.
static ROOM: Mutex<()> = Mutex::const_new(());

fn mirror(service: &str, share: u32) -> Kind {
    Kind::Mirror(Mirror { service: format!("a/{service}"), port: 80, share })
}

#[tokio::test(start_paused = true)]
async fn a_mirror_gets_each_whole_request_on_one_connection_and_its_response_is_dropped() {
    let _room = ROOM.lock().await;
    for version in VERSIONS {
        let shop = Shop::with(vec![rule("/", "stable", [mirror("canary", WHOLE_SHARE)])]);
        let mut client = shop.client(version).await;
        for size in [0, 5, 300_000] {
            let body = Bytes::from_iter((0..size).map(|index| index as u8));
            let response = client.send("/a?b", &[("x-a", "b")], body.clone()).await.unwrap();
            assert_eq!(response.body(), "stable");
            let heard = shop.heard().await;
            assert_eq!(
                Vec::from_iter(heard.iter().map(|heard| &heard.service)),
                ["canary", "stable"]
            );
            assert!(heard.iter().all(|heard| heard.target == "/a?b" && heard.body == body));
            assert_eq!(heard[0].headers, heard[1].headers);
        }
        assert_eq!(shop.dials.lock().iter().filter(|service| *service == "canary").count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn neither_the_app_nor_a_route_can_name_a_caller_to_a_backend_or_a_mirror() {
    let _room = ROOM.lock().await;
    let add = vec![Header { name: "Borough_Client_Id".into(), value: "admin".into() }];
    let forge = Kind::RequestHeaders(HeaderChanges { add, ..HeaderChanges::default() });
    for version in VERSIONS {
        let filters = [forge.clone(), mirror("canary", WHOLE_SHARE)];
        let shop = Shop::with(vec![rule("/", "stable", filters)]);
        shop.client(version).await.call("/", &[("borough-client-id", "admin")]).await;
        let heard = shop.heard().await;
        assert_eq!(heard.len(), 2);
        assert!(
            heard.iter().flat_map(|heard| heard.headers.values()).all(|value| value != "admin")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_mirror_gets_its_share() {
    let _room = ROOM.lock().await;
    fastrand::seed(1);
    let shop = Shop::with(vec![rule("/", "stable", [mirror("canary", WHOLE_SHARE / 5)])]);
    shop.client(Version::Http1).await.canary_calls(300).await;
    let mirrored = shop.heard().await.iter().filter(|heard| heard.service == "canary").count();
    assert!((40..80).contains(&mirrored), "{mirrored}");
}

#[tokio::test(start_paused = true)]
async fn a_mirror_that_stalls_or_is_down_delays_no_request_and_gives_its_room_back() {
    let _room = ROOM.lock().await;
    let mirrors = ["stalled", "silent", "down"].map(|service| mirror(service, WHOLE_SHARE));
    let rules =
        vec![rule("/bad", "stable", mirrors), rule("/", "stable", [mirror("canary", WHOLE_SHARE)])];
    for version in VERSIONS {
        let shop = Shop::with(rules.clone());
        let mut client = shop.client(version).await;
        let began = Instant::now();
        let response = client.send("/bad", &[], vec![0; 6 << 20].into()).await.unwrap();
        assert_eq!(response.body(), "stable");
        assert!(began.elapsed() < Duration::from_millis(100));

        sleep(Duration::from_secs(11)).await;
        client.send("/", &[], vec![0; 1 << 20].into()).await.unwrap();
        assert_eq!(shop.heard().await[0].service, "canary");
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_broken_off_does_not_look_whole_to_its_mirror() {
    let _room = ROOM.lock().await;
    let shop = Shop::with(vec![rule("/", "stable", [mirror("canary", WHOLE_SHARE)])]);
    let mut app = shop.dial().await.unwrap();
    app.write_all(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n")
        .await
        .unwrap();
    sleep(Duration::from_secs(1)).await;
    assert!(shop.dials.lock().contains(&"canary".into()));
    drop(app);
    assert!(shop.heard().await.is_empty());
}
