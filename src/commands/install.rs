//! `borough install`.

mod gateway;

use std::time::Duration;

use anyhow::{Result, bail};
use borough_admin::live::LiveNamespace;
use borough_config::{
    JwtIssuer, Lifetime, Namespace, PlaneRef, PublicHost, SecretName, TrustDomain,
};
use borough_manifest::{
    CaOptions, Consent, ImageRef, Install, LogLevel, PullPolicy, Quantity, Resources,
};
use serde_json::Value;

use crate::{output, scope::Scope};

const ASKING_TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Borough's image, with a tag or a digest. Proxies use it too
    #[arg(long)]
    image: ImageRef,
    #[command(flatten)]
    container: ContainerOptions,
    /// The host part of identities [default: <name>.<namespace>.borough]
    #[arg(long, value_name = "DOMAIN")]
    trust_domain: Option<TrustDomain>,
    /// With two, the loss of either holds up no new pod and loses no figures
    #[arg(long, value_name = "N", default_value_t = 1)]
    replicas: u32,
    #[command(flatten)]
    joining: Joining,
    /// The plane's CPU request
    #[arg(long, value_name = "QUANTITY")]
    cpu_request: Option<Quantity>,
    /// The plane's CPU limit
    #[arg(long, value_name = "QUANTITY")]
    cpu_limit: Option<Quantity>,
    /// The plane's memory request
    #[arg(long, value_name = "QUANTITY")]
    memory_request: Option<Quantity>,
    /// The plane's memory limit
    #[arg(long, value_name = "QUANTITY")]
    memory_limit: Option<Quantity>,
    /// Add a shared dashboard, for a login proxy that browsers reach at this host
    #[arg(long, value_name = "HOST")]
    dashboard_host: Option<PublicHost>,
    #[command(flatten)]
    ca: CaFlags,
    #[command(flatten)]
    gateway: gateway::Flags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The CA")]
struct CaFlags {
    /// Of a proxy's certificate, from 10m to 7d [default: 1d]
    #[arg(long, value_name = "LIFETIME")]
    leaf_lifetime: Option<Lifetime>,
    /// Of the issuer: three times the leaf's or more [default: 90d]
    #[arg(long, value_name = "LIFETIME")]
    issuer_lifetime: Option<Lifetime>,
    /// Of the root: twice the issuer's or more, from 1d to 7300d [default: 1825d]
    #[arg(long, value_name = "LIFETIME")]
    root_lifetime: Option<Lifetime>,
    /// Sign with the CA in this Secret's tls.crt and tls.key, and follow its changes
    #[arg(long, value_name = "NAME")]
    issuer_secret: Option<SecretName>,
    /// The https:// URL at which verifiers find the keys of JWT-SVIDs [default: the plane's Service]
    #[arg(long, value_name = "URL")]
    jwt_issuer: Option<JwtIssuer>,
}

impl From<CaFlags> for CaOptions {
    fn from(
        CaFlags { leaf_lifetime, issuer_lifetime, root_lifetime, issuer_secret, jwt_issuer }: CaFlags,
    ) -> Self {
        Self { leaf_lifetime, issuer_lifetime, root_lifetime, issuer_secret, jwt_issuer }
    }
}

/// What the plane's container and the proxy's have in common.
#[derive(clap::Args)]
pub struct ContainerOptions {
    /// Always, IfNotPresent or Never
    #[arg(long, value_name = "POLICY")]
    pub image_pull_policy: Option<PullPolicy>,
    /// A Secret with credentials for the image. May be repeated
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    pub image_pull_secrets: Vec<String>,
    /// error, warn, info, debug or trace [default: info]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<LogLevel>,
}

/// What `install` and `enroll` have in common.
#[derive(clap::Args)]
pub struct Joining {
    /// Let the plane add the proxy to this namespace's workloads that ask. This amounts to `edit`
    #[arg(long)]
    auto_inject: bool,
    /// Let the plane follow this namespace's real HTTPRoutes and GRPCRoutes. `admin` usually cannot grant this
    #[arg(long)]
    gateway_routes: bool,
    /// Do not ask a cluster whether objects of yours have the names that this needs
    #[arg(long)]
    offline: bool,
}

impl Joining {
    pub fn consent(&self) -> Consent {
        Consent {
            auto_inject: self.auto_inject,
            gateway_routes: self.gateway_routes,
            ..Consent::default()
        }
    }

    pub async fn print(
        &self,
        scope: &Scope,
        plane: &PlaneRef,
        namespace: &Namespace,
        objects: &[Value],
    ) -> Result<()> {
        if !self.offline {
            refuse_taken_names(scope, plane, namespace, objects).await?;
        }
        output::objects(scope.output, objects)
    }
}

/// Fails if an object that is not Borough's has one of the names, since `kubectl apply` would merge
/// into it without a word. If no cluster answers, it passes.
pub async fn refuse_taken_names(
    scope: &Scope,
    plane: &PlaneRef,
    namespace: &Namespace,
    objects: &[Value],
) -> Result<()> {
    // The login has a time limit of its own, as its user may have to sign in.
    let Ok(login) = scope.login().await else { return Ok(()) };
    let ask = LiveNamespace { client: login.client(), namespace }.taken_names(plane, objects);
    let taken = tokio::time::timeout(ASKING_TIME_LIMIT, ask).await.ok();
    if let Some(taken) = taken.filter(|taken| !taken.is_empty()) {
        bail!(
            "namespace {namespace} has objects that are not Borough's under names that plane {plane} needs: {}. Rename them, or give the plane another name",
            taken.join(", ")
        );
    }
    Ok(())
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let plane = scope.offline_at_home()?;
        let Self {
            image,
            container,
            trust_domain,
            replicas,
            joining,
            cpu_request,
            cpu_limit,
            memory_request,
            memory_limit,
            dashboard_host,
            ca,
            gateway,
        } = self;
        let ContainerOptions { image_pull_policy, image_pull_secrets, log_level } = container;
        let resources = Resources { cpu_request, cpu_limit, memory_request, memory_limit };
        let install = Install {
            plane,
            image,
            image_pull_policy,
            image_pull_secrets,
            trust_domain,
            replicas,
            consent: joining.consent(),
            resources,
            log_level,
            dashboard_host,
            gateway: gateway.into_options(),
            ca: ca.into(),
        };
        joining.print(scope, &install.plane, &install.plane.namespace, &install.objects()?).await
    }
}
