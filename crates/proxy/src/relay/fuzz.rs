//! Any conversation through the relay.

use super::play::{play, play_with};
use crate::{
    client_id::{Origin, Watch},
    http1,
    memory::Account,
    pipeline::Handler,
};

const CALLER: &str = "spiffe://a.example/ns/a/sa/a";

/// The client and the server speak by turns, with a byte 255 between. Returns whether all that the
/// client said first was whole requests.
pub fn http(input: &[u8]) -> bool {
    let turns = Vec::from_iter(input.split(|byte| *byte == 0xff).take(16));
    let steps =
        turns.iter().zip(b"><".iter().cycle()).map(|(turn, side)| [&[*side], *turn].concat());
    let steps = Vec::from_iter(steps);
    let steps = Vec::from_iter(steps.iter().map(Vec::as_slice));
    let piece = 1 + input.len() % 200;
    let sent = Vec::from_iter(turns.iter().step_by(2).flat_map(|turn| turn.iter().copied()));
    check_identities(&steps, piece);
    check_watch(&sent, piece);

    let outcome = play(&steps, piece);
    if input.starts_with(b"PRI ") {
        return !outcome.at_server.is_empty();
    }

    assert!(sent.starts_with(b"PRI ") || is_passed_on(&sent, outcome.at_server.as_bytes()));

    for response in turns.iter().skip(1).step_by(2) {
        http1::fuzz::response(response);
    }
    http1::fuzz::requests(turns[0])
}

/// On the way in, no head or trailer may have any identity but the caller's.
fn check_identities(steps: &[&[u8]], piece: usize) {
    let origin = Origin::of_caller(CALLER.parse().ok().as_ref());
    let at_server = play_with(Handler { origin, ..Handler::default() }, steps, piece).at_server;
    // Bytes that are not UTF-8 have been replaced, which would move the ends of bodies.
    if !at_server.contains(char::REPLACEMENT_CHARACTER) {
        let ids = http1::fuzz::client_ids(at_server.as_bytes());
        assert!(ids.iter().all(|id| id == CALLER), "the server is told of {ids:?}");
    }
}

/// At an opaque port no identity may get through, and how the bytes are split must make no difference.
fn check_watch(sent: &[u8], piece: usize) {
    let account = Account::default();
    let mut watch = Watch::from_start(&account);
    let allowed = sent.chunks(piece).take_while(|bytes| watch.check(bytes).is_ok());
    let allowed = Vec::from_iter(allowed).concat();
    assert!(http1::fuzz::client_ids(&allowed).is_empty());
    assert_eq!(allowed == sent, Watch::from_start(&account).check(sent).is_ok());
}

/// The proxy changes only white space, and leaves out only a client's identity and its request for `h2c`.
fn is_passed_on(sent: &[u8], arrived: &[u8]) -> bool {
    let sent = visible(sent);
    let arrived = visible(arrived);
    let text = String::from_utf8_lossy(&sent).to_ascii_lowercase();
    if text.contains("borough") || text.contains("h2c") {
        let mut rest = sent.iter();
        return arrived.iter().all(|byte| rest.any(|sent| sent == byte));
    }
    sent.starts_with(&arrived)
}

fn visible(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().copied().filter(|byte| byte.is_ascii() && !byte.is_ascii_whitespace()).collect()
}
