//! Brings one instance's objects to what its Template and its Claim say.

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
    Hitch, HitchKind,
    readiness::{self, Readiness},
    record::{Record, Stored, short_hash},
};

const FIELD_MANAGER: &str = "borough-template";

/// Works in the provider, as the Template's account.
pub(super) struct Maker<'a> {
    pub(super) plane: &'a PlaneRef,
    pub(super) objects: &'a dyn Objects,
    /// Shows a replica that does not write what is in the writer's way.
    pub(super) is_dry_run: bool,
}

impl Maker<'_> {
    /// Makes the record, or takes it over from a sibling plane.
    pub(super) async fn record(
        &self,
        wanted: &Record,
        stored: Option<&Stored>,
    ) -> Result<Stored, Hitch> {
        let mut config_map = wanted.to_config_map(self.plane);
        let method = match stored {
            None => Method::Create,
            Some(stored) if stored.is_being_deleted => {
                return Err(HitchKind::Making
                    .because("its provider is deleting the instance, which is then made anew"));
            }
            Some(stored) if stored.record.as_ref() == Some(wanted) => return Ok(stored.clone()),
            Some(Stored { uid, record: Some(record), .. })
                if record.claim.uid == wanted.claim.uid =>
            {
                config_map["metadata"]["uid"] = json!(uid);
                Method::Apply
            }
            Some(_) => {
                return Err(HitchKind::Blocked
                    .because("the provider has a record of its name that is not this Claim's"));
            }
        };
        Ok(Stored::read(self.plane, &self.write(&config_map, method).await?))
    }

    /// Returns what it waits for, if all objects are as they should be and one is not ready.
    pub(super) async fn objects(
        &self,
        template: &TemplateSpec,
        filling: &Filling,
        record: &Stored,
    ) -> Result<Option<Hitch>, Hitch> {
        self.generate(template, filling, record).await?;
        let mut awaited = None;
        for object in &template.objects {
            let object = self
                .keep(
                    filling.fill(object).map_err(|it| HitchKind::Refused.because(it))?,
                    filling,
                    record,
                )
                .await?;
            awaited = awaited.or(match readiness::of(&object) {
                Readiness::Ready => None,
                Readiness::NotYet => {
                    Some(HitchKind::Making.because(format!("{} is not ready", title_of(&object))))
                }
                Readiness::Failed => {
                    Some(HitchKind::Blocked.because(format!("{} has failed", title_of(&object))))
                }
            });
        }
        Ok(awaited)
    }

    /// A key that has a value keeps it.
    async fn generate(
        &self,
        template: &TemplateSpec,
        filling: &Filling,
        record: &Stored,
    ) -> Result<(), Hitch> {
        if template.generated.is_empty() {
            return Ok(());
        }
        let name = filling
            .fill_text(TemplateSpec::GENERATED_SECRET)
            .map_err(|it| HitchKind::Refused.because(it))?;
        let mut secret =
            json!({"apiVersion": SECRET.0, "kind": SECRET.1, "metadata": {"name": name}});
        let live = self.read_own(&secret, record).await?;
        let mut data = Map::new();
        for key in template
            .generated
            .iter()
            .filter(|key| live.as_ref().is_none_or(|it| it["data"][key.as_str()].is_null()))
        {
            let random: [u8; 24] = rand::generate(&rand::SystemRandom::new())
                .map_err(|_| HitchKind::Blocked.because("the plane has no source of randomness"))?
                .expose();
            data.insert(key.to_string(), json!(BASE64.encode(HEXLOWER.encode(&random).as_bytes())));
        }
        if data.is_empty() {
            return Ok(());
        }
        secret["data"] = Value::Object(data);
        mark(&mut secret, filling, record);
        if let Some(live) = &live {
            secret["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
        }
        self.write(&secret, if live.is_some() { Method::Merge } else { Method::Create })
            .await
            .map(drop)
    }

    /// It is written only when what is wanted has changed, so that it fights no other controller.
    async fn keep(
        &self,
        mut object: Value,
        filling: &Filling,
        record: &Stored,
    ) -> Result<Value, Hitch> {
        // The record's UID keeps those who see the hash from guessing at a Secret's values.
        let revision = short_hash(&format!("{}{object}", record.uid));
        object["metadata"]["annotations"][keys::REVISION] = json!(revision);
        mark(&mut object, filling, record);
        match self.read_own(&object, record).await? {
            None => self.write(&object, Method::Create).await,
            Some(live) if live["metadata"]["annotations"][keys::REVISION] == revision => Ok(live),
            Some(live) => {
                object["metadata"]["uid"] = live["metadata"]["uid"].clone();
                self.write(&object, Method::Apply).await
            }
        }
    }

    async fn read_own(&self, object: &Value, record: &Stored) -> Result<Option<Value>, Hitch> {
        match self
            .objects
            .get(kind_of(object), name_of(object))
            .await
            .map_err(|it| hitch(object, "read", it))?
        {
            Some(live) if !record.owns(&live) => Err(HitchKind::Blocked.because(format!(
                "the provider has a {} already, which is not this instance's",
                title_of(object)
            ))),
            live => Ok(live),
        }
    }

    async fn write(&self, object: &Value, method: Method) -> Result<Value, Hitch> {
        let write = Write { method, manager: FIELD_MANAGER, is_dry_run: self.is_dry_run };
        let stored =
            self.objects.write(object, write).await.map_err(|it| hitch(object, "write", it))?;
        if self.is_dry_run {
            return Err(HitchKind::Making.because(format!("{} is being written", title_of(object))));
        }
        tracing::info!(
            namespace = stored["metadata"]["namespace"].as_str(),
            object = title_of(object),
            "wrote an object of an instance"
        );
        Ok(stored)
    }
}

fn mark(object: &mut Value, filling: &Filling, record: &Stored) {
    object["metadata"]["labels"][keys::INSTANCE] = json!(filling.instance);
    object["metadata"]["ownerReferences"] = record.as_owner();
}

fn hitch(object: &Value, verb: &str, failure: Failure) -> Hitch {
    let title = title_of(object);
    // Another replica was quicker, as the next look will show.
    if failure.code == Some(409) {
        return HitchKind::Making.because(format!("{title} is being written"));
    }
    let hitch = match failure.is_invalid() {
        true => HitchKind::Refused.because(format!(
            "Kubernetes does not accept {title} with these parameters, or not as a change"
        )),
        false => {
            HitchKind::Blocked.because(format!("the plane cannot {verb} {title} in the provider"))
        }
    };
    // What is wrong with a Secret may be one of its values.
    if kind_of(object) == SECRET && !failure.is_forbidden() {
        hitch
    } else {
        hitch.caused_by(failure)
    }
}
