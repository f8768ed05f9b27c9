use borough_api::v1::{SeriesDelta, TrustReport};

use super::*;

#[tokio::test]
async fn a_replica_that_does_not_read_is_cut_off_and_a_later_one_gets_only_what_stands() {
    let feed = ReplicationFeed::default();
    let pod = "web".parse().unwrap();
    let relay = feed.relay(&pod, ProxyArrived::default());
    let (_, mut stalled) = feed.subscribe(true, HashSet::new());
    for _ in 0..40 {
        relay.pass_on(&ProxyMessage::Trust(TrustReport {
            signed_under: "x".repeat(1 << 20),
            roots: vec![],
        }));
    }
    let mut received = 0;
    while stalled.next().await.is_some() {
        received += 1;
    }
    assert_eq!((received, feed.subscribe(true, HashSet::new()).0.count()), (15, 2));
    drop(relay);
    assert_eq!(feed.subscribe(true, HashSet::new()).0.count(), 0);
}

#[test]
fn a_members_proxies_share_the_room_for_what_is_kept_and_another_member_has_its_own() {
    let feed = ReplicationFeed::default();
    let large = TrustReport { signed_under: "x".repeat(1 << 20), roots: vec![] };
    let members = ["noisy"; 20].into_iter().chain(["quiet"]).enumerate();
    let relays = members.map(|(number, member)| {
        let arrived = ProxyArrived { namespace: member.into(), ..ProxyArrived::default() };
        let relay = feed.relay(&format!("{member}-{number}").parse().unwrap(), arrived);
        relay.pass_on(&ProxyMessage::Trust(large.clone()));
        relay
    });
    let _relays = Vec::from_iter(relays);
    let said = feed.subscribe(true, HashSet::new()).0;
    let said = said.filter(|shared| matches!(shared.message, Some(Message::Said(_))));
    let pods = Vec::from_iter(said.map(|shared| shared.pod_uid));
    assert!(pods.len() == 8 && pods.contains(&"quiet-20".to_owned()), "{pods:?}");
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_comes_late_gets_the_last_reports_with_their_age() {
    let feed = ReplicationFeed::default();
    let pod = "web".parse().unwrap();
    let relay = feed.relay(&pod, ProxyArrived::default());
    let report = |sequence, age_millis| {
        ProxyMessage::Counters(CounterReport { sequence, age_millis, ..Default::default() })
    };
    for sequence in 1..=3 {
        relay.pass_on(&report(sequence, 0));
        tokio::time::advance(Duration::from_secs(6)).await;
    }
    let replayed = |replay| {
        feed.subscribe(replay, HashSet::new()).0.skip(1).filter_map(|response| response.message)
    };
    assert!(replayed(true).eq([report(2, 12_000), report(3, 6000)].iter().map(passed_on)));
    assert_eq!(replayed(false).count(), 0);
    assert!((4..10_000).all(|sequence| relay.pass_on(&report(sequence, 0))));
    assert!(replayed(true).count() <= MAX_REPLAY_BYTES_PER_PROXY / OVERHEAD_BYTES);

    feed.set_alone(true);
    relay.pass_on(&report(10_000, 0));
    assert_eq!(replayed(true).count(), 0);
}

#[tokio::test(start_paused = true)]
async fn of_a_skipped_member_only_failed_dials_are_passed_on_until_it_is_wanted_again() {
    let feed = ReplicationFeed::default();
    let arrived = ProxyArrived { namespace: "shop".into(), ..ProxyArrived::default() };
    let relay = feed.relay(&"web".parse().unwrap(), arrived);
    let (_, mut updates) = feed.subscribe(true, ["shop".to_owned()].into());
    let calls = SeriesDelta { successes: 1, ..Default::default() };
    let dials = SeriesDelta { dials_unanswered: 1, ..Default::default() };
    let report = |sequence, series| CounterReport { sequence, series, ..Default::default() };
    let reports = [report(1, vec![calls.clone()]), report(2, vec![calls, dials.clone()])]
        .map(ProxyMessage::Counters);
    assert!(reports.iter().all(|report| relay.pass_on(report)));
    let id = updates.id;
    let mut sent = || Vec::from_iter(std::iter::from_fn(|| updates.waiting()?.message));
    assert_eq!(sent(), [Message::Dials(report(2, vec![dials]))]);

    feed.set_skipped(id, HashSet::new());
    assert_eq!(sent(), reports.each_ref().map(passed_on));
    assert_eq!(feed.recent_of(&"shop".parse().unwrap()).len(), 2);
}
