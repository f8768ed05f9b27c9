//! The names and formats that Borough's parts agree on. No I/O.
//!
//! Every name is a type that is parsed once, at the edge, so that code further in can put it in
//! an object name, a URI or a command without checking again.

pub mod annotations;
mod capability;
pub mod client_id;
pub mod connect;
pub mod document;
pub mod egress;
mod host_pattern;
pub mod http_syntax;
mod inject_request;
mod jwt_issuer;
pub mod keys;
mod lifetimes;
mod mode;
mod names;
mod plane;
pub mod pod;
pub mod policy;
pub mod ports;
pub mod proxy_protocol;
mod request_path;
mod revocation;
mod service_key;
mod spelling;
mod trust_record;
mod worker_count;

pub use capability::{Capabilities, Capability};
pub use host_pattern::{HostName, HostPattern, InvalidHost};
pub use inject_request::InjectRequest;
pub use jwt_issuer::JwtIssuer;
pub use lifetimes::{BadLifetimes, Lifetime, Lifetimes};
pub use mode::Mode;
pub use names::{
    AccountName, ClaimName, EgressName, Epoch, FaultName, FieldName, InvalidName, Namespace,
    ObjectUid, PeerName, PlaneName, PodUid, PolicyName, ProjectName, PublicHost, RolloutName,
    RouteObjectName, SecretName, SectionName, ServiceName, TemplateName, TracingName, TrustDomain,
};
pub use plane::{AUDIENCE_PREFIX, PlaneRef, Right, Role, SERVICE_PREFIX, shell_word};
pub use revocation::{MAX_REVOCATIONS, Revocation};
pub use service_key::{PEER_ZONE, ServiceKey};
pub use trust_record::{TrustRecord, TrustRecordError};
pub use worker_count::{InvalidWorkerCount, MAX_WORKERS, WorkerCount};

/// The release that this build belongs to.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The `signing_root` that a plane sends to a proxy whose certificate is of an earlier membership. No
/// certificate is of this root, so a proxy of any release then gets a new one.
pub const RENEW_NOW: &str = "renew";

/// The `tracing` target of the lines of a plane's audit trail.
pub const AUDIT_TARGET: &str = "borough::audit";
