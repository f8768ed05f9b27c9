//! The objects of a plane. `charts/borough` must render the same.

mod dashboard;
mod gateway;
mod pod_spec;
mod protect;

use borough_config::{
    BadLifetimes, JwtIssuer, Lifetime, Lifetimes, Namespace, PlaneRef, PublicHost, Role,
    SecretName, TrustDomain, keys, pod, ports,
};
use serde_json::{Value, json};

use crate::{
    BadGateway, GatewayOptions, ImageRef, InvalidOption, LogLevel, PullPolicy, RequestAboveLimit,
    Resources, container,
    enroll::{Consent, for_gateway_routes, member_rights},
    objects::{Objects, forward_role, named, named_rule},
    options, resources,
};

/// No replica needs a quorum, and each holds all the metrics, so more would only cost.
pub const MAX_REPLICAS: u32 = 3;

/// A plane to install.
#[derive(Debug, Clone)]
pub struct Install {
    pub plane: PlaneRef,
    /// Runs the plane, and is the default for its proxies.
    pub image: ImageRef,
    pub image_pull_policy: Option<PullPolicy>,
    pub image_pull_secrets: Vec<String>,
    /// `None` stands for [`PlaneRef::default_trust_domain`].
    pub trust_domain: Option<TrustDomain>,
    pub replicas: u32,
    /// What the plane's own namespace allows the plane.
    pub consent: Consent,
    pub resources: Resources,
    pub log_level: Option<LogLevel>,
    /// Adds a shared dashboard, which answers to this host.
    pub dashboard_host: Option<PublicHost>,
    /// Adds a gateway, for peers whose pods and ours cannot reach each other.
    pub gateway: Option<GatewayOptions>,
    pub ca: CaOptions,
}

