//! Which containers of a manifest take their command from their image.

use serde_json::Value;

use crate::{CommandSource, ImageUse, Inject, workload};

/// The images whose configs [`inject`](crate::inject) would use for these objects. One that it
/// would skip or refuse needs none.
pub fn images_to_inject(objects: &[Value], options: &Inject) -> Vec<ImageUse> {
    let workloads = objects.iter().filter_map(|object| workload::open(object).ok().flatten());
    workloads.flat_map(|workload| workload.images_to_read(options).unwrap_or_default()).collect()
}

/// The containers of an injected workload or pod that run a command which was read from an image.
pub fn command_sources(object: &Value) -> Vec<CommandSource> {
    let workload = workload::open(object).ok().flatten();
    workload.map(|workload| workload.command_sources()).unwrap_or_default()
}

/// One for each container of an injected workload that could not get the launcher.
pub fn coverage_warnings(object: &Value) -> Vec<String> {
    let workload = workload::open(object).ok().flatten();
    workload.map(|workload| workload.coverage_warnings()).unwrap_or_default()
}
