//! The arguments that say how to reach a plane's API.

use std::path::PathBuf;

use anyhow::{Context, Result};
use borough_admin::Connection;
use borough_api::{Client, Token};
use borough_demo::ADMIN;

use crate::{
    backend::{self, Backend},
    input,
    scope::Scope,
};

/// How to reach a plane's API, and how to prove a right to it.
#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the plane")]
pub struct Access {
    /// Dial the plane's API here, and do not port-forward
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// Send the token in this file in place of a ticket. The plane sees it
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Ask the running `borough demo`, as admin, viewer, neighbour, banker or researcher
    #[arg(long, value_name = "USER", num_args = 0..=1, require_equals = true, default_missing_value = ADMIN)]
    demo: Option<String>,
}

impl Access {
    pub fn backend(&self, scope: &Scope) -> Result<Box<dyn Backend>> {
        backend::select(scope, self.demo.as_deref())
    }

    /// A client for a question about the whole plane. Unless -n says where, it asks in the plane's own
    /// namespace if the caller may, since the plane tells that namespace the most.
    pub async fn connect_to_plane(&self, scope: &Scope) -> Result<Client> {
        let here = self.connect(scope).await?.client;
        let home = here.in_namespace(here.plane().namespace.clone());
        let prefers_home = scope.namespace.is_none() && here.namespace() != home.namespace();
        Ok(if prefers_home && home.peers().await.is_ok() { home } else { here })
    }

    pub async fn connect(&self, scope: &Scope) -> Result<Connection> {
        let Connection { mut client, cluster } = self.backend(scope)?.connect().await?;
        if let Some(address) = &self.address {
            client = client.with_address(address);
        }
        if let Some(path) = &self.token_file {
            let (name, text) = input::read_text(path)?;
            client = client
                .with_token(Token::new(&text).with_context(|| format!("{name} holds no token"))?);
        }
        Ok(Connection { client, cluster })
    }
}
