//! Injecting and uninjecting a manifest.
//!
//! Both work out each document's new value first, and then edit the text to say it. An update is
//! two edits, out and in again, so it ends as injecting the original would have.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{
    Inject, MAX_PODS, ManifestError, Note, Outcome,
    pod::{Flaw, Record, Spellings, Workload, Written},
    workload::{self, Object},
    yaml::{self, Change, Fault, Node, Source},
};

/// A manifest after [`inject`] or [`uninject`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rewritten {
    /// YAML for YAML, and JSON for JSON.
    pub text: String,
    pub notes: Vec<Note>,
}

impl Rewritten {
    /// The objects as kubectl would read them, with lists unpacked and empty documents left out.
    pub fn objects(&self) -> Result<Vec<Value>, ManifestError> {
        objects_of(&Source::parse(self.text.trim_start_matches('\u{feff}').to_owned())?)
    }
}

/// The objects of a manifest, as [`Rewritten::objects`] gives them.
pub fn objects_in(input: &[u8]) -> Result<Vec<Value>, ManifestError> {
    objects_of(&Source::parse(yaml::decode(input)?.1)?)
}

fn objects_of(source: &Source) -> Result<Vec<Value>, ManifestError> {
    let mut objects = Vec::new();
    for root in source.documents() {
        workload::visit(&mut root.value(), &mut |object, value| {
            // The items of a typed list need their type once they are out of it.
            if let Value::Object(fields) = value
                && !object.kind.is_empty()
            {
                fields.entry("apiVersion").or_insert(object.api_version.as_str().into());
                fields.entry("kind").or_insert(object.kind.as_str().into());
            }
            objects.push(value.take());
            Ok::<_, ManifestError>(())
        })?;
    }
    Ok(objects)
}

/// Adds the proxy to every pod template that can take it, or brings it up to date.
pub fn inject(input: &[u8], options: &Inject) -> Result<Rewritten, ManifestError> {
    options.check()?;
    rewrite(input, Some(options))
}

/// Takes out all that [`inject`] added.
pub fn uninject(input: &[u8]) -> Result<Rewritten, ManifestError> {
    rewrite(input, None)
}

/// The value of a manifest that holds one document, as a list does.
pub fn only_document(input: &[u8]) -> Result<Value, ManifestError> {
    let source = Source::parse(yaml::decode(input)?.1)?;
    let mut documents = source.documents().enumerate().filter(|(_, root)| !root.value().is_null());
    match (documents.next(), documents.next()) {
        (_, Some((index, root))) => Err(source
            .error(index, Fault { offset: root.start, problem: "expected one document".into() })),
        (only, None) => Ok(only.map(|(_, root)| root.value()).unwrap_or_default()),
    }
}

fn rewrite(input: &[u8], options: Option<&Inject>) -> Result<Rewritten, ManifestError> {
    let (mark, text) = yaml::decode(input)?;
    let source = Source::parse(text)?;
    let mut plan = Plan { options, ..Plan::default() };
    for (index, root) in source.documents().enumerate() {
        plan.document(index, root, source.text()).map_err(|fault| source.error(index, fault))?;
    }
    let source = source.apply(&plan.removals)?.apply(&plan.additions)?;
    Ok(Rewritten { text: format!("{mark}{}", source.text()), notes: plan.notes })
}

#[derive(Default)]
struct Plan<'a> {
    /// `None` to uninject.
    options: Option<&'a Inject>,
    /// The documents once old proxies are out, by index.
    removals: BTreeMap<usize, Change>,
    /// The documents once new proxies are in.
    additions: BTreeMap<usize, Change>,
    notes: Vec<Note>,
    pods: usize,
}

/// What becomes of one object.
#[derive(Default)]
struct Rewrite {
    outcomes: Vec<Outcome>,
    bare: Option<Change>,
    injected: Option<Change>,
}

