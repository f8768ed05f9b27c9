//! Validated names.

use std::{fmt, str::FromStr, sync::Arc};

/// Text that is not the kind of name that was asked for.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid {what}: use {rule}")]
pub struct InvalidName {
    text: String,
    what: &'static str,
    rule: &'static str,
}

impl InvalidName {
    pub(crate) fn new(text: &str, what: &'static str, rule: &'static str) -> Self {
        let rule = if text.contains('*') { "whole names: there are no wildcards" } else { rule };
        Self { text: text.chars().take(80).collect(), what, rule }
    }
}

/// Gives a type that has `FromStr` and `Display` its serde form, and a schema with this pattern.
macro_rules! written_as_text {
    ($type:ident, $pattern:expr) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": "string", "pattern": format!("^{}$", $pattern)})
            }
        }
    };
}
pub(crate) use written_as_text;

/// One DNS label, as a regular expression.
pub(crate) const LABEL: &str = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?";
const SUBDOMAIN: &str = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*";

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $what:literal, $rule:literal, $pattern:expr, $valid:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(Arc<str>);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $type {
            type Err = InvalidName;

            fn from_str(text: &str) -> Result<Self, InvalidName> {
                let valid: fn(&str) -> bool = $valid;
                if valid(text) {
                    Ok(Self(text.into()))
                } else {
                    Err(InvalidName::new(text, $what, $rule))
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        written_as_text!($type, $pattern);
    };
}

name!(
    /// A Kubernetes namespace.
    Namespace,
    "namespace",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a Service.
    ServiceName,
    "Service name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// What a plane calls a peer: the name of its Federation. It is a part of DNS names.
    PeerName,
    "peer name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a plane within its namespace. It has no dots, so object names split one way only.
    PlaneName,
    "plane name",
    "1 to 32 lower-case letters and digits",
    "[a-z0-9]{1,32}",
    |text| (1..=32).contains(&text.len()) && text.bytes().all(is_alphanumeric)
);

name!(
    /// The name of a ServiceAccount.
    AccountName,
    "ServiceAccount name",
    "up to 253 lower-case letters, digits, inner hyphens and dots",
    SUBDOMAIN,
    is_subdomain
);

name!(
    /// The name of a Secret.
    SecretName,
    "Secret name",
    "up to 253 lower-case letters, digits, inner hyphens and dots",
    SUBDOMAIN,
    is_subdomain
);
name!(
    /// The host part of a SPIFFE ID.
    TrustDomain,
    "trust domain",
    "up to 253 lower-case letters, digits, inner hyphens and dots",
    SUBDOMAIN,
    is_subdomain
);

name!(
    /// The UID of a pod, which unlike its name is never used twice.
    PodUid,
    "pod UID",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The UID of a namespace or of a document's ConfigMap.
    ObjectUid,
    "UID",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// Tells one membership of a namespace from its earlier ones. Its certificates carry it.
    Epoch,
    "epoch",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a Policy.
    PolicyName,
    "Policy name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of an HTTPRoute or a GRPCRoute.
    RouteObjectName,
    "route name",
    "up to 253 lower-case letters, digits, inner hyphens and dots",
    SUBDOMAIN,
    is_subdomain
);

name!(
    /// The name of a route's rule, or of a port of its parent.
    SectionName,
    "name",
    "up to 253 lower-case letters, digits, inner hyphens and dots",
    SUBDOMAIN,
    is_subdomain
);

name!(
    /// The name of an Egress.
    EgressName,
    "Egress name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a Rollout.
    RolloutName,
    "Rollout name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a Tracing.
    TracingName,
    "Tracing name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a Fault.
    FaultName,
    "Fault name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a Project.
    ProjectName,
    "Project name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a Template. It starts its instances' names, which must suit a StatefulSet.
    TemplateName,
    "Template name",
    "up to 24 lower-case letters, digits and inner hyphens, with a letter first",
    "[a-z]([-a-z0-9]{0,22}[a-z0-9])?",
    |text| text.len() <= 24 && is_label(text) && text.starts_with(char::is_alphabetic)
);

name!(
    /// The name of a Claim.
    ClaimName,
    "Claim name",
    "up to 63 lower-case letters, digits and inner hyphens",
    LABEL,
    is_short_label
);

name!(
    /// The name of a Template's parameter, output or generated secret.
    FieldName,
    "name",
    "1 to 63 letters, digits, hyphens and underscores",
    "[-_a-zA-Z0-9]{1,63}",
    |text| (1..=63).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
);

impl Namespace {
    /// The one that kubectl uses when none is named.
    pub fn unnamed() -> Self {
        Self("default".into())
    }

    pub fn is_system(&self) -> bool {
        ["kube-system", "kube-public", "kube-node-lease"].contains(&self.as_str())
    }
}

name!(
    /// What browsers send as `Host` to reach a shared dashboard.
    PublicHost,
    "host",
    "a lower-case host name with no scheme or path, such as mesh.example.test or localhost:4180",
    format!("{SUBDOMAIN}(:[1-9][0-9]{{0,4}})?"),
    |text| match text.split_once(':') {
        Some((host, port)) =>
            is_subdomain(host) && !port.starts_with(['0', '+']) && port.parse::<u16>().is_ok(),
        None => is_subdomain(text),
    }
);

impl Default for PlaneName {
    fn default() -> Self {
        Self("main".into())
    }
}

impl TrustDomain {
    pub(crate) fn of_plane(namespace: &Namespace, name: &PlaneName) -> Self {
        Self(format!("{name}.{namespace}.borough").into())
    }
}

fn is_alphanumeric(byte: u8) -> bool {
    byte.is_ascii_lowercase() || byte.is_ascii_digit()
}

fn is_label(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text.bytes().all(|byte| is_alphanumeric(byte) || byte == b'-')
}

fn is_short_label(text: &str) -> bool {
    text.len() <= 63 && is_label(text)
}

pub(crate) fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_label)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_is_one_dns_label() {
        assert!("team-a".parse::<Namespace>().is_ok());
        for bad in ["", "Team", "a.b", "-a", "a-", "a/b", "a b", &"a".repeat(64)] {
            assert!(bad.parse::<Namespace>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_plane_name_has_only_letters_and_digits() {
        assert!("green2".parse::<PlaneName>().is_ok());
        for bad in ["", "a-b", "a.b", &"a".repeat(33)] {
            assert!(bad.parse::<PlaneName>().is_err(), "{bad}");
        }
    }

    #[test]
    fn an_account_name_cannot_add_a_path_segment() {
        assert!("borough.a.main.stat".parse::<AccountName>().is_ok());
        for bad in ["..", "a/sa/b", "a..b", "a%2f"] {
            assert!(bad.parse::<AccountName>().is_err(), "{bad}");
        }
    }

    #[test]
    fn an_error_escapes_and_shortens_what_it_quotes() {
        let text = format!("\x1b[2J{}", "x".repeat(500));
        let message = text.parse::<Namespace>().unwrap_err().to_string();
        assert!(!message.contains('\x1b') && message.len() < 200, "{message}");
    }
}
