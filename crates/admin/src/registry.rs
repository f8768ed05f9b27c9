//! Reads what images run from their registries, for containers that have no command.

mod credentials;
mod failure;
mod pull;
mod pull_secret;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, bail};
use borough_api::text::printable;
use borough_manifest::{Image, ImageConfig, ImageConfigs, ImageUse};
use futures::{StreamExt, stream};
use oci_client::{Reference, secrets::RegistryAuth};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use self::{credentials::Keychain, failure::Failure};
use crate::{errors::shorten, live::LiveNamespace};

/// The time limit for all images together.
const TIME_LIMIT: Duration = Duration::from_secs(8);
const CONCURRENT_IMAGES: usize = 32;

/// Reads each image once, or fails with all that could not be read. A pod's credentials may be
/// among the objects of its `manifest`, or else in the cluster.
pub async fn read(
    uses: &[ImageUse],
    manifest: &[Value],
    live: LiveNamespace<'_>,
) -> Result<ImageConfigs> {
    install_tls_provider();
    let mut by_image = BTreeMap::<&Image, BTreeSet<&ImageUse>>::new();
    for image_use in uses {
        by_image.entry(&image_use.image).or_default().insert(image_use);
    }
    let keychain = Keychain::new(manifest, live);
    let deadline = Instant::now() + TIME_LIMIT;
    let lookups = stream::iter(&by_image).map(async |(&image, uses)| {
        let result = timeout_at(deadline, read_one(image, uses, &keychain)).await;
        (image, result.unwrap_or(Err(Failure::Silent)))
    });
    let results: BTreeMap<_, _> = lookups.buffer_unordered(CONCURRENT_IMAGES).collect().await;

    let mut configs = ImageConfigs::new();
    let mut errors = Vec::new();
    for (image, result) in results {
        match result {
            Ok(config) => {
                configs.insert(image.clone(), config);
            }
            Err(failure) => errors.push(format!(
                "cannot read the entrypoint of the image {}: {failure}",
                printable(&image.name)
            )),
        }
    }
    if !errors.is_empty() {
        shorten(&mut errors);
        bail!(
            "{}\nWrite the container's `command`, or log in with `docker login` or give the pod a \
             pull Secret. `--offline` and `inject --takeover preload` ask no registry, and do not \
             cover an entrypoint that is linked statically.",
            errors.join("\n")
        );
    }
    Ok(configs)
}

/// The HTTP client uses the process's default provider, so one must be installed.
#[expect(deprecated, reason = "ring is the one backend, though it has no post-quantum group")]
fn install_tls_provider() {
    // Fails only when one is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Starts with no credentials, so that a public image has no Secret read and no helper run.
async fn read_one(
    image: &Image,
    uses: &BTreeSet<&ImageUse>,
    keychain: &Keychain<'_>,
) -> Result<ImageConfig, Failure> {
    let reference: Reference = image.name.parse().map_err(|_| Failure::Name)?;
    let mut attempts = Attempts {
        reference: &reference,
        architecture: image.architecture.as_deref(),
        refusals: Vec::new(),
    };
    if let Some(config) = attempts.with("with no credentials", &RegistryAuth::Anonymous).await? {
        return Ok(config);
    }
    for source in keychain.sources(uses, &mut attempts.refusals).await {
        let credentials = keychain.credentials(&source, &reference).await.unwrap_or_else(|cause| {
            attempts.refusals.push(format!("{source} cannot be used: {cause}"));
            Vec::new()
        });
        for credential in credentials {
            if let Some(config) = attempts.with(&format!("with {source}"), &credential).await? {
                return Ok(config);
            }
        }
    }
    Err(Failure::AllRefused(attempts.refusals))
}

/// The tries at one image.
struct Attempts<'a> {
    reference: &'a Reference,
    architecture: Option<&'a str>,
    /// Why each try has failed, for people.
    refusals: Vec<String>,
}

impl Attempts<'_> {
    /// `None` if other credentials might do better.
    async fn with(
        &mut self,
        how: &str,
        credential: &RegistryAuth,
    ) -> Result<Option<ImageConfig>, Failure> {
        match pull::config(self.reference, self.architecture, credential).await {
            Err(Failure::Refused(answer)) => {
                self.refusals.push(format!("{how}, {answer}"));
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}
