use std::task::Waker;

use proptest::prelude::*;

use super::{
    super::{
        window::FIRST_WINDOW,
        wire::{Decoder, Notice},
    },
    *,
};

const CX: Context<'_> = Context::from_waker(Waker::noop());

/// A caller and a server, with a wire that moves only when it is told to.
struct Pair([Mux; 2]);

fn opening() -> Open {
    Open { port: 80, service: "a/b".into(), is_for_other_address: false }
}

fn write(mux: &mut Mux, id: SessionId, data: &[u8]) -> usize {
    match mux.poll_write(id, &CX, data) {
        Poll::Ready(count) => count.unwrap(),
        Poll::Pending => 0,
    }
}

fn read(mux: &mut Mux, id: SessionId, at_most: usize) -> Poll<Result<Vec<u8>, io::ErrorKind>> {
    let mut room = vec![0; at_most];
    let mut out = ReadBuf::new(&mut room);
    mux.poll_read(id, &CX, &mut out)
        .map(|it| it.map(|()| out.filled().to_vec()).map_err(|it| it.kind()))
}

impl Pair {
    fn with_sessions(count: usize) -> Self {
        let mut pair =
            Self([(); 2].map(|()| Mux::new(Resources::default(), Version::V3, "own".parse().ok())));
        (0..count).for_each(|_| assert!(pair.0[0].open(&opening(), None).is_some()));
        pair.carry(0);
        pair
    }

    /// Returns the sessions whose data it moved.
    fn carry(&mut self, from: usize) -> Vec<SessionId> {
        let staged = self.0[from].outbox.staged().to_vec();
        let mut decoder = Decoder::new(Version::V3);
        let mut bytes = &staged[..];
        let mut senders = Vec::new();
        self.0[from].note_sent();
        while let Some((id, frame)) = decoder.next(&mut bytes).unwrap() {
            senders.extend(matches!(frame, Received::Frame(Frame::Data(_))).then_some(id));
            self.0[1 - from].receive(id, frame).unwrap();
        }
        senders.dedup();
        senders
    }
}

#[test]
fn a_session_that_is_not_read_holds_one_window_and_stalls_no_other() {
    let mut pair = Pair::with_sessions(2);
    let mut sent = [0, 0];
    for _ in 0..100 {
        (0..2).for_each(|id| sent[usize::from(id)] += write(&mut pair.0[0], id, &[7; 30_000]));
        pair.carry(0);
        let _ = read(&mut pair.0[1], 1, 1 << 20);
        pair.carry(1);
    }
    assert_eq!(sent[0], FIRST_WINDOW);
    assert!(sent[1] > 2_000_000, "{sent:?}");
}

#[test]
fn a_chunk_that_is_taken_whole_earns_credit_and_a_few_bytes_are_left_for_a_read() {
    let mut pair = Pair::with_sessions(1);
    for round in 0..10 {
        assert_eq!(write(&mut pair.0[0], 0, &[round; 30_000]), 30_000);
        pair.carry(0);
        assert!(pair.0[1].take_chunk(0) == Some(vec![round; 30_000]));
        pair.carry(1);
    }
    write(&mut pair.0[0], 0, b"few");
    pair.carry(0);
    assert_eq!(pair.0[1].take_chunk(0), None);
    assert_eq!(read(&mut pair.0[1], 0, 9), Poll::Ready(Ok(b"few".to_vec())));
}

#[test]
fn sessions_that_always_have_more_take_turns() {
    let mut pair = Pair::with_sessions(3);
    let mut order = Vec::new();
    (0..3).for_each(|id| drop(pair.0[0].receive(id, Received::Frame(Frame::Credit(1024)))));
    for _ in 0..9 {
        for id in 0..3 {
            while write(&mut pair.0[0], id, &[0; buffers::CHUNK]) > 0 {}
        }
        order.extend(
            Decoder::new(Version::V3).next(&mut pair.0[0].outbox.staged()).unwrap().map(|it| it.0),
        );
        pair.0[0].note_sent();
    }
    assert_eq!(order, [0, 0, 1, 2, 0, 1, 2, 0, 1]);
    assert!(pair.0[0].outbox.staged().is_empty());
}

