//! `borough top`.

use std::{cell::RefCell, convert::Infallible, time::Duration};

use anyhow::Result;
use borough_admin::top::{RouteMetrics, Routes};
use borough_api::{Heard, LastingTap, v1::tap_response::Message};
use clap::ValueEnum;
use tokio::time::Instant;

use super::tap::Selection;
use crate::{
    access::Access,
    output::{
        self,
        screen::{Refresh, Screen, Wake},
    },
    scope::Scope,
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
    sort: SortKey,
    #[command(flatten)]
    refresh: Refresh,
    #[command(flatten)]
    access: Access,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum SortKey {
    Requests,
    Failures,
    Latency,
}

impl SortKey {
    fn weight(self, metrics: &RouteMetrics) -> u64 {
        match self {
            Self::Requests => metrics.requests,
            Self::Failures => metrics.failures,
            Self::Latency => (metrics.quantile_millis(0.95).unwrap_or(0.0) * 1000.0) as u64,
        }
    }
}

struct Counters {
    routes: Routes,
    since: Instant,
    /// Why requests are being missed now, if they are.
    gap: Option<String>,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let request = self.selection.into_request(MAX_PER_SECOND)?;
        let client = self.access.connect(scope).await?.client;
        let routes = Routes::of_tap(&request);
        let tap = client.lasting_tap(request).await?;
        let counters = RefCell::new(Counters { routes, since: Instant::now(), gap: None });
        let screen = Screen::open(scope.output, &self.refresh, Duration::from_secs(1))?;
        tokio::select! {
            Err(error) = listen(tap, &counters) => Err(error),
            shown = show(screen, &counters, self.sort, client.namespace().as_str()) => shown,
        }
    }
}

async fn listen(mut tap: LastingTap, counters: &RefCell<Counters>) -> Result<Infallible> {
    loop {
        let heard = tap.next().await?;
        let Counters { routes, gap, .. } = &mut *counters.borrow_mut();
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
    counters: &RefCell<Counters>,
    mut order: SortKey,
    namespace: &str,
) -> Result<()> {
    let mut is_paused = false;
    let mut draws = screen.is_interactive();
    loop {
        if draws {
            let Counters { routes, since, gap } = &*counters.borrow();
            let sorted = routes.sorted(|metrics| order.weight(metrics));
            let elapsed = since.elapsed();
            let mut lines = Vec::new();
            if screen.is_interactive() {
                let order = order
                    .to_possible_value()
                    .map(|value| value.get_name().to_owned())
                    .unwrap_or_default();
                let state = if is_paused { "PAUSED" } else { "live" };
                lines.push(format!(
                    "{namespace}: {state}, {}s, by {order}    q quit  space pause  s sort  c clear",
                    elapsed.as_secs()
                ));
            }
            if let Some(cause) = gap {
                lines.push(format!("Requests are being missed: {cause}"));
            }
            lines.extend((routes.dropped > 0).then(|| {
                format!(
                    "{} requests are not counted, for the tap's limits. Narrow it.",
                    routes.dropped
                )
            }));
            lines.push(if sorted.is_empty() {
                "No matching request yet. Only HTTP and gRPC calls through a proxy show here."
                    .to_owned()
            } else {
                output::routes::table(&sorted, elapsed, namespace)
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
                order = SortKey::value_variants()
                    [(order as usize + 1) % SortKey::value_variants().len()]
            }
            Wake::Input(Some('c')) => {
                let Counters { routes, since, .. } = &mut *counters.borrow_mut();
                routes.clear();
                *since = Instant::now();
            }
            Wake::Input(_) => {}
        }
    }
}
