//! Decides which pod is calling.

use std::{sync::Arc, time::SystemTime};

use borough_cluster::{model::Account, tokens::VerifiedToken};
use borough_config::{Namespace, PodUid};
use borough_pki::{PeerIdentity, Principal, Subject, Verified};
use tonic::{Request, Status};

use crate::{
    Plane,
    directory::{Directory, PodEntry},
};

/// Proof that the caller is a live pod of a member. Signing and reporting both need one.
#[derive(Debug, Clone)]
pub(crate) struct Attested {
    account: Account,
    uid: PodUid,
}

/// Why a proxy is served no longer.
pub(super) struct Dismissal {
    pub(super) status: Status,
    /// The one namespace that it may go on trusting.
    pub(super) left_with: Option<Namespace>,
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
        Self::holder(request, directory)?.checked(directory)
    }

    /// For a caller that has this plane's certificate.
    pub(super) fn dismissal_of_caller<T>(
        request: &Request<T>,
        directory: &Directory,
    ) -> Option<Dismissal> {
        Self::holder(request, directory).ok()?.dismissal(directory)
    }

    pub(super) fn dismissal(&self, directory: &Directory) -> Option<Dismissal> {
        let namespace = &self.account.namespace;
        if let Some(revocation) = directory.revocation_of(&self.account, &self.uid) {
            return Some(Dismissal {
                status: Status::permission_denied(format!("{revocation} is revoked")),
                left_with: None,
            });
        }
        let status = directory.member(namespace).is_none().then(|| not_a_member(namespace))?;
        Some(Dismissal { status, left_with: Some(namespace.clone()) })
    }

    fn holder<T>(request: &Request<T>, directory: &Directory) -> Result<Self, Status> {
        let PeerIdentity { id, pod_uid, .. } = certified(request)?.peer.clone();
        // A peer's CA can sign any namespace and any pod's UID, in its own trust domain.
        match (id.principal, pod_uid) {
            (Principal::Workload { namespace, account: name }, Some(uid))
                if id.trust_domain == directory.trust_domain =>
            {
                Ok(Self { account: Account { namespace, name }, uid })
            }
            _ => Err(Status::permission_denied("this service is for the plane's own proxies")),
        }
    }

    /// The pod, for as long as it lives, is not revoked, and its namespace is a member.
    pub(crate) fn pod<'a>(&self, directory: &'a Directory) -> Result<&'a PodEntry, Status> {
        if let Some(dismissal) = self.dismissal(directory) {
            return Err(dismissal.status);
        }
        let Account { namespace, name } = &self.account;
        let member = directory.member(namespace).ok_or_else(|| not_a_member(namespace))?;
        if !member.is_listed {
            return Err(Status::unavailable(format!(
                "the plane has not listed the pods of {namespace} yet"
            )));
        }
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

/// The certificate of the call's connection, while it has not expired.
pub(super) fn certified<T>(request: &Request<T>) -> Result<&Arc<Verified>, Status> {
    let verified = request.extensions().get::<Arc<Verified>>();
    let verified = verified
        .ok_or_else(|| Status::unauthenticated("this service needs a client certificate"))?;
    if SystemTime::now() > verified.peer.not_after {
        return Err(Status::unauthenticated("the connection's certificate has expired"));
    }
    Ok(verified)
}

/// Refuses a connection that was verified by a root which has since been disowned.
pub(super) fn still_holds(caller: &Verified, plane: &Plane) -> Result<(), Status> {
    let disowned =
        |_| Status::unauthenticated("the root of the connection's certificate counts no longer");
    caller.holds_under(&plane.keyring.trust.load()).map_err(disowned)
}

fn not_a_member(namespace: &Namespace) -> Status {
    Status::permission_denied(format!("namespace {namespace} is not a member of this plane"))
}
