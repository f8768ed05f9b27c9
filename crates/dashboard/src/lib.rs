//! Borough's web dashboard: a client of `borough-api` like any other.
//!
//! It keeps no figures. Each page is rendered from what the plane answers to that visitor, at that
//! moment; only the fleet's answers outlast their request. A small script fetches the page again
//! to keep it live, and reads the tap.

mod graph;
mod guard;
mod local;
mod pages;
mod problem;
mod query;
mod reply;
mod rounds;
mod server;
mod shared;
mod tap;
mod view;

use std::{io, net::Ipv4Addr, path::PathBuf, sync::Arc};

use borough_api::{Client, fleet::Fleet, listen};
use borough_config::{PlaneRef, PublicHost};
use tokio::net::TcpListener;

#[cfg(feature = "fuzz")]
pub use self::query::fuzz as fuzz_query;
use self::{
    guard::Site,
    local::Local,
    server::{Door, Server},
    shared::Shared,
};

/// A dashboard that listens, and answers once [`Self::serve`] runs.
pub struct Dashboard {
    listener: TcpListener,
    server: Arc<Server>,
}

/// What a shared dashboard is told. None of it is a credential.
pub struct SharedConfig {
    pub plane: PlaneRef,
    /// `HOST:PORT` of the plane's API.
    pub address: String,
    /// Holds the keys of the plane's trust ConfigMap, a file for each.
    pub trust_dir: PathBuf,
    pub host: PublicHost,
}

/// Who a request is from. Only a [`Door`] makes one.
struct Visitor {
    client: Client,
    /// The plane's context, if it was opened from the fleet's page.
    context: Option<String>,
    /// Tells visitors apart, to count their taps.
    key: Vec<u8>,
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

    fn on_loopback(door: Local, port: u16) -> io::Result<(Self, String)> {
        let listener = listen::bind((Ipv4Addr::LOCALHOST, port).into())?;
        let site = Site::loopback(listener.local_addr()?);
        let link = format!("{}{}", site.origin, door.link());
        Ok((Self { listener, server: Server::new(site, Door::Local(door.into())) }, link))
    }

    /// Shows each visitor what the token that a login proxy forwards for them may see.
    pub fn shared(config: SharedConfig, listener: TcpListener) -> Self {
        let site = Site::public(&config.host);
        Self { listener, server: Server::new(site, Door::Shared(Shared::new(config).into())) }
    }

    /// Answers until it is dropped.
    pub async fn serve(self) -> ! {
        self.server.serve(self.listener).await
    }
}
