//! The ConfigMap that owns an instance's objects, and says whose they are. It is a stored format.

use borough_cluster::objects::{CONFIG_MAP, name_of};
use borough_config::{ClaimName, Namespace, ObjectUid, PlaneName, PlaneRef, TemplateName, keys};
use ring::digest;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const VERSION: u32 = 1;
const KEY: &str = "instance.json";
const HASH_BYTES: usize = 8;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct InstanceRecord {
    version: u32,
    /// Which of the planes in that one namespace looks after the instance.
    pub(super) plane: PlaneName,
    pub(super) template: TemplateName,
    pub(super) claim: ClaimRef,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ClaimRef {
    pub(super) namespace: Namespace,
    /// `None` for the plane's own namespace.
    pub(super) namespace_uid: Option<ObjectUid>,
    pub(super) name: ClaimName,
    /// The UID of the Claim's ConfigMap.
    pub(super) uid: String,
}

/// A record as it was listed.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct StoredRecord {
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) is_being_deleted: bool,
    /// `None` if the record is damaged, or of a later version.
    pub(super) record: Option<InstanceRecord>,
}

pub(super) fn short_hash(text: &str) -> String {
    let digest = digest::digest(&digest::SHA256, text.as_bytes());
    digest.as_ref().iter().take(HASH_BYTES).map(|byte| format!("{byte:02x}")).collect()
}

/// Selects the records of a plane and its siblings.
pub(super) fn selector(plane: &PlaneRef) -> String {
    format!("{}={},{}=instance", keys::PLANE_NAMESPACE, plane.namespace, keys::ROLE)
}

impl InstanceRecord {
    pub(super) fn new(plane: &PlaneRef, template: TemplateName, claim: ClaimRef) -> Self {
        Self { version: VERSION, plane: plane.name.clone(), template, claim }
    }

    /// The instance's name. It comes from the Claim's UID, because a namespace and a name that are
    /// joined are ambiguous, and can be used again.
    pub(super) fn instance(&self) -> String {
        format!("{}-{}", self.template, short_hash(&self.claim.uid))
    }

    /// The name of the record's ConfigMap. It leaves out the plane's name, so that a sibling can
    /// take the record over.
    pub(super) fn name(&self, plane: &PlaneRef) -> String {
        format!("borough.{}.instance.{}", plane.namespace, self.instance())
    }

    pub(super) fn to_config_map(&self, plane: &PlaneRef) -> Value {
        let labels = json!({keys::PLANE_NAMESPACE: plane.namespace, keys::ROLE: "instance", keys::INSTANCE: self.instance()});
        json!({
            "apiVersion": CONFIG_MAP.0,
            "kind": CONFIG_MAP.1,
            "metadata": {"name": self.name(plane), "labels": labels},
            "data": {KEY: json!(self).to_string()},
        })
    }
}

impl StoredRecord {
    pub(super) fn read(plane: &PlaneRef, config_map: &Value) -> Self {
        let metadata = &config_map["metadata"];
        let name = name_of(config_map);
        let record = config_map["data"][KEY]
            .as_str()
            .and_then(|text| serde_json::from_str::<InstanceRecord>(text).ok());
        Self {
            name: name.to_owned(),
            uid: metadata["uid"].as_str().unwrap_or_default().to_owned(),
            is_being_deleted: !metadata["deletionTimestamp"].is_null(),
            record: record.filter(|record| record.version == VERSION && record.name(plane) == name),
        }
    }

    /// The owner references that make an object belong to this record. Deleting the record then
    /// waits until the object is deleted.
    pub(super) fn as_owner(&self) -> Value {
        json!([{"apiVersion": CONFIG_MAP.0, "kind": CONFIG_MAP.1, "name": self.name, "uid": self.uid, "blockOwnerDeletion": true}])
    }

    pub(super) fn owns(&self, object: &Value) -> bool {
        object["metadata"]["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|owner| owner["uid"] == self.uid)
    }
}