#[test]
fn a_close_or_a_lost_tunnel_is_a_reset_after_the_data_unless_an_end_came_first() {
    for (has_ended, is_lost) in [(true, true), (true, false), (false, true), (false, false)] {
        let mut pair = Pair::with_sessions(1);
        write(&mut pair.0[0], 0, b"half");
        has_ended.then(|| pair.0[0].end(0).unwrap());
        (!is_lost).then(|| pair.0[0].close(0));
        pair.carry(0);
        is_lost.then(|| pair.0[1].lose());
        assert_eq!(read(&mut pair.0[1], 0, 9), Poll::Ready(Ok(b"half".to_vec())));
        let last = if has_ended { Ok(Vec::new()) } else { Err(io::ErrorKind::ConnectionReset) };
        assert_eq!(read(&mut pair.0[1], 0, 9), Poll::Ready(last));
        assert!(matches!(pair.0[1].poll_write(0, &CX, b"x"), Poll::Ready(Err(_))));
    }
}

/// Else a caller could open and close without end, and leave the server the work.
#[test]
fn a_number_is_free_only_after_both_ends_have_closed() {
    let mut pair = Pair::with_sessions(256);
    pair.0[0].close(5);
    pair.carry(0);
    assert_eq!(pair.0[0].open(&opening(), None), None);
    assert!(pair.0[1].receive(5, Received::Frame(Frame::Open(opening(), None))).is_err());
    pair.0[1].close(5);
    pair.carry(1);
    assert_eq!(pair.0[0].open(&opening(), None), Some(5));
    assert_eq!(pair.0[1].resources.relays.len(), 255);
}

#[test]
fn a_far_end_that_breaks_the_rules_is_found_out() {
    let data = [0; FIRST_WINDOW];
    for [lawful, breach] in [
        [Frame::End, Frame::Data(b"x")],
        [Frame::Close, Frame::End],
        [Frame::Starved, Frame::Open(opening(), None)],
        [Frame::Credit(60_000), Frame::Credit(60_000)],
        [Frame::Data(b"x"), Frame::Surplus(64)],
        [Frame::Data(&data), Frame::Data(b"x")],
    ] {
        let server = &mut Pair::with_sessions(1).0[1];
        server.receive(0, Received::Frame(lawful)).unwrap();
        assert!(server.receive(0, Received::Frame(breach)).is_err());
    }
    assert!(Pair::with_sessions(1).0[1].receive(1, Received::Frame(Frame::End)).is_err());
}

#[test]
fn a_retired_tunnel_refuses_new_sessions_and_is_spent_when_the_last_has_closed() {
    let mut pair = Pair::with_sessions(1);
    pair.0[1].retire();
    let late = pair.0[0].open(&opening(), None).unwrap();
    pair.carry(0);
    pair.carry(1);
    assert!(matches!(pair.0[0].poll_reply(late, &CX), Poll::Ready(Ok(OpenReply::Retired))));
    [0, late].into_iter().for_each(|id| pair.0[0].close(id));
    pair.carry(0);
    assert!(!pair.0[1].is_drained());
    pair.0[1].close(0);
    pair.carry(1);
    assert!(pair.0[1].is_drained());
}

fn reply_to(caller: &mut Mux, id: SessionId) -> Option<OpenReply> {
    match caller.poll_reply(id, &CX) {
        Poll::Ready(reply) => Some(reply.unwrap()),
        Poll::Pending => None,
    }
}

