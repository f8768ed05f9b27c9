//! A plane's CA, as a value: each change makes a new one, which the plane stores before it uses it.
//!
//! Two things change it: the steps of a [`rotation`], which the plane takes by itself, and an
//! [`AdminCommand`].

mod certificate;
mod commands;
mod import;
mod jwt_keys;
mod jwt_report;
mod profile;
mod report;
mod rotation;
mod signer;
mod stored;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use borough_config::{
    AccountName, Epoch, JwtIssuer, Lifetimes, Namespace, PlaneRef, PodUid, Revocation, SecretName,
    TrustDomain,
};
use humantime::format_rfc3339_seconds as rfc3339;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};

use self::{certificate::Certificate, jwt_keys::JwtKeys, signer::Signer};
pub use self::{
    commands::{AdminCommand, CommandError},
    import::{ImportError, Intermediate},
    jwt_keys::{HostedCopy, JwtChange},
    jwt_report::{DescribedJwtKey, JwtRole, JwtSummary},
    report::{Concern, Described, Report, Rotation, Source, Step, Summary},
    rotation::{AckStatus, Change, Party, PendingAck, Reason, TrustAck},
    stored::StoredCaError,
};
use crate::{
    Fingerprint, Issued, RootSet, Roots, SpiffeId,
    jwt::{Audiences, JwtKey, JwtSvid},
    knock,
};

/// The CA. It has no `Debug`, so that its keys cannot reach a log.
#[derive(Clone)]
pub struct Authority {
    trust_domain: TrustDomain,
    sequence: u64,
    /// The first root of the line. Each later one was vouched for by the one before it.
    lineage: Fingerprint,
    root: Anchor,
    /// An imported root signs leaves itself: its own issuer may allow no CA under it.
    issuer: Option<Signer>,
    next: Option<Pending<Anchor>>,
    /// Earlier roots that still count. Their keys are gone.
    retiring: Vec<Pending<Certificate>>,
    /// Each a root's key, signed by the root before it. The newest is first.
    bridges: Vec<Certificate>,
    /// The longest that any leaf was given, and so the longest that an absent proxy can matter.
    longest_leaf: Duration,
    revoked: BTreeMap<Revocation, Revoked>,
    /// Digests of the public keys, and of the lineages, that were declared compromised.
    disowned: Vec<Fingerprint>,
    /// The IDs of the latest admin commands that were carried out.
    applied: Vec<String>,
    /// The root that was in use at the last backup.
    backed_up: Option<Fingerprint>,
    jwt: JwtKeys,
}

/// A root with its key. An imported intermediate is one too: were its corporate root trusted, a
/// sibling plane could sign our identities.
#[derive(Clone)]
struct Anchor {
    signer: Signer,
    /// The certificates above an imported one, which are only shown.
    imported: Option<Vec<Certificate>>,
}

/// A root that is on its way in or out.
#[derive(Clone)]
struct Pending<T> {
    root: T,
    since: SystemTime,
    /// When the admin forced the rotation, after which it waits for no acknowledgement.
    forced: Option<SystemTime>,
}

/// What is recorded of a revocation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revoked {
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// The pod's name, where the admin gave one.
    pub pod: Option<String>,
}

/// What the plane's install says of its CA.
#[derive(Debug, Clone)]
pub struct Settings {
    pub plane: PlaneRef,
    pub trust_domain: TrustDomain,
    pub lifetimes: Lifetimes,
    /// The Secret to follow, in place of roots of its own.
    pub issuer_secret: Option<SecretName>,
    /// `None` stands for the plane's own address.
    pub jwt_issuer: Option<JwtIssuer>,
}

