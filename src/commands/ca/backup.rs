//! `borough ca backup` and `borough ca restore`.

mod archive;

use std::{
    io::Write,
    path::{Path, PathBuf},
    time::SystemTime,
};

use age::secrecy::SecretString;
use anyhow::{Context, Result, bail, ensure};
use borough_cluster::Store;
use borough_pki::ca::{AdminCommand, CommandError, Report};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use self::archive::Archive;
use super::Desk;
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
    pub(super) async fn run(self, desk: &Desk) -> Result<()> {
        let (to_stdout, name) = (self.file.as_os_str() == "-", self.file.display());
        ensure!(to_stdout || !self.file.exists(), "{name} exists; a backup replaces no file");
        let stored = desk.admin.export().await.map_err(|error| desk.explain(error))?;
        let stored = stored.context("the CA's Secret is empty; see `borough ca status`")?;
        let archive =
            Archive::new(&desk.plane, &stored, desk.documents().await?, SystemTime::now())?;
        let (root, sealed) = (archive.ca.signing_root(), archive.seal(self.passphrase.choose()?)?);
        match to_stdout {
            true => output::print(&sealed)?,
            false => {
                write_new(&self.file, &sealed).with_context(|| format!("cannot write {name}"))?
            }
        }
        if let Err(error) = desk.submit(&AdminCommand::NoteBackup { root }).await {
            output::note(&format!(
                "warning: `check` will not know when this backup is outdated: {error}"
            ));
        }
        let said = format!(
            "Backed up the CA of {}, with the root {root} and {} documents.",
            desk.plane,
            archive.documents.len()
        );
        if to_stdout {
            output::note(&said);
            return Ok(());
        }
        let result = json!({"plane": desk.plane.to_string(), "root": root, "documents": archive.documents.len()});
        output::report(desk.format, result, || said)
    }
}

impl Restore {
    pub(super) async fn run(self, desk: &Desk) -> Result<()> {
        let Some(file) = &self.file else {
            return desk.show(&desk.order(&AdminCommand::WriteBack).await?).await;
        };
        let (name, sealed) = input::read(file)?;
        let archive = Archive::open(&sealed, || self.passphrase.ask("Passphrase: "))
            .with_context(|| format!("cannot restore {name}"))?;
        let (plane, domain) = (&archive.plane, archive.ca.trust_domain());
        ensure!(
            *plane == desk.plane,
            "{name} is a backup of plane {plane}, the name by which its proxies and members know it; give --plane {plane}"
        );
        let objects =
            archive.documents.iter().map(|document| borough_manifest::render(plane, document));
        let objects = objects.collect::<Result<Vec<_>, _>>()?;

        let order = AdminCommand::Restore {
            ca: String::from_utf8(archive.ca.to_stored())?,
            replace: self.replace,
        };
        let is_running = desk.admin.is_meant_to_run().await.map_err(|error| desk.explain(error))?;
        if is_running {
            desk.order(&order).await?;
        } else {
            if !self.replace && has_sound_ca(desk).await? {
                bail!("nothing was changed: {}", CommandError::Occupied);
            }
            desk.submit(&order).await?;
        }
        // An admin can bind only a Role that exists, and an offer has a binding.
        desk.admin.create(&borough_manifest::forward_role(plane)).await?;
        if archive.ca.root_expiry() <= SystemTime::now() {
            output::note("warning: this CA has expired; `borough ca status` shows the repair");
        }
        let mut created = Vec::new();
        for (document, objects) in archive.documents.iter().zip(objects) {
            if create_all(desk, &objects)
                .await
                .context("the CA is restored, but not all of its documents")?
            {
                created.push(format!("{} {}", document.kind(), document.name()));
            }
        }

        let (root, made) =
            (archive.ca.signing_root(), humantime::format_rfc3339_seconds(archive.created));
        let result = json!({"plane": plane.to_string(), "trustDomain": domain, "root": root, "inUse": is_running, "documents": created});
        output::report(desk.format, result, || {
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

/// By the last report of a plane that is not running. Making the Secret shows that there was none.
async fn has_sound_ca(desk: &Desk) -> Result<bool> {
    if desk
        .admin
        .create(&borough_manifest::ca_secret(&desk.plane))
        .await
        .map_err(|error| desk.explain(error))?
    {
        return Ok(false);
    }
    let report = desk.admin.read_store(Store::CaReport).await.ok().flatten();
    let report = report.and_then(|stored| Report::from_bytes(&stored));
    Ok(report.is_some_and(|it| it.ca.is_some() && !it.concerns.iter().any(|it| it.is_failure)))
}

/// Whether any was missing.
async fn create_all(desk: &Desk, objects: &[Value]) -> Result<bool> {
    let mut created = false;
    for object in objects {
        created |= desk.admin.create(object).await?;
    }
    Ok(created)
}

/// Whole or not at all, and readable by its owner alone.
fn write_new(path: &Path, text: &str) -> Result<()> {
    let mut file =
        NamedTempFile::new_in(std::path::absolute(path)?.parent().context("it is no file")?)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path).map_err(|failure| failure.error)?;
    Ok(())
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
