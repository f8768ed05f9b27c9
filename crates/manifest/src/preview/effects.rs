//! What a change means: the pods that restart, and who gains or loses trust and access.
//!
//! Most of it is a list of statements that hold before, set against those that hold after.

mod access;
mod callers;
mod documents;
mod egress;
mod failover;
mod pods;
mod rejections;
mod rollouts;
mod routes;
mod tenancy;
mod trust;

use std::collections::BTreeMap;

use serde_json::Value;

use self::documents::Documents;
pub(super) use self::rejections::reject_documents;
use super::{Action, Cluster, Direction, Effect, ObjectId, Topic, predict::Step};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Side {
    Before,
    After,
}

/// Statements that hold on one side, each with its subject.
#[derive(Default)]
struct Facts(BTreeMap<(Topic, String), String>);

pub(super) fn of(steps: &[Step], cluster: &Cluster) -> Vec<Effect> {
    let [before, after] =
        [Side::Before, Side::After].map(|side| Documents::on(side, steps, cluster));
    let [old, new] = [(Side::Before, &before), (Side::After, &after)].map(|(side, documents)| {
        let mut facts = Facts::default();
        trust::facts(documents, &mut facts);
        egress::facts(documents, &mut facts);
        routes::facts(documents, &mut facts);
        rollouts::facts(documents, &mut facts);
        tenancy::facts(&before, documents, &mut facts);
        for (id, object) in steps.iter().filter_map(|step| Some((step.id, step.on(side)?))) {
            trust::consents_to_export(id, object, &mut facts);
            failover::facts(id, object, &mut facts);
            trust::opens_gateway(id, object, &mut facts);
            access::facts(id, object, &mut facts);
        }
        facts
    });
    let mut effects: Vec<_> =
        new.beyond(&old, Direction::Gained).chain(old.beyond(&new, Direction::Lost)).collect();
    for step in steps.iter().filter(|step| step.is_change()) {
        effects.extend(pods::of(step));
        effects.extend(documents::doubt(step, &before, cluster));
    }
    for (old, new) in before.pairs(&after) {
        effects.extend(trust::changes(old, new));
        effects.extend(routes::changes(old, new));
        effects.extend(rollouts::changes(old, new));
        effects.extend(tenancy::changes(old, new));
    }
    effects.extend(tenancy::doubts(&before, &after, cluster));
    effects.extend(callers::of(&before, &after));
    effects.sort_by_key(|effect| (effect.topic, effect.change));
    effects
}

impl Facts {
    fn add(&mut self, topic: Topic, subject: impl ToString, statement: String) {
        self.0.insert((topic, statement), subject.to_string());
    }

    fn beyond(&self, other: &Self, change: Direction) -> impl Iterator<Item = Effect> {
        let own = self.0.iter().filter(|(key, _)| !other.0.contains_key(key));
        own.map(move |((topic, text), subject)| Effect::new(*topic, change, subject, text.clone()))
    }
}

impl Step<'_> {
    fn is_change(&self) -> bool {
        matches!(self.action(), Action::Create | Action::Update | Action::Delete)
    }

    /// The object on one side. If its change would fail, it is the same on both.
    fn on(&self, side: Side) -> Option<&Value> {
        let object =
            if side == Side::After && self.is_change() { &self.after } else { &self.before };
        (!object.is_null()).then_some(object)
    }
}

fn namespace_of(id: &ObjectId) -> &str {
    id.namespace.as_deref().unwrap_or_default()
}

/// Someone, as a RoleBinding or a Project names them.
fn person(subject: &Value, home: &str) -> String {
    let name = super::text(&subject["name"]);
    match super::text(&subject["kind"]) {
        "ServiceAccount" => {
            format!("account {}/{name}", subject["namespace"].as_str().unwrap_or(home))
        }
        kind => format!("{} {name}", kind.to_ascii_lowercase()),
    }
}
