//! Patches the two ConfigMaps that a Project's owners may change: its roster, and their Policies.

use anyhow::{Context, Result, anyhow, bail, ensure};
use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::{
    Namespace, PlaneRef, PolicyName, ProjectName, Role,
    document::{DATA_KEY, Document, MayOffer, OWNERS_POLICIES},
    keys,
};
use kube::{
    Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Map, Value, json};

use crate::live::{CONFIG_MAP, LiveNamespace};

const FIELD_MANAGER: &str = "borough-project";

/// Puts `member` on the Project's roster, or takes it off.
pub async fn set_offered(
    client: &Client,
    plane: &PlaneRef,
    project: &ProjectName,
    member: &Namespace,
    is_offered: bool,
) -> Result<()> {
    let home = LiveNamespace { client, namespace: &plane.namespace };
    let roster = OwnersConfigMap::open(home, &plane.project_object(Role::Roster, project)).await?;
    let is_listed = roster.keys().contains(&member.as_str());
    ensure!(
        is_offered || is_listed,
        "{member} is not on the roster of {project}. What the Project itself lists, an admin of {} takes out",
        plane.namespace
    );
    // The plane decides. This only spares an owner an offer that would do nothing.
    if let Some(limits) = roster.metadata["annotations"][keys::MAY_OFFER]
        .as_str()
        .filter(|_| is_offered && !is_listed)
    {
        let limits: Option<MayOffer> =
            serde_json::from_str(limits).context("the roster's note of mayOffer is damaged")?;
        let taken = roster
            .keys()
            .iter()
            .filter(|key| limits.as_ref().is_some_and(|limits| key.starts_with(&limits.prefix)))
            .count();
        if let Some(why) = MayOffer::refusal(limits.as_ref(), member, taken) {
            bail!("an owner of {project} may not offer {member}: {why}");
        }
    }
    let entry = if is_offered { json!("") } else { Value::Null };
    roster.patch(Map::from_iter([(member.to_string(), entry)])).await
}

/// The patch that adds or replaces these Policies, for [`apply_policies`].
pub fn policy_data(namespace: &Namespace, policies: &[Document]) -> Result<Map<String, Value>> {
    let mut data = Map::new();
    for document in policies {
        let Document::Policy(policy) = document else { continue };
        let config_map = borough_manifest::render_policy(namespace, policy)
            .map_err(|flaw| anyhow!("Policy {}: {flaw}", document.name()))?;
        let [key, file_name] = keys_of(document.name());
        data.insert(key, config_map["data"][DATA_KEY].clone());
        data.insert(file_name, Value::Null);
    }
    Ok(data)
}

pub async fn apply_policies(live: LiveNamespace<'_>, data: Map<String, Value>) -> Result<()> {
    OwnersConfigMap::open(live, OWNERS_POLICIES).await?.patch(data).await
}

pub async fn delete_policy(live: LiveNamespace<'_>, name: &PolicyName) -> Result<()> {
    let keys = keys_of(name.as_str());
    let policies = OwnersConfigMap::open(live, OWNERS_POLICIES).await?;
    ensure!(
        keys.iter().any(|key| policies.keys().contains(&key.as_str())),
        "the owners of {} have no Policy {name}",
        live.namespace
    );
    policies.patch(keys.into_iter().map(|key| (key, Value::Null)).collect()).await
}

/// A ConfigMap that owners may get and patch.
struct OwnersConfigMap {
    api: kube::Api<kube::api::DynamicObject>,
    name: String,
    metadata: Value,
    data: Value,
}

impl OwnersConfigMap {
    async fn open(live: LiveNamespace<'_>, name: &str) -> Result<Self> {
        let namespace = live.namespace;
        let api = live.api(CONFIG_MAP);
        let found = timed(api.get(name)).await.map_err(|error| {
            if has_code(&error, 403) || has_code(&error, 404) {
                anyhow!(
                    "you are no owner of a Project that has the ConfigMap {namespace}/{name}: {}",
                    describe(&error)
                )
            } else {
                anyhow!("cannot read the ConfigMap {namespace}/{name}: {}", describe(&error))
            }
        })?;
        ensure!(
            found.labels().contains_key(keys::DOCUMENT),
            "the ConfigMap {namespace}/{name} lacks the label {}, so no plane reads it",
            keys::DOCUMENT
        );
        Ok(Self {
            api,
            name: name.to_owned(),
            metadata: json!(found.metadata),
            data: found.data["data"].clone(),
        })
    }

    fn keys(&self) -> Vec<&str> {
        self.data.as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect()
    }

    async fn patch(&self, data: Map<String, Value>) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"uid": self.metadata["uid"]}, "data": data}));
        let patched =
            timed(self.api.patch(&self.name, &PatchParams::apply(FIELD_MANAGER), &patch)).await;
        patched.map(drop).map_err(|error| {
            anyhow!("cannot change the ConfigMap {}: {}", self.name, describe(&error))
        })
    }
}

/// A Policy may be stored under its name, or under the name of its file.
fn keys_of(policy: &str) -> [String; 2] {
    [policy.to_owned(), format!("{policy}.yaml")]
}
