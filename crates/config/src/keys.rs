//! Labels and annotations.

/// Label: the namespace of the plane that an object or an injected pod belongs to. A label's value
/// is too short for namespace and name together.
pub const PLANE_NAMESPACE: &str = "borough.mesh/plane-namespace";
/// Label: the name of that plane.
pub const PLANE_NAME: &str = "borough.mesh/plane-name";
/// Label on a plane's own objects: their [`Role`](crate::Role).
pub const ROLE: &str = "borough.mesh/role";
/// Label on the pod of the install's Job: which revision of that Job it belongs to.
pub const JOB_REVISION: &str = "borough.mesh/job-revision";
/// Annotation that the plane puts on a ConfigMap of which it keeps a copy. A ConfigMap that was made
/// anew or replaced lacks it, and is filled from the copy.
pub const COPIED: &str = "borough.mesh/copied";

/// Label on a ConfigMap that carries a document. Its name, not this label, gives the kind.
pub const DOCUMENT: &str = "borough.mesh/document";

/// Annotation on the NetworkPolicy of an Egress: the options that it was printed with, in JSON.
pub const FENCE_OPTIONS: &str = "borough.mesh/fence-options";

/// Label on the record of a Claim's instance, and on its objects: the instance's name.
pub const INSTANCE: &str = "borough.mesh/instance";
/// Annotation on an object of an instance: a hash of what was last applied.
pub const REVISION: &str = "borough.mesh/revision";
/// Annotation on a member's binding `….ceiling`: the Project that it consents to.
pub const PROJECT: &str = "borough.mesh/project";
/// Annotation on a roster: a copy of its Project's `mayOffer`, in JSON, for owners to read.
pub const MAY_OFFER: &str = "borough.mesh/may-offer";
/// Annotation on a member's binding `….ceiling`: [`ON`] if the member accepts `actAsOwner`.
pub const ACT_AS_OWNER: &str = "borough.mesh/act-as-owner";

/// Annotation on a pod: ports, separated by commas, that the app binds to loopback and that meshed
/// callers may reach all the same.
pub const LOOPBACK_PORTS: &str = "borough.mesh/loopback-ports";
/// Annotation on a pod: ports, separated by commas, whose traffic is carried as plain TCP even when
/// it is HTTP.
pub const OPAQUE_PORTS: &str = "borough.mesh/opaque-ports";
/// Annotation on a Service: [`OFF`] keeps calls to it and its pods out of the mesh. On a pod:
/// `rootless` or `nftables`.
pub const CAPTURE: &str = "borough.mesh/capture";
/// Annotation on a Service outside the plane's own namespace: the peers, separated by commas, to
/// which its owner agrees to export it.
pub const EXPORT_TO: &str = "borough.mesh/export-to";
/// Annotation on a pod: [`OFF`] makes `inject` leave it alone. [`ON`], or a plane's name, asks for
/// auto-injection.
pub const INJECT: &str = "borough.mesh/inject";
/// Annotation on a pod: a record of what injection added, so that it can be taken out again.
pub const INJECTED: &str = "borough.mesh/injected";
/// Annotation on a workload that a plane has injected: a copy of its pod's record of that.
pub const AUTO_INJECTED: &str = "borough.mesh/auto-injected";
/// Annotation on a pod: `json` or [`OFF`], for the access log of its proxy. `inject` reads it.
pub const ACCESS_LOG: &str = "borough.mesh/access-log";
/// Annotation on a pod: `preload`, `launcher` or [`OFF`].
pub const TAKEOVER: &str = "borough.mesh/takeover";
/// Annotation on a pod: `on` or [`OFF`].
pub const PROXY_VARIABLES: &str = "borough.mesh/proxy-variables";
/// Annotation on a pod: ports, separated by commas, whose connections reach the app behind a header of
/// the PROXY protocol.
pub const PROXY_PROTOCOL_PORTS: &str = "borough.mesh/proxy-protocol-ports";
/// Annotation on a pod: [`ON`] gives its containers the SPIFFE Workload API.
pub const WORKLOAD_API: &str = "borough.mesh/workload-api";
/// Annotation on a pod: the peers, separated by commas, whose bundles its Workload API also serves.
pub const WORKLOAD_API_PEERS: &str = "borough.mesh/workload-api-peers";
/// Annotation on a pod: how long its containers wait before they are told to stop.
pub const DRAIN_SECONDS: &str = "borough.mesh/drain-seconds";
/// Annotations on a pod: the resources of its proxy.
pub const PROXY_CPU_REQUEST: &str = "borough.mesh/proxy-cpu-request";
pub const PROXY_CPU_LIMIT: &str = "borough.mesh/proxy-cpu-limit";
pub const PROXY_MEMORY_REQUEST: &str = "borough.mesh/proxy-memory-request";
pub const PROXY_MEMORY_LIMIT: &str = "borough.mesh/proxy-memory-limit";
/// Annotation on a pod: with how many threads its proxy carries traffic.
pub const PROXY_WORKERS: &str = "borough.mesh/proxy-workers";

/// Annotation on a Service: how long a request may wait for the head of its response.
pub const TIMEOUT: &str = "borough.mesh/timeout";
/// Annotation on a Service: how often a request that failed may be sent again.
pub const RETRIES: &str = "borough.mesh/retries";
/// Annotation on a Service: the methods, separated by commas, that may be.
pub const RETRY_METHODS: &str = "borough.mesh/retry-methods";
/// Annotation on a Service: the statuses, separated by commas, after which they are.
pub const RETRY_STATUSES: &str = "borough.mesh/retry-statuses";
/// Annotation on a Service: retries as a percentage of requests.
pub const RETRY_BUDGET: &str = "borough.mesh/retry-budget";
/// Annotation on a Service: how many requests each of its pods takes at once.
pub const MAX_REQUESTS: &str = "borough.mesh/max-concurrent-requests";
/// Annotation on a Service: how many failed requests in a row eject an endpoint.
pub const EJECTION_FAILURES: &str = "borough.mesh/ejection-failures";
/// Annotation on a Service: how long an endpoint's first ejection lasts.
pub const EJECTION_TIME: &str = "borough.mesh/ejection-time";
/// Annotation on a Service: how long its longest does.
pub const MAX_EJECTION_TIME: &str = "borough.mesh/max-ejection-time";

/// Annotation on a Service: the peer's Service that gets its calls while it has no healthy endpoint.
pub const FALLBACK: &str = "borough.mesh/fallback";
/// Annotation on an exported Service: the peers' namespaces, as `PEER/NAMESPACE` and separated by
/// commas, whose fallbacks and routes may send it the calls of other namespaces.
pub const BACKEND_FOR: &str = "borough.mesh/backend-for";

/// Annotation on a Rollout's ConfigMap: `RUN/STEP` ends that step of that run, and `RUN/all` every step.
pub const PROMOTE: &str = "borough.mesh/promote";
/// Annotation on a Rollout's ConfigMap: the run to roll back.
pub const ABORT: &str = "borough.mesh/abort";
/// Annotation on a Rollout's ConfigMap: a run that was rolled back, and is to be followed by a new one.
pub const RETRY: &str = "borough.mesh/retry";

/// The value that turns a feature off.
pub const OFF: &str = "off";
/// The value that turns one on.
pub const ON: &str = "on";
