//! What the plane asks of the API server, by the audit log. That leaves out the admin, and so us.

use std::{
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
};

use anyhow::Result;
use serde_json::Value;

use crate::{bench::Bench, cluster::text};

pub struct Log {
    lines: BufReader<File>,
    line: String,
    /// By audit ID.
    watches: HashSet<String>,
}

impl Log {
    pub fn from_now(bench: &Bench) -> Result<Self> {
        let mut file = File::open(bench.options.state.join("log/audit.jsonl"))?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self { lines: BufReader::new(file), line: String::new(), watches: HashSet::new() })
    }

    /// How many requests have been made since the last time. A watch counts when it opens.
    pub fn catch_up(&mut self) -> Result<usize> {
        let mut requests = 0;
        while self.lines.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            let event: Value = serde_json::from_str(&std::mem::take(&mut self.line))?;
            let id = text(&event["auditID"]);
            requests += usize::from(match (text(&event["verb"]), text(&event["stage"])) {
                ("watch", "ResponseStarted") => self.watches.insert(id.into()),
                ("watch", _) => {
                    self.watches.remove(id);
                    false
                }
                _ => true,
            });
        }
        Ok(requests)
    }

    pub fn open_watches(&self) -> usize {
        self.watches.len()
    }
}
