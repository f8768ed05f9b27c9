//! One HTTP/1 connection with one server, whose bytes come split in every way.

use proptest::{prelude::*, test_runner::RngSeed};

use crate::{
    app_port::AppPort, http1::MAX_HEAD, pipeline::Handler, relay::play::*, view::SharedView,
};

const GET: &str = ">GET / HTTP/1.1\r\nHost: a\r\n\r\n";
const OK: &str = "<HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

fn in_every_split(steps: &[&str]) -> [Outcome; 6] {
    [1, 2, 3, 7, 30, usize::MAX]
        .map(|piece| play(&Vec::from_iter(steps.iter().map(|step| step.as_bytes())), piece))
}

/// And that every byte arrives.
#[track_caller]
fn assert_counts(steps: &[&str], expected: (u64, u64)) {
    let sent = |side| steps.iter().filter_map(|step| step.strip_prefix(side)).collect::<String>();
    for outcome in in_every_split(steps) {
        assert_eq!(
            (outcome.counts, outcome.at_server, outcome.at_client),
            (expected, sent('>'), sent('<'))
        );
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
    assert_counts(&[">PING", "<PONG", ">GET key\r\n"], (0, 0));
}

#[test]
fn a_request_that_could_be_framed_in_two_ways_is_refused_and_nothing_after_it_goes_on() {
    for headers in [
        "Content-Length: 1\r\nContent-Length: 2",
        "Content-Length: 1, 1",
        "Content-Length: +1",
        "Content-Length: 4\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked, identity",
        "Transfer-Encoding: xchunked",
        "Transfer-Encoding : chunked",
        "A: b\r\n Transfer-Encoding: chunked",
        "A: b\r\n\tcontent-length : 5",
        "Transfer-Encoding:\r\n chunked",
        "Content-Length: 5\r\n 0",
        " A: b",
        "A: b\r\n \r\nContent-Length: 5",
        "A: b\r\n c\r\nContent-Length: 4\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: identity\r\nContent-Length: 5",
        "A: b\rContent-Length: 5",
    ] {
        let bad = format!(">POST / HTTP/1.1\r\n{headers}\r\n\r\n0\r\n\r\n{}", &GET[1..]);
        for (before, answered) in [(&[][..], ""), (&[GET, OK], &OK[1..])] {
            for outcome in in_every_split(&[before, &[&bad]].concat()) {
                assert!(
                    outcome.at_client.starts_with(&format!("{answered}HTTP/1.1 400 ")),
                    "{headers}: {outcome:?}"
                );
                assert_eq!(
                    outcome.at_server.matches('\n').count(),
                    3 * before.len() / 2,
                    "{headers}: {outcome:?}"
                );
            }
        }
    }
}

#[test]
fn a_first_line_that_only_a_lenient_server_would_take_does_not_turn_the_checks_off() {
    for outcome in
        in_every_split(&[">POST  / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n"])
    {
        assert!(
            outcome.at_client.contains(" 400 ") && !outcome.at_server.contains('\n'),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_malformed_chunk_ends_the_connection_before_it_goes_on() {
    let head = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    for body in [
        "1\nX",
        "1;a\nX\r\n",
        "\r\nX",
        "0x1\r\nX",
        "1\r\naX\r\n",
        "0\r\nX\r\n",
        "fffffffffffffffff\r\nX",
    ] {
        for outcome in in_every_split(&[&format!(">{head}{body}\r\n0\r\n\r\n")]) {
            assert!(
                outcome.at_client.contains(" 400 ") && !outcome.at_server.contains('X'),
                "{outcome:?}"
            );
        }
    }
}

#[test]
fn a_folded_header_arrives_unfolded_with_its_body_and_the_next_request() {
    let folded = ">POST / HTTP/1.1\r\nX-A: one \r\n\t two\r\nContent-Length: 2\r\n\r\nhi";
    let unfolded = "POST / HTTP/1.1\r\nX-A: one two\r\nContent-Length: 2\r\n\r\nhi";
    for outcome in in_every_split(&[folded, folded, GET, OK, OK, OK]) {
        assert_eq!(outcome.at_server, [unfolded, unfolded, &GET[1..]].concat());
        assert_eq!(outcome.counts, (3, 0));
    }
}

#[test]
fn a_target_with_spaces_or_in_another_encoding_passes_as_it_came() {
    assert_counts(&[">GET /a b?c=\"<d>\" e HTTP/1.1\r\n\r\n", OK, GET, OK], (2, 0));
    for piece in [1, 7, usize::MAX] {
        let outcome = play(&[b">GET /caf\xe9 HTTP/1.1\r\n\r\n", OK.as_bytes()], piece);
        assert_eq!(
            (outcome.counts, &*outcome.at_server),
            ((1, 0), "GET /caf\u{fffd} HTTP/1.1\r\n\r\n")
        );
    }
}

#[test]
fn a_target_in_which_a_server_could_find_another_version_is_refused() {
    for request in [
        ">GET /a HTTP/1.0 b HTTP/1.1\r\n\r\n",
        ">POST /a b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        ">GET /a\tb HTTP/1.1\r\n\r\n",
    ] {
        for outcome in in_every_split(&[request]) {
            assert!(outcome.at_client.starts_with("HTTP/1.1 400 "), "{request}: {outcome:?}");
            assert!(!outcome.at_server.contains('\n'), "{request}: {outcome:?}");
        }
    }
}

#[test]
fn a_response_that_says_its_framing_twice_arrives_with_it_said_once() {
    let chunked = ("2\r\nok\r\n0\r\n\r\n", "Transfer-Encoding: chunked");
    for (headers, (body, kept)) in [
        ("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", chunked),
        ("Content-Length: 2\r\ntransfer-encoding:\r\n chunked", chunked),
        ("Transfer-Encoding: identity\r\nContent-Length: 2", ("ok", "Content-Length: 2")),
    ] {
        let response = format!("<HTTP/1.1 200 OK\r\n{headers}\r\nA:  b\r\n\r\n{body}");
        for outcome in in_every_split(&[GET, &response, GET, OK]) {
            let expected = format!("HTTP/1.1 200 OK\r\nA:  b\r\n{kept}\r\n\r\n{body}{}", &OK[1..]);
            assert_eq!((outcome.at_client, outcome.counts), (expected, (2, 0)));
        }
    }
}

#[test]
fn a_response_whose_length_cannot_be_known_becomes_a_502_that_says_who_made_it() {
    for headers in ["Content-Length: 1\r\nContent-Length: 2", "Transfer-Encoding: chunked, gzip"] {
        for outcome in in_every_split(&[GET, &format!("<HTTP/1.1 200 OK\r\n{headers}\r\n\r\n")]) {
            let (head, body) = outcome.at_client.split_once("\r\n\r\n").unwrap();
            assert!(head.starts_with("HTTP/1.1 502 ") && outcome.counts == (0, 1), "{outcome:?}");
            assert!(head.contains("\r\nproxy-status: borough; error=http_protocol_error\r\n"));
            assert!(head.contains(&format!("\r\ncontent-length: {}\r\n", body.len())));
            assert_eq!(body, "borough: the endpoint's response is malformed\n");
        }
    }
}

#[test]
fn the_proxys_answer_to_a_head_request_has_no_body() {
    let [.., outcome] = in_every_split(&[">HEAD / HTTP/1.1\r\n\r\n", "<HTTP/1.1 200 \0\r\n\r\n"]);
    assert!(outcome.at_client.starts_with("HTTP/1.1 502 "), "{outcome:?}");
    assert!(outcome.at_client.ends_with("\r\n\r\n"), "{outcome:?}");
}

#[test]
fn an_upload_goes_on_after_an_early_response() {
    assert_counts(&[">PUT / HTTP/1.1\r\nContent-Length: 4\r\n\r\nab", OK, ">cd", GET, OK], (2, 0));
    let until_close = "<HTTP/1.1 200 OK\r\n\r\nok";
    assert_counts(
        &[">PUT / HTTP/1.1\r\nContent-Length: 4\r\n\r\nab", until_close, "<", ">cd"],
        (1, 0),
    );
}

#[test]
fn a_line_end_after_a_body_does_not_disturb_the_next_request() {
    let post = ">POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\na\r\n";
    for outcome in in_every_split(&[post, OK, "<\r\n", GET, OK]) {
        assert_eq!((outcome.counts, outcome.at_client), ((2, 0), OK[1..].repeat(2)));
    }
}

#[test]
fn only_a_proxy_that_resends_is_told_that_the_app_has_closed_an_idle_connection() {
    for closing in ["<", "<HTTP/1.1 408 Timeout\r\n\r\n"] {
        let steps = [GET, OK, closing, GET].map(str::as_bytes);
        for client_resends in [false, true] {
            let outcome = play_with(Handler { client_resends, ..Handler::default() }, &steps, 3);
            assert_eq!((outcome.counts, &*outcome.at_server), ((1, 0), &GET[1..]));
            let notice = outcome.at_client.strip_prefix(&OK[1..]).unwrap();
            assert_eq!(notice.contains("unprocessed"), client_resends, "{outcome:?}");
            assert_eq!(notice.is_empty(), !client_resends, "{outcome:?}");
        }
    }
}

/// How many requests reach an app that has closed twice after 20 seconds and once after 5,
/// and whether one is turned away.
fn after_a_pause(pause: &str, request: &str, client_resends: bool) -> (usize, bool) {
    let app_port = Some(AppPort::new(80, SharedView::default()));
    let handler = || Handler { client_resends, app_port: app_port.clone(), ..Handler::default() };
    for idle in ["~20", "~20", "~5"] {
        play_with(handler(), &[GET, OK, idle, "<"].map(str::as_bytes), 99);
    }
    let outcome = play_with(handler(), &[GET, OK, pause, request].map(str::as_bytes), 99);
    (outcome.at_server.matches("HTTP/1.1").count(), outcome.at_client.contains("unprocessed"))
}

#[test]
fn a_request_is_turned_away_when_the_app_is_about_to_close_its_idle_connection() {
    let outcomes = ["~5", "~19", "~21", "~25"].map(|pause| after_a_pause(pause, GET, true));
    assert_eq!(outcomes, [(2, false), (1, true), (1, true), (2, false)]);
}

#[test]
fn a_request_that_could_not_be_sent_again_is_never_turned_away() {
    assert_eq!(after_a_pause("~20", GET, false), (2, false));
    for framing in ["Content-Length: 65536", "Transfer-Encoding: chunked"] {
        let upload = format!(">PUT / HTTP/1.1\r\n{framing}\r\n\r\n");
        assert_eq!(after_a_pause("~20", &upload, true), (2, false));
    }
}

#[test]
fn a_request_that_the_app_got_is_never_called_unprocessed() {
    let steps = [GET, OK, GET, "<"].map(str::as_bytes);
    let outcome = play_with(Handler { client_resends: true, ..Handler::default() }, &steps, 99);
    assert_eq!((outcome.counts, &*outcome.at_client), ((1, 1), &OK[1..]));
}

#[test]
fn a_head_has_limits_of_size_and_time_and_an_idle_connection_one_of_time() {
    let answer = |steps: &[&str]| {
        play(&Vec::from_iter(steps.iter().map(|step| step.as_bytes())), 4096).at_client
    };
    for headers in [format!("A: {}\r\n", "a".repeat(MAX_HEAD)), "A: b\r\n".repeat(257)] {
        assert!(
            answer(&[&format!(">GET / HTTP/1.1\r\n{headers}\r\n")]).starts_with("HTTP/1.1 431 ")
        );
    }
    assert_eq!(answer(&[">GET / HTTP/1.1\r\n", "~59"]), "");
    assert!(
        answer(&[">GET / HTTP/1.1\r\n", "~59", ">A: b\r\n", "~2"]).starts_with("HTTP/1.1 408 ")
    );
    assert_eq!(
        ["~3599", "~3601"]
            .map(|pause| answer(&[GET, "~9999", OK, pause, GET, OK]).matches("200").count()),
        [2, 1]
    );
    assert_eq!(answer(&[">SELECT 1", "~9999", "<1"]), "1");
}

#[test]
fn a_later_request_line_that_is_too_long_is_a_431() {
    let long = format!(">GET /{}", "a".repeat(MAX_HEAD));
    let outcome = play(&[GET, OK, &long].map(str::as_bytes), 4096);
    assert!(outcome.at_client[OK.len() - 1..].starts_with("HTTP/1.1 431 "), "{outcome:?}");
}

#[test]
fn a_connection_that_its_server_has_closed_ends_after_a_quiet_hour() {
    let upload = [">PUT / HTTP/1.1\r\nContent-Length: 9\r\n\r\n", OK];
    for opening in [&[">\0"][..], &upload] {
        let rest = ["<", "~3500", ">1", "~3500", ">2", "~3700", ">3"];
        let steps = Vec::from_iter([opening, &rest].concat().into_iter().map(str::as_bytes));
        let outcome = play(&steps, 99);
        assert!(outcome.at_server.ends_with("12"), "{outcome:?}");
    }
}

#[test]
fn white_space_that_comes_before_a_tunnel_is_granted_is_part_of_it() {
    assert_counts(&[">CONNECT a:1 HTTP/1.1\r\n\r\n\r\n", "<HTTP/1.1 200 OK\r\n\r\n"], (1, 0));
}

#[test]
fn a_request_with_the_kubelets_user_agent_counts_like_any_other() {
    assert_counts(&[">GET / HTTP/1.1\r\nUser-Agent: kube-probe/1.34\r\n\r\n", OK], (1, 0));
}

#[test]
fn a_connection_whose_client_leaves_with_nothing_said_is_not_counted() {
    let [.., outcome] = in_every_split(&["<220 smtp\r\n", ">"]);
    assert_eq!(outcome.connections, 0);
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
        prop_assert_eq!(play(&steps, piece).counts, play(&steps, usize::MAX).counts);
    }
}
