//! What every suite works with: the run's options, and its API server.

use std::{net::Ipv4Addr, path::PathBuf};

use clap::ValueEnum;

use crate::cluster::Cluster;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    pub borough: PathBuf,
    #[arg(long)]
    pub borough_plane: PathBuf,
    #[arg(long)]
    pub borough_proxy: PathBuf,
    #[arg(long)]
    pub borough_launcher: PathBuf,
    /// The last release's proxy, which then takes turns on the path too
    #[arg(long)]
    pub released_proxy: Option<PathBuf>,
    /// The program of `server.go`
    #[arg(long)]
    pub go_server: PathBuf,
    /// `delay_line.py`, which makes a long link
    #[arg(long)]
    pub delay_line: PathBuf,
    /// Where Debian's packages were unpacked
    #[arg(long)]
    pub peers: PathBuf,
    /// The API server's keys and logs, and room for ours
    #[arg(long)]
    pub state: PathBuf,
    /// This namespace's address on the bridge node0
    #[arg(long)]
    pub node: Ipv4Addr,
    #[arg(long)]
    pub out: PathBuf,
    #[arg(long = "suite")]
    pub suites: Vec<Suite>,
    #[arg(long)]
    pub rounds: usize,
    #[arg(long)]
    pub seconds: u64,
    #[arg(long)]
    pub check: bool,
    #[arg(long)]
    pub quick: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    Path,
    Instructions,
    Catalog,
    Launcher,
    Gateway,
    Issuing,
    Scale,
}

pub struct Bench {
    pub options: Options,
    pub cluster: Cluster,
}
