//! What a plane says of itself to a peer, and what that peer then trusts it for.

use std::{collections::BTreeSet, fmt, net::SocketAddr, num::NonZeroU16, str::FromStr, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Flaw;
use crate::{
    InvalidName, Namespace, PeerName, PlaneRef, ServiceName, TrustDomain,
    names::{LABEL, is_subdomain, written_as_text},
    ports,
};

pub const MAX_LISTED_NAMESPACES: usize = 100;
pub const MAX_EXPORTS: usize = 200;

/// The members of a JWK that hold a private or a symmetric key, by RFC 7518.
const SECRET_JWK_MEMBERS: [&str; 8] = ["d", "p", "q", "dp", "dq", "qi", "oth", "k"];

/// The public facts that another plane needs in order to trust this one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct BundleSpec {
    pub trust_domain: TrustDomain,
    /// Where other planes reach this one, or its gateway, as HOST:PORT. A gateway that can only dial
    /// out has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<HostPort>,
    /// This plane and its pods are reached through its gateway.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub gateway: bool,
    pub roots: SpiffeBundle,
}

/// Trusts another plane for some of its namespaces, and exports Services to it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a mapping")]
pub struct FederationSpec {
    /// The peer's trust domain. Its roots count for no other.
    pub trust_domain: TrustDomain,
    /// Where this plane reaches the peer, or its gateway, as HOST:PORT. A gateway that can only dial
    /// out has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<HostPort>,
    /// The peer's plane and pods are reached through its gateway, by this plane's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub gateway: bool,
    #[serde(default)]
    pub cluster: Location,
    /// The peer is another plane of this namespace, and its workloads count as this plane's own in
    /// the members that the two share. An empty `namespaces` then stands for all of those.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sibling: bool,
    /// The namespaces that the peer may vouch for, as callers and as servers. An empty list trusts
    /// nobody.
    #[schemars(length(max = MAX_LISTED_NAMESPACES))]
    pub namespaces: BTreeSet<Namespace>,
    /// The Services that the peer may call, as NAMESPACE/NAME, or NAMESPACE/NAME:PORT for one port.
    #[serde(default)]
    #[schemars(length(max = MAX_EXPORTS))]
    pub exports: BTreeSet<Export>,
    pub roots: SpiffeBundle,
}

/// Which cluster the peer is in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Location {
    /// Its Services are also called by their usual names.
    Same,
    /// Its Services are called as SERVICE.NAMESPACE.PEER.borough only.
    #[default]
    Other,
}

/// Root certificates and JWT keys, in the SPIFFE bundle format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a SPIFFE bundle")]
pub struct SpiffeBundle {
    /// Grows with each change of the keys.
    #[serde(default)]
    pub spiffe_sequence: u64,
    /// Not used: a peer's roots are followed as they change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spiffe_refresh_hint: Option<u64>,
    pub keys: Vec<Jwk>,
}

/// One root, of which only the certificate counts, or one JWT key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(expecting = "a JWK")]
pub struct Jwk {
    /// An entry counts only if this is x509-svid, or jwt-svid with a P-256 key.
    #[serde(default, rename = "use")]
    pub usage: String,
    #[serde(flatten)]
    pub parameters: Map<String, Value>,
    /// The certificate, as DER in base64.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub x5c: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Export {
    pub namespace: Namespace,
    pub service: ServiceName,
    /// One port of the Service. `None` stands for all.
    pub port: Option<NonZeroU16>,
}

/// A DNS name or an IP address, and a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostPort(Arc<str>);

impl BundleSpec {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        check_endpoint(self.endpoint.as_ref(), self.gateway)
    }
}

impl FederationSpec {
    pub(super) fn check(&self) -> Result<(), Flaw> {
        check_endpoint(self.endpoint.as_ref(), self.gateway)?;
        let lists = [
            ("namespaces", self.namespaces.len(), MAX_LISTED_NAMESPACES),
            ("exports", self.exports.len(), MAX_EXPORTS),
        ];
        match lists.into_iter().find(|(_, length, limit)| length > limit) {
            Some((field, _, limit)) => {
                Err(Flaw::new(&["spec", field], format!("list {limit} at most")))
            }
            None => self.check_sibling(None),
        }
    }

    /// The plane behind the endpoint, if this is a sibling.
    pub fn sibling_plane(&self) -> Option<PlaneRef> {
        self.endpoint.as_ref()?.plane().filter(|_| self.sibling)
    }

    /// A sibling is trusted like the plane itself, so it must have the same admins.
    pub fn check_sibling(&self, own: Option<&PlaneRef>) -> Result<(), Flaw> {
        let flaw = |field, problem: &str| Err(Flaw::new(&["spec", field], problem));
        match (self.sibling_plane(), own) {
            _ if !self.sibling => Ok(()),
            _ if self.gateway => flaw("gateway", "a sibling is in this cluster, behind no gateway"),
            (None, _) => flaw(
                "endpoint",
                "a sibling is reached at its own Service, as borough-NAME.NAMESPACE.svc:7444",
            ),
            (Some(other), Some(own)) if other.namespace != own.namespace || other == *own => flaw(
                "sibling",
                &format!(
                    "a sibling is another plane of namespace {}, and {other} is not",
                    own.namespace
                ),
            ),
            _ if !self.exports.is_empty() => {
                flaw("exports", "a sibling reaches every Service, and has no exports")
            }
            _ => Ok(()),
        }
    }

