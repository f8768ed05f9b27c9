//! `borough federation`.

mod trust;

use anyhow::{Result, anyhow};
use borough_admin::federation::{peer_name, published};
use borough_config::{
    PlaneName, PlaneRef,
    document::{Body, BundleSpec, Document, FederationSpec, HostPort, Location},
};
use borough_pki::Roots;

use crate::{
    access::Access,
    output::{self, Format},
    scope::Scope,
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
    /// Print the Federations that make two planes of one namespace siblings, for a blue/green move
    #[command(
        after_help = "Each then counts the other's workloads as its own, in the members that they share.

Example:
  borough federation siblings blue green -n team-a | kubectl apply -f -"
    )]
    Siblings {
        /// The name of one plane
        one: PlaneName,
        /// The name of the other
        other: PlaneName,
    },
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
            Self::Siblings { one, other } => siblings(scope, [one, other]).await,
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
    for root in roots.iter() {
        output::note(&format!("  {}", root.fingerprint()));
    }
    let spec = BundleSpec {
        trust_domain: record.trust_domain,
        endpoint: endpoint.unwrap_or_else(|| HostPort::of_plane(&plane)),
        roots: roots.to_bundle(),
    };
    let bundle = Document::Bundle(Body::new(peer_name(&plane)?, spec));
    output::report(scope.output.or(Some(Format::Yaml)), bundle.to_value(), String::new)
}

/// The roots come from the cluster itself, so there is no bundle to pass on and no fingerprint to compare.
async fn siblings(scope: &Scope, names: [PlaneName; 2]) -> Result<()> {
    let login = scope.login().await?;
    let (namespace, _) = scope.offline()?;
    let [one, other] = names.map(|name| PlaneRef { namespace: namespace.clone(), name });
    let mut objects = Vec::new();
    for (plane, sibling) in [(&one, &other), (&other, &one)] {
        let record = published(&*login, sibling, &namespace).await?;
        let spec = FederationSpec {
            roots: Roots::of_record(&record)?.to_bundle(),
            trust_domain: record.trust_domain,
            endpoint: HostPort::of_plane(sibling),
            cluster: Location::Same,
            sibling: true,
            namespaces: Default::default(),
            exports: Default::default(),
        };
        let federation =
            Document::Federation(Body::new(format!("sibling-{}", sibling.name).parse()?, spec));
        objects.extend(
            borough_manifest::render(plane, &federation).map_err(|flaw| anyhow!(flaw.problem))?,
        );
    }
    output::note(&format!(
        "With this, {one} and {other} each count the other's workloads as their own. Move none before `borough check` passes for both."
    ));
    output::objects(scope.output, &objects)
}
