//! Where credentials for a registry come from: a pod's pull Secrets, and the user's Docker config.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    fmt,
    rc::Rc,
    thread,
    time::Duration,
};

use borough_api::text::printable;
use borough_cluster::kubernetes::describe;
use borough_config::Namespace;
use borough_manifest::ImageUse;
use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::{Reference, secrets::RegistryAuth};
use serde_json::{Value, json};
use tokio::{
    sync::{OnceCell, oneshot},
    time::timeout,
};

use super::pull_secret;
use crate::live::{Kind, LiveNamespace, SECRET, items, kind_of, name_of};

const SERVICE_ACCOUNT: Kind = ("v1", "ServiceAccount");
/// These limits leave time to try the next source, or to say which one was slow.
const CLUSTER_TIME_LIMIT: Duration = Duration::from_secs(2);
const HELPER_TIME_LIMIT: Duration = Duration::from_secs(5);
/// What `docker login` files Docker Hub's credentials under.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// The user with which Azure's registries take an identity token as a password.
const IDENTITY_TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

/// The credentials that a source has for an image, or why it cannot be used.
type Found = Result<Vec<RegistryAuth>, String>;

#[derive(PartialEq)]
pub(super) enum Source {
    Secret { namespace: Namespace, name: String },
    Docker,
}

pub(super) struct Keychain<'a> {
    manifest: &'a [Value],
    live: LiveNamespace<'a>,
    /// By registry. A helper may prompt its user, so it runs once for all images.
    from_docker: RefCell<HashMap<String, Rc<OnceCell<Found>>>>,
}

impl<'a> Keychain<'a> {
    pub(super) fn new(manifest: &'a [Value], live: LiveNamespace<'a>) -> Self {
        Self { manifest, live, from_docker: RefCell::default() }
    }

    /// In the order to try them. What cannot be looked up is added to `troubles`.
    pub(super) async fn sources(
        &self,
        uses: &BTreeSet<&ImageUse>,
        troubles: &mut Vec<String>,
    ) -> Vec<Source> {
        let mut sources = Vec::new();
        for ImageUse { namespace, service_account, pull_secrets, .. } in uses {
            let named = namespace.as_deref().and_then(|name| name.parse().ok());
            let namespace = named.unwrap_or_else(|| self.live.namespace.clone());
            let account = self.object(SERVICE_ACCOUNT, &namespace, service_account).await;
            let account = account.unwrap_or_else(|cause| {
                let name = printable(service_account);
                troubles
                    .push(format!("the ServiceAccount {namespace}/{name} cannot be used: {cause}"));
                Value::Null
            });
            let of_account = items(&account["imagePullSecrets"])
                .iter()
                .filter_map(|secret| secret["name"].as_str());
            for name in pull_secrets.iter().map(String::as_str).chain(of_account) {
                let source = Source::Secret { namespace: namespace.clone(), name: name.to_owned() };
                if !sources.contains(&source) {
                    sources.push(source);
                }
            }
        }
        sources.push(Source::Docker);
        sources
    }

    pub(super) async fn credentials(&self, source: &Source, image: &Reference) -> Found {
        match source {
            Source::Secret { namespace, name } => {
                let secret = self.object(SECRET, namespace, name).await?;
                pull_secret::credentials(&secret, image)
                    .ok_or_else(|| "it holds no Docker config".to_owned())
            }
            Source::Docker => {
                let registry = image.registry();
                let cell =
                    self.from_docker.borrow_mut().entry(registry.into()).or_default().clone();
                cell.get_or_init(|| ask_docker(registry)).await.clone()
            }
        }
    }

    /// The object as the manifest has it, since that is about to be applied, or else from the cluster.
    async fn object(
        &self,
        kind: Kind<'_>,
        namespace: &Namespace,
        name: &str,
    ) -> Result<Value, String> {
        let in_manifest = self.manifest.iter().find(|object| {
            let home = object["metadata"]["namespace"].as_str().filter(|home| !home.is_empty());
            kind_of(object) == kind
                && name_of(object) == name
                && home.unwrap_or(self.live.namespace.as_str()) == namespace.as_str()
        });
        if let Some(object) = in_manifest {
            return Ok(object.clone());
        }
        // The name becomes part of a URL.
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        {
            return Err("that is not a valid name".into());
        }
        let api = LiveNamespace { namespace, ..self.live }.api(kind);
        match timeout(CLUSTER_TIME_LIMIT, api.get(name)).await {
            Ok(answer) => answer.map(|object| json!(object)).map_err(|error| describe(&error)),
            Err(_) => Err("the API server did not answer in time".into()),
        }
    }
}

async fn ask_docker(registry: &str) -> Found {
    let key = if registry == "docker.io" { DOCKER_HUB_KEY } else { registry }.to_owned();
    let (sender, answer) = oneshot::channel();
    // The runtime would wait at exit for a blocking task of its own, and a helper may hang.
    thread::spawn(move || sender.send(docker_credential::get_credential(&key)));
    let Ok(Ok(answer)) = timeout(HELPER_TIME_LIMIT, answer).await else {
        return Err("its credential helper did not answer in time".into());
    };
    match answer {
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(vec![RegistryAuth::Basic(user, password)])
        }
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(vec![RegistryAuth::Basic(IDENTITY_TOKEN_USER.into(), token)])
        }
        Err(CredentialRetrievalError::NoCredentialConfigured) => {
            Err("it has no login for this registry".into())
        }
        Err(
            CredentialRetrievalError::ConfigNotFound | CredentialRetrievalError::ConfigReadError,
        ) => Err("it is missing or malformed".into()),
        // This error's own text quotes what the helper printed.
        Err(CredentialRetrievalError::HelperFailure { helper, .. }) => {
            Err(format!("{} failed, or has no login for this registry", printable(&helper)))
        }
        Err(other) => Err(other.to_string().to_lowercase()),
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Secret { namespace, name } => {
                write!(f, "the Secret {namespace}/{}", printable(name))
            }
            Self::Docker => f.write_str("your Docker config"),
        }
    }
}
