//! Gives each controller and service the handles that it uses, and no others.

use std::sync::Arc;

use borough_cluster::{Cluster, tokens::TokenVerifier};
use borough_pki::tls::Keyring;
use parking_lot::Mutex;

use crate::{
    access::AccessControl,
    agents::Agents,
    audit::Audit,
    auto_inject::InjectionController,
    ca::{self, Ca, TrustAcks},
    claims::ClaimsController,
    config::Config,
    connect::{self, ConnectApi},
    control::{
        ControlApi, DiscoveryApi, FederationApi, GatewayApi, IdentityApi, ReplicaApi, ReportApi,
        SvidApi,
    },
    controller_status::SharedStatus,
    directory::DirectoryWriter,
    election::Election,
    federation::{FederationController, Imports, PeerPublisher},
    freshness::Freshness,
    ingest::Ingest,
    membership::{MemberControllers, OfferController},
    metrics::{store::MetricsStore, suggest::RuleChanges},
    projects::BindingsController,
    queries::Queries,
    replication::{Holders, Replication, ReplicationFeed},
    rollouts::RolloutController,
    scheduler::Scheduler,
    state::StateStore,
    status::EventRecorder,
    taps::Taps,
    tasks::Tasks,
    trust::TrustController,
    user_api::{
        HealthCheck, MetricsApi, OidcApi, PolicyApi, RolloutApi, RouteApi, StatApi, TapApi,
        TenancyApi, UserApi,
    },
};

/// All of a replica's handles. Only `run` sees them together.
pub(super) struct Wiring {
    pub(super) config: Arc<Config>,
    pub(super) cluster: Arc<dyn Cluster>,
    pub(super) election: Arc<Election>,
    pub(super) freshness: Arc<Freshness>,
    pub(super) ca: Arc<Ca>,
    pub(super) acks: Arc<TrustAcks>,
    /// The plane's own certificate. It trusts this plane's domain, and its peers' planes.
    pub(super) keyring: Arc<Keyring>,
    pub(super) state: Arc<StateStore>,
    pub(super) had_no_state: bool,
    pub(super) imports: Arc<Imports>,
    pub(super) publishing_peers: Arc<Mutex<()>>,
    pub(super) store: Arc<MetricsStore>,
    pub(super) rule_changes: Arc<RuleChanges>,
    pub(super) agents: Agents,
    pub(super) audit: Arc<Audit>,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) directory: DirectoryWriter,
    pub(super) status: SharedStatus,
}

/// The parts that start only once the plane knows its members.
pub(super) struct Services {
    pub(super) user_api: UserApi,
    pub(super) control_api: ControlApi,
    pub(super) replication: Arc<Replication>,
    pub(super) ingest: Arc<Ingest>,
}

impl Wiring {
    pub(super) fn trust_controller(&self) -> TrustController {
        TrustController {
            election: self.election.clone(),
            ca: self.ca.clone(),
            acks: self.acks.clone(),
            keyring: self.keyring.clone(),
            directory: self.directory.clone(),
            status: self.status.clone(),
            peers: self.peer_publisher(),
            poll_interval: ca::poll_interval(&*self.cluster),
        }
    }

    pub(super) fn peer_publisher(&self) -> PeerPublisher {
        PeerPublisher {
            publishing: self.publishing_peers.clone(),
            ca: self.ca.clone(),
            keyring: self.keyring.clone(),
            state: self.state.clone(),
            imports: self.imports.clone(),
            directory: self.directory.clone(),
        }
    }

    pub(super) fn federation_controller(&self) -> FederationController {
        FederationController {
            config: self.config.clone(),
            cluster: self.cluster.clone(),
            keyring: self.keyring.clone(),
            state: self.state.clone(),
            imports: self.imports.clone(),
            status: self.status.clone(),
            directory: self.directory.reader(),
            publisher: self.peer_publisher(),
            followers: Tasks::new(),
        }
    }

    pub(super) fn offer_controller(&self, members: &Arc<MemberControllers>) -> OfferController {
        OfferController {
            cluster: self.cluster.clone(),
            state: self.state.clone(),
            status: self.status.clone(),
            members: members.clone(),
            is_first_start: self.had_no_state,
            tasks: Tasks::new(),
        }
    }

    pub(super) fn member_controllers(&self) -> MemberControllers {
        MemberControllers {
            config: self.config.clone(),
            cluster: self.cluster.clone(),
            election: self.election.clone(),
            ca: self.ca.clone(),
            state: self.state.clone(),
            agents: self.agents.clone(),
            directory: self.directory.clone(),
            status: self.status.clone(),
            scheduler: self.scheduler.clone(),
            injection: InjectionController {
                config: self.config.clone(),
                cluster: self.cluster.clone(),
                election: self.election.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
            },
            bindings: BindingsController {
                last_logins: Agents::default(),
                config: self.config.clone(),
                cluster: self.cluster.clone(),
                election: self.election.clone(),
                state: self.state.clone(),
                agents: self.agents.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
            },
            claims: ClaimsController {
                config: self.config.clone(),
                election: self.election.clone(),
                state: self.state.clone(),
                agents: self.agents.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
            },
            rollouts: RolloutController {
                config: self.config.clone(),
                election: self.election.clone(),
                audit: self.audit.clone(),
                directory: self.directory.reader(),
                metrics: self.store.clone(),
                status: self.status.clone(),
            },
            events: EventRecorder {
                config: self.config.clone(),
                election: self.election.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
            },
        }
    }

