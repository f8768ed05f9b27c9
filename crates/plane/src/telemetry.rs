//! The services that people call: stat, edges, health, tap, members, peers, policy and metrics.

mod edges;
mod health;
mod hearing;
mod history;
mod hub;
mod metrics;
mod party;
mod policy;
mod selector;
mod series;
mod stat;
mod store;
mod suggest;
mod tap_service;
mod taps;
mod tenancy;
#[cfg(test)]
mod tests;
mod totals;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use axum::routing::get;
use borough_api::keyed_semaphore::KeyedSemaphore;
use borough_api::v1::{
    API_DESCRIPTORS, EdgesRequest, EdgesResponse, HealthRequest, HealthResponse, HistoryResponse,
    StatRequest, StatResponse,
    policy_service_server::PolicyServiceServer,
    stat_service_server::{StatService, StatServiceServer},
    tap_service_server::TapServiceServer,
    tenancy_service_server::TenancyServiceServer,
};
use borough_config::Namespace;
use tonic::{Request, Response, Status, service::Routes};

pub(crate) use self::store::Speaker;
use self::{hub::Hub, store::Store, taps::Taps};
use crate::{
    Plane,
    access::{Call, Gate},
    directory::Directory,
    server::MAX_REQUEST_BYTES,
};

const TIDY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Telemetry {
    pub(crate) store: Store,
    pub(crate) taps: Taps,
    pub(crate) hub: Hub,
    scrapes: KeyedSemaphore<Namespace>,
    gate: Gate,
    plane: Arc<Plane>,
}

impl Telemetry {
    pub(crate) fn new(gate: Gate, plane: Arc<Plane>) -> Self {
        Self {
            store: Store::aligned_to(SystemTime::now()),
            hub: Hub::default(),
            taps: Taps::default(),
            scrapes: metrics::scrapes(),
            gate,
            plane,
        }
    }

    /// Health and reflection tell nothing of any namespace, and need no token.
    pub(crate) async fn routes(self: &Arc<Self>) -> Routes {
        macro_rules! limited {
            ($service:expr) => {
                $service.max_decoding_message_size(MAX_REQUEST_BYTES)
            };
        }
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_serving::<StatServiceServer<Self>>().await;
        reporter.set_serving::<TapServiceServer<tap_service::Service>>().await;
        reporter.set_serving::<TenancyServiceServer<Self>>().await;
        reporter.set_serving::<PolicyServiceServer<Self>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(API_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let built = "the descriptors were made at build time";
        let routes = Routes::new(limited!(StatServiceServer::from_arc(self.clone())))
            .add_service(limited!(TapServiceServer::new(tap_service::Service(self.clone()))))
            .add_service(limited!(TenancyServiceServer::from_arc(self.clone())))
            .add_service(limited!(PolicyServiceServer::from_arc(self.clone())))
            .add_service(limited!(health))
            .add_service(limited!(reflection().build_v1().expect(built)))
            .add_service(limited!(reflection().build_v1alpha().expect(built)));
        routes
            .into_axum_router()
            .route("/metrics", get(metrics::serve).with_state(self.clone()))
            .into()
    }

    pub(crate) async fn keep_tidy(&self) -> ! {
        loop {
            tokio::time::sleep(TIDY_INTERVAL).await;
            let directory = self.directory();
            for () in self.store.tidy(&directory, self.store.now()) {
                tokio::task::yield_now().await;
            }
            self.plane.audit.tidy(&self.directory());
            self.forget_deleted_pods();
        }
    }

    fn forget_deleted_pods(&self) {
        self.plane.board.send_if_modified(|board| {
            board.older_proxies.retain(|pod, _| self.store.knows(pod));
            board.exposures.extract_if(.., |pod, _| !self.store.knows(pod)).count() > 0
        });
    }

    fn directory(&self) -> Arc<Directory> {
        self.plane.directory()
    }
}

#[tonic::async_trait]
impl StatService for Telemetry {
    async fn stat(&self, request: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        let permit =
            self.gate.admit_stat(&Call::of(&request), &request.get_ref().namespace).await?;
        let (request, directory) = (request.into_inner(), self.directory());
        let figures =
            self.store.read(&permit, &directory, series::window(request.window)?, self.store.now());
        stat::stat(&figures, &directory, request).map(Response::new)
    }

    async fn history(
        &self,
        request: Request<StatRequest>,
    ) -> Result<Response<HistoryResponse>, Status> {
        let permit =
            self.gate.admit_stat(&Call::of(&request), &request.get_ref().namespace).await?;
        let (request, now) = (request.into_inner(), self.store.now());
        history::history(&self.store, &permit, &self.directory(), request, now).map(Response::new)
    }

    async fn edges(
        &self,
        request: Request<EdgesRequest>,
    ) -> Result<Response<EdgesResponse>, Status> {
        let permit =
            self.gate.admit_stat(&Call::of(&request), &request.get_ref().namespace).await?;
        let (request, directory) = (request.into_inner(), self.directory());
        let figures =
            self.store.read(&permit, &directory, series::window(request.window)?, self.store.now());
        edges::edges(&figures, &directory, request).map(Response::new)
    }

    async fn health(
        &self,
        request: Request<HealthRequest>,
    ) -> Result<Response<HealthResponse>, Status> {
        let permit =
            self.gate.admit_stat(&Call::of(&request), &request.get_ref().namespace).await?;
        Ok(Response::new(health::health(&permit, &self.plane, &self.store)))
    }
}
