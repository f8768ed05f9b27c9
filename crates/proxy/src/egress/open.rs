//! The connections outside the mesh that are open, so that a change of the documents reaches them.

use std::net::SocketAddr;

use borough_config::{HostName, egress::EgressRefusal};
use tokio::sync::oneshot;

/// What is known of one call that leaves the mesh.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) address: SocketAddr,
    /// The name that a rule lists, or else the one that was last looked up.
    pub(super) name: Option<HostName>,
    pub(super) refusal: Option<EgressRefusal>,
    /// Only then can the proxy close it. Closing the app's own socket takes `NET_ADMIN`.
    pub(super) is_carried: bool,
}

/// A call is listed until this is dropped. As a future, it ends when the call is taken off the list.
pub(super) type Listing = oneshot::Receiver<()>;

#[derive(Default)]
pub(super) struct OpenCalls(Vec<(Call, oneshot::Sender<()>)>);

impl Call {
    pub(super) fn host(&self) -> String {
        self.name.as_ref().map_or_else(|| self.address.ip().to_string(), ToString::to_string)
    }

    pub(super) fn is_forbidden(&self) -> bool {
        self.refusal.is_some_and(|refusal| refusal.is_enforced)
    }
}

impl OpenCalls {
    pub(super) fn add(&mut self, call: Call) -> Listing {
        if self.0.len() == self.0.capacity() {
            self.retain(|_| true);
            // With room for as many again, the sweeps cost each call only a few steps.
            self.0.reserve(self.0.len());
            self.0.shrink_to(2 * self.0.len() + 1);
        }
        let (sender, listing) = oneshot::channel();
        self.0.push((call, sender));
        listing
    }

    /// Also forgets the calls that have ended.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(&mut Call) -> bool) {
        self.0.retain_mut(|(call, sender)| !sender.is_closed() && keep(call));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_have_ended_do_not_pile_up() {
        let address = ([192, 0, 2, 1], 443).into();
        let call = Call { address, name: None, refusal: None, is_carried: false };
        let mut open = OpenCalls::default();
        let _lasting = open.add(call.clone());
        for _ in 0..1000 {
            drop(open.add(call.clone()));
        }
        assert!(open.0.capacity() < 10);
        open.retain(|_| true);
        assert_eq!(open.0.len(), 1);
    }
}
