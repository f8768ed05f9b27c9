//! The error of a request to the cluster.

#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct ClusterError {
    action: String,
    cause: String,
}

impl ClusterError {
    pub fn new(action: impl Into<String>, cause: impl ToString) -> Self {
        Self { action: action.into(), cause: cause.to_string() }
    }
}
