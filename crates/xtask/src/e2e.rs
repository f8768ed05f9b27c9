//! `cargo xtask e2e` and `soak`: builds the image and the cluster tests, and runs them on a cluster.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use tempfile::NamedTempFile;

use crate::cargo::{self, Profile, Workspace};
use crate::image::{self, Image};
use crate::interrupt::Interrupt;
use crate::{cluster, process};

const TEST_TARGET: &str = "cluster";
/// Every test that reads the audit log has this in its name.
const AUDIT_TESTS: &str = "audit_log";
/// The tests that need the test cluster's registry, its node, or its two address families.
const PROGRAM_TESTS: [&str; 3] = ["runtimes::", "programs::", "capture::"];
/// The tests that need the image under a second tag.
const UPGRADE_TESTS: &str = "upgrades::";
/// The test that stops the API server, and so runs after all others.
const SOLITARY_TEST: &str = "alone::";
const SOAK_TEST: &str = "soak::";
/// The tests mostly wait, but each runs a plane and its pods on the one node.
const TEST_THREADS: &str = "3";
const PULLABLE_BUSYBOX: &str = "busybox:1.37";
const EXISTING_CLUSTER_FLAGS: [&str; 5] =
    ["kubeconfig", "kind", "image", "busybox_image", "audit_log"];
/// What a shell reports after Ctrl-C.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
#[command(group = ArgGroup::new("image_source").args(["kind", "image"]).requires("kubeconfig"))]
pub struct Args {
    /// The profile of the image's programs
    #[arg(long, value_enum, default_value = "dev", conflicts_with = "image")]
    profile: Profile,
    /// Leave the test cluster running, for the next run or a look around
    #[arg(long, conflicts_with_all = EXISTING_CLUSTER_FLAGS)]
    keep: bool,
    /// Arguments for the tests, such as a name to filter by; --test-threads defaults to 3
    #[arg(last = true, value_name = "TEST ARGS")]
    test_args: Vec<OsString>,

    /// Use the cluster that this file is an admin of; needs no root, but --kind or --image
    #[arg(long, value_name = "FILE", requires = "image_source", value_parser = existing_file)]
    #[arg(help_heading = "Existing cluster")]
    kubeconfig: Option<PathBuf>,
    /// Build the image and load it into the kind cluster of this name
    #[arg(long, value_name = "NAME", help_heading = "Existing cluster")]
    kind: Option<String>,
    /// Test this image, which the cluster can pull
    #[arg(long, value_name = "REF", help_heading = "Existing cluster")]
    image: Option<String>,
    /// A busybox image that the cluster can pull
    #[arg(long, value_name = "REF", requires = "kubeconfig", default_value = PULLABLE_BUSYBOX)]
    #[arg(help_heading = "Existing cluster")]
    busybox_image: String,
    /// The API server's audit log; without it, the tests that read it are not run
    #[arg(long, value_name = "FILE", requires = "kubeconfig", value_parser = existing_file)]
    #[arg(help_heading = "Existing cluster")]
    audit_log: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct SoakArgs {
    /// The profile of the image's programs
    #[arg(long, value_enum, default_value = "dev")]
    profile: Profile,
    /// How long it lasts
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(9..=45))]
    minutes: u32,
}

