//! What `policy suggest` and `egress suggest` print.

use std::time::Duration;

use anyhow::{Result, ensure};
use borough_api::v1::SuggestResponse;

use super::Format;

/// The documents go to standard output, and the notes to standard error. `which` says which calls the
/// documents allow.
pub fn print(
    format: Option<Format>,
    suggested: &SuggestResponse,
    kind: &str,
    which: &str,
) -> Result<()> {
    let seconds = suggested.window.unwrap_or_default().seconds.unsigned_abs();
    let covered = humantime::format_duration(Duration::from_secs(seconds));
    super::note(&format!(
        "These allow the calls of the last {covered}, {which}. Audit shows the rarer ones."
    ));
    for note in &suggested.notes {
        super::note(note);
    }
    let documents = suggested.documents.iter().map(|json| serde_json::from_str(json));
    let documents = documents.collect::<Result<Vec<_>, _>>()?;
    ensure!(!documents.is_empty(), "there is no {kind} to suggest");
    super::objects(format, &documents)
}
