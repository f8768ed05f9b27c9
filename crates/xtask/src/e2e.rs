//! `cargo xtask e2e`, `soak` and `chaos`: builds the image and the cluster tests, and runs them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use tempfile::NamedTempFile;

use crate::cargo::{self, Profile, Workspace};
use crate::cluster::{self, Cluster};
use crate::image::{self, Image};
use crate::interrupt::Interrupt;
use crate::process;
use crate::released::Release;

const TEST_TARGET: &str = "cluster";
/// Every test that reads the audit log has this in its name.
const AUDIT_TESTS: &str = "audit_log";
/// The tests that need the test cluster's registry, its nodes, its CA's key, or its two address
/// families.
const PROGRAM_TESTS: [&str; 12] = [
    "runtimes::",
    "ingress::",
    "zone_bytes::",
    "workload_api::",
    "traces::",
    "programs::",
    "capture::",
    "routes::",
    "network_policies::",
    "platforms::",
    "pod_causes::",
    "locality::",
];
/// The tests that need a second image.
const UPGRADE_TESTS: &str = "upgrades::";
/// The tests that stop the API server, and so run after all others.
const SOLITARY_TEST: &str = "alone::";
/// The tests that need the second cluster, which runs only during their pass.
const TWO_CLUSTER_TESTS: &str = "two_clusters::";
const SOAK_TEST: &str = "soak::";
const CHAOS_TEST: &str = "chaos::";
/// The tests mostly wait, but each runs a plane and its pods on this machine.
const TEST_THREADS: &str = "5";
const IMAGE_VARIABLE: &str = "BOROUGH_E2E_IMAGE";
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
    /// Run the slow tests in place of the others; on the test cluster, this builds the last release
    #[arg(long)]
    long: bool,
    /// Arguments for the tests, such as a name to filter by; --test-threads defaults to 5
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

