//! The claimant's Secret, in which each Claim has keys under a field manager of its own.

use borough_cluster::objects::{Failure, Method, Objects, SECRET, Write};
use borough_config::{
    PlaneRef, Role,
    document::{Filling, Output, TemplateSpec},
    keys,
};
use data_encoding::BASE64;
use serde_json::{Map, Value, json};

use super::record::ClaimRef;
use crate::controller_status::{NotReady, NotReadyKind};

/// The values in base64, by `<claim>.<output>`.
pub(super) type Data = Map<String, Value>;

/// The Secret, as the claimant's agent has just read it.
pub(super) struct Outputs<'a> {
    objects: &'a dyn Objects,
    secret: Value,
}

/// Gathers an instance's outputs from the provider, as the Template's account.
pub(super) async fn collect(
    provider: &dyn Objects,
    template: &TemplateSpec,
    filling: &Filling,
) -> Result<Data, NotReady> {
    let mut data = Data::new();
    let fill = |text| filling.fill_text(text).map_err(|flaw| NotReadyKind::Refused.because(flaw));
    for (name, output) in &template.outputs {
        let value = match output {
            Output { secret: Some(secret), key: Some(key), .. } => {
                let secret = provider.get(SECRET, &fill(secret)?).await;
                let secret = secret.map_err(|failure| {
                    NotReadyKind::Blocked
                        .because(format!("the plane cannot read the output {name}"))
                        .caused_by(failure)
                })?;
                let value = secret.and_then(|secret| secret["data"].get(key).cloned());
                value.ok_or_else(|| {
                    NotReadyKind::Making.because(format!("the output {name} is not there yet"))
                })?
            }
            Output { value, .. } => {
                json!(BASE64.encode(fill(value.as_deref().unwrap_or_default())?.as_bytes()))
            }
        };
        data.insert(format!("{}.{name}", filling.claim_name), value);
    }
    Ok(data)
}

impl<'a> Outputs<'a> {
    /// `None` unless the claimant has enrolled with `--claims`.
    pub(super) async fn open(
        plane: &PlaneRef,
        objects: &'a dyn Objects,
    ) -> Result<Option<Self>, Failure> {
        let secret = match objects.get(SECRET, &plane.outputs_secret()).await {
            Err(failure) if failure.is_forbidden() => None,
            found => found?,
        };
        let is_ours =
            |secret: &Value| secret["metadata"]["labels"][keys::ROLE] == Role::Outputs.as_str();
        Ok(secret.filter(is_ours).map(|secret| Self { objects, secret }))
    }

    /// Replaces the Claim's keys in the Secret with `data`. Returns true if they were so already.
    pub(super) async fn put(
        &self,
        claim: &ClaimRef,
        data: &Data,
        is_dry_run: bool,
    ) -> Result<bool, Failure> {
        let manager = format!("borough-claim.{}.{}", claim.name, claim.uid);
        let metadata = &self.secret["metadata"];
        let own = metadata["managedFields"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|entry| entry["manager"] == manager);
        let own = own
            .and_then(|entry| entry["fieldsV1"]["f:data"].as_object())
            .into_iter()
            .flat_map(Map::keys);
        let own = Vec::from_iter(own.filter_map(|field| field.strip_prefix("f:")));
        let is_there = |(key, value): (&String, &Value)| {
            own.contains(&key.as_str()) && self.secret["data"][key] == *value
        };
        if own.len() == data.len() && data.iter().all(is_there) {
            return Ok(true);
        }
        let mut secret = json!({"apiVersion": SECRET.0, "kind": SECRET.1, "metadata": {"name": metadata["name"], "uid": metadata["uid"]}});
        if !data.is_empty() {
            secret["data"] = json!(data);
        }
        self.objects
            .write(&secret, Write { method: Method::Apply, manager: &manager, is_dry_run })
            .await?;
        Ok(false)
    }
}
