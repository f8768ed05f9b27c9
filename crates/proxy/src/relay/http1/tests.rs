use borough_api::v1::SeriesKey;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::observe::Observer;

const GET: &str = ">GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const OK: &str = "<HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

/// Successes and failures. A step is `>` and the client's bytes or `<` and the server's; with no
/// bytes it closes that side.
fn count_in_pieces(steps: &[&[u8]], piece: usize) -> (u64, u64) {
    let observer = Observer::new(None);
    let link = observer.opened(SeriesKey::default());
    let mut onlooker = Onlooker::new(&link);
    for (side, bytes) in steps.iter().filter_map(|step| step.split_first()) {
        let close = bytes.is_empty().then_some(Event::Closed);
        for event in bytes.chunks(piece).map(Event::Sent).chain(close) {
            if *side == b'>' { onlooker.of_client(event) } else { onlooker.of_server(event) }
        }
    }
    drop(onlooker);
    let delta = observer.stats.harvest(false).remove(0);
    (delta.successes, delta.failures)
}

#[track_caller]
fn assert_counts(steps: &[&str], expected: (u64, u64)) {
    let steps: Vec<_> = steps.iter().map(|step| step.as_bytes()).collect();
    for piece in [1, 2, 3, 7, 30, usize::MAX] {
        assert_eq!(count_in_pieces(&steps, piece), expected, "in pieces of {piece}");
    }
}

#[test]
fn pipelined_requests_pair_with_their_responses() {
    assert_counts(
        &[GET, GET, GET, OK, "<HTTP/1.1 503 No\r\nContent-Length: 0\r\n\r\n", OK],
        (2, 1),
    );
}

#[test]
fn a_body_that_looks_like_a_message_is_not_one() {
    let sized = ">POST / HTTP/1.1\r\ncontent-LENGTH: 18\r\n\r\nGET / HTTP/1.1\r\n\r\n";
    let chunked = ">POST / HTTP/1.1\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n12;x=y\r\nGET / HTTP/1.1\r\n\r\n\r\n0\r\nA: b\r\n\r\n";
    let reply = "<HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n";
    assert_counts(&[sized, OK, chunked, reply, GET, OK], (3, 0));
}

#[test]
fn interim_and_bodiless_responses_are_framed_by_the_rules() {
    let head = [">HEAD / HTTP/1.1\r\n\r\n", "<HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"];
    let expect = ">PUT / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n";
    let proceed = [expect, "<HTTP/1.1 100 Continue\r\n\r\n", ">x", "<HTTP/1.1 204 Done\r\n\r\n"];
    assert_counts(&[&head[..], &proceed, &[GET, OK]].concat(), (3, 0));
}

#[test]
fn a_response_with_no_length_ends_when_the_server_closes() {
    assert_counts(&[GET, "<HTTP/1.0 200 OK\r\n\r\nHTTP/1.1 500 X\r\n\r\n", "<"], (1, 0));
}

#[test]
fn an_upgrade_counts_once_and_what_follows_is_not_http() {
    assert_counts(&[GET, "<HTTP/1.1 101 Go\r\nUpgrade: websocket\r\n\r\n", GET, OK], (1, 0));
    assert_counts(&[">CONNECT a:1 HTTP/1.1\r\n\r\n", "<HTTP/1.1 200 OK\r\n\r\n", GET, OK], (1, 0));
}

#[test]
fn a_server_that_breaks_off_fails_and_a_client_that_stops_listening_does_not() {
    let begun = "<HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc";
    assert_counts(&[GET, "<"], (0, 1));
    assert_counts(&[GET, begun, "<", ">"], (0, 1));
    assert_counts(&[GET, begun, ">", "<"], (1, 0));
}

#[test]
fn other_protocols_and_what_cannot_be_followed_are_not_counted() {
    assert_counts(&[">*1\r\n$4\r\nPING\r\n", "<+PONG\r\n"], (0, 0));
    assert_counts(&["<220 smtp\r\n", GET, OK], (0, 0));
    assert_counts(&[GET, "<nonsense\r\n\r\n", GET, OK], (0, 0));
    assert_counts(
        &[">POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", GET, OK, OK],
        (1, 0),
    );
    let endless = format!(">GET /{} HTTP/1.1\r\n\r\n", "a".repeat(framer::MAX_HEAD));
    assert_eq!(count_in_pieces(&[endless.as_bytes(), OK.as_bytes()], 4096), (0, 0));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn damaged_traffic_counts_the_same_however_it_is_split(
        damage in prop::collection::vec((0..4usize, 1..40usize, any::<u8>()), 0..4),
        piece in 1..20usize,
    ) {
        let chunked = ">POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n";
        let mut steps = [chunked, OK, GET, OK].map(|step| step.as_bytes().to_vec());
        for (step, from_end, byte) in damage {
            let at = steps[step].len().saturating_sub(from_end).max(1);
            steps[step][at] = byte;
        }
        let steps = steps.each_ref().map(Vec::as_slice);
        prop_assert_eq!(count_in_pieces(&steps, piece), count_in_pieces(&steps, usize::MAX));
    }
}
