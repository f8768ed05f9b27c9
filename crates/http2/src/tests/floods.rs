//! Section 10.5: the known ways to make an HTTP/2 endpoint work or hold memory without bound.

use std::time::Duration;

use super::peer::*;

/// Repeats `step` with each new stream identifier, and reads all answers, until the connection ends
/// with `ENHANCE_YOUR_CALM`. Returns after how many steps that was.
#[track_caller]
fn steps_until_refused(peer: &mut Peer, mut step: impl FnMut(&mut Peer, u32)) -> u32 {
    for count in 1..10_000 {
        step(peer, 2 * count + 1);
        if peer.error.is_some() {
            assert_eq!(peer.failure(), Reason::ENHANCE_YOUR_CALM);
            return count;
        }
        peer.sent();
    }
    panic!("the flood is not refused");
}

/// Puts an entry of 4,000 bytes into the server's table, with a request on stream 1.
fn prime_table(peer: &mut Peer) {
    let entry = [&b"\x40\x01a\x7f\x80\x1e"[..], &[b'x'; 3967]].concat();
    peer.block(1, &[block(GET), entry].concat(), true);
    drop(peer.accepted().unwrap());
    peer.sent();
}

/// A GET that names that entry this many times, in a byte each.
fn expanding(count: usize) -> Vec<u8> {
    [block(GET), vec![0xbe; count]].concat()
}

#[test]
fn rapid_reset_starts_no_work_and_ends_the_connection() {
    steps_until_refused(&mut Peer::of_server(), |peer, id| {
        peer.head(id, GET, true);
        peer.reset(id, Reason::CANCEL);
        assert!(peer.accepted().is_none());
    });
}

#[test]
fn no_kind_of_reset_frees_a_place_while_the_caller_works_on_the_request() {
    let resets: [fn(&mut Peer, u32); 2] =
        [|peer, id| peer.reset(id, Reason::CANCEL), |peer, id| peer.grant(id, 0)];
    for reset in resets {
        let mut peer = Peer::of_server_with(Limits { max_streams: 10, ..LIMITS });
        let mut at_work = Vec::new();
        for id in (1..200).step_by(2) {
            peer.head(id, GET, true);
            at_work.extend(peer.accepted());
            reset(&mut peer, id);
        }
        assert_eq!((at_work.len(), peer.error), (20, None));
    }
}

#[test]
fn made_you_reset_ends_the_connection() {
    let provocations: [fn(&mut Peer, u32); 4] = [
        |peer, id| peer.grant(id, 0),
        |peer, id| peer.grant(id, (1 << 31) - 1),
        |peer, id| peer.send(DATA, 0, id, b"late"),
        |peer, id| peer.head(id, &[], true),
    ];
    for provoke in provocations {
        steps_until_refused(&mut Peer::of_server(), |peer, id| {
            let _stream = peer.request(id, true);
            provoke(peer, id);
        });
    }
}

#[test]
fn malformed_requests_without_end_end_the_connection() {
    steps_until_refused(&mut Peer::of_server(), |peer, id| peer.head(id, &[], true));
}

#[test]
fn a_client_may_cancel_all_its_calls_every_two_seconds() {
    let mut peer = Peer::of_server();
    for round in 0..8 {
        let ids = (0..1024).map(|count| 2 * (1024 * round + count) + 1);
        let _streams = Vec::from_iter(ids.clone().map(|id| peer.request(id, true)));
        for id in ids {
            peer.reset(id, Reason::CANCEL);
        }
        peer.now += Duration::from_secs(2);
    }
    peer.expect_silence();
}

#[test]
fn empty_continuations_end_the_connection() {
    let mut peer = Peer::of_server();
    peer.send(HEADERS, 0, 1, b"");
    assert_eq!(steps_until_refused(&mut peer, |peer, _| peer.send(CONTINUATION, 0, 1, b"")), 16);
}

#[test]
fn full_continuations_end_the_connection_after_a_mebibyte() {
    let mut peer = Peer::of_server();
    peer.send(HEADERS, 0, 1, b"");
    assert_eq!(
        steps_until_refused(&mut peer, |peer, _| peer.send(CONTINUATION, 0, 1, &[0; 16_384])),
        65
    );
}