/// Whom a leaf is for. Everything in the leaf but its key follows from this.
#[derive(Debug, Clone)]
pub enum Subject {
    /// The DNS names are for clients that do not know SPIFFE.
    Plane {
        dns_names: Vec<String>,
    },
    Pod {
        namespace: Namespace,
        account: AccountName,
        uid: PodUid,
        epoch: Option<Epoch>,
    },
    /// An app, which holds the key itself. Its leaf names no pod, and so the verifier of every release
    /// refuses it: a key that leaks from the app opens nothing in the mesh.
    App {
        namespace: Namespace,
        account: AccountName,
        dns_names: Vec<String>,
    },
    /// The shared dashboard's pod. Its leaf serves HTTPS under the DNS names, and is no client's,
    /// so it calls nobody in the mesh.
    Dashboard {
        namespace: Namespace,
        account: AccountName,
        uid: PodUid,
        dns_names: Vec<String>,
    },
    /// One pod of the plane's gateway.
    Gateway {
        plane: PlaneRef,
        uid: PodUid,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum IssueError {
    #[error("the request is not a signed PKCS#10 CSR for a P-256, P-384 or Ed25519 key")]
    Csr,
    #[error("the issuer expired at {}, and it is now {}", rfc3339(*.expired), rfc3339(*.now))]
    IssuerExpired { expired: SystemTime, now: SystemTime },
    #[error("cannot make a certificate: {0}")]
    Signing(#[from] rcgen::Error),
    #[error("the CA has no JWT key until the replica that writes is of this release")]
    NoJwtKey,
    #[error("cannot sign a JWT, as the system gives no random numbers")]
    JwtSigning,
}

impl Settings {
    pub fn issuer_of_jwts(&self) -> JwtIssuer {
        self.jwt_issuer.clone().unwrap_or_else(|| JwtIssuer::of_plane(&self.plane))
    }
}

impl Authority {
    /// Makes a CA with a new root and the default lifetimes.
    pub fn generate(trust_domain: TrustDomain, now: SystemTime) -> Result<Self, IssueError> {
        Self::with_own_root(trust_domain, &Lifetimes::DEFAULT, now)
    }

    pub fn with_own_root(
        trust_domain: TrustDomain,
        lifetimes: &Lifetimes,
        now: SystemTime,
    ) -> Result<Self, IssueError> {
        let root = Anchor::generate(&trust_domain, lifetimes, now)?;
        let issuer = root.new_issuer(&trust_domain, lifetimes, now)?;
        Ok(Self { issuer, ..Self::of_root(trust_domain, root) })
    }

    pub fn with_intermediate(trust_domain: TrustDomain, intermediate: &Intermediate) -> Self {
        Self::of_root(trust_domain, intermediate.0.clone())
    }

    fn of_root(trust_domain: TrustDomain, root: Anchor) -> Self {
        Self {
            trust_domain,
            sequence: Roots::FIRST_SEQUENCE,
            lineage: root.certificate().fingerprint(),
            root,
            issuer: None,
            next: None,
            retiring: Vec::new(),
            bridges: Vec::new(),
            longest_leaf: Duration::ZERO,
            revoked: BTreeMap::new(),
            disowned: Vec::new(),
            applied: Vec::new(),
            backed_up: None,
            jwt: JwtKeys::default(),
        }
    }

    /// Signs a leaf for the key in `csr`. After it come its issuer, and the bridges by which
    /// someone who knows only an earlier root can verify it.
    pub fn issue(
        &self,
        subject: &Subject,
        csr: &[u8],
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<Vec<CertificateDer<'static>>, IssueError> {
        Ok(self.issue_on_record(subject, csr, lifetime, now)?.0)
    }

    /// Like [`Self::issue`], and returns also what the audit trail records of the leaf.
    pub fn issue_on_record(
        &self,
        subject: &Subject,
        csr: &[u8],
        lifetime: Duration,
        now: SystemTime,
    ) -> Result<(Vec<CertificateDer<'static>>, Issued), IssueError> {
        let expiry = self.issuer_expiry();
        if now >= expiry {
            return Err(IssueError::IssuerExpired { expired: expiry, now });
        }
        let key = signer::key_of_csr(csr).ok_or(IssueError::Csr)?;
        let (leaf, issued) =
            profile::leaf(&self.trust_domain, subject, now, expiry.min(now + lifetime))?;
        let leaf = self.signer().sign(&leaf, &key, None)?;
        let bridges = self.bridges.iter().filter(|bridge| now < bridge.not_after);
        let above = self.issuer.iter().map(|issuer| &issuer.certificate).chain(bridges);
        Ok((
            [leaf].into_iter().chain(above.map(|certificate| certificate.der.clone())).collect(),
            issued,
        ))
    }

    pub fn issue_jwt(
        &self,
        issuer: &JwtIssuer,
        subject: &SpiffeId,
        audiences: &Audiences,
        now: SystemTime,
    ) -> Result<JwtSvid, IssueError> {
        let signer = self.jwt.signing.as_ref().ok_or(IssueError::NoJwtKey)?;
        signer.sign(issuer, subject, audiences, now).ok_or(IssueError::JwtSigning)
    }

    /// All that count: the one in use, then any that is coming or going.
    pub fn jwt_keys(&self) -> Vec<JwtKey> {
        self.jwt.published().cloned().collect()
    }

    pub fn trust_domain(&self) -> &TrustDomain {
        &self.trust_domain
    }

    /// All that count: the one in use, then any that is coming or going.
    pub fn roots(&self) -> Vec<CertificateDer<'static>> {
        self.counting().map(|root| root.der.clone()).collect()
    }

    /// The knocks of all the roots by which someone can verify a leaf: those that count, and the
    /// earlier ones that have signed a bridge.
    pub fn knocks(&self) -> BTreeSet<String> {
        let of_roots = self.counting().filter_map(|root| knock::of_root(&root.der));
        let of_bridges = self.bridges.iter().filter_map(|bridge| knock::of_signer(&bridge.der));
        of_roots.chain(of_bridges).collect()
    }

    pub fn roots_pem(&self) -> String {
        self.counting().map(Certificate::pem).collect()
    }

    pub fn root_set(&self) -> RootSet {
        RootSet { roots: self.roots(), sequence: self.sequence, lineage: self.lineage.to_string() }
    }

    /// The root under which leaves are signed.
    pub fn signing_root(&self) -> Fingerprint {
        self.root.certificate().fingerprint()
    }

    /// The certificate whose key signs leaves.
    pub fn signing_issuer(&self) -> Fingerprint {
        self.signer().certificate.fingerprint()
    }

    pub fn root_expiry(&self) -> SystemTime {
        self.root.certificate().not_after
    }

    pub fn issuer_expiry(&self) -> SystemTime {
        self.signer().certificate.not_after
    }

    pub fn revoked(&self) -> impl Iterator<Item = &Revocation> {
        self.revoked.keys()
    }

    fn signer(&self) -> &Signer {
        self.issuer.as_ref().unwrap_or(&self.root.signer)
    }

    fn counting(&self) -> impl Iterator<Item = &Certificate> {
        let next = self.next.iter().map(|next| next.root.certificate());
        [self.root.certificate()]
            .into_iter()
            .chain(next)
            .chain(self.retiring.iter().map(|old| &old.root))
    }
}

impl RootSet {
    /// When the CA was made, for as long as its first root is among these. For an imported root it
    /// is about when that certificate was issued, which is earlier.
    pub fn created(&self) -> Option<SystemTime> {
        let first =
            self.roots.iter().find(|root| Fingerprint::of(root).to_string() == self.lineage);
        Some(Certificate::from_der(first?.clone())?.not_before + profile::BACKDATING)
    }
}

impl Anchor {
    fn generate(
        domain: &TrustDomain,
        lifetimes: &Lifetimes,
        now: SystemTime,
    ) -> Result<Self, IssueError> {
        let signer = Signer::self_signed(&profile::root(domain, now, now + lifetimes.root)?)?;
        Ok(Self { signer, imported: None })
    }

    /// `None` for an imported one.
    fn new_issuer(
        &self,
        domain: &TrustDomain,
        lifetimes: &Lifetimes,
        now: SystemTime,
    ) -> Result<Option<Signer>, IssueError> {
        let issuer =
            profile::issuer(domain, now, self.certificate().not_after.min(now + lifetimes.issuer))?;
        Ok(self.imported.is_none().then(|| self.signer.sign_new_key(&issuer)).transpose()?)
    }

    fn certificate(&self) -> &Certificate {
        &self.signer.certificate
    }
}
