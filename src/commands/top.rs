//! `borough top`.

use std::{cell::RefCell, convert::Infallible, time::Duration};

use anyhow::Result;
use borough_api::{
    Heard, LastingTap,
    v1::{TapRequest, tap_response::Message},
};
use clap::ValueEnum;
use tokio::time::Instant;

use super::tap::Selection;
use crate::{
    output::{
        self,
        screen::{Pace, Screen, Wake},
    },
    routes::{Order, Routes},
    scope::{Access, Scope},
};

/// The most that a tap carries.
const MAX_PER_SECOND: u32 = 1000;

#[derive(clap::Args)]
#[command(
    after_help = "It needs the tap right, and counts from its start. Numbers and UUIDs in a path show as {id}.
Keys: q quits, space pauses, s changes the order, c clears.

Examples:
  borough top                      every call of the namespace
  borough top deploy/web --to svc/api --sort latency"
)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// What the routes are ordered by
    #[arg(long, value_name = "FIGURE", default_value = "requests")]
    sort: Order,
    #[command(flatten)]
    pace: Pace,
    #[command(flatten)]
    access: Access,
}

struct Tally {
    routes: Routes,
    since: Instant,
    /// Why nothing is heard now.
    gap: Option<String>,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let request = self.selection.into_request(MAX_PER_SECOND)?;
        let client = self.access.connect(scope).await?.client;
        let mut routes = Routes::default();
        routes.taps_both_ends = taps_both_ends(&request);
        let tap = client.lasting_tap(request).await?;
        let tally = RefCell::new(Tally { routes, since: Instant::now(), gap: None });
        let screen = Screen::open(scope.output, &self.pace, Duration::from_secs(1))?;
        tokio::select! {
            Err(error) = listen(tap, &tally) => Err(error),
            shown = show(screen, &tally, self.sort, client.namespace().as_str()) => shown,
        }
    }
}

fn taps_both_ends(request: &TapRequest) -> bool {
    let is_whole = request.target.as_ref().is_none_or(|it| {
        it.kind == "Namespace"
            || (it.name.is_empty() && ["Workload", "Pod"].contains(&it.kind.as_str()))
    });
    is_whole && request.peer.is_none()
}

async fn listen(mut tap: LastingTap, tally: &RefCell<Tally>) -> Result<Infallible> {
    loop {
        let heard = tap.next().await?;
        let Tally { routes, gap, .. } = &mut *tally.borrow_mut();
        match heard {
            Heard::Message(Message::Event(event)) => routes.add(event),
            Heard::Message(Message::Dropped(count)) => {
                routes.dropped = routes.dropped.saturating_add(count)
            }
            Heard::Message(Message::Started(_) | Message::UnheardProxies(0)) => *gap = None,
            Heard::Message(Message::UnheardProxies(count)) => {
                *gap = Some(format!("the plane does not hear {count} of the proxies"))
            }
            Heard::Gap(error) => *gap = Some(error.to_string()),
        }
    }
}

async fn show(
    mut screen: Screen,
    tally: &RefCell<Tally>,
    mut order: Order,
    namespace: &str,
) -> Result<()> {
    let (mut is_paused, mut draws) = (false, screen.is_interactive());
    loop {
        if draws {
            let Tally { routes, since, gap } = &*tally.borrow();
            let (sorted, elapsed) = (routes.sorted(order), since.elapsed());
            let mut lines = Vec::new();
            if screen.is_interactive() {
                let order = order
                    .to_possible_value()
                    .map(|it| it.get_name().to_owned())
                    .unwrap_or_default();
                let state = if is_paused { "PAUSED" } else { "live" };
                lines.push(format!(
                    "{namespace}: {state}, {}s, by {order}    q quit  space pause  s sort  c clear",
                    elapsed.as_secs()
                ));
            }
            lines.extend(gap.iter().map(|cause| format!("Requests are being missed: {cause}")));
            lines.extend((routes.dropped > 0).then(|| {
                format!(
                    "{} requests are not counted, for the tap's limits. Narrow it.",
                    routes.dropped
                )
            }));
            lines.push(match sorted.is_empty() {
                true => {
                    "No matching request yet. Only HTTP and gRPC calls through a proxy show here."
                        .to_owned()
                }
                false => output::routes::table(&sorted, elapsed, namespace),
            });
            let mut report = output::routes::json(&sorted, elapsed, routes.dropped);
            report["error"] = gap.clone().into();
            screen.show(report, &lines.join("\n"))?;
        }
        draws = true;
        match screen.wake().await? {
            Wake::Quit => return Ok(()),
            Wake::Tick => draws = !is_paused,
            Wake::Input(Some(' ')) => is_paused = !is_paused,
            Wake::Input(Some('s')) => {
                order =
                    Order::value_variants()[(order as usize + 1) % Order::value_variants().len()]
            }
            Wake::Input(Some('c')) => {
                let Tally { routes, since, .. } = &mut *tally.borrow_mut();
                routes.clear();
                *since = Instant::now();
            }
            Wake::Input(_) => {}
        }
    }
}