#[test]
fn only_an_open_for_another_pod_is_refused() {
    let mut pair = Pair::with_sessions(0);
    let destinations = [None, "own".parse().ok(), "other".parse().ok()];
    let sessions = destinations.map(|pod| pair.0[0].open(&opening(), pod.as_ref()).unwrap());
    pair.carry(0);
    pair.carry(1);
    let replies = sessions.map(|id| reply_to(&mut pair.0[0], id));
    assert_eq!(replies, [None, None, Some(OpenReply::WrongDestination)]);
    assert_eq!(pair.0[1].held, 2);
}

#[test]
fn an_end_that_has_no_pod_refuses_every_destination() {
    let mut server = Mux::new(Resources::default(), Version::V3, None);
    let open = Frame::Open(opening(), "own".parse().ok());
    assert_eq!(server.receive(0, Received::Frame(open)).unwrap(), None);
}

#[test]
fn an_unknown_critical_frame_resets_its_session_after_the_data_before_it() {
    let server = &mut Pair::with_sessions(2).0[1];
    server.receive(0, Received::Frame(Frame::Data(b"before"))).unwrap();
    server.receive(0, Received::UnknownCriticalFrame).unwrap();
    for frame in [Frame::Data(b"after"), Frame::End] {
        server.receive(0, Received::Frame(frame)).unwrap();
    }
    assert_eq!(read(server, 0, 99), Poll::Ready(Ok(b"before".to_vec())));
    assert_eq!(read(server, 0, 99), Poll::Ready(Err(io::ErrorKind::ConnectionReset)));
    assert!(matches!(server.poll_write(0, &CX, b"x"), Poll::Ready(Err(_))));
    assert_eq!(write(server, 1, b"x"), 1);
}

#[test]
fn a_caller_that_reads_no_answers_clogs_the_outbox() {
    let server = &mut Pair::with_sessions(0).0[1];
    server.retire();
    let refused = (0..100_000).take_while(|_| {
        server.receive(0, Received::Frame(Frame::Open(opening(), None))).unwrap();
        server.receive(0, Received::Frame(Frame::Close)).unwrap();
        !server.outbox.is_overfull()
    });
    assert_eq!(refused.count(), 32_768);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Steps are: who, which session, what, and how much.
    #[test]
    fn every_byte_arrives_in_order_whenever_the_ends_write_read_and_review(
        steps in prop::collection::vec((0..2usize, 0..3u8, 0..8u8, 1..200_000usize), 0..400),
    ) {
        let pattern: Vec<u8> = (0..400_000u32).map(|n| (n % 251) as u8).collect();
        let part = |done: usize, id: u8, count: usize| &pattern[(done + usize::from(id)) % 251..][..count];
        let mut pair = Pair::with_sessions(3);
        let mut sent = [[0; 3]; 2];
        let mut heard = [[0; 3]; 2];
        let drain = (0..600).map(|n| (n % 2, (n / 2 % 3) as u8, 3 + (n / 6 % 2) as u8 * 2, 200_000));
        for (side, id, step, count) in steps.into_iter().chain(drain) {
            let sent = &mut sent[side][usize::from(id)];
            let heard = &mut heard[1 - side][usize::from(id)];
            match step {
                0..3 => *sent += write(&mut pair.0[side], id, part(*sent, id, count)),
                3..5 => if let Poll::Ready(bytes) = read(&mut pair.0[side], id, count) {
                    let bytes = bytes.unwrap();
                    prop_assert!(bytes == part(*heard, id, bytes.len()));
                    *heard += bytes.len();
                },
                5..7 => drop(pair.carry(side)),
                _ => pair.0[side].review(),
            }
        }
        prop_assert_eq!(sent, heard);
        for mux in &pair.0 {
            prop_assert!(mux.slots.iter().flatten().all(|slot| slot.credit.left() > 0));
        }
    }
}

impl Pair {
    fn link() -> Self {
        let mut pair = Self::with_sessions(0);
        pair.0[0].expect_notices(Numbering::Odd);
        pair.0[1].expect_notices(Numbering::Even);
        pair
    }
}

