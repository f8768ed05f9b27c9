//! `borough ca`.

mod backup;
mod jwt;
mod revoke;
mod session;

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use borough_demo::ADMIN;
use borough_pki::ca::{AdminCommand, Intermediate, Party, Summary};

use self::session::Session;
use crate::{backend, input, output, scope::Scope};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Act on the running `borough demo`
    #[arg(long, global = true)]
    demo: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the chain, fingerprints, expiries and revocations, and the step of any rotation
    #[command(after_help = "Exits with 1 if the CA has failed.")]
    Status,
    /// Replace the root and the issuer, with new keys and no failed request
    Rotate(Rotate),
    /// Rotate to an intermediate CA of your own PKI
    Import(Import),
    /// Write the CA and the plane's documents to a file, encrypted with a passphrase
    Backup(backup::Backup),
    /// Bring back a CA that was lost, with the documents that are missing
    Restore(backup::Restore),
    /// Close the connections of a pod or a ServiceAccount, and refuse it from now on
    Revoke(revoke::Args),
    /// Print the OIDC discovery document and the JWT keys, or write them for hosting elsewhere
    Oidc(jwt::Oidc),
}

#[derive(clap::Args)]
#[command(after_help = "While a rotation is under way, this joins it and starts no other.")]
struct Rotate {
    /// Replace only the issuer, at once
    #[arg(long, conflicts_with_all = ["compromised", "force", "own_root"])]
    issuer: bool,
    /// Replace only the key that signs JWT-SVIDs. Its successor is published for a day first
    #[arg(long, conflicts_with_all = ["issuer", "compromised", "own_root"])]
    jwt_key: bool,
    /// The keys have leaked: drop the old root and JWT keys at once. Connections close, and peers must trust again
    #[arg(long, conflicts_with_all = ["force", "own_root"])]
    compromised: bool,
    /// Wait only 10 seconds a step for proxies and peers, or with --jwt-key for verifiers
    #[arg(long)]
    force: bool,
    /// Leave an imported CA for a root of the plane's own
    #[arg(long)]
    own_root: bool,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
struct Import {
    /// The intermediate's certificate as PEM, alone or with those above it
    #[arg(long, value_name = "FILE")]
    cert: PathBuf,
    /// Its key as PEM: SEC1, PKCS#1 or PKCS#8, not encrypted
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The certificates above it. They are shown, and never trusted
    #[arg(long, value_name = "FILE")]
    chain: Option<PathBuf>,
    #[command(flatten)]
    wait: Wait,
}

#[derive(clap::Args)]
struct Wait {
    /// Show progress for up to this long, and fail if it is not done by then
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        let (client, namespace) = backend::select(scope, self.demo.then_some(ADMIN))?.ca().await?;
        let session = Session { client, namespace, format: scope.output };
        match self.command {
            Command::Status => {
                let report = session.client.report().await?;
                session.show(&report).await?;
                if report.concerns.iter().any(|concern| concern.is_failure) {
                    return Ok(ExitCode::FAILURE);
                }
            }
            Command::Rotate(args) => args.run(&session).await?,
            Command::Import(args) => args.run(&session).await?,
            Command::Backup(args) => args.run(&session).await?,
            Command::Restore(args) => args.run(&session).await?,
            Command::Revoke(args) => args.run(&session).await?,
            Command::Oidc(args) => args.run(&session).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Rotate {
    async fn run(self, session: &Session) -> Result<()> {
        let Self { issuer, jwt_key, compromised, force, own_root, wait } = self;
        if jwt_key {
            return jwt::rotate(session, force, wait.wait).await;
        }
        if compromised {
            return after_compromise(session, wait).await;
        }
        let command = if issuer {
            AdminCommand::RotateIssuer
        } else {
            AdminCommand::Rotate { force, own_root }
        };
        let report = session.client.execute(&command).await?;
        session.show(&session.follow(report, wait.wait, |ca| ca.rotation.is_none()).await?).await
    }
}

async fn after_compromise(session: &Session, Wait { wait }: Wait) -> Result<()> {
    let report = session.client.execute(&AdminCommand::Compromised).await?;
    let peers = session.client.peers().await?;
    if !peers.is_empty() {
        output::note(&format!(
            "These peers must trust this plane again: {}. Send their admins the output of `borough federation bundle --plane {}`, \
             for `borough federation trust`. One that is not connected trusts the old root until then.",
            peers.join(", "),
            session.client.plane()
        ));
    }
    let has_reached_proxies = |ca: &Summary| {
        ca.behind_count.is_some()
            && ca.behind.iter().all(|pending| matches!(pending.party, Party::Peer { .. }))
    };
    session.show(&session.follow(report, wait, has_reached_proxies).await?).await
}

impl Import {
    async fn run(self, session: &Session) -> Result<()> {
        let (cert_name, mut certificates) = input::read_text(&self.cert)?;
        let (key_name, key) = input::read_text(&self.key)?;
        if let Some(chain) = &self.chain {
            certificates = format!("{certificates}\n{}", input::read_text(chain)?.1);
        }
        let domain = session
            .client
            .report()
            .await?
            .ca
            .context("the plane has no CA; see `borough ca status`")?
            .trust_domain;
        let intermediate = Intermediate::read(&certificates, &key, &domain, SystemTime::now());
        let (certificates, key) = intermediate
            .with_context(|| format!("cannot import {cert_name} with {key_name}"))?
            .to_pem();
        let report = session.client.execute(&AdminCommand::Import { certificates, key }).await?;
        session
            .show(&session.follow(report, self.wait.wait, |ca| ca.rotation.is_none()).await?)
            .await
    }
}
