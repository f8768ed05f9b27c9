//! `borough federation`.

mod trust;

use anyhow::Result;
use borough_api::{ClientError, Login, LoginError};
use borough_config::{
    Namespace, PeerName, PlaneName, PlaneRef, TrustRecord,
    document::{Body, BundleSpec, Document, HostPort},
};
use borough_pki::Roots;

use crate::{
    output::{self, Format},
    scope::{Access, Scope},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print this plane's public bundle, for the admin of another plane
    Bundle {
        /// Where planes of other clusters reach this one's port 7444 [default: its Service]
        #[arg(long, value_name = "HOST:PORT")]
        endpoint: Option<HostPort>,
    },
    /// Print a Federation that trusts another plane's bundle, for `kubectl apply`
    Trust(Box<trust::Args>),
    /// Show each peer: what it is trusted for, what is exported, and whether it is followed
    Status {
        #[command(flatten)]
        access: Access,
    },
}

impl Command {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        match self {
            Self::Bundle { endpoint } => bundle(scope, endpoint).await,
            Self::Trust(args) => args.run(scope).await,
            Self::Status { access } => {
                let client = access.connect_to_plane(scope).await?;
                let peers = client.peers().await?;
                if peers.peers.is_empty() && scope.output.is_none() {
                    output::note(&format!(
                        "Plane {} trusts no other. `borough check` shows any Federation that it rejected.",
                        client.plane()
                    ));
                }
                output::report(scope.output, output::peers::json(client.plane(), &peers), || {
                    output::peers::text(&peers)
                })
            }
        }
    }
}

async fn bundle(scope: &Scope, endpoint: Option<HostPort>) -> Result<()> {
    let (login, namespace, plane) = scope.online().await?;

    let record = match published(&*login, &plane, &plane.namespace).await {
        Err(error) if namespace != plane.namespace => {
            output::note(&format!(
                "warning: {error}\nThis is the copy in {namespace}, which whoever may write there could have changed."
            ));
            published(&*login, &plane, &namespace).await?
        }
        record => record?,
    };
    let roots = Roots::of_record(&record)?;
    output::note(&format!(
        "The trust domain is {}. Tell the peer's admin this by another way, for --fingerprint:",
        record.trust_domain
    ));
    roots.iter().for_each(|root| output::note(&format!("  {}", root.fingerprint())));
    let spec = BundleSpec {
        trust_domain: record.trust_domain,
        endpoint: endpoint.unwrap_or_else(|| HostPort::of_plane(&plane)),
        roots: roots.to_bundle(),
    };
    let bundle = Document::Bundle(Body::new(peer_name(&plane)?, spec));
    output::report(scope.output.or(Some(Format::Yaml)), bundle.to_value(), String::new)
}

async fn published(
    login: &dyn Login,
    plane: &PlaneRef,
    namespace: &Namespace,
) -> Result<TrustRecord> {
    match login.trust_record(plane, namespace).await {
        Err(LoginError::NotFound(_)) => {
            Err(ClientError::NoPlane { plane: plane.clone(), namespace: namespace.clone() }.into())
        }
        record => Ok(record?),
    }
}

/// What peers call the plane, unless they choose otherwise.
fn peer_name(plane: &PlaneRef) -> Result<PeerName> {
    let long = format!("{}-{}", plane.namespace, plane.name)
        .parse()
        .ok()
        .filter(|_| plane.name != PlaneName::default());
    Ok(long.map_or_else(|| plane.namespace.as_str().parse(), Ok)?)
}
