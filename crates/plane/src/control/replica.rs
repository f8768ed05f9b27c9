//! Streams this replica's reports to another replica, has this one's proxies serve the other's taps, and
//! answers about the members that the other does not hold.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use borough_api::v1::{
    AskRequest, AskResponse, GatewayReport, GreetRequest, GreetResponse, NamespaceList,
    ShareGatewaysRequest, ShareRequest, ShareResponse, SharedGateway, ask_request::Question,
    ask_response::Answer, replica_service_server::ReplicaService, share_response::Message,
};
use borough_config::{Namespace, PodUid};
use borough_pki::{Verified, tls::Keyring};
use tonic::{Request, Response, Status, Streaming};

use super::{Out, Stream, respond, send};
use crate::{
    access::StatPermit,
    attest::check_root_is_trusted,
    controller_status::SharedStatus,
    directory::DirectoryReader,
    freshness::{Caller, Freshness},
    grpc::client_certificate,
    metrics::store::{Extent, MetricsStore},
    queries::Queries,
    replication::ReplicationFeed,
    scheduler,
    taps::Taps,
};

/// A gateway's counters change without waking anyone, so they are looked at this often.
const GATEWAY_POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct ReplicaApi {
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) directory: DirectoryReader,
    pub(crate) freshness: Arc<Freshness>,
    pub(crate) store: Arc<MetricsStore>,
    pub(crate) taps: Arc<Taps>,
    pub(crate) feed: Arc<ReplicationFeed>,
    pub(crate) status: SharedStatus,
    pub(crate) queries: Arc<Queries>,
}

#[tonic::async_trait]
impl ReplicaService for ReplicaApi {
    type ShareStream = Stream<ShareResponse>;
    type ShareGatewaysStream = Stream<SharedGateway>;

    async fn share(
        &self,
        request: Request<Streaming<ShareRequest>>,
    ) -> Result<Response<Self::ShareStream>, Status> {
        let replica = self.clone();
        let caller = self.caller_of(&request)?;
        Ok(respond(async move |out| replica.stream(&caller, request.into_inner(), &out).await))
    }

    async fn share_gateways(
        &self,
        request: Request<ShareGatewaysRequest>,
    ) -> Result<Response<Self::ShareGatewaysStream>, Status> {
        let replica = self.clone();
        let caller = self.caller_of(&request)?;
        Ok(respond(async move |out| replica.send_gateways(&caller, &out).await))
    }

    async fn ask(&self, request: Request<AskRequest>) -> Result<Response<AskResponse>, Status> {
        let caller = self.caller_of(&request)?;
        let AskRequest { namespace, namespace_uid, question } = request.into_inner();
        let member = parse(&namespace)?;
        let question = question.ok_or_else(|| Status::unimplemented("the question is unknown"))?;
        let answer = if let Question::Pack(asked) = question {
            let age = Duration::from_millis(asked.age_millis);
            let packed = self.store.pack_for_writer(&member, asked.room as usize, age).await;
            packed.map(Answer::Packed)
        } else {
            let permit = StatPermit::of_replica(&caller, &self.directory.current(), member.clone());
            let permit = permit.ok_or_else(not_a_replica)?;
            // An outdated view would lack new pods, or show an earlier namespace to a later one of its name.
            self.freshness.admit(Caller::WithView)?;
            if self.queries.uid_of(&member) != Some(namespace_uid) {
                return Err(Status::unavailable(not_held(&member)));
            }
            // The member pays for its queries, whichever replica they have reached.
            scheduler::work_for(&member).await;
            self.queries.answer_here(&permit, &question).transpose()?
        };
        let answer = answer.ok_or_else(|| Status::unavailable(not_held(&member)))?;
        Ok(Response::new(AskResponse { answer: Some(answer) }))
    }

    async fn greet(
        &self,
        request: Request<GreetRequest>,
    ) -> Result<Response<GreetResponse>, Status> {
        self.caller_of(&request)?;
        self.freshness.hear(request.into_inner().contact.unwrap_or_default());
        Ok(Response::new(GreetResponse { contact: Some(self.freshness.contact()) }))
    }
}

impl ReplicaApi {
    pub(super) fn caller_of<T>(&self, request: &Request<T>) -> Result<Verified, Status> {
        let caller = client_certificate(request)?;
        if !self.directory.current().is_replica(&caller.peer) {
            return Err(not_a_replica());
        }
        check_root_is_trusted(caller, &self.keyring)?;
        Ok(Verified::clone(caller))
    }

    async fn send_gateways(
        &self,
        caller: &Verified,
        out: &Out<SharedGateway>,
    ) -> Result<(), Status> {
        let mut statuses = self.status.subscribe();
        let mut sent = BTreeMap::<PodUid, GatewayReport>::new();
        loop {
            check_root_is_trusted(caller, &self.keyring)?;
            let now: BTreeMap<_, _> = {
                let status = statuses.borrow_and_update();
                let local = status.gateways.iter().filter(|(_, gateway)| gateway.is_local);
                local.map(|(pod, gateway)| (pod.clone(), gateway.report.clone())).collect()
            };
            for update in gateway_changes(&sent, &now) {
                send(out, update).await?;
            }
            sent = now;
            tokio::select! {
                _ = statuses.changed() => {}
                () = tokio::time::sleep(GATEWAY_POLL_INTERVAL), if !sent.is_empty() => {}
            }
        }
    }

