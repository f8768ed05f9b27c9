//! A change to one document, before it is made in the text.

use serde_json::Value;

/// What a document is to become.
#[derive(Default)]
pub(crate) struct Change {
    pub value: Value,
    /// How to spell each value that becomes null, by its JSON pointer in the old document.
    pub nulls: Vec<(String, String)>,
    /// The fields that may be written out if they come to differ from their anchors, each with the
    /// alias that it is, or `<<` if it is merged.
    pub shared: Vec<(String, String)>,
    /// The fields that may have been written out, each with what it was before.
    pub restored: Vec<(String, String)>,
}

impl Change {
    /// Takes over the spellings of a change to the part of this document at `pointer`.
    pub fn adopt_spellings(&mut self, pointer: &str, part: &Self) {
        let rebased =
            |(at, spelling): &(String, String)| (format!("{pointer}{at}"), spelling.clone());
        self.nulls.extend(part.nulls.iter().map(rebased));
        self.shared.extend(part.shared.iter().map(rebased));
        self.restored.extend(part.restored.iter().map(rebased));
    }
}
