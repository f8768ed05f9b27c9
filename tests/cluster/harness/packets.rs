//! What crosses the node's bridge, as tcpdump sees it.

use std::fs;

use anyhow::ensure;
use tempfile::NamedTempFile;

use super::{
    command::{Command, Running},
    wait::eventually,
};

/// The bridge that every pod of the test cluster is on.
const BRIDGE: &str = "cni0";

pub struct Recording {
    tcpdump: Running,
    file: NamedTempFile,
}

pub struct Packets(NamedTempFile);

impl Recording {
    /// Records the TCP packets that come from these addresses or go to them.
    #[track_caller]
    pub fn start(addresses: &[String]) -> Self {
        let file = NamedTempFile::new().unwrap();
        let tcpdump = Command::new("tcpdump")
            .words(&format!("-n -i {BRIDGE} --buffer-size 65536 -Z root -w"))
            .arg(file.path())
            .arg(format!("tcp and {}", any_of("host", addresses)))
            .spawn();
        eventually("tcpdump listens", || {
            ensure!(tcpdump.stderr().contains("listening on"), "{tcpdump}");
            Ok(())
        });
        Self { tcpdump, file }
    }

    /// A recording with gaps could not show that something was never sent.
    #[track_caller]
    pub fn finish(mut self) -> Packets {
        assert!(self.tcpdump.status().is_none(), "it ended early: {}", self.tcpdump);
        self.tcpdump.terminate();
        self.tcpdump.assert_says("\n0 packets dropped by kernel");
        Packets(self.file)
    }
}

impl Packets {
    pub fn contain(&self, text: &str) -> bool {
        fs::read(&self.0).unwrap().windows(text.len()).any(|bytes| bytes == text.as_bytes())
    }

    /// A line for each packet that carries data between two of these addresses, and passes `filter`.
    #[track_caller]
    pub fn with_data_among(&self, addresses: &[String], filter: &str) -> Vec<String> {
        let (from, to) = (any_of("src host", addresses), any_of("dst host", addresses));
        let tcpdump = Command::new("tcpdump").words("-n -q -Z root -r").arg(self.0.path());
        let lines = tcpdump.arg(format!("{from} and {to} and {filter}")).succeeds();
        lines.lines().filter(|line| !line.ends_with(" tcp 0")).map(str::to_owned).collect()
    }
}

fn any_of(kind: &str, addresses: &[String]) -> String {
    let terms: Vec<_> = addresses.iter().map(|address| format!("{kind} {address}")).collect();
    format!("({})", terms.join(" or "))
}
