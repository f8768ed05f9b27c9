//! What `policy explain` prints.

use borough_admin::policy::{
    Lapse,
    explain::{Answer, Explanation},
};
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

/// A line names its pods only if others answer differently at the same port.
pub fn text(Explanation { answers, lapses }: &Explanation) -> String {
    let lines = answers.iter().map(|(Answer { port, allowed, detail, .. }, pods)| {
        let differs = answers.keys().filter(|other| other.port == *port).count() > 1;
        let pods = if differs { format!(" of {}", pods.join(", ")) } else { String::new() };
        let outcome = if *allowed { "allowed" } else { "REFUSED" };
        format!("{outcome}  port {port}{pods}: {detail}\n")
    });
    lines.chain(lapses.iter().map(Lapse::to_string)).collect()
}
