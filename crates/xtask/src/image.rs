//! `cargo xtask image`: the container image, with no Docker and no root.
//!
//! The Dockerfile makes the same image; change the two together.

mod archive;
mod layer;
mod program;
mod reference;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use borough_config::{VERSION, pod};
use serde_json::{Value, json};

pub use self::archive::Image;
use self::layer::{Entry, Layer};
use self::program::Program;
use self::reference::Reference;
use crate::cargo::{self, Profile, Workspace};

const LICENSE_PATH: &str = "/usr/share/doc/borough/LICENSE";
/// Numeric, or the kubelet cannot tell that it meets `runAsNonRoot`.
const USER: &str = "65532:65532";
/// The two sources that a static glibc has built in. Its default order differs between versions.
const NSSWITCH: &str = "hosts: files dns\n";

#[derive(clap::Args)]
pub struct Args {
    /// The image's name and tag, such as example.test/borough:dev
    #[arg(long, value_name = "NAME:TAG")]
    tag: Reference,
    /// The archive to write, for skopeo, ctr, kind or `docker load`
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The profile of the programs
    #[arg(long, value_enum, default_value = "release")]
    profile: Profile,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // Before the build, which takes minutes.
    let folder = args.out.parent().filter(|folder| !folder.as_os_str().is_empty());
    ensure!(
        folder.is_none_or(Path::is_dir) && !args.out.is_dir(),
        "cannot write {}; --out must name a file in a folder that exists",
        args.out.display()
    );
    let image = build(&Workspace::locate()?, args.profile)?;
    save(&image, &args.tag, &args.out)?;
    Ok(ExitCode::SUCCESS)
}

/// Builds the programs and puts them in an image.
pub fn build(workspace: &Workspace, profile: Profile) -> Result<Image> {
    crate::platform::require_linux("building the image this way", "use the Dockerfile")?;
    let [cli, plane, proxy, launcher] = cargo::build_static_programs(workspace, profile)?;
    let programs = [
        (pod::CLI_PROGRAM, cli),
        (pod::PLANE_PROGRAM, plane),
        (pod::PROXY_PROGRAM, proxy),
        (pod::LAUNCHER_PROGRAM, launcher),
    ];
    assemble(&workspace.root, &programs, profile)
}

/// An image of programs that were built from `source`, each given by its path there and its file here.
pub fn assemble(source: &Path, files: &[(&str, PathBuf)], profile: Profile) -> Result<Image> {
    let license = source.join("LICENSE");
    let license =
        fs::read(&license).with_context(|| format!("cannot read {}", license.display()))?;
    let programs = files.iter().map(|(_, file)| Program::read(file)).collect::<Result<Vec<_>>>()?;
    let mut entries = vec![
        Entry::File(LICENSE_PATH, &license),
        Entry::File("/etc/nsswitch.conf", NSSWITCH.as_bytes()),
        Entry::Scratch("/tmp"),
    ];
    for ((path, _), program) in files.iter().zip(&programs) {
        entries.push(Entry::Program(path, &program.bytes));
    }
    let layer = match profile {
        // Compressing these large programs would take longer than linking them.
        Profile::Dev => Layer::plain(&entries)?,
        Profile::Release => Layer::gzipped(&entries)?,
    };
    let architecture = programs.first().context("the image has no program")?.architecture;
    Ok(Image::new(architecture, runtime_config(), layer))
}

/// Writes the image's archive.
pub fn save(image: &Image, tag: &Reference, path: &Path) -> Result<()> {
    let archive = image.archive(tag)?;
    fs::write(path, &archive).with_context(|| format!("cannot write {}", path.display()))?;
    eprintln!("Wrote {tag} to {} ({:.1} MB).", path.display(), archive.len() as f64 / 1e6);
    Ok(())
}

fn runtime_config() -> Value {
    json!({
        "User": USER,
        "Env": ["PATH=/usr/local/bin"],
        "Entrypoint": [pod::CLI_PROGRAM],
        "Labels": {
            "org.opencontainers.image.title": "Borough",
            "org.opencontainers.image.description":
                "A service mesh for tenants of a shared Kubernetes cluster",
            "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
            "org.opencontainers.image.version": VERSION,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dockerfile_agrees_with_this_image() {
        let dockerfile = include_str!("../../../Dockerfile");
        let config = runtime_config();
        let mut expected = vec![
            format!("USER {USER}"),
            format!("ENV {}", config["Env"][0].as_str().unwrap()),
            format!("ENTRYPOINT {}", config["Entrypoint"]),
            format!("/image{}\n", pod::PLANE_PROGRAM),
            format!("/image{}\n", pod::PROXY_PROGRAM),
            format!("/image{}\n", pod::LAUNCHER_PROGRAM),
            format!("/image{}\n", pod::CLI_PROGRAM),
            format!("/image{LICENSE_PATH}\n"),
            format!("'{}'", NSSWITCH.trim()),
        ];
        let labels = config["Labels"].as_object().unwrap();
        expected.extend(labels.iter().map(|(name, value)| format!("{name}={value}")));
        let dockerfile = dockerfile.replace(" \\\n", "\n");
        for text in expected {
            assert!(dockerfile.contains(&text), "the Dockerfile lacks {text}");
        }
    }
}
