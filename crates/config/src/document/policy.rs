//! Who may call a namespace's pods. [`crate::policy`] says what it means for one call.

use std::{collections::BTreeMap, fmt, net::IpAddr, num::NonZeroU16, str::FromStr};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Flaw, rate_limit::RateLimit};
use crate::{
    AccountName, Capabilities, Capability, InvalidName, Namespace, PeerName,
    names::written_as_text, request_path::normal_path,
};

/// Of rules, and of each list in a rule.
pub(super) const MAX_LISTED: usize = 100;

pub type Labels = BTreeMap<String, String>;

/// Lists who may call some pods of its own namespace. All others are then refused.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a mapping")]
pub struct PolicySpec {
    /// The labels that a pod must have. An empty mapping selects every pod.
    pub selector: Labels,
    #[serde(default)]
    pub mode: PolicyMode,
    /// A call passes if one rule of one Policy allows it.
    #[serde(default)]
    #[schemars(length(max = MAX_LISTED))]
    pub allow: Vec<Rule>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PolicyMode {
    #[default]
    Enforce,
    /// Refuses nothing, and shows what enforcing would refuse.
    Audit,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct Rule {
    /// The callers, of which one must match.
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub from: Vec<Source>,
    /// The pod's own ports, and not the Service's. Leave it out for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub ports: Vec<NonZeroU16>,
    /// The HTTP and gRPC requests that are allowed. Leave it out for traffic of any kind.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub routes: Vec<Route>,
    /// It applies to the calls for which this is the first rule of the Policy that allows them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate_limit: Option<RateLimit>,
}

/// Meshed workloads, or else callers in plaintext.
#[derive(
    Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct Source {
    /// The name of a Federation. Without it, the caller is of this plane.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<PeerName>,
    /// Without it, any of the peer's, or with no peer the Policy's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<Namespace>,
    /// Without it, any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account: Option<AccountName>,
    /// The addresses of callers that prove no identity, such as 10.0.0.0/8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plaintext: Option<Cidr>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct Route {
    /// Leave it out for all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = MAX_LISTED))]
    pub methods: Vec<Method>,
    /// The whole path, with no query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<RoutePath>,
    /// Whole segments at its start: /v1 is a prefix of /v1/a, and not of /v10.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_prefix: Option<RoutePath>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cidr(pub IpNet);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Method(pub(crate) String);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RoutePath {
    written: String,
    pub(crate) normal: String,
}

impl PolicySpec {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    pub(super) fn check(&self) -> Result<(), Flaw> {
        check_selector(&self.selector)?;
        for (index, rule) in self.allow.iter().enumerate() {
            let flaw = |list, item: usize, problem| {
                Flaw::new(&["spec", "allow", &index.to_string(), list, &item.to_string()], problem)
            };
            for (item, source) in rule.from.iter().enumerate() {
                source.problem().map_or(Ok(()), |problem| Err(flaw("from", item, problem)))?;
            }
            if let Some(item) = rule
                .routes
                .iter()
                .position(|route| route.path.is_some() && route.path_prefix.is_some())
            {
                return Err(flaw("routes", item, "give path or pathPrefix, not both"));
            }
            if let Some((field, problem)) =
                rule.rate_limit.and_then(|limit| limit.excessive_field())
            {
                return Err(Flaw::new(
                    &["spec", "allow", &index.to_string(), "rateLimit", field],
                    problem,
                ));
            }
        }
        Ok(())
    }

    /// The pods that a broken Policy was meant for. All of them, if that cannot be read.
    pub fn selector_of(object: &Value) -> Labels {
        let selector = Labels::deserialize(&object["spec"]["selector"]).ok();
        selector.filter(|selector| check_selector(selector).is_ok()).unwrap_or_default()
    }
}

pub(super) fn check_selector(selector: &Labels) -> Result<(), Flaw> {
    if selector.len() > MAX_LISTED {
        let problem = format!("it has more than {MAX_LISTED} labels");
        return Err(Flaw::new(&["spec", "selector"], problem));
    }
    if let Some(key) = impossible_label(selector) {
        return Err(Flaw::new(
            &["spec", "selector"],
            format!(
                "no pod can have the label {:?} with that value",
                &key[..key.floor_char_boundary(80)]
            ),
        ));
    }
    Ok(())
}

/// Such a selector would match nothing, and so leave its pods open.
fn impossible_label(selector: &Labels) -> Option<&String> {
    let is_word = |text: &str| {
        text.len() <= 63
            && text.trim_matches(['-', '_', '.']) == text
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let is_key = |key: &str| {
        let (prefix, name) = key.split_once('/').unwrap_or(("a", key));
        crate::names::is_subdomain(prefix) && !name.is_empty() && is_word(name)
    };
    selector.iter().find(|(key, value)| !is_key(key) || !is_word(value)).map(|(key, _)| key)
}

/// A list that a template left empty must not come to mean "all".
pub(super) fn refuse_blanks(value: &Value, path: &mut Vec<String>) -> Result<(), Flaw> {
    let flaw = |problem: &str| Err(Flaw { path: path.clone(), problem: problem.to_owned() });
    let children: Vec<_> = match value {
        Value::Null => return flaw("it has no value"),
        Value::Array(items) if items.len() > MAX_LISTED => {
            return flaw(&format!("list {MAX_LISTED} at most"));
        }
        Value::Array(items) if items.is_empty() && path.len() > 2 => {
            return flaw("list one or more");
        }
        Value::Object(fields) if fields.is_empty() && path.len() > 2 => {
            return flaw("it says nothing");
        }
        Value::Object(fields)
            if path.len() == 2
                && fields
                    .keys()
                    .any(|key| ["matchLabels", "matchExpressions"].contains(&key.as_str())) =>
        {
            return flaw("write the labels themselves here, as in a Service");
        }
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        Value::Object(fields) => fields.iter().map(|(key, field)| (key.clone(), field)).collect(),
        _ => return Ok(()),
    };
    for (step, child) in children {
        path.push(step);
        refuse_blanks(child, path)?;
        path.pop();
    }
    Ok(())
}

impl Rule {
    /// Stands in for a rule that a proxy does not understand, so that the others keep their indices.
    pub fn allowing_nothing() -> Self {
        Self { from: Vec::new(), ports: Vec::new(), routes: Vec::new(), rate_limit: None }
    }

    /// What a proxy must understand to apply it.
    pub fn requires(&self) -> Capabilities {
        // With no `..`, whoever adds a field has to decide what it requires.
        let Self { from: _, ports: _, routes, rate_limit } = self;
        // A limit in audit narrows nothing, so the rule may go on allowing where that is not counted.
        let is_limited = rate_limit.is_some_and(|limit| !limit.audit);
        let required = [
            (!routes.is_empty()).then_some(Capability::PolicyRoutes),
            is_limited.then_some(Capability::PolicyRateLimit),
        ];
        required.into_iter().flatten().collect()
    }
}

impl Source {
    fn problem(&self) -> Option<&'static str> {
        match self {
            Self { plaintext: Some(_), peer: None, namespace: None, service_account: None } => None,
            Self { plaintext: Some(_), .. } => {
                Some("plaintext proves no identity, so give it an entry of its own")
            }
            Self { peer: Some(_), namespace: None, service_account: Some(_), .. } => {
                Some("name the namespace of the peer's account")
            }
            _ => None,
        }
    }
}

impl FromStr for Cidr {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let net = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        let rule = "an address, or a network with no host bits such as 10.0.0.0/8";
        net.filter(|net: &IpNet| *net == net.trunc())
            .map(Self)
            .ok_or_else(|| InvalidName::new(text, "network", rule))
    }
}

impl FromStr for Method {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let is_valid = (1..=32).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-');
        is_valid
            .then(|| Self(text.to_owned()))
            .ok_or_else(|| InvalidName::new(text, "method", "capitals, such as GET"))
    }
}

impl FromStr for RoutePath {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let normal = normal_path(text).filter(|_| text.len() <= 1024 && !text.contains(['?', '*']));
        let rule = "up to 1,024 bytes that start with /, with no query, no dot segment, and no doubled or encoded slash";
        normal
            .map(|normal| Self { written: text.to_owned(), normal: normal.into_owned() })
            .ok_or_else(|| InvalidName::new(text, "path", rule))
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Display for RoutePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.written)
    }
}

written_as_text!(Cidr, "[.:a-fA-F0-9]+(/[0-9]{1,3})?");
written_as_text!(Method, "[-A-Z]{1,32}");
written_as_text!(RoutePath, "/[^?*#]*");