    pub(super) fn services(&self) -> Services {
        let tokens = Arc::new(TokenVerifier::new(self.cluster.clone()));
        let store = self.store.clone();
        let taps = Arc::<Taps>::default();
        let feed = Arc::<ReplicationFeed>::default();
        let ingest = Arc::new(Ingest {
            store: store.clone(),
            taps: taps.clone(),
            acks: self.acks.clone(),
            status: self.status.clone(),
        });
        let holders = Arc::new(Holders::new(self.config.replica.clone(), store.clone()));
        let queries = Arc::new(Queries {
            directory: self.directory.reader(),
            status: self.status.clone(),
            store: store.clone(),
            rule_changes: self.rule_changes.clone(),
            holders: holders.clone(),
        });
        let control_api = self.control_api(tokens.clone(), &ingest, &feed, &queries);
        Services {
            user_api: self.user_api(&tokens, &queries, &taps, &control_api.discovery),
            control_api,
            replication: Arc::new(Replication {
                freshness: self.freshness.clone(),
                config: self.config.clone(),
                keyring: self.keyring.clone(),
                audit: self.audit.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
                ingest: ingest.clone(),
                store,
                taps,
                feed,
                holders,
            }),
            ingest,
        }
    }

    fn control_api(
        &self,
        tokens: Arc<TokenVerifier>,
        ingest: &Arc<Ingest>,
        feed: &Arc<ReplicationFeed>,
        queries: &Arc<Queries>,
    ) -> ControlApi {
        let Self { config, ca, keyring, audit, directory, .. } = self;
        ControlApi {
            identity: IdentityApi::new(
                config,
                tokens,
                ca.clone(),
                audit.clone(),
                directory.reader(),
                self.freshness.clone(),
            ),
            svid: SvidApi::new(
                config,
                keyring.clone(),
                ca.clone(),
                audit.clone(),
                directory.reader(),
                self.freshness.clone(),
            ),
            discovery: Arc::new(DiscoveryApi::new(
                keyring.clone(),
                audit.clone(),
                directory.reader(),
                self.freshness.clone(),
            )),
            reports: ReportApi::new(
                keyring.clone(),
                directory.reader(),
                ingest.clone(),
                ingest.taps.clone(),
                feed.clone(),
            ),
            federation: FederationApi {
                freshness: self.freshness.clone(),
                keyring: keyring.clone(),
                acks: self.acks.clone(),
                state: self.state.clone(),
                directory: directory.reader(),
                status: self.status.clone(),
            },
            gateway: GatewayApi::new(
                keyring.clone(),
                audit.clone(),
                directory.reader(),
                self.status.clone(),
                self.freshness.clone(),
            ),
            replica: ReplicaApi {
                status: self.status.clone(),
                freshness: self.freshness.clone(),
                keyring: keyring.clone(),
                directory: directory.reader(),
                store: ingest.store.clone(),
                taps: ingest.taps.clone(),
                feed: feed.clone(),
                queries: queries.clone(),
            },
        }
    }

    fn user_api(
        &self,
        tokens: &Arc<TokenVerifier>,
        queries: &Arc<Queries>,
        taps: &Arc<Taps>,
        discovery: &Arc<DiscoveryApi>,
    ) -> UserApi {
        let access = Arc::new(AccessControl::new(
            self.config.plane.clone(),
            self.cluster.clone(),
            tokens.clone(),
            self.agents.clone(),
            self.audit.clone(),
        ));
        let store = &self.store;
        let sessions = Arc::<connect::Registry>::default();
        UserApi {
            oidc: OidcApi { ca: self.ca.clone() },
            connect: ConnectApi {
                access: access.clone(),
                audit: self.audit.clone(),
                ca: self.ca.clone(),
                directory: self.directory.reader(),
                discovery: discovery.clone(),
                freshness: self.freshness.clone(),
                registry: sessions.clone(),
                ticket_interval: 2 * self.cluster.consent_interval(),
            },
            stat: StatApi {
                access: access.clone(),
                queries: queries.clone(),
                health: HealthCheck {
                    sessions,
                    freshness: self.freshness.clone(),
                    scheduler: self.scheduler.clone(),
                    config: self.config.clone(),
                    election: self.election.clone(),
                    ca: self.ca.clone(),
                    acks: self.acks.clone(),
                    status: self.status.clone(),
                },
            },
            tap: TapApi {
                config: self.config.clone(),
                access: access.clone(),
                directory: self.directory.reader(),
                store: store.clone(),
                taps: taps.clone(),
            },
            tenancy: TenancyApi {
                config: self.config.clone(),
                access: access.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
            },
            policy: PolicyApi {
                queries: queries.clone(),
                access: access.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
                store: store.clone(),
            },
            route: RouteApi {
                access: access.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
            },
            rollouts: RolloutApi { access: access.clone(), status: self.status.clone() },
            metrics: MetricsApi {
                config: self.config.clone(),
                access,
                ca: self.ca.clone(),
                audit: self.audit.clone(),
                directory: self.directory.reader(),
                status: self.status.clone(),
                store: store.clone(),
                taps: taps.clone(),
                scheduler: self.scheduler.clone(),
                queries: queries.clone(),
                unread: Default::default(),
            },
        }
    }
}