impl Plan<'_> {
    fn document(&mut self, index: usize, root: &Node, text: &str) -> Result<(), Fault> {
        let mut document = root.value();
        let mut bare = Change::default();
        let mut injected = Vec::new();
        let mut removes = false;
        workload::visit(&mut document, &mut |object, value| {
            let node = root.nearest(&object.pointer);
            let verdict = self.object(object, value, node, text).map_err(|flaw| Fault {
                offset: node.nearest(&flaw.pointer).start,
                problem: format!("{}: {}", object.title(value), flaw.problem),
            })?;
            self.notes.extend(verdict.outcomes.into_iter().map(|outcome| Note {
                document: index + 1,
                object: object.title(value),
                outcome,
            }));
            if let Some(change) = verdict.bare {
                bare.adopt_spellings(&object.pointer, &change);
                *value = change.value;
                removes = true;
            }
            injected.extend(verdict.injected.map(|change| (object.pointer.clone(), change)));
            Ok(())
        })?;
        bare.value = document;
        if !injected.is_empty() {
            let mut whole = Change { value: bare.value.clone(), ..Change::default() };
            for (pointer, change) in injected {
                whole.adopt_spellings(&pointer, &change);
                if let Some(old) = whole.value.pointer_mut(&pointer) {
                    *old = change.value;
                }
            }
            self.additions.insert(index, whole);
        }
        if removes {
            self.removals.insert(index, bare);
        }
        Ok(())
    }

    fn object(
        &mut self,
        object: &Object,
        value: &Value,
        node: &Node,
        text: &str,
    ) -> Result<Rewrite, Flaw> {
        let flaw = |problem: String| Flaw { pointer: String::new(), problem };
        if !value.is_object() {
            return Err(flaw("expected a mapping with apiVersion and kind".into()));
        }
        let Some(at) = object.template() else {
            if self.options.is_none() || !workload::seems_to_hold_a_pod(value) {
                return Ok(Rewrite::default());
            }
            return Ok(Rewrite::skipped(format!(
                "it seems to hold a pod template, but inject does not know the kind {:?} of \
                 apiVersion {:?}",
                object.kind, object.api_version
            )));
        };
        let Some(workload) = Workload::new(value, at, object.selects_by_default())? else {
            return Ok(Rewrite::skipped("it has no pod spec".into()));
        };
        self.pods += 1;
        if self.pods > MAX_PODS {
            return Err(flaw(format!("the manifest has more than {MAX_PODS} workloads: split it")));
        }
        let Some(options) = self.options else { return take_out(&workload) };
        let mut verdict = put_in(&workload, options, written(&workload, node, text))?;
        let moved =
            workload.plane().filter(|plane| *plane != options.plane && verdict.injected.is_some());
        verdict.outcomes.extend(moved.map(Outcome::MovedFrom));
        verdict.outcomes.extend(workload.warnings(options).into_iter().map(Outcome::Warning));
        Ok(verdict)
    }
}

impl Rewrite {
    fn skipped(reason: String) -> Self {
        Self { outcomes: vec![Outcome::Skipped(reason)], ..Self::default() }
    }
}

fn put_in(workload: &Workload, options: &Inject, mut written: Written) -> Result<Rewrite, Flaw> {
    let record = workload.record()?;
    let stripped = record.as_ref().map(|record| workload.without_proxy(record));
    let bare = stripped.as_ref().unwrap_or(workload);
    if let Some(mut reason) = bare.obstacle() {
        if record.is_some() {
            reason.push_str("; it keeps the proxy that it has, which uninject removes");
        }
        return Ok(Rewrite::skipped(reason));
    }
    let mut options = options.clone();
    if let Some(record) = &record {
        record.recall_images(&mut options);
        written.nulls.extend(record.empty.clone());
        written.shared.extend(record.shared.clone());
    }
    let injected = bare.with_proxy(&options, &written)?;
    let addition = Change {
        value: injected.value(),
        shared: by_pointer(bare, &written.shared),
        ..Change::default()
    };
    let mut verdict = match record {
        None => Rewrite { outcomes: vec![Outcome::Injected], bare: None, injected: Some(addition) },
        Some(_) if addition.value == workload.value() => {
            Rewrite { outcomes: vec![Outcome::Unchanged], ..Rewrite::default() }
        }
        Some(record) => Rewrite {
            outcomes: vec![Outcome::Updated],
            bare: Some(removal(workload, bare, &record)),
            injected: Some(addition),
        },
    };
    verdict.outcomes.extend(bare.qos_warning(&injected).map(Outcome::Warning));
    verdict.outcomes.extend(injected.coverage_warnings().into_iter().map(Outcome::Warning));
    Ok(verdict)
}

fn take_out(workload: &Workload) -> Result<Rewrite, Flaw> {
    Ok(match workload.record()? {
        Some(record) => {
            let bare = Some(removal(workload, &workload.without_proxy(&record), &record));
            Rewrite { outcomes: vec![Outcome::Uninjected], bare, injected: None }
        }
        None if workload.has_proxy_container() => Rewrite::skipped(
            "it has a container with the proxy's name, but not the annotation that inject writes"
                .into(),
        ),
        None => Rewrite::skipped("it is not injected".into()),
    })
}

fn removal(injected: &Workload, bare: &Workload, record: &Record) -> Change {
    Change {
        value: bare.value(),
        nulls: by_pointer(injected, &record.empty),
        restored: by_pointer(injected, &record.shared),
        shared: Vec::new(),
    }
}

fn by_pointer(workload: &Workload, spellings: &Spellings) -> Vec<(String, String)> {
    let places = workload.places().into_iter();
    places.filter_map(|place| Some((place.pointer, spellings.get(&place.name)?.clone()))).collect()
}

fn written(workload: &Workload, node: &Node, text: &str) -> Written {
    let mut written = Written::default();
    for place in workload.places() {
        if workload.get(&place.pointer).is_some_and(Value::is_null) {
            written.nulls.insert(place.name, node.nearest(&place.pointer).text(text).to_owned());
        } else if place.differs_by_container()
            && let Some(spelling) = node.sharing(&place.pointer, text)
        {
            written.shared.insert(place.name, spelling.to_owned());
        }
    }
    written
}
