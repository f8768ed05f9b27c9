//! What `inject` and `uninject` have to say about each workload.

use std::fmt;

use borough_config::PlaneRef;

/// One line for standard error.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Note {
    /// The document's place in the input, from 1.
    pub document: usize,
    /// The object as `KIND/NAME`.
    pub object: String,
    pub outcome: Outcome,
}

/// What happened to an object that holds a pod, or seems to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outcome {
    Injected,
    /// It had the proxy, with other options or out of place.
    Updated,
    /// It was already as asked.
    Unchanged,
    /// It had the proxy of this other plane. This comes beside another outcome.
    MovedFrom(PlaneRef),
    Uninjected,
    /// It was left as it was, for this reason.
    Skipped(String),
    /// Something in it will not work as its author meant. This comes beside another outcome.
    Warning(String),
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (verb, detail) = match &self.outcome {
            Outcome::Injected => ("injected", None),
            Outcome::Updated => ("updated", None),
            Outcome::Unchanged => ("unchanged", None),
            Outcome::MovedFrom(plane) => (
                "warning",
                Some(&format!(
                    "it moves from plane {plane}, which is safe once `borough check` passes for both"
                )),
            ),
            Outcome::Uninjected => ("uninjected", None),
            Outcome::Skipped(reason) => ("skipped", Some(reason)),
            Outcome::Warning(warning) => ("warning", Some(warning)),
        };
        write!(f, "{} (document {}) {verb}", printable(&self.object), self.document)?;
        detail.map_or(Ok(()), |detail| write!(f, ": {}", printable(detail)))
    }
}

/// Text from a manifest, made safe for one line of a terminal.
pub(crate) fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 400;
    let mut line = String::new();
    for (count, c) in text.chars().enumerate() {
        match c {
            _ if count == MAX_CHARS => return line + "…",
            '"' | '\'' | '\\' => line.push(c),
            _ => line.extend(c.escape_debug()),
        }
    }
    line
}
