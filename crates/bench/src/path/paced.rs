//! A load at a fixed rate. Each request is timed from when it was due, and not from when it was sent.
//! So a stall counts against every request that it holds up, as it would for independent callers.

use std::{
    fs,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::{CONNECTIONS, client::Client};

/// In microseconds.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Latencies {
    pub requests: u64,
    pub p50: f64,
    pub p99: f64,
}

/// Runs in the client's network, and prints its [`Latencies`].
pub fn pace(address: SocketAddr, rate: u32, seconds: u32) -> Result<()> {
    // A sleep may otherwise end 50 µs late, which is about what a request takes.
    fs::write("/proc/self/timerslack_ns", "1")?;
    let clients: Vec<_> =
        (0..CONNECTIONS).map(|_| Client::after_one_request(address)).collect::<Result<_>>()?;
    let started = Instant::now() + Duration::from_millis(100);
    let due_time = |number: u32| started + Duration::from_secs(number.into()) / rate;
    let mut times = Vec::new();
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (first, client) in (0..).zip(clients) {
            let schedule = (first..rate * seconds).step_by(CONNECTIONS).map(due_time);
            threads.push(scope.spawn(move || follow(client, schedule)));
        }
        for thread in threads {
            times.extend(thread.join().map_err(|_| anyhow!("a client panicked"))??);
        }
        anyhow::Ok(())
    })?;
    println!("{}", serde_json::to_string(&Latencies::of(times))?);
    Ok(())
}

fn follow(mut client: Client, schedule: impl Iterator<Item = Instant>) -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for due in schedule {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        client.request()?;
        times.push(due.elapsed());
    }
    Ok(times)
}

impl Latencies {
    fn of(mut times: Vec<Duration>) -> Self {
        times.sort();
        let percentile =
            |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e6;
        Self { requests: times.len() as u64, p50: percentile(50), p99: percentile(99) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_time_that_so_many_requests_kept_within() {
        let times = (1..=200).rev().map(Duration::from_secs).collect();
        assert_eq!(Latencies::of(times), Latencies { requests: 200, p50: 100e6, p99: 198e6 });
    }
}
