//! One consequence of a change, as a report states it.

use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Effect {
    pub topic: Topic,
    pub change: Direction,
    /// The workload, namespace, peer, caller or person that it is about.
    pub subject: String,
    /// For people. Of what is gained or lost, a statement that starts or stops being true.
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Topic {
    /// What could not be read of the base.
    Base,
    Pods,
    Members,
    Trust,
    Callers,
    Egress,
    Routes,
    Access,
    Instances,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    Restart,
    Gained,
    Lost,
    /// A caller that was allowed because everyone was is now allowed by name.
    Kept,
    Changed,
    Unknown,
}

impl Effect {
    pub(super) fn new(
        topic: Topic,
        change: Direction,
        subject: impl ToString,
        message: String,
    ) -> Self {
        Self { topic, change, subject: subject.to_string(), message }
    }

    pub fn label(&self) -> &'static str {
        match self.change {
            Direction::Restart => "restart",
            Direction::Gained => "gained",
            Direction::Lost => "lost",
            Direction::Kept => "kept",
            Direction::Changed => "changed",
            Direction::Unknown => "cannot know",
        }
    }
}
