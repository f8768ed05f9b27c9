//! A relay's connection to a server, and the accounts that are kept of it.

use std::{future::pending, io, sync::Arc};

use borough_api::v1::Protocol;
use borough_config::policy::{Refusal, Traffic};
use tokio::{
    io::{DuplexStream, duplex},
    net::TcpStream,
};

use super::{Stream, linger};
use crate::{
    admission::Admitted,
    authz::ConnectionAuthorizer,
    observe::{Ending, Exchange, Link, Summary},
    outbound::Target,
};

/// Room for the opening of HTTP/2.
const ABSENT_BUFFER: usize = 1024;

/// Dropping it resets the connection.
pub(crate) struct Server {
    pub(crate) wire: Box<dyn Wire>,
    pub(crate) admitted: Option<Admitted>,
    pub(crate) meter: Meter,
    pub(crate) handling: Handling,
}

pub(crate) trait Wire: Send {
    fn stream(&mut self) -> &mut dyn Stream;

    /// Both sides have closed in good order.
    fn finish(self: Box<Self>);
}

/// Whether to look into a connection, and who its server is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Handling {
    Opaque,
    ToApp,
    /// Unlike a gRPC server, another proxy does not mind being pinged.
    ToProxy,
}

#[derive(Clone)]
pub(crate) struct Meter {
    pub(crate) link: Arc<Link>,
    /// The endpoint, if a balancer chose it.
    pub(crate) target: Option<Arc<Target>>,
    /// Set for a call from outside the pod.
    pub(crate) guard: Option<Arc<ConnectionAuthorizer>>,
}

/// One sending of a request. It must be ended.
pub(super) struct Attempt {
    pub(super) exchange: Exchange,
    meter: Meter,
}

struct Plain {
    stream: TcpStream,
    is_finished: bool,
}

struct Absent {
    near: DuplexStream,
    _far: DuplexStream,
}

impl Server {
    pub(crate) fn plain(stream: TcpStream, link: Link, handling: Handling) -> Self {
        let wire = Box::new(Plain { stream, is_finished: false });
        Self { wire, admitted: None, meter: Meter::of(link), handling }
    }

    /// Stands in for the app, to a caller that is only to be told no. It never speaks.
    pub(crate) fn absent(link: Link, handling: Handling) -> Self {
        let (near, _far) = duplex(ABSENT_BUFFER);
        Self {
            wire: Box::new(Absent { near, _far }),
            admitted: None,
            meter: Meter::of(link),
            handling,
        }
    }

    pub(crate) fn guarded_by(mut self, guard: Arc<ConnectionAuthorizer>) -> Self {
        self.meter.guard = Some(guard);
        self
    }

    /// Closes in good order, with nobody waiting for that.
    pub(super) fn retire(mut self) {
        tokio::spawn(async move {
            if linger(self.wire.stream()).await.is_ok() {
                self.wire.finish();
            }
        });
    }
}

pub(super) async fn withdrawal(admitted: &mut Option<Admitted>) -> io::Error {
    match admitted {
        Some(admitted) => admitted.await,
        None => pending().await,
    }
}

impl Meter {
    pub(crate) fn of(link: Link) -> Self {
        Self { link: Arc::new(link), target: None, guard: None }
    }

    /// Whether this is refused now. `noted` is what it has been counted as, so that it counts once.
    pub(super) fn refuses(&self, traffic: Traffic<'_>, noted: &mut Option<Refusal>) -> bool {
        let Some(refusal) = self.guard.as_ref().and_then(|guard| guard.check(traffic)) else {
            return false;
        };
        if noted.replace(refusal) != Some(refusal) {
            self.link.count_refusal(refusal);
        }
        refusal.is_enforced
    }

    /// The same, for a connection that is not one request after another.
    pub(super) fn refuses_connection(
        &self,
        traffic: Traffic<'_>,
        noted: &mut Option<Refusal>,
    ) -> bool {
        let before = *noted;
        let is_refused = self.refuses(traffic, noted);
        noted
            .filter(|now| Some(*now) != before)
            .into_iter()
            .for_each(|refusal| self.link.show_refusal(refusal));
        is_refused
    }

    pub(super) fn is_strict(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| guard.is_strict())
    }

    pub(super) fn is_shut(&self) -> bool {
        self.guard.as_ref().is_some_and(|guard| guard.is_denied())
    }

    pub(super) fn begin<'a>(
        &self,
        protocol: Protocol,
        summary: impl Fn() -> Summary<'a>,
    ) -> Attempt {
        self.target.iter().for_each(|target| target.load().begin());
        Attempt { exchange: self.link.begin(protocol, summary), meter: self.clone() }
    }
}

impl Attempt {
    pub(super) fn end(self, ending: Ending) {
        let success = (ending != Ending::Cancelled).then(|| self.exchange.succeeded(ending));
        self.meter
            .target
            .iter()
            .for_each(|target| target.load().end(self.exchange.wait(), success));
        self.meter.link.end(self.exchange, ending);
    }

    /// How it ends cannot be known, and a guess would be a false figure.
    pub(super) fn forget(self) {
        self.meter.target.iter().for_each(|target| target.load().end(self.exchange.wait(), None));
    }
}

impl Wire for Absent {
    fn stream(&mut self) -> &mut dyn Stream {
        &mut self.near
    }

    fn finish(self: Box<Self>) {}
}

impl Wire for Plain {
    fn stream(&mut self) -> &mut dyn Stream {
        &mut self.stream
    }

    fn finish(mut self: Box<Self>) {
        self.is_finished = true;
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = self.stream.set_zero_linger();
        }
    }
}

#[cfg(any(test, feature = "fuzz"))]
impl Wire for tokio::io::DuplexStream {
    fn stream(&mut self) -> &mut dyn Stream {
        self
    }

    fn finish(self: Box<Self>) {}
}

#[cfg(any(test, feature = "fuzz"))]
impl Server {
    pub(super) fn in_memory(
        stream: tokio::io::DuplexStream,
        link: Link,
        handling: Handling,
    ) -> Self {
        Self { wire: Box::new(stream), admitted: None, meter: Meter::of(link), handling }
    }
}
