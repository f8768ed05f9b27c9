//! Counts of what Policies refused, in memory and in messages.

use std::collections::BTreeMap;

use borough_config::policy::{Reason, Refusal};

use crate::v1::Refusals;

pub type Counts = BTreeMap<Refusal, u64>;

pub fn to_messages(counts: &Counts) -> Vec<Refusals> {
    counts
        .iter()
        .map(|(refusal, &count)| Refusals {
            reason: refusal.reason.as_str().into(),
            enforced: refusal.is_enforced,
            count,
        })
        .collect()
}

/// A reason that this release does not know is left out.
pub fn of_messages(messages: &[Refusals]) -> Counts {
    messages
        .iter()
        .filter_map(|message| {
            Some((
                Refusal { reason: Reason::named(&message.reason)?, is_enforced: message.enforced },
                message.count,
            ))
        })
        .collect()
}

/// Such as `3 caller, 1 route`, of those that were enforced or of the others.
pub fn in_words(messages: &[Refusals], enforced: bool) -> Option<String> {
    let words = Vec::from_iter(
        messages
            .iter()
            .filter(|message| message.enforced == enforced)
            .map(|message| format!("{} {}", message.count, message.reason)),
    );
    (!words.is_empty()).then(|| words.join(", "))
}