#[derive(clap::Args)]
pub struct ChaosArgs {
    #[command(flatten)]
    run: SoakArgs,
    /// It chooses the faults, their order and their lengths
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// Which tests run. All but the usual ones are marked as ignored, so every other run names them.
#[derive(Clone, Copy, PartialEq)]
enum Suite {
    Usual,
    Long,
    Soak { minutes: u32 },
    Chaos { minutes: u32, seed: u64 },
}

/// What the tests get from the compiler.
struct Built {
    tests: PathBuf,
    /// Each image, with the variables that give the tests its tags. The first is of this checkout.
    images: Vec<(Image, Vec<(&'static str, String)>)>,
    released_cli: Option<PathBuf>,
}

pub fn soak(&SoakArgs { profile, minutes }: &SoakArgs) -> Result<ExitCode> {
    on_test_cluster(&Workspace::locate()?, Suite::Soak { minutes }, profile, false, &[])
}

pub fn chaos(args: &ChaosArgs) -> Result<ExitCode> {
    let suite = Suite::Chaos { minutes: args.run.minutes, seed: args.seed };
    on_test_cluster(&Workspace::locate()?, suite, args.run.profile, false, &[])
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let workspace = Workspace::locate()?;
    let suite = if args.long { Suite::Long } else { Suite::Usual };
    let code = match &args.kubeconfig {
        Some(kubeconfig) => on_existing_cluster(args, &workspace, kubeconfig)?,
        None => on_test_cluster(&workspace, suite, args.profile, args.keep, &args.test_args)?,
    };
    if suite == Suite::Usual {
        eprintln!("NOT RUN: the tests that are listed as ignored. Each says what runs it.");
    }
    Ok(code)
}

fn on_test_cluster(
    workspace: &Workspace,
    suite: Suite,
    profile: Profile,
    keep: bool,
    test_args: &[OsString],
) -> Result<ExitCode> {
    cluster::install_tools()?;
    let built = build(workspace, suite, profile)?;

    let interrupt = Interrupt::catch()?;
    let reused = Cluster::Main.is_running()?;
    if reused {
        eprintln!("Using the cluster that is already up.");
    } else {
        Cluster::Main.up()?;
    }
    // No early return from here to `down`.
    let keeps = reused || keep;
    let outcome = load_images(&built, suite)
        .and_then(|()| run_passes(workspace, &built, suite, test_args, keeps, &interrupt));
    if !interrupt.is_raised() && !outcome.as_ref().is_ok_and(ExitStatus::success) {
        report_logs(&workspace.target.join("e2e-logs"));
    }
    if keeps {
        eprintln!("The cluster is still up; stop it with `cargo xtask cluster down`.");
    } else {
        Cluster::Main.down()?;
    }
    if interrupt.is_raised() {
        return Ok(ExitCode::from(INTERRUPTED));
    }
    outcome.map(process::exit_code)
}

fn build(workspace: &Workspace, suite: Suite, profile: Profile) -> Result<Built> {
    let image = image::build(workspace, profile)?;
    let tags = vec![
        (IMAGE_VARIABLE, tag_of(&image)),
        ("BOROUGH_E2E_NEXT_IMAGE", format!("{}-next", tag_of(&image))),
    ];
    let mut images = vec![(image, tags)];
    let mut released_cli = None;
    if suite == Suite::Long {
        let release = Release::check_out(workspace)?;
        let image = release.build_image(profile)?;
        let tags = vec![("BOROUGH_E2E_RELEASED_IMAGE", tag_of(&image))];
        images.push((image, tags));
        released_cli = Some(release.build_static_binary("borough", profile)?);
    }
    Ok(Built { tests: cargo::build_test(TEST_TARGET)?, images, released_cli })
}

fn load_images(built: &Built, suite: Suite) -> Result<()> {
    for (image, tags) in &built.images {
        for (_, tag) in tags {
            with_archive(image, tag, |archive| Cluster::Main.load(archive))?;
        }
    }
    if suite == Suite::Long {
        cluster::push_more_programs()?;
    }
    Ok(())
}

/// Runs every pass, and returns the status of the last that failed.
fn run_passes(
    workspace: &Workspace,
    built: &Built,
    suite: Suite,
    test_args: &[OsString],
    keeps_clusters: bool,
    interrupt: &Interrupt,
) -> Result<ExitStatus> {
    let mut outcome = ExitStatus::default();
    for words in passes(suite, &built.tests)? {
        let needs_second = suite == Suite::Long && needs_second_cluster(built, &words, test_args)?;
        if needs_second && !interrupt.is_raised() {
            start_second_cluster(built)?;
        }
        let mut tests = cluster::inside(&built.tests);
        prepare(&mut tests, test_args, workspace);
        tests.args(words).envs(built.images.iter().flat_map(|(_, tags)| tags.clone()));
        if let Some(cli) = &built.released_cli {
            tests.env("BOROUGH_E2E_RELEASED_CLI", cli);
            tests.env(
                "BOROUGH_E2E_RELEASED_CHART",
                workspace.target.join("released/charts/borough"),
            );
        }
        if let Suite::Soak { minutes } | Suite::Chaos { minutes, .. } = suite {
            tests.env("BOROUGH_E2E_MINUTES", minutes.to_string());
        }
        if let Suite::Chaos { seed, .. } = suite {
            tests.env("BOROUGH_E2E_SEED", seed.to_string());
        }
        let status = interrupt.supervise(&mut tests)?;
        if !status.success() {
            outcome = status;
        }
        // After a failure it stays until its logs are saved, and goes with the main cluster.
        if needs_second && status.success() && !keeps_clusters {
            Cluster::Second.down()?;
        }
    }
    Ok(outcome)
}

/// Whether this pass, with the user's own filters, has a test that needs the second cluster.
fn needs_second_cluster(built: &Built, pass: &[String], test_args: &[OsString]) -> Result<bool> {
    if test_args.iter().any(|word| word == "--list") {
        return Ok(false);
    }
    let listing =
        process::read(Command::new(&built.tests).args(test_args).args(pass).arg("--list"))?;
    Ok(String::from_utf8_lossy(&listing).contains(TWO_CLUSTER_TESTS))
}

fn start_second_cluster(built: &Built) -> Result<()> {
    if !Cluster::Second.is_running()? {
        Cluster::Second.up()?;
    }
    let (current, _) = &built.images[0];
    with_archive(current, &tag_of(current), |archive| Cluster::Second.load(archive))
}

/// The arguments for each run of the tests' program.
fn passes(suite: Suite, program: &Path) -> Result<Vec<Vec<String>>> {
    let only = |test| vec![["--ignored", "--nocapture", test].map(String::from).into()];
    Ok(match suite {
        Suite::Usual => vec![Vec::new()],
        Suite::Soak { .. } => only(SOAK_TEST),
        Suite::Chaos { .. } => only(CHAOS_TEST),
        Suite::Long => {
            let list = ["--ignored", "--list", "--format=terse"];
            long_passes(&String::from_utf8_lossy(&process::read(Command::new(program).args(list))?))
        }
    })
}

/// The long tests of `listing` together, then those with two clusters, and then the solitary one.
/// These only skip tests, as a filter would add to the user's own.
fn long_passes(listing: &str) -> Vec<Vec<String>> {
    let names = || listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let is_solitary = |name: &str| name.starts_with(SOLITARY_TEST);
    let needs_two = |name: &str| name.starts_with(TWO_CLUSTER_TESTS);
    let has_own_command = |name: &str| name.starts_with(SOAK_TEST) || name.starts_with(CHAOS_TEST);
    let skipping = |is_skipped: &dyn Fn(&str) -> bool| {
        let skips = names().filter(|name| is_skipped(name)).map(|name| format!("--skip={name}"));
        ["--ignored".to_owned()].into_iter().chain(skips).collect()
    };
    vec![
        skipping(&|name| is_solitary(name) || needs_two(name) || has_own_command(name)),
        skipping(&|name| !needs_two(name)),
        skipping(&|name| !is_solitary(name)),
    ]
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
    let own_cluster_only = [
        &PROGRAM_TESTS[..],
        &[UPGRADE_TESTS, SOLITARY_TEST, TWO_CLUSTER_TESTS, SOAK_TEST, CHAOS_TEST],
    ]
    .concat();
    tests.args(args.long.then_some("--ignored"));
    tests.args(own_cluster_only.iter().flat_map(|tests| ["--skip", tests]));
    match &args.audit_log {
        Some(file) => tests.env("BOROUGH_E2E_AUDIT_LOG", file),
        None => tests.env_remove("BOROUGH_E2E_AUDIT_LOG").args(["--skip", AUDIT_TESTS]),
    };
    prepare(tests.env(IMAGE_VARIABLE, image), &args.test_args, workspace);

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
fn prepare(tests: &mut Command, test_args: &[OsString], workspace: &Workspace) {
    // As `cargo test` would run them.
    tests.current_dir(&workspace.root).env("CARGO_MANIFEST_DIR", &workspace.root);
    tests.args(test_args);
    // The variable gives way to `--test-threads`, where a second flag would be an error.
    if env::var_os("RUST_TEST_THREADS").is_none() {
        tests.env("RUST_TEST_THREADS", TEST_THREADS);
    }
}

/// Copies the logs to where they outlive the cluster. Its failure must not hide the tests' own.
fn report_logs(folder: &Path) {
    let _ = fs::remove_dir_all(folder);
    match save_logs(folder) {
        Ok(()) => eprintln!("The logs of the cluster and its pods are in {}.", folder.display()),
        Err(error) => eprintln!("warning: {error:#}"),
    }
}

fn save_logs(folder: &Path) -> Result<()> {
    Cluster::Main.save_logs(folder)?;
    if Cluster::Second.is_running()? {
        Cluster::Second.save_logs(&folder.join("second"))?;
    }
    Ok(())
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
    fn the_solitary_test_has_a_pass_of_its_own_and_the_soak_has_none() {
        let passes = super::long_passes("alone::a: test\nprograms::b: test\nsoak::c: test\n");
        assert_eq!(passes[0], ["--ignored", "--skip=alone::a", "--skip=soak::c"]);
        assert_eq!(passes[2], ["--ignored", "--skip=programs::b", "--skip=soak::c"]);
    }

    #[test]
    fn the_tests_with_two_clusters_have_a_pass_of_their_own() {
        let passes = super::long_passes("programs::a: test\ntwo_clusters::b: test\n");
        assert_eq!(passes[0], ["--ignored", "--skip=two_clusters::b"]);
        assert_eq!(passes[1], ["--ignored", "--skip=programs::a"]);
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
