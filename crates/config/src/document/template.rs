//! What a provider offers, and a claim on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    Flaw, Parameter, parameters,
    placeholders::{self, Part},
};
use crate::{
    FieldName, InvalidName, Namespace, TemplateName, keys,
    names::{LABEL, is_subdomain, written_as_text},
};

/// The most objects, parameters, outputs and generated secrets of a Template, each.
const MAX_LISTED: usize = 32;
/// The most claimants of a Template, and the most instances of each claimant.
const MAX_CLAIMANTS: usize = 100;
/// The size limit of a Template as JSON, in which YAML's aliases are written out.
const MAX_TEMPLATE_BYTES: usize = 64 << 10;
const MAX_CLAIM_BYTES: usize = 16 << 10;
const METADATA_FIELDS: [&str; 3] = ["name", "labels", "annotations"];

/// Objects of the provider's namespace, of which each Claim gets a set of its own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct TemplateSpec {
    pub claimants: Claimants,
    /// What a Claim may choose. An object uses one as `${params.NAME}`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<FieldName, Parameter>,
    /// Keys of the Secret `${instance}-generated`, each filled once with a random value.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(length(max = MAX_LISTED))]
    pub generated: BTreeSet<FieldName>,
    /// Kubernetes objects, each with `${instance}` in its name.
    #[schemars(length(min = 1, max = MAX_LISTED), with = "Vec<Map<String, Value>>")]
    pub objects: Vec<Value>,
    /// What the claimant gets, under the keys `<claim>.<output>` of its Secret.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub outputs: BTreeMap<FieldName, Output>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct Claimants {
    /// The members that may claim.
    #[schemars(length(max = MAX_CLAIMANTS))]
    pub namespaces: BTreeSet<Namespace>,
    /// How many instances each may have.
    #[serde(default = "one")]
    #[schemars(range(max = MAX_CLAIMANTS))]
    pub max_each: usize,
}

/// Either `secret` and `key`, or `value`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct Output {
    /// A Secret of the provider.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Text, such as a host name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
}

/// Asks a provider for an instance of a Template.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct ClaimSpec {
    /// The provider's namespace and the Template's name, such as store/bucket.
    pub template: TemplateRef,
    /// Strings, whole numbers, true or false.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parameters: BTreeMap<FieldName, Value>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TemplateRef {
    pub provider: Namespace,
    pub name: TemplateName,
}

fn one() -> usize {
    1
}

impl TemplateSpec {
    /// The name of the Secret that holds what is `generated`.
    pub const GENERATED_SECRET: &str = "${instance}-generated";

    /// A value for each parameter. The flaw is the Claim's.
    pub fn resolve(&self, claim: &ClaimSpec) -> Result<BTreeMap<FieldName, Value>, Flaw> {
        parameters::resolve(&self.parameters, &claim.parameters)
    }

    pub(super) fn check(&self) -> Result<(), Flaw> {
        for (field, count, most) in [
            (
                "claimants",
                self.claimants.namespaces.len().max(self.claimants.max_each),
                MAX_CLAIMANTS,
            ),
            ("parameters", self.parameters.len(), MAX_LISTED),
            ("generated", self.generated.len(), MAX_LISTED),
            ("objects", self.objects.len(), MAX_LISTED),
            ("outputs", self.outputs.len(), MAX_LISTED),
        ] {
            if count > most {
                return Err(Flaw::new(&["spec", field], format!("{most} is the most")));
            }
        }
        check_size(self, MAX_TEMPLATE_BYTES)?;
        if self.objects.is_empty() {
            return Err(Flaw::new(&["spec", "objects"], "list at least one"));
        }
        for (name, parameter) in &self.parameters {
            parameter
                .check()
                .map_err(|problem| Flaw::new(&["spec", "parameters", name.as_str()], problem))?;
        }
        let mut names = BTreeSet::new();
        names.extend((!self.generated.is_empty()).then_some((
            "",
            "Secret",
            Self::GENERATED_SECRET,
        )));
        for (index, object) in self.objects.iter().enumerate() {
            let mut path = vec!["spec".to_owned(), "objects".to_owned(), index.to_string()];
            let whole = |problem: String| Flaw { path: path.clone(), problem };
            if !names.insert(identity(object).map_err(whole)?) {
                return Err(whole("another object has this kind and name".into()));
            }
            let is_rbac = object["apiVersion"]
                .as_str()
                .is_some_and(|version| version.starts_with("rbac.authorization.k8s.io/"));
            placeholders::check_each(object, &mut path, &|path, parts| {
                self.check_use(&path[3..], parts, is_rbac)
            })?;
        }
        self.outputs.iter().try_for_each(|(name, output)| {
            self.check_output(output)
                .map_err(|problem| Flaw::new(&["spec", "outputs", name.as_str()], problem))
        })
    }

