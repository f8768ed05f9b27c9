//! What must hold whatever was done to the mesh.

use std::{collections::HashSet, ops::Range, time::Duration};

use anyhow::ensure;
use serde_json::Value;

use super::mesh::{MESHED_MARKER, Mesh, NEVER, SERVER, SERVER_PORT, SOMETIMES};
use super::mesh::{STRANGER, STRANGER_MARKER, Served, now};
use crate::harness::{packets::Packets, wait::within};

/// For the proxies' reports to arrive, and for the plane to notice those that never will.
const REPORTS_PATIENCE: Duration = Duration::from_secs(30);

/// How `stat` compared with the servers' ledgers for one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Counts {
    Complete,
    CompleteButMarkedPartial,
    ShortAndMarkedPartial,
}

/// `delisted` has the times from when every server had refused `sometimes` until it was listed again.
pub fn assert_no_unlisted_caller_was_served(served: &[Served], delisted: &[Range<f64>]) {
    for Served { time, caller, .. } in served {
        let is_unlisted = match caller.as_str() {
            NEVER | STRANGER => true,
            SOMETIMES => delisted.iter().any(|range| range.contains(time)),
            _ => false,
        };
        assert!(!is_unlisted, "{caller} was served at {time}");
    }
}

pub fn assert_no_meshed_call_was_in_plaintext(packets: &Packets, stranger: &[String; 2]) {
    let [v4, v6] = stranger;
    let to_server = format!("tcp dst port {SERVER_PORT}");
    let plaintext = packets.with_data(&format!("{to_server} and not src {v4} and not src {v6}"));
    assert!(plaintext.is_empty(), "{} packets, first {}", plaintext.len(), plaintext[0]);
    assert!(!packets.contain(MESHED_MARKER));
    // Both ways of looking find plaintext where there is some.
    assert!(!packets.with_data(&to_server).is_empty());
    assert!(packets.contain(STRANGER_MARKER));
}

/// Compares `stat` with the ledgers, from `since` on. The callers are paused, so the two can agree exactly.
pub fn assert_counts_add_up_or_are_partial(mesh: &Mesh, served: &[Served], since: f64) -> Counts {
    // A Policy that changes also cuts off what is under way, which then counts as a refusal.
    let sent = mesh.sent_by(SOMETIMES).unwrap();
    let refused = sent.iter().filter(|sent| sent.status == 403);
    let refused: HashSet<_> = refused.map(|sent| sent.time.to_bits()).collect();
    let served: Vec<_> =
        served.iter().filter(|served| !refused.contains(&served.sent_at.to_bits())).collect();

    let served_after = |start: f64| served.iter().filter(|served| served.time >= start).count();
    within(REPORTS_PATIENCE, "the counts add up, or are marked as partial", || {
        let asked = now();
        let window = (asked - since).ceil() + 1.0;
        let query = format!("stat sts/{SERVER} --window {window}s -o json");
        let stat: Value = serde_json::from_str(&mesh.home.admin.borough(&query).attempt()?)?;
        let count = |field: &str| stat["rows"][0][field].as_u64().unwrap() as usize;

        // The window starts at the edge of a slot, which can be in the step before.
        let covered = stat["windowSeconds"].as_f64().unwrap();
        let least = served_after(now() - covered + 1.0);
        let most = served_after(asked - covered - 2.0);
        assert!(count("successes") <= most, "the servers answered {most} at most: {stat}");

        // A request that never reached the app can count too, as a failure.
        let is_complete = count("requests") >= least;
        let is_partial = stat["partial"] == true;
        ensure!(is_complete || is_partial, "the servers answered {least}: {stat}");
        eprintln!(
            "  served {least} to {most}; stat has {} of {}",
            count("successes"),
            count("requests")
        );
        Ok(match (is_complete, is_partial) {
            (true, false) => Counts::Complete,
            (true, true) => Counts::CompleteButMarkedPartial,
            (false, _) => Counts::ShortAndMarkedPartial,
        })
    })
}
