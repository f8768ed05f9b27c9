//! Which of Borough's annotations count on which object. One that is misspelt or misplaced does nothing,
//! and nothing but `check` would tell its author.

use crate::{keys, spelling};

const PREFIX: &str = "borough.mesh/";

const OF_SERVICE: &[&str] = &[
    keys::CAPTURE,
    keys::EXPORT_TO,
    keys::TIMEOUT,
    keys::RETRIES,
    keys::RETRY_METHODS,
    keys::RETRY_STATUSES,
    keys::RETRY_BUDGET,
    keys::MAX_REQUESTS,
    keys::EJECTION_FAILURES,
    keys::EJECTION_TIME,
    keys::MAX_EJECTION_TIME,
    keys::FALLBACK,
    keys::BACKEND_FOR,
];
const OF_POD: &[&str] = &[
    keys::INJECT,
    keys::INJECTED,
    keys::CAPTURE,
    keys::TAKEOVER,
    keys::PROXY_VARIABLES,
    keys::LOOPBACK_PORTS,
    keys::OPAQUE_PORTS,
    keys::PROXY_PROTOCOL_PORTS,
    keys::WORKLOAD_API,
    keys::WORKLOAD_API_PEERS,
    keys::ACCESS_LOG,
    keys::DRAIN_SECONDS,
    keys::PROXY_CPU_REQUEST,
    keys::PROXY_CPU_LIMIT,
    keys::PROXY_MEMORY_REQUEST,
    keys::PROXY_MEMORY_LIMIT,
    keys::PROXY_WORKERS,
];
/// The plane writes these itself, on objects of any kind.
const OF_PLANE: &[&str] = &[keys::AUTO_INJECTED, keys::REVISION];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Service,
    /// A pod, or a workload's template for its pods.
    Pod,
    /// A workload's own metadata.
    Workload,
}

/// Says what is wrong with an annotation of this name. `None` if it counts, or is not Borough's.
pub fn flaw(key: &str, place: Place) -> Option<String> {
    let name = key.strip_prefix(PREFIX)?;
    let counted = match place {
        Place::Service => OF_SERVICE,
        Place::Pod => OF_POD,
        Place::Workload => &[],
    };
    if counted.contains(&key) || OF_PLANE.contains(&key) {
        return None;
    }
    let problem = if OF_POD.contains(&key) {
        "belongs on a pod's template".to_owned()
    } else if OF_SERVICE.contains(&key) {
        "belongs on a Service".to_owned()
    } else {
        let known = counted.iter().chain(OF_POD).chain(OF_SERVICE);
        match spelling::nearest(name, known.map(|key| &key[PREFIX.len()..])) {
            Some(nearest) => format!("is unknown; did you mean {PREFIX}{nearest}?"),
            None => "is unknown".to_owned(),
        }
    };
    Some(format!("its annotation {key} {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_or_misplaced_annotation_is_named_with_its_remedy() {
        for (key, place, remedy) in [
            ("borough.mesh/timout", Place::Service, "did you mean borough.mesh/timeout?"),
            ("borough.mesh/zzz", Place::Pod, "is unknown"),
            (keys::TIMEOUT, Place::Pod, "belongs on a Service"),
            (keys::INJECT, Place::Workload, "belongs on a pod's template"),
        ] {
            assert!(flaw(key, place).unwrap().ends_with(remedy), "{key}");
        }
    }

    #[test]
    fn one_that_counts_or_is_not_boroughs_passes() {
        for key in [keys::CAPTURE, keys::REVISION, "example.com/timout"] {
            assert_eq!([Place::Service, Place::Pod].map(|place| flaw(key, place)), [None, None]);
        }
    }
}
