//! The answer, and its JSON. It holds no secret.

use serde::Serialize;
use serde_json::{Value, json};

use super::{Direction, Effect, FieldChange, Method, ObjectId, Topic, fields::Path};

/// What no preview can tell.
pub const NOT_CHECKED: &str = "Admission, quota and the deployer's rights were not checked, and the server's validation only in part.";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Report {
    pub objects: Vec<Prediction>,
    pub effects: Vec<Effect>,
    /// Why there is no answer.
    pub errors: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Prediction {
    #[serde(flatten)]
    pub id: ObjectId,
    pub action: Action,
    pub compared_with: Option<Basis>,
    /// `None` if nothing says how it will be applied.
    pub method: Option<Method>,
    pub fields: Vec<FieldChange>,
    pub failures: Vec<Failure>,
    /// What the preview cannot know, each as words that follow "cannot know".
    pub unknowns: Vec<String>,
    #[serde(skip)]
    pub diff: Vec<String>,
    /// The object as it would be stored, less its status and what the server writes in its metadata.
    pub result: Value,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Create,
    Update,
    /// Only the base has it, so it goes if the deployer prunes.
    Delete,
    Unchanged,
    NotCompared,
    Fail,
}

/// What the manifest was compared with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    Live,
    Base,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Failure {
    pub reason: Reason,
    /// Empty for the object as a whole.
    pub path: String,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Conflict,
    Immutable,
    Invalid,
    Stale,
    UnknownKind,
    NoNamespace,
    /// Kubernetes would take it, and the plane would not.
    Rejected,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Unchanged,
    /// Nothing is known to change, but something was not compared.
    Unknown,
    Changed,
    Failed,
    Error,
}

impl Report {
    /// The change may be what mends the base, so that is no error. But it may also delete what is at fault.
    pub fn doubt_base(&mut self, errors: &[String]) {
        let doubts = errors.iter().map(|error| Effect {
            topic: Topic::Base,
            change: Direction::Unknown,
            subject: "base".to_owned(),
            message: format!("whether something goes that cannot be read in the base: {error}"),
        });
        self.effects.splice(..0, doubts);
    }

    pub fn verdict(&self) -> Verdict {
        let verdicts = self.objects.iter().map(|object| match object.action {
            Action::Unchanged if object.unknowns.is_empty() => Verdict::Unchanged,
            Action::Unchanged | Action::NotCompared => Verdict::Unknown,
            Action::Create | Action::Update | Action::Delete => Verdict::Changed,
            Action::Fail => Verdict::Failed,
        });
        let error = (!self.errors.is_empty()).then_some(Verdict::Error);
        let doubt = self
            .effects
            .iter()
            .any(|effect| effect.change == Direction::Unknown)
            .then_some(Verdict::Unknown);
        verdicts.chain(error).chain(doubt).max().unwrap_or(Verdict::Unchanged)
    }

    /// One sentence, with no text of the user's in it.
    pub fn summary(&self) -> String {
        let count = |action, basis: Option<Basis>| {
            let counts = |object: &&Prediction| basis.is_none_or(|_| object.compared_with == basis);
            self.objects.iter().filter(counts).filter(|object| object.action == action).count()
        };
        let counts = [
            (count(Action::Fail, None), "would fail"),
            (count(Action::Create, None), "to create"),
            (count(Action::Update, None), "to change"),
            (count(Action::Delete, None), "to delete"),
            (count(Action::Unchanged, Some(Basis::Live)), "unchanged"),
            (count(Action::Unchanged, Some(Basis::Base)), "the same as in the base"),
            (count(Action::NotCompared, None), "not compared"),
        ];
        let parts = counts.iter().filter(|(count, _)| *count > 0);
        match parts.map(|(count, words)| format!("{count} {words}")).collect::<Vec<_>>() {
            _ if !self.errors.is_empty() => "The preview could not be made.".to_owned(),
            parts if parts.is_empty() => "Nothing to do.".to_owned(),
            parts => parts.join(", ") + ".",
        }
    }

    /// The objects that people need to hear of, with those that fail first.
    pub fn notable(&self) -> impl Iterator<Item = &Prediction> {
        let fails = |object: &&Prediction| object.action == Action::Fail;
        let is_quiet = |object: &&Prediction| {
            (object.action, object.compared_with) == (Action::Unchanged, Some(Basis::Live))
                && object.unknowns.is_empty()
        };
        let others = self.objects.iter().filter(move |object| !fails(object) && !is_quiet(object));
        self.objects.iter().filter(fails).chain(others)
    }

    pub fn to_json(&self) -> Value {
        json!({
            "verdict": self.verdict(),
            "objects": self.objects,
            "effects": self.effects,
            "errors": self.errors,
            "notChecked": ["admission", "quota", "rights"],
        })
    }
}

impl Verdict {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Unchanged => 0,
            Self::Unknown | Self::Changed => 1,
            Self::Failed | Self::Error => 2,
        }
    }
}

impl Prediction {
    /// What happens to it, with no text of the user's in it.
    pub fn headline(&self) -> String {
        let is_base = self.compared_with == Some(Basis::Base);
        let words = match self.action {
            Action::Fail => "would fail",
            Action::NotCompared => "not compared, as you may not read it; --base would compare it",
            Action::Delete => "no longer in the manifest, and deleted if the deployer prunes",
            Action::Create if is_base => "added to the manifest",
            Action::Unchanged if is_base => "the same",
            Action::Create => "new",
            Action::Update => "changed",
            Action::Unchanged => "unchanged",
        };
        let how = match self.method {
            _ if is_base => " (compared with the base, as you may not read the live object)",
            _ if !matches!(self.action, Action::Update | Action::Fail) => "",
            Some(Method::ServerSide) => " (server-side apply)",
            Some(Method::ClientSide) => " (client-side apply)",
            None => "",
        };
        format!("{words}{how}")
    }

    /// What to do about its conflicts, if it has any.
    pub fn advice(&self) -> Option<&'static str> {
        self.failures.iter().any(|failure| failure.reason == Reason::Conflict).then_some(
            "Leave the field out, or say how it is applied: --field-manager, --force-conflicts or --client-side.",
        )
    }
}

impl Failure {
    pub(super) fn new(reason: Reason, at: &Path, message: impl Into<String>) -> Self {
        Self { reason, path: at.to_string(), message: message.into() }
    }

    pub(super) fn immutable(at: &Path) -> Self {
        Self::new(Reason::Immutable, at, "it cannot change: delete the object and make it anew")
    }

    pub fn label(&self) -> &'static str {
        match self.reason {
            Reason::Conflict => "conflict",
            Reason::Immutable => "immutable",
            Reason::Invalid => "invalid",
            Reason::Stale => "stale",
            Reason::UnknownKind => "unknown kind",
            Reason::NoNamespace => "no namespace",
            Reason::Rejected => "the plane would reject it",
        }
    }

    pub fn detail(&self) -> String {
        let separator = if self.path.is_empty() { "" } else { ": " };
        format!("{}{separator}{}", self.path, self.message)
    }
}

/// One line, with an escape for each character that steers a terminal, reorders text or cannot be
/// seen. Stripping them would hide a change that is only in them.
pub fn visible(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        let is_unseen = matches!(c, '\u{061c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}');
        if c.is_control() || is_unseen { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}
