//! What the other replicas hold, and the way to ask them about a member that this one does not.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use borough_api::v1::{
    AskRequest, Holdings, PackRequest, ask_request::Question, ask_response::Answer,
    replica_service_client::ReplicaServiceClient,
};
use borough_config::Namespace;
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, transport::Channel};

use super::placement::Placement;
use crate::{
    access::StatPermit,
    metrics::store::{MetricsStore, OtherHolders},
};

/// The second holder is asked once the first has failed, or has not answered by then. A replica whose node has
/// vanished still seems to be there for a while.
const SECOND_HOLDER_DELAY: Duration = Duration::from_secs(1);
const PACK_TIME_LIMIT: Duration = Duration::from_secs(20);
const MAX_ANSWER_BYTES: usize = 64 << 20;

pub(crate) struct Holders {
    /// The name of this replica's pod.
    own: String,
    store: Arc<MetricsStore>,
    others: watch::Sender<BTreeMap<String, Other>>,
    pub(crate) leaving: CancellationToken,
}

struct Other {
    /// Tells two connections to one name apart. A pod's successor can answer before it is given up itself.
    connection: u64,
    channel: Channel,
    holdings: Option<Holdings>,
}

/// One connection to another replica. That replica is no longer heard once this is dropped.
pub(super) struct Heard<'a> {
    holders: &'a Holders,
    replica: &'a str,
    connection: u64,
    channel: Channel,
}

impl Holders {
    pub(crate) fn new(own: String, store: Arc<MetricsStore>) -> Self {
        Self { own, store, others: watch::Sender::default(), leaving: CancellationToken::new() }
    }

    /// What this replica tells the others.
    pub(crate) fn holdings(&self) -> Holdings {
        Holdings { lacking: self.store.lacking(), is_leaving: self.leaving.is_cancelled() }
    }

    /// The replicas that hold a member, by name.
    pub(crate) fn of(&self, member: &Namespace) -> Vec<String> {
        let placement = self.placement(true);
        let own = self.store.holds(member).then_some(self.own.as_str());
        let holders = placement.holders(member).into_iter().chain(own);
        let mut holders = Vec::from_iter(holders.map(str::to_owned));
        holders.sort_unstable();
        holders
    }

    /// Asks on behalf of a caller that this replica has admitted. Returns who answered, and what. `None`
    /// if no holder could.
    pub(crate) async fn ask(
        &self,
        permit: &StatPermit,
        namespace_uid: String,
        question: Question,
    ) -> Option<Result<(String, Answer), Status>> {
        self.ask_about(permit.namespace(), namespace_uid, question).await
    }

    async fn ask_about(
        &self,
        member: &Namespace,
        namespace_uid: String,
        question: Question,
    ) -> Option<Result<(String, Answer), Status>> {
        let request =
            AskRequest { namespace: member.to_string(), namespace_uid, question: Some(question) };
        let mut unasked = self.channels_to_holders(member).into_iter();
        let mut asking = FuturesUnordered::new();
        loop {
            if let Some((replica, channel)) = unasked.next() {
                let request = request.clone();
                let mut client =
                    ReplicaServiceClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
                asking.push(async move { (replica, client.ask(request).await) });
            }
            let Ok(next) = tokio::time::timeout(SECOND_HOLDER_DELAY, asking.next()).await else {
                continue;
            };
            let (replica, answer) = next?;
            match answer.map(|response| response.into_inner().answer) {
                Ok(Some(answer)) => return Some(Ok((replica, answer))),
                Err(status) if is_about_the_question(&status) => {
                    return Some(Err(Status::new(status.code(), status.message())));
                }
                Ok(None) | Err(_) => {}
            }
        }
    }

    /// Each with its replica's name, by their rank.
    fn channels_to_holders(&self, member: &Namespace) -> Vec<(String, Channel)> {
        let placement = self.placement(true);
        let holders = placement.holders(member).into_iter();
        holders.filter_map(|name| Some((name.to_owned(), self.channel_to(name)?))).collect()
    }

    pub(super) fn placement(&self, has_ready_other: bool) -> Placement<'_> {
        let others = self.others.borrow();
        let others =
            others.iter().map(|(replica, other)| (replica.clone(), other.holdings.clone()));
        Placement {
            own: &self.own,
            is_leaving: self.leaving.is_cancelled(),
            has_ready_other,
            others: others.collect(),
        }
    }

    pub(super) fn channel_to(&self, replica: &str) -> Option<Channel> {
        self.others.borrow().get(replica).map(|other| other.channel.clone())
    }

    /// Changes when another replica comes, goes or tells its holdings.
    pub(super) fn subscribe(&self) -> watch::Receiver<impl Sized + use<>> {
        self.others.subscribe()
    }

    pub(super) fn connection_to<'a>(&'a self, replica: &'a str, channel: Channel) -> Heard<'a> {
        Heard { holders: self, replica, connection: fastrand::u64(..), channel }
    }
}

#[tonic::async_trait]
impl OtherHolders for Holders {
    async fn pack(&self, member: &Namespace, room: usize, age: Duration) -> Option<Vec<u8>> {
        let request = PackRequest { room: room as u64, age_millis: age.as_millis() as u64 };
        // What is packed names its namespace's UID itself.
        let asking = self.ask_about(member, String::new(), Question::Pack(request));
        match tokio::time::timeout(PACK_TIME_LIMIT, asking).await {
            Ok(Some(Ok((_, Answer::Packed(packed))))) => Some(packed),
            _ => None,
        }
    }
}

impl Heard<'_> {
    pub(super) fn tells(&self, holdings: Option<Holdings>) {
        let other = Other { connection: self.connection, channel: self.channel.clone(), holdings };
        self.holders.others.send_modify(|others| drop(others.insert(self.replica.into(), other)));
    }
}

impl Drop for Heard<'_> {
    fn drop(&mut self) {
        self.holders.others.send_if_modified(|others| {
            others.get(self.replica).is_some_and(|other| other.connection == self.connection)
                && others.remove(self.replica).is_some()
        });
    }
}

/// Any holder would refuse it alike.
fn is_about_the_question(status: &Status) -> bool {
    matches!(status.code(), Code::InvalidArgument | Code::NotFound | Code::FailedPrecondition)
}
