//! Borough's web dashboard: a client of `borough-api` like any other.
//!
//! It keeps no metrics. Each page is rendered from what the plane answers to that visitor, at that
//! moment; only the fleet's answers outlast their request. A small script fetches the page again
//! to keep it live, and reads the tap.

mod certificate;
mod graph;
mod guard;
mod https;
mod local;
mod page;
mod page_queue;
mod pages;
mod problem;
mod query;
mod reply;
mod rounds;
mod server;
mod shared;
mod tap;
mod view;
mod visitor;

use std::{io, net::Ipv4Addr, sync::Arc};

use borough_api::{Client, fleet::Fleet, listen};
use tokio::net::TcpListener;

#[cfg(feature = "fuzz")]
pub use self::query::fuzz as fuzz_query;
pub use self::shared::SharedConfig;
use self::{
    guard::Site,
    https::Https,
    local::Local,
    server::{Authenticator, Server},
    shared::Shared,
};

/// A dashboard that listens, and answers once [`Self::serve`] runs.
pub struct Dashboard {
    listener: TcpListener,
    server: Arc<Server>,
    /// `None` on loopback.
    https: Option<Arc<Https>>,
}

impl Dashboard {
    /// Shows what `client` may see, on loopback, to the first browser that opens the returned link.
    /// Port 0 stands for any that is free.
    pub fn local(client: Client, port: u16) -> io::Result<(Self, String)> {
        Self::on_loopback(Local::new(Some(client), None)?, port)
    }

    /// The same, with a page for the fleet that leads to the pages of each of its planes. With no
    /// `client`, that page is the first.
    pub fn with_fleet(
        client: Option<Client>,
        fleet: Fleet,
        port: u16,
    ) -> io::Result<(Self, String)> {
        Self::on_loopback(Local::new(client, Some(fleet))?, port)
    }

    fn on_loopback(authenticator: Local, port: u16) -> io::Result<(Self, String)> {
        let listener = listen::bind((Ipv4Addr::LOCALHOST, port).into())?;
        let site = Site::loopback(listener.local_addr()?);
        let link = format!("{}{}", site.origin, authenticator.link());
        Ok((
            Self {
                listener,
                server: Server::new(site, Authenticator::Local(authenticator.into())),
                https: None,
            },
            link,
        ))
    }

    /// Shows each visitor what the token that a login proxy forwards for them may see. It speaks
    /// only HTTPS, with a certificate from the plane.
    pub fn shared(config: SharedConfig, listener: TcpListener) -> Self {
        let site = Site::public(&config.host);
        let config = Arc::new(config);
        let authenticator = Authenticator::Shared(Shared::new(config.clone()).into());
        Self { listener, server: Server::new(site, authenticator), https: Some(Https::new(config)) }
    }

    /// Returns a function that says whether the dashboard can answer. A shared one cannot until it
    /// has its certificate.
    pub fn readiness(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let https = self.https.clone();
        move || https.as_ref().is_none_or(|https| https.has_valid_certificate())
    }

    /// Answers until it is dropped.
    pub async fn serve(self) -> ! {
        let Self { listener, server, https } = self;
        let Some(https) = https else { server.serve(listener, None).await };
        tokio::select! {
            never = https.keep_certified() => never,
            never = server.serve(listener, Some(https.clone())) => never,
        }
    }
}
