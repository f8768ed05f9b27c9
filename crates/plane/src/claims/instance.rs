//! Reconciles one instance's objects with its Template and its Claim.

use borough_cluster::objects::{
    Failure, Method, Objects, SECRET, Write, kind_of, name_of, title_of,
};
use borough_config::{
    PlaneRef,
    document::{Filling, TemplateSpec},
    keys,
};
use data_encoding::{BASE64, HEXLOWER};
use ring::rand;
use serde_json::{Map, Value, json};

use super::{
    readiness::{self, Readiness},
    record::{InstanceRecord, StoredRecord, short_hash},
};
use crate::controller_status::{NotReady, NotReadyKind};

const FIELD_MANAGER: &str = "borough-template";

/// Writes an instance's objects in the provider, as the Template's account.
pub(super) struct InstanceWriter<'a> {
    pub(super) plane: &'a PlaneRef,
    pub(super) objects: &'a dyn Objects,
    /// A replica that is not the writer sends dry runs, so that it reports the same errors as the
    /// writer.
    pub(super) is_dry_run: bool,
}

impl InstanceWriter<'_> {
    /// Makes the record, or takes it over from a sibling plane.
    pub(super) async fn record(
        &self,
        desired: &InstanceRecord,
        stored: Option<&StoredRecord>,
    ) -> Result<StoredRecord, NotReady> {
        let mut config_map = desired.to_config_map(self.plane);
        let method = match stored {
            None => Method::Create,
            Some(stored) if stored.is_being_deleted => {
                return Err(NotReadyKind::Making
                    .because("its provider is deleting the instance, which is then made anew"));
            }
            Some(stored) if stored.record.as_ref() == Some(desired) => return Ok(stored.clone()),
            Some(StoredRecord { uid, record: Some(record), .. })
                if record.claim.uid == desired.claim.uid =>
            {
                config_map["metadata"]["uid"] = json!(uid);
                Method::Apply
            }
            Some(_) => {
                return Err(NotReadyKind::Blocked
                    .because("the provider has a record of its name that is not this Claim's"));
            }
        };
        Ok(StoredRecord::read(self.plane, &self.write(&config_map, method).await?))
    }

    /// Reconciles every object. Returns the first one that is not ready yet, if any.
    pub(super) async fn objects(
        &self,
        template: &TemplateSpec,
        filling: &Filling,
        record: &StoredRecord,
    ) -> Result<Option<NotReady>, NotReady> {
        self.generate(template, filling, record).await?;
        let mut awaited = None;
        for object in &template.objects {
            let object = self
                .apply(
                    filling.fill(object).map_err(|flaw| NotReadyKind::Refused.because(flaw))?,
                    filling,
                    record,
                )
                .await?;
            awaited = awaited.or(match readiness::of(&object) {
                Readiness::Ready => None,
                Readiness::NotYet => Some(
                    NotReadyKind::Making.because(format!("{} is not ready", title_of(&object))),
                ),
                Readiness::Failed => {
                    Some(NotReadyKind::Blocked.because(format!("{} has failed", title_of(&object))))
                }
            });
        }
        Ok(awaited)
    }

    /// Fills in the generated Secret. A key that already has a value keeps it.
    async fn generate(
        &self,
        template: &TemplateSpec,
        filling: &Filling,
        record: &StoredRecord,
    ) -> Result<(), NotReady> {
        if template.generated.is_empty() {
            return Ok(());
        }
        let name = filling
            .fill_text(TemplateSpec::GENERATED_SECRET)
            .map_err(|flaw| NotReadyKind::Refused.because(flaw))?;
        let mut secret =
            json!({"apiVersion": SECRET.0, "kind": SECRET.1, "metadata": {"name": name}});
        let live = self.read_own(&secret, record).await?;
        let mut data = Map::new();
        for key in template
            .generated
            .iter()
            .filter(|key| live.as_ref().is_none_or(|live| live["data"][key.as_str()].is_null()))
        {
            let random: [u8; 24] = rand::generate(&rand::SystemRandom::new())
                .map_err(|_| {
                    NotReadyKind::Blocked.because("the plane has no source of randomness")
                })?
                .expose();
            data.insert(key.to_string(), json!(BASE64.encode(HEXLOWER.encode(&random).as_bytes())));
        }
        if data.is_empty() {
            return Ok(());
        }
        secret["data"] = Value::Object(data);
        set_owner(&mut secret, filling, record);
        if let Some(live) = &live {
            secret["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        }
        self.write(&secret, if live.is_some() { Method::Merge } else { Method::Create })
            .await
            .map(drop)
    }

    /// Creates or updates one object. It is written only when its desired form has changed, so that
    /// the plane does not fight another controller over it.
    async fn apply(
        &self,
        mut object: Value,
        filling: &Filling,
        record: &StoredRecord,
    ) -> Result<Value, NotReady> {
        // The record's UID salts the hash, so that those who see it cannot test guesses at a
        // Secret's values.
        let revision = short_hash(&format!("{}{object}", record.uid));
        object["metadata"]["annotations"][keys::REVISION] = json!(revision);
        set_owner(&mut object, filling, record);
        match self.read_own(&object, record).await? {
            None => self.write(&object, Method::Create).await,
            Some(live) if live["metadata"]["annotations"][keys::REVISION] == revision => Ok(live),
            Some(live) => {
                object["metadata"]["uid"] = live["metadata"]["uid"].clone();
                self.write(&object, Method::Apply).await
            }
        }
    }

    async fn read_own(
        &self,
        object: &Value,
        record: &StoredRecord,
    ) -> Result<Option<Value>, NotReady> {
        match self
            .objects
            .get(kind_of(object), name_of(object))
            .await
            .map_err(|failure| not_ready(object, "read", failure))?
        {
            Some(live) if !record.owns(&live) => Err(NotReadyKind::Blocked.because(format!(
                "the provider has a {} already, which is not this instance's",
                title_of(object)
            ))),
            live => Ok(live),
        }
    }

    async fn write(&self, object: &Value, method: Method) -> Result<Value, NotReady> {
        let write = Write { method, manager: FIELD_MANAGER, is_dry_run: self.is_dry_run };
        let stored = self
            .objects
            .write(object, write)
            .await
            .map_err(|failure| not_ready(object, "write", failure))?;
        if self.is_dry_run {
            return Err(
                NotReadyKind::Making.because(format!("{} is being written", title_of(object)))
            );
        }
        tracing::info!(
            namespace = stored["metadata"]["namespace"].as_str(),
            object = title_of(object),
            "wrote an object of an instance"
        );
        Ok(stored)
    }
}

fn set_owner(object: &mut Value, filling: &Filling, record: &StoredRecord) {
    object["metadata"]["labels"][keys::INSTANCE] = json!(filling.instance);
    object["metadata"]["ownerReferences"] = record.as_owner();
}

fn not_ready(object: &Value, verb: &str, failure: Failure) -> NotReady {
    let title = title_of(object);
    // Another replica wrote first. The next round will see its object.
    if failure.code == Some(409) {
        return NotReadyKind::Making.because(format!("{title} is being written"));
    }
    let not_ready = if failure.is_invalid() {
        NotReadyKind::Refused.because(format!(
            "Kubernetes does not accept {title} with these parameters, or not as a change"
        ))
    } else {
        NotReadyKind::Blocked.because(format!("the plane cannot {verb} {title} in the provider"))
    };
    // The API server's error about a Secret may quote one of its values, so it is not passed on.
    if kind_of(object) == SECRET && !failure.is_forbidden() {
        not_ready
    } else {
        not_ready.caused_by(failure)
    }
}
