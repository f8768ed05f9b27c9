//! Answers questions about one member's metrics: from this replica's own, or by asking one that holds them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use borough_api::v1::{
    EdgesRequest, EdgesResponse, KeptTotals, StatRequest, StatResponse, SuggestEgressRequest,
    SuggestRequest, SuggestResponse, TotalsRequest, ask_request::Question, ask_response::Answer,
};
use borough_config::{Capability, Namespace};
use tonic::Status;

use crate::{
    access::StatPermit,
    controller_status::SharedStatus,
    directory::{Directory, DirectoryReader, PodEntry, Policies},
    error::RequestError,
    metrics::{
        edges::edges,
        history::history,
        routes::routes,
        series, stat,
        store::{MetricsStore, WindowMetrics},
        suggest::{KnownRules, RuleChanges, egress::suggest_egress, suggest},
        totals::{Flow, FlowCounters},
        totals_message,
    },
    replication::Holders,
    status::egress_gap,
};

/// Long enough for a member that has lost both its holders to get a new one.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Queries {
    pub(crate) directory: DirectoryReader,
    pub(crate) status: SharedStatus,
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) rule_changes: Arc<RuleChanges>,
    pub(crate) holders: Arc<Holders>,
}

/// What Prometheus is given of one member's calls.
pub(crate) struct MemberTotals {
    /// The other replica that has counted them, if this one has not.
    pub(crate) holder: Option<String>,
    pub(crate) flows: HashMap<Flow, FlowCounters>,
    pub(crate) hosts: HashMap<Flow, FlowCounters>,
}

impl Queries {
    pub(crate) async fn answer(
        &self,
        permit: &StatPermit,
        question: Question,
    ) -> Result<Answer, Status> {
        Ok(self.answer_anywhere(permit, question).await?.1)
    }

    pub(crate) async fn totals(&self, permit: &StatPermit) -> Result<MemberTotals, Status> {
        if let Some(totals) = self.if_held(permit, || self.own_totals(permit)) {
            return Ok(totals);
        }
        let question = Question::Totals(TotalsRequest {});
        let (holder, Answer::Totals(totals)) = self.answer_anywhere(permit, question).await? else {
            return Err(wrong_answer());
        };
        Ok(MemberTotals {
            holder,
            flows: totals.flows.into_iter().map(totals_message::of_message).collect(),
            hosts: totals.hosts.into_iter().map(totals_message::of_message).collect(),
        })
    }

    /// `None` if this replica does not hold the member.
    pub(crate) fn answer_here(
        &self,
        permit: &StatPermit,
        question: &Question,
    ) -> Option<Result<Answer, Status>> {
        self.if_held(permit, || self.compute(permit, question.clone()))
    }

    /// `None` if the namespace is no member.
    pub(crate) fn uid_of(&self, namespace: &Namespace) -> Option<String> {
        Some(self.directory.current().member(namespace)?.namespace_uid.clone())
    }