#[test]
fn each_kind_of_frame_that_carries_nothing_ends_the_connection() {
    for flood in [
        frame(PING, 0, 0, &[0; 8]),
        frame(PING, ACK, 0, &[0; 8]),
        frame(SETTINGS, 0, 0, b""),
        frame(SETTINGS, ACK, 0, b""),
        frame(DATA, 0, 1, b""),
        frame(DATA, PADDED, 1, &[0]),
        frame(PRIORITY, 0, 1, &[0; 5]),
        frame(WINDOW_UPDATE, 0, 0, &[0, 0, 0, 1]),
        frame(GOAWAY, 0, 0, &[0; 8]),
        frame(0xfe, 0, 0, b""),
    ] {
        let mut peer = Peer::of_server();
        let _stream = peer.request(1, false);
        steps_until_refused(&mut peer, |peer, _| peer.send_bytes(&flood));
    }
}

#[test]
fn empty_frames_for_a_stream_that_was_reset_end_the_connection() {
    for flood in [frame(DATA, END_STREAM, 1, b""), frame(HEADERS, END_HEADERS, 1, b"")] {
        let mut peer = Peer::of_server();
        drop(peer.request(1, false));
        steps_until_refused(&mut peer, |peer, _| peer.send_bytes(&flood));
    }
}

#[test]
fn a_server_s_flood_ends_a_client_s_connection_too() {
    steps_until_refused(&mut Peer::of_client(), |peer, _| peer.send(PING, 0, 0, &[0; 8]));
}

#[test]
fn settings_that_move_a_thousand_windows_count_for_their_work() {
    let mut peer = Peer::of_server();
    let _streams = Vec::from_iter((1..2000).step_by(2).map(|id| peer.request(id, true)));
    assert!(
        steps_until_refused(&mut peer, |peer, size| peer.settings(&[(INITIAL_WINDOW_SIZE, size)]))
            < 200
    );
}

#[test]
fn windows_that_open_a_byte_at_a_time_end_the_connection() {
    let mut peer = Peer::of_server();
    peer.settings(&[(INITIAL_WINDOW_SIZE, 0)]);
    let stream = peer.request(1, true);
    stream.send_response(&fields(OK), false).unwrap();
    stream.send_data(&[0; 60_000], false).unwrap();
    steps_until_refused(&mut peer, |peer, _| peer.grant(1, 1));
}

#[test]
fn a_ping_and_window_updates_for_every_message_are_no_flood() {
    let mut peer = Peer::of_server();
    let stream = peer.request(1, true);
    stream.send_response(&fields(OK), false).unwrap();
    for _ in 0..10_000 {
        stream.send_data(b"12345", false).unwrap();
        assert_eq!(peer.data_sent(1), 5);
        peer.grant(0, 5);
        peer.grant(1, 5);
        peer.send(PING, 0, 0, &[0; 8]);
    }
    assert_eq!(peer.error, None);
}

#[test]
fn window_updates_that_come_long_after_a_download_are_no_flood() {
    const SIZE: usize = 32 << 20;
    let mut peer = Peer::of_server();
    let stream = peer.request(1, true);
    peer.grant(0, SIZE as u32);
    peer.grant(1, SIZE as u32);
    stream.send_response(&fields(OK), false).unwrap();
    stream.send_data(&vec![0; SIZE], false).unwrap();
    assert_eq!(peer.data_sent(1), SIZE);
    for _ in 0..SIZE / 4096 {
        peer.grant(0, 4096);
        peer.grant(1, 4096);
    }
    assert_eq!(peer.error, None);
    assert!(steps_until_refused(&mut peer, |peer, _| peer.grant(0, 4096)) < 6000);
}

#[test]
fn calls_that_all_run_into_their_deadlines_are_no_flood() {
    let mut peer = Peer::of_server();
    for round in 0..40 {
        let ids = (0..500).map(|count| 2 * (500 * round + count) + 1);
        let _streams = Vec::from_iter(ids.clone().map(|id| peer.request(id, true)));
        peer.now += Duration::from_millis(100);
        for id in ids {
            peer.reset(id, Reason::CANCEL);
        }
    }
    assert_eq!(peer.error, None);
}

#[test]
fn an_hpack_bomb_ends_the_connection() {
    let mut peer = Peer::of_server();
    prime_table(&mut peer);
    peer.block(3, &expanding(16_000), true);
    assert_eq!(peer.failure(), Reason::ENHANCE_YOUR_CALM);
    assert_eq!(peer.budget.left(), BUDGET);
}

