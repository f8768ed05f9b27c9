//! The trait through which a plane keeps copies of its own ConfigMaps.

use borough_config::Role;

use crate::error::ClusterError;

/// Each method takes one of [`Role::COPIED_CONFIG_MAPS`].
#[async_trait::async_trait]
pub trait Copies: Send + Sync {
    /// If the ConfigMap was made anew or replaced, gives it the keys that it lacks and its copy has.
    /// It is an error if the copy holds something and the ConfigMap is missing.
    async fn restore(&self, role: Role) -> Result<(), ClusterError>;

    /// Restores the ConfigMap likewise, and then makes the copy equal to it. Unless `may_write`, it
    /// only looks whether the copy exists, which is an error if it does not.
    async fn update(&self, role: Role, may_write: bool) -> Result<(), ClusterError>;
}