    async fn stream(
        &self,
        caller: &Verified,
        mut requests: Streaming<ShareRequest>,
        out: &Out<ShareResponse>,
    ) -> Result<(), Status> {
        let Self { store, taps, feed, .. } = self;
        let Some(first) = requests.message().await? else { return Ok(()) };
        let ShareRequest { wants_history, takes_members, taps: mut ordered, skipped, history_of } =
            first;
        if let Some(members) = history_of {
            return self.send_history(caller, &members.namespaces, out).await;
        }
        let shares_members = skipped.is_some();
        let names = |list: NamespaceList| HashSet::from_iter(list.namespaces);
        // Subscribing comes before the store is read, so that no report is missed. A report that
        // arrives both ways is counted once.
        let (present, mut updates) =
            feed.subscribe(!wants_history, skipped.map(names).unwrap_or_default());
        let subscriber = updates.id;
        let remote = taps.remote();
        remote.replace(ordered.clone());
        let follow_requests = async {
            while let Some(request) = requests.message().await? {
                if request.taps != ordered {
                    ordered = request.taps;
                    remote.replace(ordered.clone());
                }
                if let Some(skipped) = request.skipped {
                    feed.set_skipped(subscriber, names(skipped));
                }
            }
            Ok(())
        };
        let holders = &self.queries.holders;
        let mut changes = store.subscribe_to_holdings();
        let mut told = holders.holdings();
        if shares_members {
            send(out, of_no_pod(Message::Holdings(told.clone()))).await?;
        }
        let send_holdings = async {
            loop {
                tokio::select! {
                    _ = changes.changed() => {}
                    () = holders.leaving.cancelled(), if !told.is_leaving => {}
                }
                told = holders.holdings();
                send(out, of_no_pod(Message::Holdings(told.clone()))).await?;
            }
        };
        let send_reports = async {
            for message in present {
                send(out, message).await?;
            }
            let extent = match (wants_history, takes_members) {
                (false, _) => Extent::Present,
                (true, false) => Extent::Hour,
                (true, true) => Extent::Everything,
            };
            let handover = store.handover();
            for (pod_uid, message) in handover.messages(extent) {
                check_root_is_trusted(caller, &self.keyring)?;
                // The reports that a record already counts go first, or they would be taken for lost.
                if extent == Extent::Present && matches!(message, Message::Record(_)) {
                    while let Some(update) = updates.waiting() {
                        send(out, update).await?;
                    }
                }
                send(out, ShareResponse { pod_uid, message: Some(message) }).await?;
            }
            drop(handover);
            send(out, of_no_pod(Message::Synced(store.synced()))).await?;
            while let Some(message) = updates.next().await {
                check_root_is_trusted(caller, &self.keyring)?;
                send(out, message).await?;
            }
            Err(Status::resource_exhausted("this replica has fallen too far behind"))
        };
        tokio::select! {
            ended = follow_requests => ended,
            ended = send_reports => ended,
            ended = send_holdings, if shares_members => ended,
        }
    }

    async fn send_history(
        &self,
        caller: &Verified,
        members: &[String],
        out: &Out<ShareResponse>,
    ) -> Result<(), Status> {
        let members = members.iter().map(|name| parse(name)).collect::<Result<Vec<_>, _>>()?;
        let handover = self.store.handover();
        if let Some(member) = members.iter().find(|member| !self.store.holds(member)) {
            return Err(Status::failed_precondition(not_held(member)));
        }
        for (pod_uid, message) in handover.messages_of(members, Extent::Everything) {
            check_root_is_trusted(caller, &self.keyring)?;
            send(out, ShareResponse { pod_uid, message: Some(message) }).await?;
        }
        send(out, of_no_pod(Message::Synced(self.store.synced()))).await
    }
}

fn of_no_pod(message: Message) -> ShareResponse {
    ShareResponse { pod_uid: String::new(), message: Some(message) }
}

fn parse(namespace: &str) -> Result<Namespace, Status> {
    namespace.parse().map_err(|error| Status::invalid_argument(format!("{error}")))
}

fn not_a_replica() -> Status {
    Status::permission_denied("this service is for the plane's own replicas")
}

fn not_held(member: &Namespace) -> String {
    format!("this replica does not hold the metrics of {member}")
}

fn gateway_changes(
    sent: &BTreeMap<PodUid, GatewayReport>,
    now: &BTreeMap<PodUid, GatewayReport>,
) -> Vec<SharedGateway> {
    let gone = sent.keys().filter(|pod| !now.contains_key(*pod));
    let changed = now.keys().filter(|pod| sent.get(*pod) != now.get(*pod));
    let update =
        |pod: &PodUid| SharedGateway { pod_uid: pod.to_string(), report: now.get(pod).cloned() };
    gone.chain(changed).map(update).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_replica_hears_of_the_gateways_that_have_left_or_changed() {
        let reports = |pods: [(&str, &str); 2]| -> BTreeMap<PodUid, GatewayReport> {
            let report =
                |version: &str| GatewayReport { version: version.into(), ..Default::default() };
            pods.map(|(pod, version)| (pod.parse().unwrap(), report(version))).into()
        };
        let sent = reports([("left", "1"), ("same", "1")]);
        let changes = gateway_changes(&sent, &reports([("new", "1"), ("same", "1")]));
        let changes =
            changes.iter().map(|change| (change.pod_uid.as_str(), change.report.is_some()));
        assert_eq!(Vec::from_iter(changes), [("left", false), ("new", true)]);
    }
}