#[test]
fn small_blocks_that_expand_and_are_thrown_away_soon_end_the_connection() {
    let too_large = expanding(70);
    let malformed = [expanding(60), vec![0x82]].concat();
    for bomb in [too_large, malformed] {
        let mut peer = Peer::of_server();
        prime_table(&mut peer);
        let steps = steps_until_refused(&mut peer, |peer, id| {
            peer.block(id, &bomb, true);
            peer.accepted();
        });
        assert!(steps < 100);
    }
}

#[test]
fn small_blocks_that_expand_and_are_reset_at_once_soon_end_the_connection() {
    let mut peer = Peer::of_server();
    prime_table(&mut peer);
    let steps = steps_until_refused(&mut peer, |peer, id| {
        peer.block(id, &expanding(60), true);
        peer.reset(id, Reason::CANCEL);
        peer.accepted();
    });
    assert!(steps < 100);
}

#[test]
fn a_thousand_streams_of_150_kb_of_headers_are_refused_past_the_budget() {
    let mut peer = Peer::of_server();
    let large = block(&[GET, &[("a", &"x".repeat(150_000))]].concat());
    let mut held = Vec::new();
    for id in (1..2000).step_by(2) {
        peer.block(id, &large, true);
        match peer.accepted() {
            Some(request) => held.push(request),
            None => peer.expect_reset(id, Reason::REFUSED_STREAM),
        }
    }
    assert_eq!(held.len(), BUDGET / 150_000);
    held.pop();
    peer.block(2001, &large, true);
    assert!(peer.accepted().is_some());
}

#[test]
fn the_copy_of_a_head_that_waits_for_a_server_counts_against_its_client() {
    let mut client = Peer::of_server();
    let mut server = Peer::of_client();
    server.settings(&[(MAX_CONCURRENT_STREAMS, 0)]);
    client.head(1, &[GET, &[("a", &"x".repeat(150_000))]].concat(), true);
    let RequestHead::Whole(head) = client.accepted().unwrap().head else { panic!("too large") };
    let waiting = server.connection.open(&head, true).unwrap();
    drop(head);
    assert!(client.budget.left() < BUDGET - 150_000);
    drop(waiting);
    assert_eq!(client.budget.left(), BUDGET);
}

#[test]
fn interim_responses_that_nobody_takes_cost_their_stream_at_the_budget() {
    let mut peer = Peer::of_client();
    let _stream = peer.open(true);
    peer.sent();
    let hint = block(&[(":status", "103"), ("link", &"x".repeat(100_000))]);
    for _ in 0..=BUDGET / 100_000 {
        peer.block(1, &hint, false);
    }
    peer.expect_reset(1, Reason::ENHANCE_YOUR_CALM);
}

#[test]
fn a_peer_that_reads_nothing_gets_one_batch_however_wide_its_windows() {
    let mut peer = Peer::of_server();
    peer.settings(&[(INITIAL_WINDOW_SIZE, 1 << 30)]);
    peer.grant(0, 1 << 30);
    let streams = Vec::from_iter((1..100).step_by(2).map(|id| peer.request(id, true)));
    for stream in &streams {
        stream.send_response(&fields(OK), false).unwrap();
        stream.send_data(&[0; 60_000], false).unwrap();
    }
    assert_eq!(streams[2].watch_unsent(&cx()), Ok(60_000));
    assert!(peer.output().len() < 81 << 10);
}

#[test]
fn a_peer_that_pings_slowly_and_reads_no_answer_loses_the_connection() {
    for (connection_window, pings) in [(LIMITS.connection_window, 16_000), (64 << 10, 2_000)] {
        let mut peer = Peer::of_server_with(Limits { connection_window, ..LIMITS });
        for _ in 0..pings {
            peer.send(PING, 0, 0, &[0; 8]);
            peer.now += Duration::from_secs(1);
        }
        assert_eq!(peer.error.unwrap().cause, "frames and read none of the answers");
    }
}

#[test]
fn responses_that_are_left_behind_for_a_peer_that_grants_no_window_are_bounded() {
    let mut peer = Peer::of_server_with(Limits { connection_window: 100_000, ..LIMITS });
    peer.settings(&[(INITIAL_WINDOW_SIZE, 0)]);
    for id in [1, 3] {
        let stream = peer.request(id, true);
        stream.send_response(&fields(OK), false).unwrap();
        stream.send_data(&[0; 60_000], true).unwrap();
        peer.sent();
    }
    peer.expect_reset(3, Reason::CANCEL);
}
