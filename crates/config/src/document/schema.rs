//! The JSON Schema of each kind, which also says what fields a document may have.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{
    Bundle, Claim, Egress, Fault, Federation, Flaw, GrpcRoute, HttpRoute, Kind, Member, Policy,
    Project, Rollout, Template, Tracing, route,
};
use crate::spelling;

impl Kind {
    pub fn schema(self) -> Value {
        let body = match self {
            Self::Member => generate::<Member>(),
            Self::Federation => generate::<Federation>(),
            Self::Policy => generate::<Policy>(),
            Self::Egress => generate::<Egress>(),
            Self::Project => generate::<Project>(),
            Self::Template => generate::<Template>(),
            Self::Claim => generate::<Claim>(),
            Self::HttpRoute => generate::<HttpRoute>(),
            Self::GrpcRoute => generate::<GrpcRoute>(),
            Self::Fault => generate::<Fault>(),
            Self::Rollout => generate::<Rollout>(),
            Self::Tracing => generate::<Tracing>(),
            Self::Bundle => generate::<Bundle>(),
        };
        let [metadata, spec] = ["metadata", "spec"].map(|field| &body["properties"][field]);
        let mut required = vec!["apiVersion", "kind", "metadata"];
        required.extend(spec.get("required").and(Some("spec")));
        let mut schema = json!({
            "$schema": body["$schema"],
            "title": self.as_str(),
            "description": spec["description"],
            "type": "object",
            "properties": {
                "apiVersion": {"const": self.api_version()},
                "kind": {"const": self.as_str()},
                "metadata": metadata,
                "spec": spec,
            },
            "required": required,
            "additionalProperties": false,
        });
        if self.is_route() {
            route::adjust_schema(self, &mut schema);
        }
        schema
    }
}

/// Draft 7 is the one that editors and kubeconform read.
fn generate<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

pub(super) fn refuse_unknown_fields(value: &Value, schema: &Value) -> Result<(), Flaw> {
    let under = |step: String| {
        move |mut flaw: Flaw| {
            flaw.path.insert(0, step);
            flaw
        }
    };
    if let (Some(fields), Some(known)) = (value.as_object(), schema["properties"].as_object()) {
        for (key, field) in fields {
            match known.get(key) {
                Some(schema) => refuse_unknown_fields(field, schema).map_err(under(key.clone()))?,
                None if schema["additionalProperties"] == false => {
                    return Err(Flaw::new(
                        &[key],
                        unknown("field", key, known.keys().map(String::as_str)),
                    ));
                }
                None => {}
            }
        }
    }
    let of_any_key =
        schema["patternProperties"].as_object().and_then(|patterns| patterns.values().next());
    if let (Some(fields), Some(schema)) = (value.as_object(), of_any_key) {
        for (key, field) in fields {
            refuse_unknown_fields(field, schema).map_err(under(key.clone()))?;
        }
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        refuse_unknown_fields(item, &schema["items"]).map_err(under(index.to_string()))?;
    }
    Ok(())
}

pub(super) fn unknown<'a>(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> String {
    let known: Vec<_> = known.into_iter().collect();
    match spelling::nearest(name, known.iter().copied()) {
        Some(nearest) => format!("unknown {what}; did you mean {nearest}?"),
        None => format!("unknown {what}; use one of {}", known.join(", ")),
    }
}
