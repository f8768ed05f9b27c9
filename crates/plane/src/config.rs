//! The settings of one replica.

use std::num::NonZeroU32;

use borough_config::{JwtIssuer, Lifetimes, PlaneRef, SecretName, TrustDomain};
use borough_pki::ca::Settings;

#[derive(Debug, Clone)]
pub struct Config {
    pub plane: PlaneRef,
    /// The name of this replica's pod.
    pub replica: String,
    pub trust_domain: TrustDomain,
    /// The proxy's image, which the plane publishes for `inject`.
    pub proxy_image: String,
    /// For the proxies that auto-injection adds.
    pub image_pull_policy: Option<borough_manifest::PullPolicy>,
    /// For those too, and published for `inject`.
    pub image_pull_secrets: Vec<String>,
    pub lifetimes: Lifetimes,
    /// A Secret in the plane's namespace. If set, its CA signs in place of a root of the plane's
    /// own.
    pub issuer_secret: Option<SecretName>,
    /// `None` stands for the plane's own address.
    pub jwt_issuer: Option<JwtIssuer>,
    /// The rate limit of each member.
    pub certificates_per_second: NonZeroU32,
}

impl Config {
    pub const CERTIFICATES_PER_SECOND: NonZeroU32 = NonZeroU32::new(200).expect("not zero");

    pub fn new(plane: PlaneRef, proxy_image: String) -> Self {
        let trust_domain = plane.default_trust_domain();
        Self {
            replica: plane.pod_name(0),
            plane,
            trust_domain,
            proxy_image,
            image_pull_policy: None,
            image_pull_secrets: Vec::new(),
            lifetimes: Lifetimes::DEFAULT,
            issuer_secret: None,
            jwt_issuer: None,
            certificates_per_second: Self::CERTIFICATES_PER_SECOND,
        }
    }

    pub(crate) fn ca_settings(&self) -> Settings {
        let Self { plane, trust_domain, lifetimes, issuer_secret, jwt_issuer, .. } = self.clone();
        Settings { plane, trust_domain, lifetimes, issuer_secret, jwt_issuer }
    }
}
