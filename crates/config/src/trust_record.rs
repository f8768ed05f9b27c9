//! What a plane publishes in each member's trust ConfigMap.

use std::collections::BTreeMap;

use crate::{InvalidName, Namespace, PlaneRef, TrustDomain};

const FORMAT_KEY: &str = "format";
const FORMAT: &str = "1";
const TRUST_DOMAIN_KEY: &str = "trust-domain";
const ROOTS_KEY: &str = "roots.pem";
const SEQUENCE_KEY: &str = "sequence";
const LINEAGE_KEY: &str = "lineage";
const JWKS_KEY: &str = "jwks.json";
const PROXY_IMAGE_KEY: &str = "proxy-image";
const PULL_SECRETS_KEY: &str = "proxy-pull-secrets";

/// The public facts that a proxy or a client needs before it can talk to a plane.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TrustRecord {
    pub trust_domain: TrustDomain,
    pub roots_pem: String,
    /// Grows with each change of the roots.
    pub sequence: u64,
    /// Changes when the roots are replaced by ones that they do not vouch for.
    pub lineage: String,
    /// The JWT keys, as a JWK set. Empty if the plane is of a release that has none.
    pub jwks: String,
    /// The image that `inject` uses unless it is given another.
    pub proxy_image: String,
    /// The names of that image's pull Secrets. Each namespace needs its own, under these names.
    pub proxy_pull_secrets: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TrustRecordError {
    #[error("the plane has not published its roots yet")]
    Empty,
    #[error("it has format {0:?}, and this release reads format {FORMAT}; upgrade Borough")]
    Format(String),
    #[error("it lacks the key {0}")]
    Missing(&'static str),
    #[error(transparent)]
    TrustDomain(#[from] InvalidName),
}

impl TrustRecordError {
    /// Whether a later release wrote the record. A format that is no number is only damage.
    pub fn is_later_format(&self) -> bool {
        let number = |format: &str| format.parse::<u32>().ok();
        matches!(self, Self::Format(format) if number(format) > number(FORMAT))
    }

    /// The error as text, with its likeliest cause for a record in `namespace`.
    pub fn explained(&self, plane: &PlaneRef, namespace: &Namespace) -> String {
        match self {
            Self::Empty if *namespace != plane.namespace => {
                format!(
                    "{self}. It does so once its admin has run: {}",
                    plane.offer_command(namespace)
                )
            }
            _ => self.to_string(),
        }
    }
}

impl TrustRecord {
    /// The keys that a plane of any release writes. The dashboard's pod waits for each of them.
    pub const KEYS: [&str; 6] =
        [FORMAT_KEY, TRUST_DOMAIN_KEY, ROOTS_KEY, SEQUENCE_KEY, LINEAGE_KEY, PROXY_IMAGE_KEY];

    /// Reads a record key by key, from a ConfigMap's data or from the files of its volume.
    pub fn read(get: impl Fn(&str) -> Option<String>) -> Result<Self, TrustRecordError> {
        let format = get(FORMAT_KEY).ok_or(TrustRecordError::Empty)?;
        if format != FORMAT {
            return Err(TrustRecordError::Format(format));
        }
        let required = |key: &'static str| get(key).ok_or(TrustRecordError::Missing(key));
        let pull_secrets = get(PULL_SECRETS_KEY).unwrap_or_default();
        Ok(Self {
            // First: if a volume changes meanwhile, a new lineage must not come with the old roots.
            lineage: get(LINEAGE_KEY).unwrap_or_default(),
            trust_domain: required(TRUST_DOMAIN_KEY)?.parse()?,
            roots_pem: required(ROOTS_KEY)?,
            sequence: get(SEQUENCE_KEY).and_then(|text| text.parse().ok()).unwrap_or(1),
            jwks: get(JWKS_KEY).unwrap_or_default(),
            proxy_image: required(PROXY_IMAGE_KEY)?,
            proxy_pull_secrets: pull_secrets.split_whitespace().map(str::to_owned).collect(),
        })
    }

    pub fn to_data(&self) -> BTreeMap<String, String> {
        [
            (FORMAT_KEY, FORMAT),
            (TRUST_DOMAIN_KEY, self.trust_domain.as_str()),
            (ROOTS_KEY, &self.roots_pem),
            (SEQUENCE_KEY, &self.sequence.to_string()),
            (LINEAGE_KEY, &self.lineage),
            (JWKS_KEY, &self.jwks),
            (PROXY_IMAGE_KEY, &self.proxy_image),
            (PULL_SECRETS_KEY, &self.proxy_pull_secrets.join(" ")),
        ]
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> Result<TrustRecord, TrustRecordError> {
        TrustRecord::read(|key| pairs.iter().find(|(k, _)| *k == key).map(|(_, v)| v.to_string()))
    }

    #[test]
    fn format_1_reads_and_writes_the_same_keys() {
        let pairs = [
            ("format", "1"),
            ("jwks.json", "j"),
            ("lineage", "l"),
            ("proxy-image", "i"),
            ("proxy-pull-secrets", "one two"),
            ("roots.pem", "r"),
            ("sequence", "7"),
            ("trust-domain", "a.b"),
        ];
        let data = read(&pairs).unwrap().to_data();
        let written: Vec<_> = data.iter().map(|(k, v)| (k.as_str(), v.as_str())).collect();
        assert_eq!(written, pairs);
        let without_rotation = read(&[pairs[0], pairs[3], pairs[5], pairs[7]]).unwrap();
        assert_eq!((without_rotation.sequence, without_rotation.lineage.as_str()), (1, ""));
        assert!(without_rotation.proxy_pull_secrets.is_empty() && without_rotation.jwks.is_empty());
    }

    #[test]
    fn an_empty_partial_or_later_record_is_refused_with_its_cause() {
        assert_eq!(read(&[]), Err(TrustRecordError::Empty));
        assert_eq!(read(&[("format", "1")]), Err(TrustRecordError::Missing("trust-domain")));
        assert_eq!(read(&[("format", "2")]), Err(TrustRecordError::Format("2".into())));
    }

    #[test]
    fn only_a_higher_number_is_a_later_format() {
        let is_later = |format| read(&[("format", format)]).unwrap_err().is_later_format();
        assert_eq!(
            ["2", "10", "1", "0", "", "x"].map(is_later),
            [true, true, false, false, false, false]
        );
    }
}
