//! The pull Secrets of the proxy's image. A pod can name only those of its own namespace.

use borough_cluster::kubernetes::timed;
use borough_config::{SecretName, TrustRecord};
use borough_manifest::ImageRef;
use serde_json::Value;

use crate::live::{LiveNamespace, SECRET, kind_of, name_of};

/// The plane's pull Secrets, if `image` is from where the plane's is.
pub fn of_plane(record: &TrustRecord, image: &ImageRef) -> Vec<String> {
    if registry_of(&record.proxy_image) == registry_of(image.as_str()) {
        record.proxy_pull_secrets.clone()
    } else {
        Vec::new()
    }
}

/// The host of an image, or its owner at Docker Hub.
fn registry_of(image: &str) -> Option<&str> {
    Some(image.split_once('/')?.0)
}

/// What to tell the admin of a namespace that lacks the pull Secrets.
pub struct Missing {
    pub detail: String,
    pub remedy: String,
}

/// `None` if one of `names` is in the namespace or in `manifest`, or if the caller may not look.
pub async fn missing(
    live: LiveNamespace<'_>,
    names: &[String],
    image: &str,
    manifest: &[Value],
) -> Option<Missing> {
    // A name becomes part of a URL, and of a command.
    let names = Vec::from_iter(names.iter().filter(|name| name.parse::<SecretName>().is_ok()));
    let first = names.first()?;
    for name in &names {
        let is_it = |object: &Value| kind_of(object) == SECRET && name_of(object) == *name;
        if manifest.iter().any(is_it)
            || timed(live.api(SECRET).get_metadata_opt(name)).await.ok()?.is_some()
        {
            return None;
        }
    }
    let namespace = live.namespace;
    Some(Missing {
        detail: format!(
            "namespace {namespace} lacks the pull Secret {first}, so its pods may be unable to pull the proxy's image {image}"
        ),
        remedy: format!(
            "A pod cannot use another namespace's Secret. Get a login for the image from the plane's admin, and run: kubectl create secret docker-registry -n {namespace} {first} --docker-server HOST --docker-username USER --docker-password PASSWORD"
        ),
    })
}