    /// `path` leads from the object to a string.
    fn check_use(&self, path: &[String], parts: &[Part], is_rbac: bool) -> Result<(), String> {
        let is_kind = path.last().is_some_and(|key| key == "kind" || key == "apiVersion");
        let grants = is_rbac && path.first().is_some_and(|key| key != "metadata");
        parts.iter().try_for_each(|part| match part {
            Part::Text(_) => Ok(()),
            _ if is_kind => Err("a kind cannot hold a placeholder".to_owned()),
            Part::Parameter { .. } if path.iter().any(|key| key == "metadata") => {
                Err("metadata cannot hold a parameter".to_owned())
            }
            Part::Parameter { .. } | Part::ClaimName if grants => {
                Err("a claimant's own words cannot say what is granted, or to whom".to_owned())
            }
            Part::Parameter { name, .. }
                if !self.parameters.keys().any(|declared| declared.as_str() == *name) =>
            {
                Err(parameters::unknown(name, &self.parameters))
            }
            _ => Ok(()),
        })
    }

    fn check_output(&self, output: &Output) -> Result<(), String> {
        match output {
            Output { secret: None, key: None, value: Some(value) } => {
                self.check_use(&[], &placeholders::parse(value)?, false)
            }
            Output { secret: Some(_), key: Some(key), value: None } if key.contains("${") => {
                Err("a key cannot hold a placeholder".into())
            }
            Output { secret: Some(secret), key: Some(_), value: None } => check_name(secret),
            _ => Err("give either secret and key, or value".into()),
        }
    }
}

fn check_size(spec: &impl Serialize, most: usize) -> Result<(), Flaw> {
    if json!(spec).to_string().len() > most {
        Err(Flaw::new(&["spec"], format!("it may have {} KiB at most", most >> 10)))
    } else {
        Ok(())
    }
}

/// The group, the kind and the name.
fn identity(object: &Value) -> Result<(&str, &str, &str), String> {
    let metadata = &object["metadata"];
    let (Some(version), Some(kind), Some(name)) =
        (object["apiVersion"].as_str(), object["kind"].as_str(), metadata["name"].as_str())
    else {
        return Err("an object needs apiVersion, kind and metadata.name".into());
    };
    // Both go into the path of a request.
    let is_word = !kind.is_empty() && kind.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if !is_word || !version.splitn(2, '/').all(is_subdomain) {
        return Err("its apiVersion or kind is not one that Kubernetes could have".into());
    }
    if let Some(key) = metadata
        .as_object()
        .into_iter()
        .flat_map(Map::keys)
        .find(|key| !METADATA_FIELDS.contains(&key.as_str()))
    {
        return Err(format!(
            "leave out metadata.{key:.40}: an object is made in the provider's namespace, with a name, labels and annotations"
        ));
    }
    for (field, own) in [("labels", keys::INSTANCE), ("annotations", keys::REVISION)] {
        let all = metadata.get(field).cloned().unwrap_or_else(|| json!({}));
        if !all
            .as_object()
            .is_some_and(|all| all.values().all(Value::is_string) && !all.contains_key(own))
        {
            return Err(format!("metadata.{field} is a mapping of strings, without {own}"));
        }
    }
    if !placeholders::parse(name)?.contains(&Part::Instance) {
        return Err("its name must hold ${instance}, or two claimants would share it".into());
    }
    check_name(name)?;
    Ok((version.split_once('/').map_or("", |(group, _)| group), kind, name))
}

/// With any other placeholder, a claimant could name someone else's object.
fn check_name(name: &str) -> Result<(), String> {
    if is_subdomain(&name.replace("${instance}", "instance")) {
        Ok(())
    } else {
        Err("a name has lower-case letters, digits, inner hyphens and dots, and no placeholder but ${instance}".into())
    }
}

impl ClaimSpec {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        check_size(self, MAX_CLAIM_BYTES)?;
        let is_plain = |value: &Value| value.is_string() || value.is_i64() || value.is_boolean();
        match self.parameters.iter().find(|(_, value)| !is_plain(value)) {
            Some((name, _)) => Err(Flaw::new(
                &["spec", "parameters", name.as_str()],
                "expected a string, a whole number, true or false",
            )),
            None => Ok(()),
        }
    }
}

impl FromStr for TemplateRef {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let rule = "NAMESPACE/NAME, such as store/bucket";
        let (provider, name) =
            text.split_once('/').ok_or_else(|| InvalidName::new(text, "Template", rule))?;
        Ok(Self { provider: provider.parse()?, name: name.parse()? })
    }
}

impl fmt::Display for TemplateRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.name)
    }
}

written_as_text!(TemplateRef, format!("{LABEL}/{LABEL}"));