/// `None` stands for the default.
#[derive(Debug, Clone, Default)]
pub struct CaOptions {
    pub leaf_lifetime: Option<Lifetime>,
    pub issuer_lifetime: Option<Lifetime>,
    pub root_lifetime: Option<Lifetime>,
    pub issuer_secret: Option<SecretName>,
    pub jwt_issuer: Option<JwtIssuer>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum InstallError {
    #[error("{0} belongs to the cluster, not to a tenant: install the plane in your own namespace")]
    SystemNamespace(Namespace),
    #[error("a plane has 1 to {MAX_REPLICAS} replicas")]
    Replicas,
    #[error(transparent)]
    Option(#[from] InvalidOption),
    #[error(transparent)]
    Resources(#[from] RequestAboveLimit),
    #[error(transparent)]
    Lifetimes(#[from] BadLifetimes),
    #[error(transparent)]
    Gateway(#[from] BadGateway),
}

impl Install {
    pub fn new(plane: PlaneRef, image: ImageRef) -> Self {
        Self {
            plane,
            image,
            image_pull_policy: None,
            image_pull_secrets: Vec::new(),
            trust_domain: None,
            replicas: 1,
            consent: Consent::default(),
            resources: Resources::default(),
            log_level: None,
            dashboard_host: None,
            gateway: None,
            ca: CaOptions::default(),
        }
    }

    /// Everything to apply, with what the plane needs ahead of the plane itself.
    pub fn objects(&self) -> Result<Vec<Value>, InstallError> {
        let namespace = &self.plane.namespace;
        if namespace.is_system() {
            return Err(InstallError::SystemNamespace(namespace.clone()));
        }
        if !(1..=MAX_REPLICAS).contains(&self.replicas) {
            return Err(InstallError::Replicas);
        }
        self.ca.lifetimes()?;
        let own = Objects { plane: &self.plane, namespace };
        let accounts = [Role::Plane, Role::Agent, Role::Stat, Role::Tap];
        let mut objects = Vec::from(accounts.map(|role| own.account(role)));
        objects.extend(member_rights(&own, &self.consent));
        objects.extend(for_gateway_routes(&own, &self.consent));
        objects.extend(rights(&own, self.ca.issuer_secret.as_ref()));
        objects.extend(state(&own));
        objects.push(metrics_secret(&own));
        objects.extend(protect::objects(self, &own)?);
        objects.extend([
            service(&own),
            disruption_budget(&own, Role::Plane),
            self.stateful_set(&own)?,
        ]);
        if let Some(host) = &self.dashboard_host {
            objects.extend(dashboard::objects(self, &own, host)?);
        }
        if let Some(options) = &self.gateway {
            objects.extend(gateway::objects(self, &own, options)?);
        }
        Ok(objects)
    }

    /// A pod's `imagePullSecrets`.
    fn pull_secrets(&self) -> Result<Option<Vec<Value>>, InvalidOption> {
        let secrets = options::pull_secrets(&self.image_pull_secrets)?;
        let secrets: Vec<_> = secrets.iter().map(|name| json!({"name": name})).collect();
        Ok((!secrets.is_empty()).then_some(secrets))
    }

    fn stateful_set(&self, own: &Objects) -> Result<Value, InstallError> {
        let mut set = own.blank("apps/v1", "StatefulSet", Role::Plane);
        set["metadata"]["name"] = json!(self.plane.service_name());
        set["spec"] = json!({
            "serviceName": self.plane.service_name(),
            "replicas": self.replicas,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": own.labels(Role::Plane)},
            "template": {
                "metadata": {"labels": own.labels(Role::Plane)},
                "spec": container::without_unset(json!({
                    "serviceAccountName": self.plane.object_name(Role::Plane),
                    "enableServiceLinks": false,
                    "topologySpreadConstraints": pod_spec::spread(&own.labels(Role::Plane)),
                    "imagePullSecrets": self.pull_secrets()?,
                    "containers": [self.container()?],
                })),
            },
        });
        Ok(set)
    }

    fn container(&self) -> Result<Value, RequestAboveLimit> {
        let trust_domain =
            self.trust_domain.clone().unwrap_or_else(|| self.plane.default_trust_domain());
        let mut args = Vec::new();
        for (flag, value) in [
            ("--plane", Some(self.plane.to_string())),
            ("--trust-domain", Some(trust_domain.to_string())),
            ("--proxy-image", Some(self.image.to_string())),
            ("--leaf-lifetime", self.ca.leaf_lifetime.as_ref().map(ToString::to_string)),
            ("--issuer-lifetime", self.ca.issuer_lifetime.as_ref().map(ToString::to_string)),
            ("--root-lifetime", self.ca.root_lifetime.as_ref().map(ToString::to_string)),
            ("--issuer-secret", self.ca.issuer_secret.as_ref().map(ToString::to_string)),
            ("--jwt-issuer", self.ca.jwt_issuer.as_ref().map(ToString::to_string)),
            (
                "--image-pull-policy",
                self.image_pull_policy.map(|policy| policy.as_str().to_owned()),
            ),
        ] {
            args.extend(value.into_iter().flat_map(|value| [flag.to_owned(), value]));
        }
        args.extend(
            self.image_pull_secrets.iter().map(|name| format!("--image-pull-secret={name}")),
        );
        let replica = container::field_variable(pod::REPLICA_VARIABLE, "metadata.name");
        // Freed pages would otherwise be handed out again for buffers that never touch them.
        let allocator = json!({"name": "MIMALLOC_PURGE_DELAY", "value": "0"});
        Ok(container::without_unset(json!({
            "name": "plane",
            "image": self.image.as_str(),
            "imagePullPolicy": self.image_pull_policy.map(PullPolicy::as_str),
            "command": [pod::PLANE_PROGRAM],
            "args": args,
            "env": Value::from_iter([replica, container::memory_limit_variable(), allocator].into_iter().chain(self.log_level.map(container::log_variable))),
            "ports": [
                {"name": "api", "containerPort": ports::API},
                {"name": "control", "containerPort": ports::CONTROL},
                {"name": "health", "containerPort": ports::HEALTH},
            ],
            "readinessProbe": container::readiness_probe(2),
            "livenessProbe": container::liveness_probe(),
            "resources": self.resources.field(&resources::PLANE)?,
            "securityContext": container::security_context(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        })))
    }
}

impl CaOptions {
    pub fn lifetimes(&self) -> Result<Lifetimes, BadLifetimes> {
        Lifetimes::new(
            self.leaf_lifetime.as_ref(),
            self.issuer_lifetime.as_ref(),
            self.root_lifetime.as_ref(),
        )
    }
}

/// The CA's Secret, empty, as the install has it.
pub fn ca_secret(plane: &PlaneRef) -> Value {
    let [secret, ..] = state(&Objects { plane, namespace: &plane.namespace });
    secret
}

/// The objects for the plane's copies, empty. They are no part of the install: `borough protect`
/// creates them. The CA's comes last, so that the others are there once that is.
pub fn copies(plane: &PlaneRef) -> Vec<Value> {
    let own = Objects { plane, namespace: &plane.namespace };
    let copy = |kind, role| named(own.blank("v1", kind, role), &plane.copy_name(role));
    let mut copies = Vec::from(Role::COPIED_CONFIG_MAPS.map(|role| copy("ConfigMap", role)));
    copies.push(copy("Secret", Role::Ca));
    copies
}

fn rights(own: &Objects, issuer_secret: Option<&SecretName>) -> [Value; 4] {
    let mut lease = own.own_rule("leases", &[Role::Plane], &["get", "create", "patch"]);
    lease["apiGroups"] = json!(["coordination.k8s.io"]);
    let config_maps = [Role::Ca, Role::State, Role::Imports, Role::Policies];
    let copied_config_maps = Role::COPIED_CONFIG_MAPS.map(|role| own.plane.copy_name(role));
    let mut plane = vec![
        own.own_rule("secrets", &[Role::Ca, Role::Metrics], &["get", "patch"]),
        named_rule("secrets", &[own.plane.copy_name(Role::Ca)], &["get", "patch"]),
        own.own_rule("configmaps", &config_maps, &["get", "patch"]),
        named_rule("configmaps", &copied_config_maps, &["get", "patch"]),
        own.mint_rule(&[Role::Agent]),
        lease,
    ];
    plane.extend(issuer_secret.map(|name| named_rule("secrets", &[name.to_string()], &["get"])));
    [
        own.role(Role::Plane, &plane),
        own.binding(Role::Plane, own.subject(Role::Plane)),
        forward_role(own.plane),
        own.binding(Role::Forward, own.subject(Role::Stat)),
    ]
}

/// The plane fills these. They have no `data` field, so that no later apply owns or resets it.
/// Their annotations ask Helm, Argo CD and Flux not to delete them. kubectl has no such annotation,
/// which is why the plane also keeps [`copies`].
fn state(own: &Objects) -> [Value; 6] {
    let mut ca = own.blank("v1", "Secret", Role::Ca);
    ca["type"] = json!("Opaque");
    let [report, trust, state, imports, policies] =
        [Role::Ca, Role::Trust, Role::State, Role::Imports, Role::Policies]
            .map(|role| own.blank("v1", "ConfigMap", role));
    [ca, report, trust, state, imports, policies].map(|mut object| {
        object["metadata"]["annotations"] = json!({
            "helm.sh/resource-policy": "keep",
            "argocd.argoproj.io/sync-options": "Prune=false,Delete=false,Replace=false",
            // An application would otherwise be out of sync for as long as the object is kept.
            "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
            "kustomize.toolkit.fluxcd.io/prune": "disabled",
        });
        object
    })
}

/// The plane fills this too. Unlike the CA, it goes when a Helm release does.
fn metrics_secret(own: &Objects) -> Value {
    let mut secret = own.blank("v1", "Secret", Role::Metrics);
    secret["type"] = json!("Opaque");
    secret
}

fn service(own: &Objects) -> Value {
    let mut service = own.blank("v1", "Service", Role::Plane);
    service["metadata"]["name"] = json!(own.plane.service_name());
    service["metadata"]["annotations"] = json!({keys::CAPTURE: keys::OFF});
    service["spec"] = json!({
        "selector": own.labels(Role::Plane),
        "ports": [{"name": "api", "port": ports::API}, {"name": "control", "port": ports::CONTROL}],
    });
    service
}

/// One pod at a time may go, so a single replica holds up no drain of its node.
fn disruption_budget(own: &Objects, role: Role) -> Value {
    let mut budget = own.blank("policy/v1", "PodDisruptionBudget", role);
    budget["spec"] = json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": own.labels(role)}});
    budget
}
