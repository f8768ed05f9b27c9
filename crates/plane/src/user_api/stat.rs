//! Answers `stat`, `edges` and `check`, and the dashboard's history.

use std::sync::Arc;

use borough_api::v1::{
    EdgesRequest, EdgesResponse, HealthRequest, HealthResponse, HistoryResponse, StatRequest,
    StatResponse, stat_service_server::StatService,
};
use tonic::{Request, Response, Status};

use super::health::HealthCheck;
use crate::{
    access::AccessControl,
    directory::DirectoryReader,
    grpc,
    metrics::{edges::edges, history::history, series, stat::stat, store::MetricsStore},
};

pub(crate) struct StatApi {
    pub(crate) access: Arc<AccessControl>,
    pub(crate) directory: DirectoryReader,
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) health: HealthCheck,
}

#[tonic::async_trait]
impl StatService for StatApi {
    async fn stat(&self, request: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        let credentials = grpc::credentials(&request);
        let request = request.into_inner();
        let permit = self.access.admit_stat(&credentials, &request.namespace).await?;
        let directory = self.directory.current();
        let window = series::window(request.window)?;
        let metrics = self.store.read(&permit, &directory, window, self.store.now());
        Ok(Response::new(stat(&metrics, &directory, request)?))
    }

    async fn history(
        &self,
        request: Request<StatRequest>,
    ) -> Result<Response<HistoryResponse>, Status> {
        let credentials = grpc::credentials(&request);
        let request = request.into_inner();
        let permit = self.access.admit_stat(&credentials, &request.namespace).await?;
        let directory = self.directory.current();
        Ok(Response::new(history(&self.store, &permit, &directory, request, self.store.now())?))
    }

    async fn edges(
        &self,
        request: Request<EdgesRequest>,
    ) -> Result<Response<EdgesResponse>, Status> {
        let credentials = grpc::credentials(&request);
        let request = request.into_inner();
        let permit = self.access.admit_stat(&credentials, &request.namespace).await?;
        let directory = self.directory.current();
        let window = series::window(request.window)?;
        let metrics = self.store.read(&permit, &directory, window, self.store.now());
        Ok(Response::new(edges(&metrics, &directory, request)?))
    }

    async fn health(
        &self,
        request: Request<HealthRequest>,
    ) -> Result<Response<HealthResponse>, Status> {
        let credentials = grpc::credentials(&request);
        let permit = self.access.admit_stat(&credentials, &request.get_ref().namespace).await?;
        Ok(Response::new(self.health.report(&permit, &self.directory.current(), &self.store)))
    }
}
