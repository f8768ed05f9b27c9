//! `borough demo-app`: the demo's servers and clients as a program, so that the cluster tests have
//! gRPC and a server that speaks first with no second image.

use std::{
    net::{IpAddr, SocketAddr},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result};
use borough_api::listen;
use borough_demo::app::{self, Grpc};
use tokio::{
    net::{TcpStream, lookup_host},
    time::timeout,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve on these ports
    Serve {
        #[arg(long)]
        http: u16,
        #[arg(long)]
        grpc: u16,
        #[arg(long)]
        greeter: u16,
        #[arg(long, default_value = "0.0.0.0")]
        address: IpAddr,
    },
    /// Make gRPC calls on one connection to HOST:PORT
    CallGrpc {
        address: String,
        #[arg(long, default_value_t = 1)]
        succeeding: u32,
        #[arg(long, default_value_t = 0)]
        failing: u32,
        /// After each call that succeeds
        #[arg(long, default_value_t = 0)]
        pause_millis: u64,
    },
    /// Wait for the greeting at HOST:PORT, and have a word echoed
    Greet { address: String },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Serve { http, grpc, greeter, address } => {
                let bind = |port| listen::bind((address, port).into());
                tokio::select! {
                    () = app::serve_http(bind(http)?) => Ok(()),
                    served = app::serve_grpc(bind(grpc)?) => served,
                    () = app::serve_greeter(bind(greeter)?) => Ok(()),
                    () = borough_daemon::stop_signal()? => Ok(()),
                }
            }
            Self::CallGrpc { address, succeeding, failing, pause_millis } => {
                let resolved: SocketAddr =
                    lookup_host(&address).await?.next().context("the name has no address")?;
                let grpc = Grpc::connect(resolved, &address).await?;
                // It stops between two calls, as one that is cut off would count as a failure.
                let mut stop = pin!(borough_daemon::stop_signal()?);
                for _ in 0..succeeding {
                    grpc.check().await?;
                    if timeout(Duration::from_millis(pause_millis), &mut stop).await.is_ok() {
                        return Ok(());
                    }
                }
                for _ in 0..failing {
                    grpc.call_missing_method().await?;
                }
                Ok(())
            }
            Self::Greet { address } => app::greet(TcpStream::connect(address).await?).await,
        }
    }
}