#[test]
fn the_ends_of_a_link_can_open_at_the_same_time_until_each_has_used_its_half() {
    let mut pair = Pair::link();
    let opened =
        pair.0.each_mut().map(|mux| std::iter::from_fn(|| mux.open(&opening(), None)).count());
    assert_eq!(opened, [128, 128]);
    pair.carry(0);
    pair.carry(1);
    assert_eq!(pair.0.each_ref().map(Mux::session_count), [256, 256]);
}

#[tokio::test(start_paused = true)]
async fn a_ping_is_answered_and_measures_the_round_trip() {
    let delay = std::time::Duration::from_millis(50);
    let mut pair = Pair::link();
    pair.0[0].ping();
    pair.carry(0);
    assert!(!pair.0[0].take_has_heard());
    tokio::time::advance(delay).await;
    pair.carry(1);
    assert!(pair.0[0].take_has_heard());
    assert_eq!(pair.0[0].round_trip(), Some(delay));
}

#[test]
fn a_tunnel_between_proxies_answers_no_ping() {
    let mut pair = Pair::with_sessions(0);
    pair.0[1].receive(0, Received::Frame(Frame::Notice(Notice::Ping))).unwrap();
    assert!(pair.0[1].outbox.is_empty());
}

#[test]
fn a_drain_notice_reaches_only_its_own_session() {
    let mut pair = Pair::link();
    let ids = [(); 2].map(|()| pair.0[0].open(&opening(), None).unwrap());
    pair.carry(0);
    pair.0[1].send_notice(ids[1], Notice::Drain);
    pair.carry(1);
    assert_eq!(ids.map(|id| pair.0[0].poll_draining(id, &CX).is_ready()), [false, true]);
}

#[test]
fn a_session_that_is_opened_after_a_go_away_drains_at_both_ends() {
    let mut pair = Pair::link();
    pair.0[1].go_away();
    pair.carry(1);
    let id = pair.0[0].open(&opening(), None).unwrap();
    pair.carry(0);
    assert_eq!(pair.0.each_mut().map(|mux| mux.poll_draining(id, &CX).is_ready()), [true, true]);
}

#[test]
fn a_link_that_the_far_end_has_retired_gets_no_second_open() {
    let mut pair = Pair::link();
    pair.0[1].retire();
    pair.0[0].open(&opening(), None).unwrap();
    pair.carry(0);
    pair.carry(1);
    assert_eq!(pair.0[0].open(&opening(), None), None);
}

/// A link that has stalled at its first end, with one session that was answered and one that was not.
fn stalled_link() -> (Pair, [SessionId; 2]) {
    let mut pair = Pair::link();
    let ids = [(); 2].map(|()| pair.0[0].open(&opening(), None).unwrap());
    pair.carry(0);
    write(&mut pair.0[1], ids[0], b"answer");
    pair.carry(1);
    pair.0[0].stall();
    (pair, ids)
}

#[test]
fn a_stall_resets_a_session_that_has_had_no_answer() {
    let (mut pair, [_, waiting]) = stalled_link();
    assert_eq!(read(&mut pair.0[0], waiting, 8), Poll::Ready(Err(io::ErrorKind::ConnectionReset)));
}

#[test]
fn a_session_that_has_had_an_answer_goes_on_after_a_stall() {
    let (mut pair, [answered, _]) = stalled_link();
    write(&mut pair.0[0], answered, b"more");
    pair.carry(0);
    assert_eq!(read(&mut pair.0[1], answered, 8), Poll::Ready(Ok(b"more".to_vec())));
}

#[test]
fn a_stall_drains_the_sessions_at_both_ends() {
    let (mut pair, [id, _]) = stalled_link();
    pair.carry(0);
    assert_eq!(pair.0.each_mut().map(|mux| mux.poll_draining(id, &CX).is_ready()), [true, true]);
}
