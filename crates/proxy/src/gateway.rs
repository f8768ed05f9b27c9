//! The gateway, which joins a plane to peers that share no network with it.
//!
//! A call goes from the caller's proxy to a gateway of its own plane (`outbound`), over a `link` to the
//! peer's gateway (`inbound`), and on to the server's proxy. Each gateway only `splice`s the two pods'
//! own TLS. `listener` takes local callers and links at one port, and `dialer` makes the links that
//! this end can make. `peers` holds what the plane has said of each `peer`.

mod config;
mod context;
mod diagnosis;
mod dialer;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod grants;
mod hello;
mod inbound;
mod link;
mod links;
mod listener;
mod outbound;
mod path_tests;
mod peer;
mod peers;
mod splice;

use std::{io, sync::Arc};

use borough_api::{listen, probes};
use tokio::time::{sleep, timeout};

pub use self::config::Config;
use self::{context::Context, peers::Peers};
use crate::{
    control::{self, gateway::Configured},
    workers::Dispatcher,
};

/// Runs a gateway until `stop`, and then until the calls that pass through it have moved away.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> io::Result<()> {
    let port = listen::bind(config.address)?;
    let health = listen::bind(config.health_address)?;
    let (dispatcher, supervisor) = Dispatcher::start(&config.workers);
    tracing::info!(max_workers = config.workers.most(), "starting");
    let context = Arc::new(Context::new(&config, dispatcher));
    let peers = Arc::new(Peers::new(context.clone()));
    let _end_tasks = context.ended.clone().drop_guard();

    let is_ready = {
        let context = context.clone();
        let peers = peers.clone();
        move || peers.is_configured() && !context.stopping.is_cancelled()
    };
    let settings = control::Settings {
        plane_address: &config.plane_address,
        token_file: &config.token_file,
        trust_dir: &config.trust_dir,
    };
    let until_drained = async {
        let until_forgotten = async {
            stop.await;
            context.stopping.cancel();
            sleep(config.drain_delay).await;
        };
        tokio::select! {
            () = until_forgotten => {}
            never = listener::serve(port, &context, &peers) => never,
        }
        let sessions = &context.resources.relays;
        tracing::info!(sessions = sessions.len(), "draining");
        context.draining.cancel();
        sessions.close();
        if timeout(config.drain_limit, sessions.wait()).await.is_err() {
            tracing::warn!(sessions = sessions.len(), "closing the connections that did not end");
        }
    };
    tokio::select! {
        () = until_drained => Ok(()),
        error = supervisor.run() => Err(error),
        never = control::gateway::run(settings, &*peers) => never,
        never = probes::serve(health, is_ready) => never,
        never = context.budget.keep_reviewing() => never,
    }
}
