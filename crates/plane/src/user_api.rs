//! The services that people and scrapers call. Each reads with a permit from `access`, but for `oidc`,
//! which has only public keys.

mod health;
mod limits;
mod oidc;
mod policy;
mod prometheus;
mod rollouts;
mod route;
mod stat;
mod tap;
mod tenancy;

use std::sync::Arc;

use axum::routing::get;
use borough_api::v1::{
    API_DESCRIPTORS, policy_service_server::PolicyServiceServer,
    rollout_service_server::RolloutServiceServer, route_service_server::RouteServiceServer,
    stat_service_server::StatServiceServer, tap_service_server::TapServiceServer,
    tenancy_service_server::TenancyServiceServer,
};
use tonic::service::Routes;

pub(crate) use self::{
    health::HealthCheck, oidc::OidcApi, policy::PolicyApi, prometheus::MetricsApi,
    rollouts::RolloutApi, route::RouteApi, stat::StatApi, tap::TapApi, tenancy::TenancyApi,
};
use crate::{connect::ConnectApi, limits::MAX_REQUEST_BYTES};

pub(crate) struct UserApi {
    pub(crate) stat: StatApi,
    pub(crate) tap: TapApi,
    pub(crate) tenancy: TenancyApi,
    pub(crate) policy: PolicyApi,
    pub(crate) rollouts: RolloutApi,
    pub(crate) route: RouteApi,
    pub(crate) metrics: MetricsApi,
    pub(crate) oidc: OidcApi,
    pub(crate) connect: ConnectApi,
}

impl UserApi {
    /// Adds gRPC's health and reflection services, which need no token as they tell nothing of any
    /// namespace.
    pub(crate) async fn into_routes(self) -> Routes {
        macro_rules! limited {
            ($service:expr) => {
                $service.max_decoding_message_size(MAX_REQUEST_BYTES)
            };
        }
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_serving::<StatServiceServer<StatApi>>().await;
        reporter.set_serving::<TapServiceServer<TapApi>>().await;
        reporter.set_serving::<TenancyServiceServer<TenancyApi>>().await;
        reporter.set_serving::<PolicyServiceServer<PolicyApi>>().await;
        reporter.set_serving::<RolloutServiceServer<RolloutApi>>().await;
        reporter.set_serving::<RouteServiceServer<RouteApi>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(API_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let built = "the descriptors were made at build time";
        let routes = Routes::new(limited!(StatServiceServer::new(self.stat)))
            .add_service(limited!(TapServiceServer::new(self.tap)))
            .add_service(limited!(TenancyServiceServer::new(self.tenancy)))
            .add_service(limited!(PolicyServiceServer::new(self.policy)))
            .add_service(limited!(RolloutServiceServer::new(self.rollouts)))
            .add_service(limited!(RouteServiceServer::new(self.route)))
            .add_service(limited!(health))
            .add_service(limited!(reflection().build_v1().expect(built)))
            .add_service(limited!(reflection().build_v1alpha().expect(built)));
        let metrics = get(prometheus::serve).with_state(Arc::new(self.metrics));
        let router = self.connect.add_to(routes).into_axum_router().route("/metrics", metrics);
        self.oidc.add_to(router).into()
    }
}
