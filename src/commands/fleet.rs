//! `borough fleet`.

mod source;

use std::{
    path::PathBuf,
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow, ensure};
use borough_api::fleet::{Entry, Fleet, Report, SAMPLE_LIST, Status, SurveyOptions};
use borough_demo::ADMIN;

pub use self::source::LocalSource;
use crate::{
    backend,
    output::{
        self, ReaderGone,
        screen::{Refresh, Screen, Wake},
    },
    scope::Scope,
    selector::Window,
};

const UNHEALTHY: u8 = 1;
/// clap exits with the same for bad arguments.
const NOTHING_ASKED: u8 = 2;
const INCOMPLETE: u8 = 3;
const WATCH_INTERVAL: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(after_help = format!("A list names contexts of your kubeconfig, and their planes:

{SAMPLE_LIST}

--context, --plane and -n pick from the list.

Exits with 1 if a plane is failing, with 2 if the list or the arguments are wrong, and with 3 if \
none is failing but some could not be asked."))]
#[command(mut_arg("interval", |arg| arg.requires("watch")), mut_arg("count", |arg| arg.requires("watch")))]
pub struct Args {
    /// The list, or - for standard input [default: $BOROUGH_FLEET, or ~/.config/borough/fleet.yaml]
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    window: Window,
    /// How long each context has to log in, and then each plane to answer [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    timeout: Option<Duration>,
    /// Exit with 1 for a warning too
    #[arg(long)]
    strict: bool,
    /// Show it again and again. For programs, one result a line
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    refresh: Refresh,
    /// Ask the planes of the running `borough demo`. Its users stand for contexts
    #[arg(long, value_name = "USER", num_args = 0..=1, require_equals = true, default_missing_value = ADMIN)]
    demo: Option<String>,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<ExitCode> {
        match self.show(scope).await {
            Ok(code) => Ok(code.into()),
            Err(error) if error.is::<ReaderGone>() => Err(error),
            // The usual 1 would say that a plane is failing.
            Err(error) => {
                output::note(&format!("error: {error:#}"));
                Ok(NOTHING_ASKED.into())
            }
        }
    }

    async fn show(&self, scope: &Scope) -> Result<u8> {
        let options = self.options()?;
        let backend = backend::select(scope, self.demo.as_deref())?;
        let source = LocalSource::new(scope, self.file.clone(), backend)?;
        let fleet = Fleet::new(source.picking());
        let entries = fleet.source().entries().map_err(|error| anyhow!(error))?;
        let place = fleet.source().location();
        ensure!(
            !entries.is_empty(),
            "no planes are listed in {place}. A list looks like this:\n\n{SAMPLE_LIST}"
        );

        // A signal's default action would end this process, and leave its login plugins running.
        let stop = borough_daemon::stop_signal()?;
        let reports = tokio::select! {
            reports = fleet.survey(&entries, options) => reports,
            () = stop => return Ok(INCOMPLETE),
        };
        if self.watch {
            let screen = Screen::open(scope.output, &self.refresh, WATCH_INTERVAL)?;
            let last = watch(screen, &fleet, &entries, options, reports).await?;
            return Ok(exit_code(&last, self.strict));
        }
        let text = || output::fleet::text(&reports, SystemTime::now());
        match output::report(scope.output, output::fleet::json(&reports), text) {
            // `| head` must not turn a failing fleet into a success.
            Err(error) if !error.is::<ReaderGone>() => Err(error),
            _ => Ok(exit_code(&reports, self.strict)),
        }
    }

    fn options(&self) -> Result<SurveyOptions> {
        let window = self.window.to_message()?;
        // Every plane would refuse another window, and look broken.
        ensure!(
            window.is_none_or(
                |window| ((5, 0)..=(24 * 3600, 0)).contains(&(window.seconds, window.nanos))
            ),
            "the window is from 5 seconds to 24 hours"
        );
        let time_limit = self.timeout.unwrap_or(borough_api::fleet::DEFAULT_TIME_LIMIT);
        Ok(SurveyOptions { window, time_limit })
    }
}

/// Returns what it showed last.
async fn watch(
    mut screen: Screen,
    fleet: &Fleet,
    entries: &[Entry],
    options: SurveyOptions,
    mut reports: Vec<Report>,
) -> Result<Vec<Report>> {
    loop {
        let hint = if screen.is_interactive() { "\nq quits" } else { "" };
        let text = output::fleet::text(&reports, SystemTime::now()) + hint;
        screen.show(output::fleet::json(&reports), &text)?;
        let next = match screen.wake().await? {
            Wake::Quit => None,
            Wake::Input(_) => continue,
            Wake::Tick => screen.unless_quit(fleet.survey(entries, options)).await?,
        };
        match next {
            Some(next) => reports = next,
            None => return Ok(reports),
        }
    }
}

fn exit_code(reports: &[Report], is_strict: bool) -> u8 {
    let any_is = |status| reports.iter().any(|report| report.status == status);
    if any_is(Status::Failing) || (is_strict && any_is(Status::Warning)) {
        UNHEALTHY
    } else if reports.iter().all(Report::is_complete) {
        0
    } else {
        INCOMPLETE
    }
}

fn time_limit(text: &str) -> Result<Duration, String> {
    let limit = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let range = Duration::from_secs(1)..=Duration::from_secs(600);
    range.contains(&limit).then_some(limit).ok_or_else(|| "it is from 1s to 10m".to_owned())
}

#[cfg(test)]
mod tests {
    use borough_api::fleet::Snapshot;

    use super::*;

    #[test]
    fn a_failure_outranks_a_plane_that_was_not_heard_and_a_warning_counts_only_if_asked() {
        use Status::{Failing, Healthy, Refused, Warning};
        let report = |status, unanswered| Report {
            entry: Entry::new("eu", "shop/main".parse().unwrap()),
            status,
            findings: Vec::new(),
            snapshot: (status != Refused).then(|| Snapshot { unanswered, ..Snapshot::default() }),
        };
        let codes = |reports: &[Report]| [false, true].map(|strict| exit_code(reports, strict));
        assert_eq!(codes(&[report(Healthy, 0)]), [0, 0]);
        assert_eq!(codes(&[report(Healthy, 0), report(Warning, 0)]), [0, 1]);
        assert_eq!(codes(&[report(Warning, 1)]), [3, 1]);
        assert_eq!(codes(&[report(Healthy, 0), report(Refused, 0)]), [3, 3]);
        assert_eq!(codes(&[report(Refused, 0), report(Failing, 0)]), [1, 1]);
    }
}
