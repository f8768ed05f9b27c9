//! What the pod may have, and the X.509-SVID that it has.

use std::{
    iter,
    sync::Arc,
    time::{Duration, SystemTime},
};

use borough_api::v1::SvidBundle;
use borough_pki::{AppSvid, Distrust, SpiffeId, Trust};
use tokio::sync::watch;
use tonic::Status;

use super::tokens::Tokens;

/// How long a call waits for the plane to issue the first SVID.
const FIRST_SVID_TIME_LIMIT: Duration = Duration::from_secs(15);

pub(crate) struct Store {
    state: watch::Sender<State>,
    pub(crate) tokens: Tokens,
}

#[derive(Default, PartialEq)]
pub(crate) enum Access {
    /// The plane has not answered yet, or not since its roots were replaced.
    #[default]
    Pending,
    /// For this reason.
    Denied(String),
    /// It lasts while the plane is away.
    Granted(Arc<Grant>),
}

#[derive(PartialEq)]
pub(crate) struct Grant {
    pub(crate) id: SpiffeId,
    pub(crate) own: SvidBundle,
    pub(crate) peers: Vec<SvidBundle>,
    pub(crate) trust: Arc<Trust>,
}

#[derive(Default)]
pub(super) struct State {
    access: Access,
    /// No key is made before the app first asks for one.
    wants_x509: bool,
    x509: Option<Held>,
    /// Why the last attempt to get one failed.
    x509_failure: Option<String>,
}

struct Held {
    svid: AppSvid,
    /// The fingerprint of the root that it is signed under.
    root: String,
}

impl Store {
    pub(super) fn new() -> Self {
        Self { state: watch::Sender::default(), tokens: Tokens::new() }
    }

    /// Drops each SVID that the pod may have no longer, or that its new bundle would not verify.
    pub(crate) fn set_access(&self, access: Access, now: SystemTime) {
        self.state.send_if_modified(|state| {
            if state.access == access {
                return false;
            }
            state.access = access;
            let grant = state.grant().ok();
            let own = grant.as_ref().map(|grant| &grant.own);
            state.x509.take_if(|held| {
                own.is_none_or(|own| held.svid.verify(&own.x509_roots, now).is_err())
            });
            state.x509_failure = None;
            let keys = own.into_iter().flat_map(|own| &own.jwt_keys);
            self.tokens.set_keys(keys.map(|key| key.key_id.clone()).collect());
            true
        });
    }

    /// Waits until the app wants an X.509-SVID and may have one. Returns its ID.
    pub(crate) async fn until_x509_is_wanted(&self) -> SpiffeId {
        let mut states = self.subscribe();
        loop {
            let _ = states.wait_for(|state| state.wants_x509 && state.grant().is_ok()).await;
            if let Ok(grant) = self.grant() {
                return grant.id.clone();
            }
        }
    }

    pub(crate) async fn until_x509_is_dropped(&self) {
        let _ = self.subscribe().wait_for(|state| state.x509.is_none()).await;
    }

    /// Refuses an SVID that the app could not verify with the bundle that comes with it.
    pub(crate) fn put_x509(
        &self,
        svid: AppSvid,
        root: String,
        now: SystemTime,
    ) -> Result<(), Distrust> {
        let grant = self.grant().ok();
        svid.verify(grant.as_ref().map_or(&[], |grant| &grant.own.x509_roots), now)?;
        self.state.send_modify(|state| {
            state.x509 = Some(Held { svid, root });
            state.x509_failure = None;
        });
        Ok(())
    }

    pub(crate) fn note_x509_failure(&self, cause: String) {
        self.state.send_modify(|state| state.x509_failure = Some(cause));
    }

    /// The fingerprint of the root that the app's X.509-SVID is signed under, unless that SVID has expired.
    pub(crate) fn x509_root(&self) -> Option<String> {
        let state = self.state.borrow();
        let held = state.x509.as_ref().filter(|held| !held.svid.has_expired(SystemTime::now()));
        held.map(|held| held.root.clone())
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    pub(super) fn grant(&self) -> Result<Arc<Grant>, Status> {
        self.state.borrow().grant()
    }

    /// Returns once there is an X.509-SVID, or it is clear that none is about to come.
    pub(super) async fn ask_for_x509(&self) {
        self.state.send_if_modified(|state| !std::mem::replace(&mut state.wants_x509, true));
        let is_settled = |state: &State| {
            state.grant().is_err()
                || state.x509_failure.is_some()
                || state.x509(SystemTime::now()).is_ok()
        };
        let mut states = self.subscribe();
        let _ = tokio::time::timeout(FIRST_SVID_TIME_LIMIT, states.wait_for(is_settled)).await;
    }
}

impl State {
    pub(super) fn grant(&self) -> Result<Arc<Grant>, Status> {
        match &self.access {
            Access::Pending => Err(Status::unavailable("the proxy is waiting for its plane")),
            Access::Denied(reason) => Err(Status::permission_denied(reason)),
            Access::Granted(grant) => Ok(grant.clone()),
        }
    }

    pub(super) fn x509(&self, now: SystemTime) -> Result<&AppSvid, Status> {
        let svid = self.x509.as_ref().map(|held| &held.svid);
        svid.filter(|svid| !svid.has_expired(now)).ok_or_else(|| {
            let cause = self.x509_failure.as_deref().unwrap_or("it has not answered");
            Status::unavailable(format!("cannot get an X.509-SVID from the plane: {cause}"))
        })
    }
}

impl Grant {
    pub(super) fn bundles(&self) -> impl Iterator<Item = &SvidBundle> {
        iter::once(&self.own).chain(&self.peers)
    }
}
