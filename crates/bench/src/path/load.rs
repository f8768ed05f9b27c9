//! The load generators, on the client's side. A failed request is an error, and never a figure.

use std::{
    cell::Cell,
    ffi::OsString,
    fs,
    net::IpAddr,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use tokio::{io::AsyncReadExt, process::Child};

use super::{
    BULK_PORT, CONNECTIONS, GRPC_PORT, HTTP1_PORT, HTTP2_PORT,
    client::{BODY, PATH},
    grpc,
    network::{CLIENT, Side},
    paced::Latencies,
};
use crate::{bench::Bench, process};

const HTTP2_CONNECTIONS: usize = 4;
const WRK_SCRIPT: &str = r#"init = function(arguments) wrk.method = arguments[1] end
done = function(run, latency, rates)
  local failed = run.errors
  io.write(string.format('{"requests": %d, "rate": %d, "failures": %d}\n',
    run.requests, rates:percentile(50),
    failed.connect + failed.read + failed.write + failed.status + failed.timeout))
end
"#;

pub struct Load {
    side: Side,
    address: IpAddr,
    seconds: u64,
    script: PathBuf,
    /// Of wrk's requests.
    method: &'static str,
    /// The file with the body of a gRPC call.
    message: PathBuf,
    /// The words that come before wrk's own.
    wrapper: Vec<OsString>,
    /// The requests that were seen to succeed.
    pub answered: Cell<u64>,
}

#[derive(Deserialize)]
pub struct Wrk {
    pub requests: u64,
    /// The median of its tenths of a second, so that no peer pays for its first handshakes.
    pub rate: f64,
    failures: u64,
}

pub struct Held(Child);

impl Load {
    pub fn new(bench: &Bench, address: IpAddr) -> Result<Self> {
        let script = bench.options.state.join("wrk.lua");
        fs::write(&script, WRK_SCRIPT)?;
        let seconds = bench.options.seconds;
        Ok(Self {
            side: CLIENT,
            address,
            seconds,
            script,
            method: "GET",
            message: grpc::write_message(bench)?,
            wrapper: Vec::new(),
            answered: Cell::new(0),
        })
    }

    /// A proxy keeps no connection for a POST, so the app then has to accept each new one.
    pub fn posting(self) -> Self {
        Self { method: "POST", ..self }
    }

    pub fn on(self, side: Side) -> Self {
        Self { side, ..self }
    }

    /// Has wrk run by another program.
    pub fn under(self, wrapper: Vec<OsString>) -> Self {
        Self { wrapper, ..self }
    }

    pub fn time(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }

    pub async fn http1(&self) -> Result<Wrk> {
        self.wrk(&format!("-c {CONNECTIONS}")).await
    }

    /// At so many requests a second.
    pub async fn latencies(&self, rate: u32) -> Result<Latencies> {
        let mut command = self.own_task("pace")?;
        command.args([rate.to_string(), self.seconds.to_string()]);
        let latencies: Latencies = serde_json::from_str(&process::output(command).await?)?;
        self.answered.update(|sum| sum + latencies.requests);
        Ok(latencies)
    }

    /// On one connection, so that no request shares its cost with another.
    pub async fn one_at_a_time(&self, is_http2: bool, count: u32) -> Result<()> {
        let (flag, port) = if is_http2 { ("", HTTP2_PORT) } else { ("--h1", HTTP1_PORT) };
        let output = self.h2load_at(port, PATH, &format!("{flag} -n {count}")).await?;
        ensure!(h2load_figure(&output, " 2xx,")? == f64::from(count), "requests failed: {output}");
        Ok(())
    }

    pub async fn new_connections(&self) -> Result<f64> {
        Ok(self.wrk(&format!("-c {CONNECTIONS} -H Connection:close")).await?.rate)
    }

    pub async fn http2(&self) -> Result<f64> {
        self.stream_rate(HTTP2_PORT, PATH, "").await
    }

    pub async fn grpc(&self) -> Result<f64> {
        let call = "-H content-type:application/grpc -H te:trailers -d";
        let options = format!("{call} {}", self.message.display());
        self.stream_rate(GRPC_PORT, grpc::METHOD, &options).await
    }

    async fn stream_rate(&self, port: u16, path: &str, options: &str) -> Result<f64> {
        let seconds = self.seconds;
        let streams = CONNECTIONS / HTTP2_CONNECTIONS;
        let options = format!("{options} -c {HTTP2_CONNECTIONS} -m {streams} -D {seconds}");
        let output = self.h2load_at(port, path, &options).await?;
        let successes = h2load_figure(&output, " succeeded,")?;
        self.answered.update(|sum| sum + successes as u64);
        h2load_rate(&output)
    }

    /// In Gbit/s.
    pub async fn bulk(&self) -> Result<f64> {
        let flags = format!("-t {}", self.seconds);
        Ok(bits_per_second(self.side, self.address, &flags).await? / 1e9)
    }

    pub async fn hold(&self, count: usize) -> Result<Held> {
        let mut command = tokio::process::Command::from(self.own_task("hold")?);
        command.arg(count.to_string());
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut word = child.stdout.take().context("it has no standard output")?;
        word.read_u8().await.context("the connections could not be opened")?;
        self.answered.update(|sum| sum + count as u64);
        Ok(Held(child))
    }

    /// Whether every request for `path` is refused, in either version of HTTP.
    pub async fn is_refused(&self, path: &str) -> Result<bool> {
        let refused_streams =
            h2load_figure(&self.h2load_at(HTTP2_PORT, path, "-n 1").await?, " 4xx,")?;
        Ok(self.is_refused_in_http1(path).await? && refused_streams == 1.0)
    }

    pub async fn is_refused_in_http1(&self, path: &str) -> Result<bool> {
        let run = self.wrk_at(path, "-c 1 -d 1").await?;
        Ok(run.requests > 0 && run.failures >= run.requests)
    }

    /// Whether one request gets the app's answer.
    pub async fn is_answered(&self) -> bool {
        self.get(PATH).await.is_ok_and(|body| body == BODY)
    }

    pub async fn get(&self, path: &str) -> Result<String> {
        let words = format!("curl -s -m 10 http://{}:{HTTP1_PORT}{path}", self.address);
        process::output(self.side.command(&words)).await
    }

    /// This program again, on the client's side.
    fn own_task(&self, name: &str) -> Result<Command> {
        let mut command = self.side.command("");
        command.arg(std::env::current_exe()?).arg(name);
        command.arg(format!("{}:{HTTP1_PORT}", self.address));
        Ok(command)
    }

    async fn h2load_at(&self, port: u16, path: &str, options: &str) -> Result<String> {
        let words = format!("h2load {options} http://{}:{port}{path}", self.address);
        process::output(self.side.command(&words)).await
    }

    async fn wrk(&self, options: &str) -> Result<Wrk> {
        let run = self.wrk_at(PATH, &format!("{options} -d {}", self.seconds)).await?;
        ensure!(
            run.failures == 0 && run.requests > 0,
            "{} of {} requests failed",
            run.failures,
            run.requests
        );
        self.answered.update(|sum| sum + run.requests);
        Ok(run)
    }

    async fn wrk_at(&self, path: &str, options: &str) -> Result<Wrk> {
        let mut command = self.side.command("");
        command.args(&self.wrapper).args(["wrk", "-t", "1", "-s"]);
        // wrk drops a header with no space after its colon.
        command.arg(&self.script).args(options.split(' ').map(|word| word.replace(':', ": ")));
        command.arg(format!("http://{}:{HTTP1_PORT}{path}", self.address)).arg(self.method);
        let output = process::output(command).await?;
        serde_json::from_str(output.lines().last().unwrap_or_default())
            .with_context(|| format!("wrk said {output}"))
    }
}

impl Held {
    /// Fails if any connection was closed meanwhile.
    pub async fn release(mut self) -> Result<()> {
        ensure!(self.0.wait().await?.success(), "not all connections stayed open");
        Ok(())
    }
}

/// What one stream of iperf3 delivers.
pub async fn bits_per_second(from: Side, to: IpAddr, flags: &str) -> Result<f64> {
    let words = format!("iperf3 --json -c {to} -p {BULK_PORT} {flags}");
    let report: Value = serde_json::from_str(&process::output(from.command(&words)).await?)?;
    let bits = report["end"]["sum_received"]["bits_per_second"].as_f64();
    bits.with_context(|| format!("iperf3 failed: {}", report["error"]))
}

/// The number before `label`.
fn h2load_figure(output: &str, label: &str) -> Result<f64> {
    let (earlier, _) = output.split_once(label).with_context(|| format!("h2load said {output}"))?;
    Ok(earlier.split_whitespace().last().unwrap_or_default().parse()?)
}

fn h2load_rate(output: &str) -> Result<f64> {
    let before = |label| h2load_figure(output, label);
    ensure!(before(" failed,")? == 0.0 && before(" 2xx,")? > 0.0, "requests failed: {output}");
    before(" req/s,")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_h2load_counts_only_if_no_request_failed() {
        let output = |failed: u32, good: u32| {
            format!(
                "finished in 3.00s, 41234.67 req/s, 1.5MB/s\n\
                 requests: 9 total, 9 started, 9 done, {good} succeeded, {failed} failed, 0 errored\n\
                 status codes: {good} 2xx, 0 3xx"
            )
        };
        assert_eq!(h2load_rate(&output(0, 9)).unwrap(), 41234.67);
        for bad in [output(1, 8), output(0, 0), "no such host".into()] {
            assert!(h2load_rate(&bad).is_err(), "{bad}");
        }
    }
}