/// One run of the tests' program: its arguments, and its variables.
type Pass<'a> = (&'a [&'a str], &'a [(&'a str, String)]);

pub fn soak(&SoakArgs { profile, minutes }: &SoakArgs) -> Result<ExitCode> {
    let minutes = [("BOROUGH_SOAK_MINUTES", minutes.to_string())];
    let pass: Pass = (&["--ignored", "--nocapture", SOAK_TEST], &minutes);
    on_test_cluster(&Workspace::locate()?, profile, false, &[], &[pass])
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let workspace = Workspace::locate()?;
    match &args.kubeconfig {
        Some(kubeconfig) => on_existing_cluster(args, &workspace, kubeconfig),
        None => {
            // These are marked as ignored, so that no other way of running the tests takes the server down.
            let solitary: Pass = (&["--ignored", "--skip", SOAK_TEST], &[]);
            let passes = [(&["--skip", SOLITARY_TEST][..], &[][..]), solitary];
            on_test_cluster(&workspace, args.profile, args.keep, &args.test_args, &passes)
        }
    }
}

fn on_test_cluster(
    workspace: &Workspace,
    profile: Profile,
    keep: bool,
    test_args: &[OsString],
    passes: &[Pass],
) -> Result<ExitCode> {
    cluster::install_tools()?;
    let image = image::build(workspace, profile)?;
    let program = cargo::build_test(TEST_TARGET)?;
    let command = |(words, variables): &Pass| {
        let mut tests = cluster::inside(&program);
        prepare(&mut tests, test_args, workspace, &tag_of(&image));
        tests.env("BOROUGH_E2E_NEXT_IMAGE", next_tag_of(&image));
        tests.args(*words).envs(variables.iter().cloned());
        tests
    };

    let interrupt = Interrupt::catch()?;
    let reused = cluster::is_running()?;
    if reused {
        eprintln!("Using the cluster that is already up.");
    } else {
        cluster::up()?;
    }
    // No early return from here to `down`.
    let outcome = [tag_of(&image), next_tag_of(&image)]
        .iter()
        .try_for_each(|tag| with_archive(&image, tag, cluster::load));
    let outcome = outcome.and_then(|()| {
        let mut statuses = passes.iter().map(|pass| interrupt.supervise(&mut command(pass)));
        let failure = statuses.find(|status| !status.as_ref().is_ok_and(ExitStatus::success));
        failure.unwrap_or(Ok(ExitStatus::default()))
    });
    if !interrupt.is_raised() && !outcome.as_ref().is_ok_and(ExitStatus::success) {
        report_logs(&workspace.target.join("e2e-logs"));
    }
    if reused || keep {
        eprintln!("The cluster is still up; stop it with `cargo xtask cluster down`.");
    } else {
        cluster::down()?;
    }
    if interrupt.is_raised() {
        return Ok(ExitCode::from(INTERRUPTED));
    }
    outcome.map(process::exit_code)
}

fn on_existing_cluster(args: &Args, workspace: &Workspace, kubeconfig: &Path) -> Result<ExitCode> {
    // Before the build, which takes minutes.
    let mut probe = cluster::with_clients("kubectl");
    probe.env("KUBECONFIG", kubeconfig).args(["version", "--request-timeout=10s"]);
    ensure!(
        process::status(probe.stdout(Stdio::null()))?.success(),
        "kubectl cannot reach a cluster with {}; check the file's current context",
        kubeconfig.display()
    );

    let image = match &args.kind {
        Some(name) => {
            let image = image::build(workspace, args.profile)?;
            let mut kind = Command::new("kind");
            kind.args(["load", "image-archive", "--name", name]);
            with_archive(&image, &tag_of(&image), |archive| process::run(kind.arg(archive)))?;
            tag_of(&image)
        }
        None => args.image.clone().context("--kubeconfig needs --kind or --image")?,
    };
    let mut tests = cluster::with_clients(cargo::build_test(TEST_TARGET)?);
    tests.env("KUBECONFIG", kubeconfig).env("BOROUGH_E2E_BUSYBOX", &args.busybox_image);
    let own_cluster_only = [&PROGRAM_TESTS[..], &[UPGRADE_TESTS, SOLITARY_TEST]].concat();
    tests.args(own_cluster_only.iter().flat_map(|tests| ["--skip", tests]));
    match &args.audit_log {
        Some(file) => tests.env("BOROUGH_E2E_AUDIT_LOG", file),
        None => tests.env_remove("BOROUGH_E2E_AUDIT_LOG").args(["--skip", AUDIT_TESTS]),
    };
    prepare(&mut tests, &args.test_args, workspace, &image);

    let status = process::status(&mut tests)?;
    eprintln!(
        "NOT RUN: the tests in {}, which need the test cluster.",
        own_cluster_only.join(", ")
    );
    if args.audit_log.is_none() {
        eprintln!("NOT RUN: the tests with `{AUDIT_TESTS}` in their name, which need --audit-log.");
    }
    Ok(process::exit_code(status))
}

/// Adds what the tests get on any cluster.
fn prepare(tests: &mut Command, test_args: &[OsString], workspace: &Workspace, image: &str) {
    // As `cargo test` would run them.
    tests.current_dir(&workspace.root).env("CARGO_MANIFEST_DIR", &workspace.root);
    tests.env("BOROUGH_E2E_IMAGE", image).args(test_args);
    // The variable gives way to `--test-threads`, where a second flag would be an error.
    if env::var_os("RUST_TEST_THREADS").is_none() {
        tests.env("RUST_TEST_THREADS", TEST_THREADS);
    }
}

/// Copies the logs to where they outlive the cluster. Its failure must not hide the tests' own.
fn report_logs(folder: &Path) {
    let _ = fs::remove_dir_all(folder);
    match cluster::save_logs(folder) {
        Ok(()) => eprintln!("The logs of the cluster and its pods are in {}.", folder.display()),
        Err(error) => eprintln!("warning: {error:#}"),
    }
}

/// Makes the path absolute, as the tests run in another folder.
fn existing_file(path: &str) -> Result<PathBuf> {
    let path = fs::canonicalize(path)?;
    ensure!(path.is_file(), "not a file");
    Ok(path)
}

/// A tag of the image's content, so that a reused cluster never runs an older build.
fn tag_of(image: &Image) -> String {
    format!("borough.test/borough:{:.16}", image.id())
}

fn next_tag_of(image: &Image) -> String {
    format!("{}-next", tag_of(image))
}

/// Hands `load` an archive of this run's own, as two runs may share a cluster.
fn with_archive(image: &Image, tag: &str, load: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let file =
        NamedTempFile::with_prefix("borough-image").context("cannot make a temporary file")?;
    image::save(image, &tag.parse()?, file.path())?;
    load(file.path())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::Task;

    fn accepts(flags: &str) -> bool {
        let words = flags.split_whitespace().map(|word| word.replace("FILE", "Cargo.toml"));
        Task::try_parse_from(["xtask", "e2e"].map(String::from).into_iter().chain(words)).is_ok()
    }

    #[test]
    fn an_existing_cluster_needs_exactly_one_source_of_the_image() {
        assert!(accepts("--kubeconfig FILE --kind dev --audit-log FILE --busybox-image b:1"));
        assert!(accepts("--kubeconfig FILE --image example.test/borough:1"));
        assert!(!accepts("--kubeconfig FILE"));
        assert!(!accepts("--kubeconfig FILE --kind dev --image example.test/borough:1"));
    }

    #[test]
    fn a_flag_that_would_do_nothing_is_refused() {
        assert!(accepts(""));
        assert!(accepts("--keep --profile release -- tap --nocapture"));
        for flags in [
            "--kind dev",
            "--image b:1",
            "--busybox-image b:1",
            "--audit-log FILE",
            "--keep --kind dev",
            "--keep --audit-log FILE",
            "--keep --busybox-image b:1",
            "--kubeconfig FILE --kind dev --keep",
            "--kubeconfig FILE --image b:1 --profile release",
        ] {
            assert!(!accepts(flags), "{flags}");
        }
    }
}
