//! A relay's connection to a server, and the accounts that are kept of it.

use std::{future::pending, io, sync::Arc};

use borough_api::v1::Protocol;
use tokio::net::TcpStream;

use super::{Stream, linger};
use crate::{
    admission::Admitted,
    observe::{Ending, Exchange, Link, Summary},
    outbound::Target,
};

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

impl Server {
    pub(crate) fn plain(stream: TcpStream, link: Link, handling: Handling) -> Self {
        let wire = Box::new(Plain { stream, is_finished: false });
        Self { wire, admitted: None, meter: Meter { link: Arc::new(link), target: None }, handling }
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

#[cfg(test)]
impl Wire for tokio::io::DuplexStream {
    fn stream(&mut self) -> &mut dyn Stream {
        self
    }

    fn finish(self: Box<Self>) {}
}

#[cfg(test)]
impl Server {
    pub(super) fn in_memory(
        stream: tokio::io::DuplexStream,
        link: Link,
        handling: Handling,
    ) -> Self {
        Self {
            wire: Box::new(stream),
            admitted: None,
            meter: Meter { link: Arc::new(link), target: None },
            handling,
        }
    }
}
