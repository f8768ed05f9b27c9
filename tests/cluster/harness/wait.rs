//! Waits for conditions.

use std::{
    thread,
    time::{Duration, Instant},
};

/// For what takes seconds on an idle machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);
/// For what waits on the kubelet to refresh a volume, which by default it does every 60 to 90 seconds.
pub const KUBELET_PATIENCE: Duration = Duration::from_secs(200);

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(1500);

#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> anyhow::Result<T>) -> T {
    within(PATIENCE, what, attempt)
}

#[track_caller]
pub fn within<T>(limit: Duration, what: &str, mut attempt: impl FnMut() -> anyhow::Result<T>) -> T {
    let deadline = Instant::now() + limit;
    loop {
        let started = Instant::now();
        match attempt() {
            Ok(value) => return value,
            Err(error) if Instant::now() >= deadline => {
                panic!("not within {limit:.0?}: {what}\nthe last attempt: {error:#}")
            }
            // A costly attempt is made less often, or it would slow down what it waits for.
            Err(_) => {
                let pause = (started.elapsed() * 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                thread::sleep(pause.min(deadline.saturating_duration_since(Instant::now())));
            }
        }
    }
}

/// Says how long after `start` something was seen, which `--nocapture` shows. No test judges it.
pub fn report(what: &str, start: Instant) {
    eprintln!("{:4.1} s: {what}", start.elapsed().as_secs_f64());
}
