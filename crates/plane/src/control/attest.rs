//! Decides which pod is calling.

use std::time::SystemTime;

use borough_cluster::{model::Account, tokens::VerifiedToken};
use borough_config::PodUid;
use borough_pki::{Peer, Principal, Subject};
use tonic::{Request, Status};

use crate::directory::{Directory, PodEntry};

/// Proof that the caller is a live pod of a member. Signing and reporting both need one.
#[derive(Debug, Clone)]
pub(crate) struct Attested {
    account: Account,
    uid: PodUid,
}

impl Attested {
    pub(super) fn by_token(token: VerifiedToken, directory: &Directory) -> Result<Self, Status> {
        let uid = token
            .pod_uid
            .ok_or_else(|| Status::permission_denied("the token is not bound to a pod"))?;
        Self { account: token.account, uid }.checked(directory)
    }

    pub(super) fn by_certificate<T>(
        request: &Request<T>,
        directory: &Directory,
    ) -> Result<Self, Status> {
        let Some(Peer { id, pod_uid: Some(uid), not_after }) =
            request.extensions().get::<Peer>().cloned()
        else {
            return Err(Status::unauthenticated("this service needs a proxy's certificate"));
        };
        let (Principal::Workload { namespace, account: name }, true) =
            (id.principal, SystemTime::now() <= not_after)
        else {
            return Err(Status::unauthenticated("the connection's certificate has expired"));
        };
        Self { account: Account { namespace, name }, uid }.checked(directory)
    }

    /// The pod, for as long as it lives and its namespace is a member.
    pub(crate) fn pod<'a>(&self, directory: &'a Directory) -> Result<&'a PodEntry, Status> {
        let Account { namespace, name } = &self.account;
        let member = directory.member(namespace).ok_or_else(|| {
            Status::permission_denied(format!(
                "namespace {namespace} is not a member of this plane"
            ))
        })?;
        let entry = member.pods.get(&self.uid);
        entry.filter(|entry| entry.pod.account == self.account && !entry.pod.finished).ok_or_else(
            || {
                let uid = &self.uid;
                Status::permission_denied(format!(
                    "no pod with UID {uid} runs as {name} in {namespace}"
                ))
            },
        )
    }

    pub(crate) fn uid(&self) -> &PodUid {
        &self.uid
    }

    pub(crate) fn account(&self) -> &Account {
        &self.account
    }

    pub(crate) fn subject(&self) -> Subject {
        let Account { namespace, name } = self.account.clone();
        Subject::Pod { namespace, account: name, uid: self.uid.clone() }
    }

    fn checked(self, directory: &Directory) -> Result<Self, Status> {
        self.pod(directory)?;
        Ok(self)
    }

    #[cfg(test)]
    pub(crate) fn assume(directory: &Directory, uid: &str) -> Self {
        let pod = &directory.pod(&uid.parse().unwrap()).unwrap().pod;
        Self { account: pod.account.clone(), uid: pod.uid.clone() }
    }
}
