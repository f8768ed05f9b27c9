//! Answers `stat`, `routes`, `edges` and `check`, and the dashboard's history.

use std::sync::Arc;

use borough_api::v1::{
    EdgesRequest, EdgesResponse, HealthRequest, HealthResponse, HistoryResponse, RouteStatRequest,
    RouteStatResponse, StatRequest, StatResponse, ask_request::Question, ask_response::Answer,
    stat_service_server::StatService,
};
use tonic::{Request, Response, Status};

use super::health::HealthCheck;
use crate::{
    access::AccessControl,
    grpc,
    queries::{Queries, wrong_answer},
};

pub(crate) struct StatApi {
    pub(crate) access: Arc<AccessControl>,
    pub(crate) queries: Arc<Queries>,
    pub(crate) health: HealthCheck,
}

impl StatApi {
    /// Admits the caller to the namespace that the request names, and only then asks the question.
    async fn serve<Asked>(
        &self,
        request: Request<Asked>,
        namespace: fn(&Asked) -> &str,
        question: fn(Asked) -> Question,
    ) -> Result<Answer, Status> {
        let credentials = grpc::credentials(&request);
        let request = request.into_inner();
        let permit = self.access.admit_stat(&credentials, namespace(&request)).await?;
        self.queries.answer(&permit, question(request)).await
    }
}

#[tonic::async_trait]
impl StatService for StatApi {
    async fn stat(&self, request: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        match self.serve(request, |asked| &asked.namespace, Question::Stat).await? {
            Answer::Stat(answer) => Ok(Response::new(answer)),
            _ => Err(wrong_answer()),
        }
    }

    async fn history(
        &self,
        request: Request<StatRequest>,
    ) -> Result<Response<HistoryResponse>, Status> {
        match self.serve(request, |asked| &asked.namespace, Question::History).await? {
            Answer::History(answer) => Ok(Response::new(answer)),
            _ => Err(wrong_answer()),
        }
    }

    async fn route_stat(
        &self,
        request: Request<RouteStatRequest>,
    ) -> Result<Response<RouteStatResponse>, Status> {
        let namespace: fn(&RouteStatRequest) -> &str =
            |asked| asked.calls.as_ref().map_or("", |calls| &calls.namespace);
        match self.serve(request, namespace, Question::Routes).await? {
            Answer::Routes(answer) => Ok(Response::new(answer)),
            _ => Err(wrong_answer()),
        }
    }

    async fn edges(
        &self,
        request: Request<EdgesRequest>,
    ) -> Result<Response<EdgesResponse>, Status> {
        match self.serve(request, |asked| &asked.namespace, Question::Edges).await? {
            Answer::Edges(answer) => Ok(Response::new(answer)),
            _ => Err(wrong_answer()),
        }
    }

    async fn health(
        &self,
        request: Request<HealthRequest>,
    ) -> Result<Response<HealthResponse>, Status> {
        let credentials = grpc::credentials(&request);
        let permit = self.access.admit_stat(&credentials, &request.get_ref().namespace).await?;
        let Queries { directory, store, holders, .. } = &*self.queries;
        Ok(Response::new(self.health.report(&permit, &directory.current(), store, holders)))
    }
}
