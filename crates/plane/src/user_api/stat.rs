//! Answers `stat`, `routes`, `edges` and `check`, and the dashboard's history.

use std::sync::Arc;

use borough_api::v1::{
    EdgesRequest, EdgesResponse, HealthRequest, HealthResponse, HistoryResponse, RouteStatRequest,
    RouteStatResponse, StatRequest, StatResponse, stat_service_server::StatService,
};
use borough_config::Capability;
use tonic::{Request, Response, Status};

use super::health::HealthCheck;
use crate::{
    access::{AccessControl, StatPermit},
    directory::{Directory, DirectoryReader},
    error::RequestError,
    grpc,
    metrics::{
        edges::edges,
        history::history,
        routes::routes,
        series,
        stat::{self, stat},
        store::{MetricsStore, WindowMetrics},
    },
};

pub(crate) struct StatApi {
    pub(crate) access: Arc<AccessControl>,
    pub(crate) directory: DirectoryReader,
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) health: HealthCheck,
}

/// A caller's view of one namespace.
struct Reader<'a> {
    store: &'a MetricsStore,
    permit: StatPermit,
    directory: Arc<Directory>,
}

impl StatApi {
    /// Admits the caller to the namespace that the request names, and only then asks `answer`.
    async fn serve<Asked, Answer>(
        &self,
        request: Request<Asked>,
        namespace: fn(&Asked) -> &str,
        answer: impl FnOnce(&Reader<'_>, Asked) -> Result<Answer, RequestError>,
    ) -> Result<Response<Answer>, Status> {
        let credentials = grpc::credentials(&request);
        let request = request.into_inner();
        let permit = self.access.admit_stat(&credentials, namespace(&request)).await?;
        let reader = Reader { store: &self.store, permit, directory: self.directory.current() };
        Ok(Response::new(answer(&reader, request)?))
    }

    fn proxies_without_hosts(&self, reader: &Reader<'_>) -> u32 {
        let status = self.health.status.borrow();
        let pods = reader.directory.pods_in(reader.permit.namespace());
        let older = pods.filter(|entry| {
            entry.has_live_proxy()
                && !status.capabilities_of(&entry.pod.uid).contains(Capability::Egress)
        });
        older.count() as u32
    }
}

impl Reader<'_> {
    fn read(&self, window: Option<prost_types::Duration>) -> Result<WindowMetrics, RequestError> {
        Ok(self.store.read(
            &self.permit,
            &self.directory,
            series::window(window)?,
            self.store.now(),
        ))
    }
}

#[tonic::async_trait]
impl StatService for StatApi {
    async fn stat(&self, request: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        let answer = |reader: &Reader<'_>, asked: StatRequest| {
            let Reader { store, permit, directory } = reader;
            let metrics = stat::read(store, permit, directory, &asked, store.now())?;
            let mut answer = stat(&metrics, directory, asked)?;
            if let Some(count) = &mut answer.proxies_without_hosts {
                *count = self.proxies_without_hosts(reader);
            }
            Ok(answer)
        };
        self.serve(request, |asked| &asked.namespace, answer).await
    }

    async fn history(
        &self,
        request: Request<StatRequest>,
    ) -> Result<Response<HistoryResponse>, Status> {
        let answer = |Reader { store, permit, directory }: &Reader<'_>, asked| {
            history(store, permit, directory, asked, store.now())
        };
        self.serve(request, |asked| &asked.namespace, answer).await
    }

    async fn route_stat(
        &self,
        request: Request<RouteStatRequest>,
    ) -> Result<Response<RouteStatResponse>, Status> {
        let answer = |Reader { store, permit, directory }: &Reader<'_>, asked| {
            routes(store, permit, directory, asked, store.now())
        };
        self.serve(
            request,
            |asked| asked.calls.as_ref().map_or("", |calls| &calls.namespace),
            answer,
        )
        .await
    }

    async fn edges(
        &self,
        request: Request<EdgesRequest>,
    ) -> Result<Response<EdgesResponse>, Status> {
        let answer = |reader: &Reader<'_>, asked: EdgesRequest| {
            let answer = edges(&reader.read(asked.window)?, &reader.directory, asked)?;
            let proxies_without_hosts = Some(self.proxies_without_hosts(reader));
            Ok(EdgesResponse { proxies_without_hosts, ..answer })
        };
        self.serve(request, |asked| &asked.namespace, answer).await
    }

    async fn health(
        &self,
        request: Request<HealthRequest>,
    ) -> Result<Response<HealthResponse>, Status> {
        let answer = |Reader { store, permit, directory }: &Reader<'_>, _| {
            Ok(self.health.report(permit, directory, store))
        };
        self.serve(request, |asked| &asked.namespace, answer).await
    }
}