    /// A peer's roots must never count for our own identities.
    pub fn check_against(&self, own: &TrustDomain) -> Result<(), Flaw> {
        if self.trust_domain != *own {
            return Ok(());
        }
        Err(Flaw::new(
            &["spec", "trustDomain"],
            format!(
                "{own} is this plane's own trust domain; a peer needs another, from `install --trust-domain`"
            ),
        ))
    }

    /// Members agree to exports by a peer's name, which a bundle's author suggests.
    pub fn check_replaces(&self, name: &PeerName, earlier: &Self) -> Result<(), Flaw> {
        let domain = &earlier.trust_domain;
        if self.sibling != earlier.sibling {
            return Err(Flaw::new(
                &["spec", "sibling"],
                format!("this cannot change; delete the Federation {name} first"),
            ));
        }
        if self.trust_domain == *domain {
            return Ok(());
        }
        let problem = format!(
            "the Federation {name} is for {domain}; give this peer another name, or delete that one first"
        );
        Err(Flaw::new(&["spec", "trustDomain"], problem))
    }

    /// Two Federations for one trust domain would each let the other's roots count.
    pub fn taken_by(&self, holder: &PeerName) -> Flaw {
        Flaw::new(
            &["spec", "trustDomain"],
            format!("the Federation {holder} already has {}", self.trust_domain),
        )
    }
}

fn check_endpoint(endpoint: Option<&HostPort>, is_gateway: bool) -> Result<(), Flaw> {
    if endpoint.is_some() || is_gateway {
        return Ok(());
    }
    Err(Flaw::new(
        &["spec"],
        "missing field `endpoint`, which only a plane with `gateway: true` may leave out",
    ))
}

impl HostPort {
    /// Where a plane is reached from its own cluster.
    pub fn of_plane(plane: &PlaneRef) -> Self {
        Self(format!("{}:{}", plane.host(), ports::CONTROL).into())
    }

    fn plane(&self) -> Option<PlaneRef> {
        let mut labels = self.0.strip_prefix("borough-")?.split('.');
        let plane = PlaneRef {
            name: labels.next()?.parse().ok()?,
            namespace: labels.next()?.parse().ok()?,
        };
        (*self == Self::of_plane(&plane)).then_some(plane)
    }

    /// A Service's name resolves in its own cluster only.
    pub fn implied_location(&self) -> Location {
        let is_service = self.0.rsplit_once(':').is_some_and(|(host, _)| host.ends_with(".svc"));
        if is_service { Location::Same } else { Location::Other }
    }
}

impl Location {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Same => "same",
            Self::Other => "other",
        }
    }
}

/// Whether text holds the armour of a private key, of whatever kind.
pub fn holds_private_key(text: &str) -> bool {
    text.contains("PRIVATE KEY-----")
}

/// Comes before any other check, since those quote what they refuse.
pub(super) fn refuse_private_keys(document: &Value) -> Result<(), Flaw> {
    fn holds_one(value: &Value) -> bool {
        match value {
            Value::String(text) => holds_private_key(text),
            Value::Array(items) => items.iter().any(holds_one),
            Value::Object(fields) => {
                let is_jwk = fields.contains_key("kty") || fields.contains_key("x5c");
                let is_secret = |key: &str| {
                    holds_private_key(key) || (is_jwk && SECRET_JWK_MEMBERS.contains(&key))
                };
                fields.iter().any(|(key, value)| is_secret(key) || holds_one(value))
            }
            _ => false,
        }
    }
    if holds_one(document) { Err(Flaw::private_key()) } else { Ok(()) }
}

impl Flaw {
    pub fn private_key() -> Self {
        Self::new(
            &[],
            "it holds a private key, and documents are public. Take the key out, and tell its owner to replace it",
        )
    }
}

impl FromStr for Export {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let invalid =
            || InvalidName::new(text, "export", "NAMESPACE/SERVICE or NAMESPACE/SERVICE:PORT");
        let (namespace, rest) = text.split_once('/').ok_or_else(invalid)?;
        let (service, port) = match rest.split_once(':') {
            Some((service, port)) => (service, Some(port.parse().map_err(|_| invalid())?)),
            None => (rest, None),
        };
        Ok(Self { namespace: namespace.parse()?, service: service.parse()?, port })
    }
}

impl FromStr for HostPort {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let lower = text.to_ascii_lowercase();
        let valid = lower.rsplit_once(':').is_some_and(|(host, port)| {
            let is_host = is_subdomain(host.strip_suffix('.').unwrap_or(host))
                || text.parse::<SocketAddr>().is_ok();
            is_host && port.parse::<NonZeroU16>().is_ok()
        });
        valid
            .then(|| Self(lower.into()))
            .ok_or_else(|| InvalidName::new(text, "endpoint", "HOST:PORT"))
    }
}

impl FromStr for Location {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let location =
            [Self::Same, Self::Other].into_iter().find(|location| location.as_str() == text);
        location.ok_or_else(|| InvalidName::new(text, "cluster", "same or other"))
    }
}

impl fmt::Display for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.service)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

written_as_text!(Export, format!("{LABEL}/{LABEL}(:[0-9]{{1,5}})?"));
written_as_text!(HostPort, r"([-.a-zA-Z0-9]+|\[[.:a-fA-F0-9]+\]):[0-9]{1,5}");
