//! A unary gRPC call with no gRPC library in the way: one short message each way, and the status in a trailer.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use super::{GRPC_PORT, network::SERVER};
use crate::{bench::Bench, process::Daemon};

pub const METHOD: &str = "/shop.Items/Get";
/// gRPC's prefix, and a message with one string.
const MESSAGE: &[u8] = b"\0\0\0\0\x0f\x0a\x0dHello, world!";

/// Writes it where the server looks for its answer.
pub fn write_message(bench: &Bench) -> Result<PathBuf> {
    let path = folder(bench).join(METHOD.trim_start_matches('/'));
    fs::create_dir_all(path.parent().context("a method has a service")?)?;
    fs::write(&path, MESSAGE)?;
    Ok(path)
}

/// nghttpd reads the whole request before it answers, as a gRPC server does. nginx would not.
pub async fn start_server(bench: &Bench) -> Result<Daemon> {
    write_message(bench)?;
    let mut command =
        SERVER.command(&format!("nghttpd --no-tls -a {} {GRPC_PORT}", SERVER.address));
    command.args(["--trailer", "grpc-status: 0", "-d"]).arg(folder(bench));
    let server = Daemon::start(command, &bench.options.state.join("log/nghttpd.log"))?;
    SERVER.await_listener(GRPC_PORT).await?;
    Ok(server)
}

fn folder(bench: &Bench) -> PathBuf {
    bench.options.state.join("grpc")
}
