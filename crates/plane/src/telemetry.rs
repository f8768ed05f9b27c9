//! The services that people call: stat, edges, health, tap, members and peers.

mod edges;
mod health;
mod history;
mod party;
mod selector;
mod series;
mod stat;
mod store;
mod tap_service;
mod taps;
mod tenancy;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use borough_api::v1::{
    EdgesRequest, EdgesResponse, HealthRequest, HealthResponse, StatRequest, StatResponse,
    stat_service_server::{StatService, StatServiceServer},
    tap_service_server::TapServiceServer,
    tenancy_service_server::TenancyServiceServer,
};
use tonic::{Request, Response, Status, service::Routes};

use self::{store::Store, taps::Taps};
use crate::{
    Plane,
    access::{self, Gate},
    directory::Directory,
    server::MAX_REQUEST_BYTES,
};

const TIDY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Telemetry {
    pub(crate) store: Store,
    pub(crate) taps: Taps,
    gate: Gate,
    plane: Arc<Plane>,
}

impl Telemetry {
    pub(crate) fn new(gate: Gate, plane: Arc<Plane>) -> Self {
        Self { store: Store::new(), taps: Taps::default(), gate, plane }
    }

    pub(crate) fn routes(self: &Arc<Self>) -> Routes {
        let taps = TapServiceServer::new(tap_service::Service(self.clone()));
        Routes::new(
            StatServiceServer::from_arc(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(taps.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(
            TenancyServiceServer::from_arc(self.clone())
                .max_decoding_message_size(MAX_REQUEST_BYTES),
        )
    }

    pub(crate) async fn keep_tidy(&self) -> ! {
        loop {
            tokio::time::sleep(TIDY_INTERVAL).await;
            self.store.tidy(&self.directory(), self.store.now());
        }
    }

    fn directory(&self) -> Arc<Directory> {
        self.plane.directory()
    }
}

#[tonic::async_trait]
impl StatService for Telemetry {
    async fn stat(&self, request: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        let permit =
            self.gate.admit_stat(&access::bearer(&request)?, &request.get_ref().namespace).await?;
        let (request, directory) = (request.into_inner(), self.directory());
        let figures =
            self.store.read(&permit, &directory, series::window(request.window)?, self.store.now());
        stat::stat(&figures, &directory, request).map(Response::new)
    }

    async fn history(
        &self,
        request: Request<StatRequest>,
    ) -> Result<Response<borough_api::v1::HistoryResponse>, Status> {
        let permit =
            self.gate.admit_stat(&access::bearer(&request)?, &request.get_ref().namespace).await?;
        let (request, now) = (request.into_inner(), self.store.now());
        history::history(&self.store, &permit, &self.directory(), request, now).map(Response::new)
    }

    async fn edges(
        &self,
        request: Request<EdgesRequest>,
    ) -> Result<Response<EdgesResponse>, Status> {
        let permit =
            self.gate.admit_stat(&access::bearer(&request)?, &request.get_ref().namespace).await?;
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
            self.gate.admit_stat(&access::bearer(&request)?, &request.get_ref().namespace).await?;
        Ok(Response::new(health::health(&permit, &self.plane, &self.store)))
    }
}