    /// Also returns the other replica that has answered, if one has.
    async fn answer_anywhere(
        &self,
        permit: &StatPermit,
        question: Question,
    ) -> Result<(Option<String>, Answer), Status> {
        let answering = async {
            loop {
                if let Some(answer) = self.answer_here(permit, &question) {
                    return answer.map(|answer| (None, answer));
                }
                if let Some(uid) = self.uid_of(permit.namespace())
                    && let Some(answer) =
                        Box::pin(self.holders.ask(permit, uid, question.clone())).await
                {
                    return answer.map(|(holder, answer)| (Some(holder), answer));
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        };
        tokio::time::timeout(TIME_LIMIT, answering).await.map_err(|_| {
            Status::unavailable(format!(
                "no replica that holds the metrics of {} answers; see `borough check`",
                permit.namespace()
            ))
        })?
    }

    /// The member may be given up while it is read, so that is asked again afterwards.
    fn if_held<T>(&self, permit: &StatPermit, read: impl FnOnce() -> T) -> Option<T> {
        let is_held = || self.store.holds(permit.namespace());
        is_held().then(read).filter(|_| is_held())
    }

    fn compute(&self, permit: &StatPermit, question: Question) -> Result<Answer, Status> {
        let store = &self.store;
        let directory = &self.directory.current();
        Ok(match question {
            Question::Stat(asked) => Answer::Stat(self.stat(permit, directory, asked)?),
            Question::History(asked) => {
                Answer::History(history(store, permit, directory, asked, store.now())?)
            }
            Question::Routes(asked) => {
                Answer::Routes(routes(store, permit, directory, asked, store.now())?)
            }
            Question::Edges(asked) => Answer::Edges(self.edges(permit, directory, asked)?),
            Question::Suggest(asked) => Answer::Suggestion(self.suggest(permit, directory, asked)?),
            Question::SuggestEgress(asked) => {
                Answer::Suggestion(self.suggest_egress(permit, directory, asked)?)
            }
            Question::Totals(_) => {
                let MemberTotals { flows, hosts, .. } = self.own_totals(permit);
                Answer::Totals(KeptTotals {
                    flows: flows.into_iter().map(totals_message::to_message).collect(),
                    hosts: hosts.into_iter().map(totals_message::to_message).collect(),
                })
            }
            Question::Pack(_) => return Err(Status::invalid_argument("packing is no query")),
        })
    }

    fn own_totals(&self, permit: &StatPermit) -> MemberTotals {
        let directory = self.directory.current();
        MemberTotals {
            holder: None,
            flows: self.store.totals(permit, &directory),
            hosts: self.store.host_totals(permit, &directory),
        }
    }

    fn stat(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        request: StatRequest,
    ) -> Result<StatResponse, RequestError> {
        let metrics = stat::read(&self.store, permit, directory, &request, self.store.now())?;
        let mut answer = stat::stat(&metrics, directory, request)?;
        if let Some(count) = &mut answer.proxies_without_hosts {
            *count = self.proxies_without_hosts(permit, directory);
        }
        Ok(answer)
    }

    fn edges(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        request: EdgesRequest,
    ) -> Result<EdgesResponse, RequestError> {
        let answer = edges(&self.read(permit, directory, request.window)?, directory, request)?;
        let proxies_without_hosts = Some(self.proxies_without_hosts(permit, directory));
        Ok(EdgesResponse { proxies_without_hosts, ..answer })
    }

    fn suggest(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        request: SuggestRequest,
    ) -> Result<SuggestResponse, Status> {
        let metrics = self.read(permit, directory, request.window)?;
        let policies = policies_in_force(directory, permit.namespace())?;
        let known_rules = KnownRules { changes: &self.rule_changes, window: metrics.covered };
        let known_rules = request.with_routes.then_some(known_rules);
        Ok(suggest(&metrics, directory, policies, request.target, known_rules)?)
    }

    fn suggest_egress(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        request: SuggestEgressRequest,
    ) -> Result<SuggestResponse, Status> {
        let metrics = self.read(permit, directory, request.window)?;
        let namespace = permit.namespace();
        let existing = directory.member(namespace).and_then(|member| member.egress.as_deref());
        let existing = existing.ok_or_else(|| {
            Status::failed_precondition(format!(
                "the plane has not read the Egress documents of {namespace}; see `borough check`"
            ))
        })?;
        let existing = Vec::from_iter(existing.iter().map(|egress| &egress.in_force));
        let gap_of = |entry: &PodEntry| egress_gap(entry, &self.status.borrow());
        Ok(suggest_egress(&metrics, directory, &existing, request.target, gap_of)?)
    }

    fn read(
        &self,
        permit: &StatPermit,
        directory: &Directory,
        window: Option<prost_types::Duration>,
    ) -> Result<WindowMetrics, RequestError> {
        Ok(self.store.read(permit, directory, series::window(window)?, self.store.now()))
    }

    fn proxies_without_hosts(&self, permit: &StatPermit, directory: &Directory) -> u32 {
        let status = self.status.borrow();
        let older = directory.pods_in(permit.namespace()).filter(|entry| {
            entry.has_live_proxy()
                && !status.capabilities_of(&entry.pod.uid).contains(Capability::Egress)
        });
        older.count() as u32
    }
}

pub(crate) fn policies_in_force<'a>(
    directory: &'a Directory,
    namespace: &Namespace,
) -> Result<&'a Policies, Status> {
    let policies = directory.member(namespace).and_then(|member| member.policies.as_deref());
    policies.ok_or_else(|| {
        Status::failed_precondition(format!(
            "the plane has not read the Policies of {namespace}; see `borough check`"
        ))
    })
}

pub(crate) fn wrong_answer() -> Status {
    Status::internal("another replica has answered a question that it was not asked")
}
