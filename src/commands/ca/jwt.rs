//! `borough ca oidc` and `borough ca rotate --jwt-key`.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use borough_admin::ca::CaClient;
use borough_config::JwtIssuer;
use borough_pki::{
    ca::{AdminCommand, JwtSummary, Report},
    jwt::oidc::{self, DISCOVERY_PATH, JWKS_PATH, Jwks},
};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::session::{Session, warn_if_stale};
use crate::output;

#[derive(clap::Args)]
#[command(
    after_help = "With --dir, the plane notes which keys were written. It then uses no new key until you have written
that too, and `borough check` says when to."
)]
pub(super) struct Oidc {
    /// Write both under DIR/.well-known, for you to serve at the URL of --jwt-issuer
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

impl Oidc {
    pub(super) async fn run(self, session: &Session) -> Result<()> {
        let report = session.client.report().await?;
        warn_if_stale(&report);
        let jwt = jwt_of(&report)?;
        let issuer = &jwt.issuer;
        let discovery = oidc::discovery(issuer);
        let jwks = json!(Jwks { keys: jwt.keys.iter().map(|key| key.jwk.clone()).collect() });
        let result = json!({"discovery": discovery, "jwks": jwks});
        let Some(dir) = &self.dir else {
            return output::report(session.format, result, || {
                format!(
                    "{issuer}/{DISCOVERY_PATH}\n{discovery:#}\n\n{issuer}/{JWKS_PATH}\n{jwks:#}"
                )
            });
        };

        ensure!(
            *issuer != JwtIssuer::of_plane(session.client.plane()),
            "tokens name the plane itself as their issuer, so no verifier would look at a copy. Install with --jwt-issuer URL first"
        );
        write(&dir.join(JWKS_PATH), &jwks)?;
        write(&dir.join(DISCOVERY_PATH), &discovery)?;
        note_copy(session, jwt).await;
        output::report(session.format, result, || {
            format!(
                "Wrote {DISCOVERY_PATH} and {JWKS_PATH} under {}. Serve both at {issuer}, as application/json.",
                dir.display()
            )
        })
    }
}

pub(super) async fn rotate(session: &Session, force: bool, wait: Option<Duration>) -> Result<()> {
    let mut report = session.client.execute(&AdminCommand::RotateJwtKey { force }).await?;
    let started = Instant::now();
    while let Some((next, limit)) = jwt_of(&report)?.next_key().zip(wait) {
        ensure!(
            started.elapsed() <= limit,
            "not done after {}: the new JWT key {}.\nTo stop waiting for verifiers: {}",
            humantime::format_duration(limit),
            output::ca::outlook(next),
            session.client.plane().ca_command("rotate --jwt-key --force")
        );
        tokio::time::sleep(CaClient::POLL_INTERVAL).await;
        report = session.client.report().await?;
    }
    session.show(&report).await
}

fn jwt_of(report: &Report) -> Result<&JwtSummary> {
    let ca = report.ca.as_ref().context("the plane has no CA; see `borough ca status`")?;
    ca.jwt.as_ref().context("the plane has no JWT key; upgrade it to this release")
}

fn write(path: &Path, document: &Value) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, format!("{document:#}\n")))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// A job can write the same keys as often as it likes, with no change to the CA's Secret.
async fn note_copy(session: &Session, jwt: &JwtSummary) {
    let key_ids = Vec::from_iter(jwt.keys.iter().map(|key| key.jwk.id().to_owned()));
    if jwt.hosted_copy.as_ref().is_some_and(|copy| copy.lists_exactly(&key_ids)) {
        return;
    }
    let command = AdminCommand::NoteHostedCopy { issuer: jwt.issuer.clone(), key_ids };
    if let Err(error) = session.client.submit(&command).await {
        output::note(&format!("warning: the plane will not know of this copy: {error}"));
    }
}
