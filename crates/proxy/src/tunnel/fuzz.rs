//! One end of a tunnel, whose far end says anything.

use std::task::{Context, Waker};

use tokio::io::ReadBuf;

use super::{
    switch::{Commons, Switch},
    wire::{Decoder, Open, Verdict},
};

/// A byte under 128 is followed by that many from the far end. Any other is a deed of this end, on one
/// of its sessions. Returns whether the far end kept to the protocol.
pub fn tunnel(mut input: &[u8]) -> bool {
    let (mut switch, mut decoder) = (Switch::new(Commons::default()), Decoder::default());
    let (cx, mut held, mut room) = (Context::from_waker(Waker::noop()), Vec::new(), [0; 30_000]);
    let mut is_sound = true;
    while let Some(&step) = input.split_off_first() {
        let index = usize::from(step & 15).checked_rem(held.len());
        match (step >> 4, index.map(|index| held[index])) {
            (..8, _) => {
                let mut bytes = input.split_off(..input.len().min(step.into())).unwrap_or_default();
                while is_sound {
                    let received = match decoder.next(&mut bytes) {
                        Ok(None) => break,
                        Ok(Some((id, frame))) => switch.receive(id, frame).map(|it| it.map(|_| id)),
                        Err(error) => Err(error),
                    };
                    is_sound = received.is_ok();
                    for id in received.inspect_err(|_| switch.lose()).into_iter().flatten() {
                        assert!(!held.contains(&id), "session {id} was opened twice");
                        switch.answer(id, Verdict::Accepted);
                        held.push(id);
                    }
                }
            }
            (8, Some(id)) => drop(switch.poll_read(id, &cx, &mut ReadBuf::new(&mut room))),
            (9, Some(id)) => drop(switch.poll_write(id, &cx, &room)),
            (10, Some(id)) => drop(switch.end(id)),
            (11, Some(id)) => {
                held.retain(|it| *it != id);
                switch.close(id);
            }
            (12, _) => held.extend(switch.open(&Open {
                port: 80,
                service: "a/b".into(),
                is_for_other_address: false,
            })),
            (13, _) => {
                let (mut staged, mut own) = (switch.outbox.staged(), Decoder::default());
                while own.next(&mut staged).expect("this end's frames are sound").is_some() {}
                switch.note_sent();
            }
            (14, _) if is_sound => switch.review(),
            (15, _) => switch.retire(),
            _ => {}
        }
        assert_eq!(switch.is_idle(), held.is_empty());
    }
    is_sound
}
