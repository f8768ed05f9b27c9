use super::{Standing::*, *};

const LEASE: Duration = Duration::from_secs(15);

/// Plays a round of three seconds for each character, and returns the standings that the first replica
/// goes through. Who reaches the API server: `b` both, `1` the first, `2` the second, `n` neither.
/// In `x` the first hears nobody and reaches nothing.
async fn standings(rounds: &str, has_other_replica: bool) -> Vec<Standing> {
    let [first, second] = [(); 2].map(|()| Freshness::new(LEASE));
    let mut seen = Vec::new();
    for round in rounds.chars() {
        second.judge("b2".contains(round).then(Instant::now), true);
        if round != 'x' {
            first.hear(second.contact());
            second.hear(first.contact());
        }
        tokio::time::advance(Duration::from_secs(1)).await;
        seen.push(first.judge("b1".contains(round).then(Instant::now), has_other_replica));
        tokio::time::advance(Duration::from_secs(2)).await;
    }
    seen.dedup();
    seen
}

#[tokio::test(start_paused = true)]
async fn a_replica_stands_aside_once_another_has_kept_contact_for_ten_seconds_without_it() {
    assert_eq!(standings("bbbbbbb2222", true).await, [Serving]);
    assert_eq!(standings("bbbbbbb22222", true).await, [Serving, Aside]);
}

#[tokio::test(start_paused = true)]
async fn it_serves_again_only_when_its_watches_have_had_time_to_come_back() {
    assert_eq!(standings("b22222bbbbb", true).await, [Serving, Aside]);
    assert_eq!(standings("b22222bbbbbb", true).await, [Serving, Aside, Serving]);
}

#[tokio::test(start_paused = true)]
async fn an_outage_for_all_turns_no_replica_away_whichever_notices_its_end_first() {
    assert_eq!(standings("b2nnnnnnnnnn22bbb", true).await, [Serving]);
}

#[tokio::test(start_paused = true)]
async fn a_lone_replica_serves_without_the_api_server() {
    assert_eq!(standings("bxxxxxxxxxx", false).await, [Serving]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_is_behind_stays_aside_when_the_other_loses_the_api_server_too() {
    assert_eq!(standings("b22222nnnnnnnnnn", true).await, [Serving, Aside]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_is_behind_is_the_last_resort_when_the_other_has_gone() {
    assert_eq!(standings("b22222xxxxx", true).await, [Serving, Aside, LastResort]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_has_lost_everyone_is_isolated() {
    assert_eq!(standings("bxxxxx", true).await, [Serving, Isolated]);
}

#[test]
fn the_last_resort_takes_no_later_view_from_a_proxy() {
    let freshness = Freshness::new(LEASE);
    freshness.standing.send_replace(LastResort);
    assert!(freshness.admit(Caller::InNeed).is_ok());
    assert!(freshness.admit(Caller::WithView).is_err());
}

#[tokio::test(start_paused = true)]
async fn an_isolated_replica_ends_each_stream_in_turn_and_takes_its_caller_back() {
    let freshness = Freshness::new(LEASE);
    freshness.standing.send_replace(Isolated);
    let started = Instant::now();
    let stream = std::future::pending::<Result<(), RequestError>>();
    let ended = tokio::time::timeout(3 * LEASE, freshness.while_serving(Caller::WithView, stream));
    assert!(ended.await.unwrap().is_err());
    assert!(started.elapsed() >= LEASE);
    assert!(freshness.admit(Caller::WithView).is_ok());
}
