//! What applying a manifest would do, worked out from reads alone.
//!
//! [`read`] finds the objects of a file, and [`pair`] says where each lives in the cluster. The
//! caller reads them there, and [`preview`] merges as the API server or kubectl would.

mod client_side;
mod defaults;
mod diff;
mod effect;
mod effects;
mod fields;
mod hide;
mod immutable;
mod markdown;
mod owners;
mod predict;
mod quantity;
mod read;
mod report;
mod rules;
mod schema;
mod server_side;
mod service;
mod stored;
mod validate;
mod wanted;

use std::collections::BTreeMap;

use serde_json::Value;

pub use self::{
    effect::{Direction, Effect, Topic},
    fields::{Edit, FieldChange},
    markdown::MAX_MARKDOWN_BYTES,
    read::{Destination, MAX_OBJECT_BYTES, read},
    report::{Action, Basis, Failure, NOT_CHECKED, Prediction, Reason, Report, Verdict, visible},
    schema::Api,
    wanted::{MAX_OBJECTS, ObjectId, PairError, Wanted, pair},
};

/// The manager of `kubectl apply --server-side`.
pub const DEFAULT_MANAGER: &str = "kubectl";

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// How the deployer applies.
#[derive(Debug, Clone)]
pub struct Options {
    pub field_manager: String,
    /// `None` stands for the way in which each object was last applied.
    pub method: Option<Method>,
    pub force_conflicts: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    ServerSide,
    ClientSide,
}

/// What a read of one object gave.
#[derive(Debug, Clone, PartialEq)]
pub enum Live {
    Found(Value),
    Absent,
    /// Nor is its namespace there.
    NoNamespace,
    /// The caller may not read the object, which may or may not exist.
    Forbidden,
}

/// What was read beside the objects themselves.
#[derive(Debug, Default)]
pub struct Cluster {
    /// By API version. One that the server does not have is left out.
    pub apis: BTreeMap<String, Api>,
    /// The ConfigMaps that carry documents or a plane's roots, by namespace. One whose ConfigMaps
    /// the caller may not list is left out.
    pub config_maps: BTreeMap<String, Vec<Value>>,
}

impl Default for Options {
    fn default() -> Self {
        Self { field_manager: DEFAULT_MANAGER.to_owned(), method: None, force_conflicts: false }
    }
}

pub fn preview(objects: &[(Wanted, Live)], cluster: &Cluster, options: &Options) -> Report {
    let mut steps: Vec<_> = objects
        .iter()
        .filter_map(|(wanted, live)| predict::step(wanted, live, objects, cluster, options))
        .collect();
    effects::reject_documents(&mut steps, cluster);
    Report {
        effects: effects::of(&steps, cluster),
        objects: steps.into_iter().map(predict::Step::publish).collect(),
        errors: Vec::new(),
    }
}

/// The items of a list. Anything else has none.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The fields of a mapping. Anything else has none.
fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn remove(mapping: &mut Value, key: &str) -> Option<Value> {
    mapping.as_object_mut()?.shift_remove(key)
}
