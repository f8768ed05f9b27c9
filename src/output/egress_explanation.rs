//! What `egress explain` prints.

use borough_admin::egress::explain::{Answer, Explanation, Lapse};
use serde_json::{Value, json};

pub fn json(explanation: &Explanation) -> Value {
    let answers = explanation.answers.iter().map(|(answer, pods)| {
        let mut value = json!(answer);
        value["pods"] = json!(pods);
        value
    });
    json!({
        "allowed": explanation.is_allowed(),
        "answers": Value::from_iter(answers),
        "notInForce": explanation.lapses,
    })
}

/// A line names its pods only if others answer differently.
pub fn text(Explanation { answers, lapses }: &Explanation) -> String {
    let lines = answers.iter().map(|(Answer { allowed, detail, .. }, pods)| {
        let pods = if answers.len() > 1 { format!("{}: ", pods.join(", ")) } else { String::new() };
        let outcome = if *allowed { "allowed" } else { "REFUSED" };
        format!("{outcome}  {pods}{detail}\n")
    });
    let warnings = lapses.iter().map(|Lapse { egress, detail, remedy, .. }| {
        format!("WARNING  Egress {egress}: {detail}\n         {remedy}\n")
    });
    lines.chain(warnings).collect()
}
