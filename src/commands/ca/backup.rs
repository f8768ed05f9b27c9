//! `borough ca backup` and `borough ca restore`.

use std::{path::PathBuf, time::SystemTime};

use anyhow::{Context, Result, ensure};
use borough_admin::ca::{Archive, Restored, SecretString, write_new};
use borough_pki::ca::AdminCommand;
use serde_json::json;

use super::session::Session;
use crate::{input, output};

const MIN_PASSPHRASE_CHARS: usize = 12;

#[derive(clap::Args)]
#[command(
    after_help = "The file is in the age format, so `age --decrypt` opens it too. Make a new one after each rotation of the root."
)]
pub(super) struct Backup {
    /// A file that does not exist yet, or - for standard output
    file: PathBuf,
    #[command(flatten)]
    passphrase: Passphrase,
}

#[derive(clap::Args)]
#[command(after_help = "In an empty namespace, restore first and then install the plane.")]
pub(super) struct Restore {
    /// What `borough ca backup` wrote, or - for standard input
    #[arg(required_unless_present = "from_plane")]
    file: Option<PathBuf>,
    /// Store the CA that the running plane still has in memory
    #[arg(long, conflicts_with_all = ["file", "replace", "passphrase_file"])]
    from_plane: bool,
    /// Discard the CA that is there, though it is sound
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    passphrase: Passphrase,
}

#[derive(clap::Args)]
struct Passphrase {
    /// Take the passphrase from this file's first line, or with - from standard input [default: ask]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

impl Backup {
    pub(super) async fn run(self, session: &Session) -> Result<()> {
        let to_stdout = self.file.as_os_str() == "-";
        let name = self.file.display();
        ensure!(to_stdout || !self.file.exists(), "{name} exists; a backup replaces no file");
        let archive = session.client.backup().await?;
        let root = archive.ca.signing_root();
        let sealed = archive.seal(self.passphrase.choose()?)?;
        if to_stdout {
            output::print(&sealed)?
        } else {
            write_new(&self.file, &sealed).with_context(|| format!("cannot write {name}"))?
        }
        if let Err(error) = session.client.submit(&AdminCommand::NoteBackup { root }).await {
            output::note(&format!(
                "warning: `check` will not know when this backup is outdated: {error}"
            ));
        }
        let said = format!(
            "Backed up the CA of {}, with the root {root} and {} documents.",
            session.client.plane(),
            archive.documents.len()
        );
        if to_stdout {
            output::note(&said);
            return Ok(());
        }
        let result = json!({"plane": session.client.plane().to_string(), "root": root, "documents": archive.documents.len()});
        output::report(session.format, result, || said)
    }
}

impl Restore {
    pub(super) async fn run(self, session: &Session) -> Result<()> {
        let Some(file) = &self.file else {
            return session.show(&session.client.execute(&AdminCommand::WriteBack).await?).await;
        };
        let (name, sealed) = input::read(file)?;
        let archive = Archive::open(&sealed, || self.passphrase.ask("Passphrase: "))
            .with_context(|| format!("cannot restore {name}"))?;
        let plane = &archive.plane;
        let domain = archive.ca.trust_domain();
        ensure!(
            *plane == *session.client.plane(),
            "{name} is a backup of plane {plane}, the name by which its proxies and members know it; give --plane {plane}"
        );
        let Restored { is_in_use: is_running, documents: created } =
            session.client.restore(&archive, self.replace).await?;
        if archive.ca.root_expiry() <= SystemTime::now() {
            output::note("warning: this CA has expired; `borough ca status` shows the repair");
        }

        let root = archive.ca.signing_root();
        let made = humantime::format_rfc3339_seconds(archive.created);
        let result = json!({"plane": plane.to_string(), "trustDomain": domain, "root": root, "inUse": is_running, "documents": created});
        output::report(session.format, result, || {
            let mut lines =
                vec![format!("Restored the CA of {plane} as of {made}, with the root {root}.")];
            lines.extend(created.iter().map(|document| format!("Created the {document}.")));
            lines.extend((!is_running).then(|| {
                format!("Start the plane with: borough install --plane {plane} --trust-domain {domain} --image IMAGE | kubectl apply -f -")
            }));
            lines.join("\n")
        })
    }
}

impl Passphrase {
    fn choose(&self) -> Result<SecretString> {
        let passphrase = self.read("New passphrase: ")?;
        ensure!(
            passphrase.chars().count() >= MIN_PASSPHRASE_CHARS,
            "a passphrase needs {MIN_PASSPHRASE_CHARS} characters or more"
        );
        ensure!(
            self.passphrase_file.is_some() || self.read("Again: ")? == passphrase,
            "the two passphrases differ"
        );
        Ok(passphrase.into())
    }

    fn ask(&self, prompt: &str) -> Result<SecretString> {
        self.read(prompt).map(Into::into)
    }

    fn read(&self, prompt: &str) -> Result<String> {
        match &self.passphrase_file {
            Some(path) => {
                Ok(input::read_text(path)?.1.lines().next().unwrap_or_default().to_owned())
            }
            None => rpassword::prompt_password(prompt)
                .context("cannot ask for the passphrase; give --passphrase-file"),
        }
    }
}
