use proptest::prelude::*;

use super::{
    super::{window::FIRST_WINDOW, wire::Decoder},
    *,
};

const CX: Context<'_> = Context::from_waker(Waker::noop());

/// A caller and a server, with a wire that moves only when it is told to.
struct Pair([Switch; 2]);

fn wish() -> Open {
    Open { port: 80, service: "a/b".into(), is_for_other_address: false }
}

fn write(switch: &mut Switch, id: SessionId, data: &[u8]) -> usize {
    match switch.poll_write(id, &CX, data) {
        Poll::Ready(count) => count.unwrap(),
        Poll::Pending => 0,
    }
}

fn read(
    switch: &mut Switch,
    id: SessionId,
    at_most: usize,
) -> Poll<Result<Vec<u8>, io::ErrorKind>> {
    let mut room = vec![0; at_most];
    let mut out = ReadBuf::new(&mut room);
    switch
        .poll_read(id, &CX, &mut out)
        .map(|it| it.map(|()| out.filled().to_vec()).map_err(|it| it.kind()))
}

impl Pair {
    fn with_sessions(count: usize) -> Self {
        let mut pair = Self([(); 2].map(|()| Switch::new(Commons::default())));
        (0..count).for_each(|_| assert!(pair.0[0].open(&wish()).is_some()));
        pair.carry(0);
        pair
    }

    /// Returns the sessions whose data it moved.
    fn carry(&mut self, from: usize) -> Vec<SessionId> {
        let (staged, mut decoder) = (self.0[from].outbox.staged().to_vec(), Decoder::default());
        let (mut bytes, mut senders) = (&staged[..], Vec::new());
        self.0[from].note_sent();
        while let Some((id, frame)) = decoder.next(&mut bytes).unwrap() {
            senders.extend(matches!(frame, Frame::Data(_)).then_some(id));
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
fn sessions_that_always_have_more_take_turns() {
    let (mut pair, mut order) = (Pair::with_sessions(3), Vec::new());
    (0..3).for_each(|id| drop(pair.0[0].receive(id, Frame::Credit(1024))));
    for _ in 0..9 {
        for id in 0..3 {
            while write(&mut pair.0[0], id, &[0; spare::CHUNK]) > 0 {}
        }
        order.extend(
            Decoder::default().next(&mut pair.0[0].outbox.staged()).unwrap().map(|it| it.0),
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
    assert_eq!(pair.0[0].open(&wish()), None);
    assert!(pair.0[1].receive(5, Frame::Open(wish())).is_err());
    pair.0[1].close(5);
    pair.carry(1);
    assert_eq!(pair.0[0].open(&wish()), Some(5));
    assert_eq!(pair.0[1].commons.relays.len(), 255);
}

#[test]
fn a_far_end_that_breaks_the_rules_is_found_out() {
    let data = [0; FIRST_WINDOW];
    for [lawful, breach] in [
        [Frame::End, Frame::Data(b"x")],
        [Frame::Close, Frame::End],
        [Frame::Starved, Frame::Open(wish())],
        [Frame::Credit(60_000), Frame::Credit(60_000)],
        [Frame::Data(b"x"), Frame::Surplus(64)],
        [Frame::Data(&data), Frame::Data(b"x")],
    ] {
        let server = &mut Pair::with_sessions(1).0[1];
        server.receive(0, lawful).unwrap();
        assert!(server.receive(0, breach).is_err());
    }
    assert!(Pair::with_sessions(1).0[1].receive(1, Frame::End).is_err());
}

#[test]
fn a_retired_tunnel_refuses_new_sessions_and_is_spent_when_the_last_has_closed() {
    let mut pair = Pair::with_sessions(1);
    pair.0[1].retire();
    let late = pair.0[0].open(&wish()).unwrap();
    pair.carry(0);
    pair.carry(1);
    assert!(matches!(pair.0[0].poll_verdict(late, &CX), Poll::Ready(Ok(Verdict::Retired))));
    [0, late].into_iter().for_each(|id| pair.0[0].close(id));
    pair.carry(0);
    assert!(!pair.0[1].is_spent());
    pair.0[1].close(0);
    pair.carry(1);
    assert!(pair.0[1].is_spent());
}

#[test]
fn a_caller_that_reads_no_answers_clogs_the_outbox() {
    let server = &mut Pair::with_sessions(0).0[1];
    server.retire();
    let refused = (0..100_000).take_while(|_| {
        server.receive(0, Frame::Open(wish())).unwrap();
        server.receive(0, Frame::Close).unwrap();
        !server.outbox.is_clogged()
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
        let (mut pair, mut sent, mut heard) = (Pair::with_sessions(3), [[0; 3]; 2], [[0; 3]; 2]);
        let drain = (0..600).map(|n| (n % 2, (n / 2 % 3) as u8, 3 + (n / 6 % 2) as u8 * 2, 200_000));
        for (side, id, step, count) in steps.into_iter().chain(drain) {
            let (sent, heard) = (&mut sent[side][usize::from(id)], &mut heard[1 - side][usize::from(id)]);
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
        for switch in &pair.0 {
            prop_assert!(switch.slots.iter().flatten().all(|slot| slot.credit.left() > 0));
        }
    }
}
