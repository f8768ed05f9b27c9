//! Who may be at the far end of a connection: decided when it opens, and again for every open one
//! when trust or the pod's exports change.

use std::{
    collections::HashMap,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use borough_api::v1::LocalPod;
use borough_config::TrustDomain;
use borough_pki::{PeerIdentity, Verified, tls::Keyring};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::view::SharedView;

/// The connections that are being carried through tunnels.
pub(crate) struct Admissions {
    keyring: Arc<Keyring>,
    view: SharedView,
    /// Locked when a connection opens or closes, and never for a request.
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    last_id: u64,
    open: HashMap<u64, (Admission, oneshot::Sender<()>)>,
}

/// The facts on which one connection was let through.
pub(crate) struct Admission {
    pub(crate) far_end: Arc<Verified>,
    /// The pod's own port, if the far end is the caller.
    pub(crate) called_port: Option<u16>,
}

/// Held while a connection is open. As a future, it ends when that would no longer be let through.
pub(crate) struct Admitted {
    /// The list that has it, and its ID there.
    entry: Option<(Arc<Mutex<State>>, u64)>,
    revoked: oneshot::Receiver<()>,
}

impl Admissions {
    pub(crate) fn new(keyring: Arc<Keyring>, view: SharedView) -> Self {
        Self { keyring, view, state: Arc::default() }
    }

    pub(crate) fn admit(&self, admission: Admission) -> io::Result<Admitted> {
        // Under the lock, so that no change can fall between this check and the next review.
        let mut state = self.state.lock();
        if !self.admits(&admission) {
            return Err(withdrawn());
        }
        state.last_id += 1;
        let id = state.last_id;
        let (revoke, revoked) = oneshot::channel();
        state.open.insert(id, (admission, revoke));
        Ok(Admitted { entry: Some((self.state.clone(), id)), revoked })
    }

    /// Closes the connections that would not be let through now.
    pub(crate) fn review(&self) {
        let mut state = self.state.lock();
        let before = state.open.len();
        state.open.retain(|_, (admission, _)| self.admits(admission));
        if state.open.len() < before {
            tracing::info!(
                connections = before - state.open.len(),
                "closing connections that are trusted no longer"
            );
        }
    }

    /// The plane's own workloads reach every open port, and a peer's only what is exported to it.
    pub(crate) fn may_call(&self, caller: &PeerIdentity, port: u16, pod: &LocalPod) -> bool {
        let domain: &TrustDomain = &caller.id.trust_domain;
        self.counts_as_own(domain, pod)
            || pod
                .exports
                .get(domain.as_str())
                .is_some_and(|exported| exported.ports.contains(&port.into()))
    }

    pub(crate) fn counts_as_own(&self, domain: &TrustDomain, pod: &LocalPod) -> bool {
        let credential = self.keyring.credential.load();
        credential.as_ref().is_some_and(|own| own.holder().id.trust_domain == *domain)
            || pod.siblings.iter().any(|sibling| sibling == domain.as_str())
    }

    fn admits(&self, Admission { far_end, called_port }: &Admission) -> bool {
        let view = self.view.load();
        far_end.holds_under(&self.keyring.trust.load()).is_ok()
            && called_port.is_none_or(|port| {
                view.as_ref().is_some_and(|view| self.may_call(&far_end.peer, port, &view.pod))
            })
    }
}

impl Admitted {
    /// For a connection that is reviewed elsewhere, and revoked by dropping the sender.
    pub(crate) fn until(revoked: oneshot::Receiver<()>) -> Self {
        Self { entry: None, revoked }
    }
}

impl Future for Admitted {
    type Output = io::Error;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Error> {
        if self.revoked.is_terminated() {
            return Poll::Ready(withdrawn());
        }
        Pin::new(&mut self.revoked).poll(cx).map(|_| withdrawn())
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        if let Some((state, id)) = &self.entry {
            state.lock().open.remove(id);
        }
    }
}

fn withdrawn() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the far end is trusted no longer")
}
