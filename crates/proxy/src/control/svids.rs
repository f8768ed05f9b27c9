//! Gets the app's SVIDs from the plane, and tells the Workload API what the pod may have.

use std::{convert::Infallible, future::pending, sync::Arc, time::SystemTime};

use borough_api::{
    text,
    v1::{
        CertifyRequest, IssueJwtSvidRequest, TrustReport, svid_service_client::SvidServiceClient,
    },
};
use borough_config::{RENEW_NOW, keys};
use borough_pki::{AppSvid, PendingKey, SpiffeId, tls::Keyring};
use tokio::{sync::Mutex, time::timeout};
use tonic::{Code, Status, transport::Channel};

use super::{
    Failure, Handles, Plane, Retry, Shared,
    identity::{CALL_TIME_LIMIT, rotation_pause, wall_clock_reaches},
};
use crate::workload_api::{Access, Grant, Issued, Store};

/// Calls the plane with the proxy's present certificate, which discovery's connection may have outlived.
struct Issuer<'a> {
    shared: &'a Shared,
    keyring: &'a Keyring,
    /// The plane has room for just one connection of a pod beside discovery's.
    turn: Mutex<()>,
}

pub(super) async fn keep_issuing(shared: &Shared, handles: Handles<'_>) -> ! {
    let Some(store) = handles.workload_api else { match pending::<Infallible>().await {} };
    let issuer = Issuer { shared, keyring: handles.keyring, turn: Mutex::new(()) };
    // The boxes keep their state out of the proxies that have no Workload API.
    tokio::select! {
        never = Box::pin(keep_x509_current(&issuer, store)) => never,
        never = Box::pin(store.tokens.keep_issuing(async |audiences| issuer.jwt(audiences).await)) => never,
    }
}

/// To be called once a message of discovery is in force. `has_left` is that message's own field.
pub(super) fn follow(handles: Handles<'_>, has_left: bool) {
    if let Some(store) = handles.workload_api {
        let now = SystemTime::now();
        store.set_access(access(handles, has_left, now).unwrap_or_default(), now);
    }
}

/// Serves nothing until the plane has answered again.
pub(super) fn suspend(handles: Handles<'_>) {
    if let Some(store) = handles.workload_api {
        store.set_access(Access::Pending, SystemTime::now());
    }
}

/// The plane retires a root once no proxy reports a certificate under it. The app's has to count too, or
/// other apps would refuse it until it is renewed.
pub(super) fn add_apps_root(report: &mut TrustReport, shared: &Shared, store: Option<&Store>) {
    if let Some(root) = store.and_then(Store::x509_root)
        && is_outdated(&root, &shared.plane.borrow())
    {
        report.signed_under = root;
    }
}

fn access(handles: Handles<'_>, has_left: bool, now: SystemTime) -> Option<Access> {
    let credential = handles.keyring.credential.load_full()?;
    let trust = handles.keyring.trust.load_full();
    let holder = credential.holder();
    if let Some(revocation) = trust.revocation_of(&holder.id, holder.pod_uid.as_ref()) {
        return Some(Access::Denied(format!("{revocation} is revoked")));
    }
    if has_left {
        // If the proxy's own root is gone, as after a compromise, it is about to be certified anew.
        let is_final = credential.is_valid(&trust, now);
        return is_final.then(|| Access::Denied("the pod is no longer part of its plane".into()));
    }
    let view = handles.view.load_full()?;
    let bundles = view.pod.workload_api.as_ref().and_then(|pod| pod.bundles.split_first());
    let Some((own, peers)) = bundles else {
        return Some(Access::Denied(format!(
            "the pod lacks the annotation {}: \"{}\", or its plane is too old for it",
            keys::WORKLOAD_API,
            keys::ON
        )));
    };
    let grant = Grant { id: holder.id.clone(), own: own.clone(), peers: peers.to_vec(), trust };
    Some(Access::Granted(Arc::new(grant)))
}

async fn keep_x509_current(issuer: &Issuer<'_>, store: &Store) -> ! {
    let mut plane = issuer.shared.plane.subscribe();
    loop {
        let mut retry = Retry::new("cannot get an X.509-SVID for the app");
        let (renewal_time, root) = loop {
            let id = store.until_x509_is_wanted().await;
            match renew_x509(issuer, &id, store).await {
                Ok(renewed) => break renewed,
                Err(failure) => {
                    store.note_x509_failure(text::printable(&text::root_cause(&*failure)));
                    retry.after(failure).await;
                }
            }
        };
        tracing::info!("got an X.509-SVID for the app");
        let rotated = async {
            drop(plane.wait_for(|plane| is_outdated(&root, plane)).await);
            rotation_pause().await;
        };
        tokio::select! {
            () = wall_clock_reaches(renewal_time, SystemTime::now) => {}
            () = rotated => {}
            () = store.until_x509_is_dropped() => {}
        }
    }
}

/// Returns when to renew it again, and the fingerprint of the root that it is signed under.
async fn renew_x509(
    issuer: &Issuer<'_>,
    id: &SpiffeId,
    store: &Store,
) -> Result<(SystemTime, String), Failure> {
    let key = PendingKey::generate()?;
    let request = CertifyRequest { csr: key.csr().to_vec() };
    let answer = issuer.call(async |mut plane| plane.issue_x509_svid(request).await).await?;
    let now = SystemTime::now();
    let svid = AppSvid::new(key, answer.chain.into_iter().map(Into::into).collect(), id, now)?;
    let renewal_time = svid.renewal_time(fastrand::f64());
    store.put_x509(svid, answer.root.clone(), now)?;
    Ok((renewal_time, answer.root))
}

fn is_outdated(root: &str, plane: &Plane) -> bool {
    !["", RENEW_NOW, root].contains(&plane.signing_root.as_str())
}

impl Issuer<'_> {
    async fn jwt(&self, audiences: Vec<String>) -> Result<Issued, Status> {
        let asked_at = SystemTime::now();
        let request = IssueJwtSvidRequest { audiences };
        let answer = self.call(async |mut plane| plane.issue_jwt_svid(request).await).await;
        answer.map(|answer| Issued::new(answer, asked_at)).map_err(|failure| {
            let cause = text::printable(&text::root_cause(&failure));
            match failure.code() {
                code @ (Code::InvalidArgument | Code::PermissionDenied) => Status::new(code, cause),
                _ => Status::unavailable(format!("cannot get a JWT-SVID from the plane: {cause}")),
            }
        })
    }

    async fn call<T>(
        &self,
        call: impl AsyncFnOnce(SvidServiceClient<Channel>) -> Result<tonic::Response<T>, Status>,
    ) -> Result<T, Status> {
        let _turn = self.turn.lock().await;
        let channel = self.shared.plane.borrow().channel(self.keyring.credential.load_full());
        let answer = timeout(CALL_TIME_LIMIT, call(SvidServiceClient::new(channel))).await;
        Ok(answer.map_err(|_| Status::unavailable("it has not answered"))??.into_inner())
    }
}
