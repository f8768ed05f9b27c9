//! Server-side apply: the merge, the fields that go, and the conflicts.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::{
    DEFAULT_MANAGER, Failure, Options, Reason, client_side, entries,
    fields::Path,
    items,
    owners::{self, Owners},
    schema::Shape,
    stored::Findings,
};

/// Who the server says owns an object that has no `managedFields`.
const FIRST_OWNER: &str = "before-first-apply";

#[derive(Default)]
struct Merge {
    /// The values that it changes, with their other owners.
    changed: Vec<(Path, Vec<String>)>,
    repeated: HashSet<Path>,
    /// The object has no `managedFields`.
    is_untracked: bool,
}

/// `live` is whole, and `before` is the part of it that applying can change.
pub(super) fn apply(
    live: &Value,
    before: &Value,
    manifest: &Value,
    shape: Shape,
    options: &Options,
    findings: &mut Findings,
) -> Value {
    let managers = owners::managers(live, &options.field_manager);
    let mut merge = Merge { is_untracked: managers.is_empty(), ..Merge::default() };
    let merged = merge.value(before, manifest, shape, &Owners::of(&managers), &Path::default());

    // The server lets kubectl take over what is still as it was applied client-side.
    let mut earlier = Merge::default();
    if let Some(last) = client_side::last_applied(live)
        && options.field_manager == DEFAULT_MANAGER
    {
        earlier.value(before, &last, shape, &Owners::default(), &Path::default());
    }
    for (path, rivals) in merge.changed {
        if !options.force_conflicts && !earlier.repeated.contains(&path) {
            let rivals = rivals.join(" and ");
            let problem = format!("it is owned by {rivals}, and not by {}", options.field_manager);
            findings.failures.push(Failure::new(Reason::Conflict, &path, problem));
        }
    }
    if merged != *before
        && let Some(other) =
            managers.iter().find(|manager| live["apiVersion"] != manager.api_version)
    {
        findings.unknown(format!(
            "which fields {} owns, as it wrote them in {}",
            other.name, other.api_version
        ));
    }
    merged
}

impl Merge {
    fn value(&mut self, live: &Value, new: &Value, shape: Shape, by: &Owners, at: &Path) -> Value {
        let both = |is: fn(&Value) -> bool| is(live) && (is(new) || new.is_null());
        if both(Value::is_object) && !shape.is_atomic_map() {
            return self.mapping(live, new, shape, by, at);
        }
        if let Some(keys) = shape.list_keys().filter(|_| both(Value::is_array)) {
            return self.list(items(live), items(new), (shape, &keys), by, at);
        }
        if live == new {
            self.repeated.insert(at.clone());
            return new.clone();
        }
        // As on the server, this comes before defaults, and before `0.5` becomes `500m`.
        let mut rivals: Vec<_> = by.rivals().map(str::to_owned).collect();
        rivals.extend(self.is_untracked.then(|| FIRST_OWNER.to_owned()));
        if !rivals.is_empty() && !live.is_null() {
            self.changed.push((at.clone(), rivals));
        }
        new.clone()
    }

    fn mapping(
        &mut self,
        live: &Value,
        new: &Value,
        shape: Shape,
        by: &Owners,
        at: &Path,
    ) -> Value {
        let mut merged = Map::new();
        for (key, old) in entries(live).filter(|(key, _)| new.get(key).is_none()) {
            let by = by.field(key);
            if !by.is_deployer_alone() {
                merged.insert(key.clone(), self.omitted(old, shape.field(key), &by, at));
            }
        }
        for (key, value) in entries(new) {
            let shape = shape.field(key);
            let by = by.field(key);
            merged.insert(key.clone(), self.value(&live[key], value, shape, &by, &at.field(key)));
        }
        merged.into()
    }

    /// What stays of a value that the manifest leaves out, and that others have a part in.
    fn omitted(&mut self, live: &Value, shape: Shape, by: &Owners, at: &Path) -> Value {
        let has_parts = (live.is_object() && !shape.is_atomic_map())
            || (live.is_array() && shape.list_keys().is_some());
        if has_parts && by.has_deployer() {
            self.value(live, &Value::Null, shape, by, at)
        } else {
            live.clone()
        }
    }

    /// The manifest's items come in its order, and the others stay after the item that they follow.
    fn list(
        &mut self,
        live: &[Value],
        new: &[Value],
        (shape, keys): (Shape, &[&str]),
        by: &Owners,
        at: &Path,
    ) -> Value {
        let live_ids = shape.identities(keys, live);
        let new_ids = shape.identities(keys, new);
        let old: HashMap<_, _> = live_ids.iter().zip(live).collect();
        let listed: HashSet<_> = new_ids.iter().collect();
        let mut shared = new_ids.iter().filter(|id| old.contains_key(id)).peekable();
        let mut rest = live_ids.iter().zip(live).peekable();
        let mut merged = Vec::new();
        for next in new_ids.iter().zip(new).map(Some).chain([None]) {
            while let Some((id, item)) = rest.next_if(|(id, _)| shared.peek() != Some(id)) {
                let by = by.item(id);
                if !listed.contains(id) && !by.members().is_deployer_alone() {
                    merged.push(self.omitted(item, shape.item(), &by, at));
                }
            }
            let Some((id, item)) = next else { break };
            if shared.next_if_eq(&id).is_some() {
                rest.next();
            }
            let at = at.item(&shape.identity(keys, item));
            merged.push(match old.get(id) {
                Some(old) => self.value(old, item, shape.item(), &by.item(id), &at),
                None => item.clone(),
            });
        }
        merged.into()
    }
}
