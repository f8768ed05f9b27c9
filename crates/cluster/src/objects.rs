//! Objects of any kind in one namespace, for Projects and Claims.

use serde_json::Value;

/// An API version and a kind.
pub type Kind<'a> = (&'a str, &'a str);

pub const CONFIG_MAP: Kind = ("v1", "ConfigMap");
pub const SECRET: Kind = ("v1", "Secret");

/// The objects of one namespace, as one account may use them.
#[async_trait::async_trait]
pub trait Objects: Send + Sync + 'static {
    /// `None` only if the API server says that this very object does not exist.
    async fn get(&self, kind: Kind<'_>, name: &str) -> Result<Option<Value>, Failure>;

    /// Lists the first `limit` objects that match the label selector.
    async fn list(&self, kind: Kind<'_>, selector: &str, limit: u32)
    -> Result<Vec<Value>, Failure>;

    /// Writes `object` under the kind and name that it has, and returns what was stored.
    async fn write(&self, object: &Value, write: Write<'_>) -> Result<Value, Failure>;

    /// Deletes the object if it has this UID. Kubernetes first deletes all that the object owns.
    async fn delete(&self, kind: Kind<'_>, name: &str, uid: &str) -> Result<(), Failure>;

    /// Call it before acting on a 403. It fails if the API server is still starting, and so refuses what
    /// it will allow later.
    async fn confirm_refusal(&self) -> Result<(), Failure>;

    async fn may(&self, verb: &str, kind: Kind<'_>) -> Result<bool, Failure>;
}

#[derive(Debug, Clone, Copy)]
pub struct Write<'a> {
    pub method: Method,
    pub manager: &'a str,
    pub is_dry_run: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// Fails if the name is taken.
    Create,
    /// A server-side apply, which takes over fields that other managers own.
    Apply,
    Merge,
}

/// A failed request. It has a `code` if the API server answered.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Option<u16>,
    pub message: String,
}

impl Failure {
    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403)
    }

    /// The object itself is at fault, so sending it again will not help.
    pub fn is_invalid(&self) -> bool {
        matches!(self.code, Some(400 | 413 | 422))
    }
}

pub fn kind_of(object: &Value) -> Kind<'_> {
    (object["apiVersion"].as_str().unwrap_or_default(), object["kind"].as_str().unwrap_or_default())
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// `KIND/NAME`.
pub fn title_of(object: &Value) -> String {
    format!("{}/{}", kind_of(object).1, name_of(object))
}
