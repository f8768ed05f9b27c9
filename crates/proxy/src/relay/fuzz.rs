//! Any conversation through the relay.

use super::play::play;
use crate::http1;

/// The client and the server speak by turns, with a byte 255 between. Returns whether all that the
/// client said first was whole requests.
pub fn http(input: &[u8]) -> bool {
    let turns = Vec::from_iter(input.split(|byte| *byte == 0xff).take(16));
    let steps =
        turns.iter().zip(b"><".iter().cycle()).map(|(turn, side)| [&[*side], *turn].concat());
    let steps = Vec::from_iter(steps);
    let outcome = play(&Vec::from_iter(steps.iter().map(Vec::as_slice)), 1 + input.len() % 200);
    if input.starts_with(b"PRI ") {
        return !outcome.at_server.is_empty();
    }

    // Unfolding a header and dropping the line end after a body change only white space.
    let sent = Vec::from_iter(turns.iter().step_by(2).flat_map(|turn| turn.iter().copied()));
    let is_preface = sent.starts_with(b"PRI ");
    assert!(is_preface || visible(&sent).starts_with(&visible(outcome.at_server.as_bytes())));

    for response in turns.iter().skip(1).step_by(2) {
        http1::fuzz::response(response);
    }
    http1::fuzz::requests(turns[0])
}

fn visible(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().copied().filter(|byte| byte.is_ascii() && !byte.is_ascii_whitespace()).collect()
}
