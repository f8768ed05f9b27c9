//! The programs of the last release, built from its commit, for comparing this build with them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{self, Profile, Workspace};
use crate::image::{self, Image};
use crate::process;

const COMMIT: &str = "0ea68651be4182870b43462dc4f49956cea3fa73";
/// Where its image has each of its programs.
const PROGRAMS: [(&str, &str); 3] = [
    ("/usr/local/bin/borough", "borough"),
    ("/usr/local/bin/borough-proxy", "borough-proxy"),
    ("/usr/local/bin/borough-launcher", "borough-launcher"),
];

/// The release's source, in `target/released`.
pub struct Release<'a> {
    workspace: &'a Workspace,
    source: PathBuf,
}

impl<'a> Release<'a> {
    pub fn check_out(workspace: &'a Workspace) -> Result<Self> {
        let source = workspace.target.join("released");
        // Written last, so that an interrupted checkout or a newer release starts again.
        let receipt = source.join(".commit");
        if fs::read_to_string(&receipt).is_ok_and(|commit| commit == COMMIT) {
            return Ok(Self { workspace, source });
        }
        let mut git = Command::new("git");
        git.current_dir(&workspace.root).args(["archive", "--format=tar", COMMIT]);
        let files = process::read(&mut git).context(
            "cannot read the released commit; in a shallow clone, run `git fetch --unshallow`",
        )?;
        if source.exists() {
            fs::remove_dir_all(&source)
                .with_context(|| format!("cannot clear {}", source.display()))?;
        }
        let mut archive = tar::Archive::new(&files[..]);
        // With the commit's old times, Cargo would take an earlier release's build for this one's.
        archive.set_preserve_mtime(false);
        archive
            .unpack(&source)
            .and_then(|()| fs::write(&receipt, COMMIT))
            .with_context(|| format!("cannot write {}", source.display()))?;
        Ok(Self { workspace, source })
    }

    pub fn build_static_binary(&self, name: &str, profile: Profile) -> Result<PathBuf> {
        cargo::build_static_binary_in(&self.source, self.workspace, name, profile)
    }

    pub fn build_image(&self, profile: Profile) -> Result<Image> {
        let mut files = Vec::new();
        for (path, name) in PROGRAMS {
            files.push((path, self.build_static_binary(name, profile)?));
        }
        image::assemble(&self.source, &files, profile)
    }
}
