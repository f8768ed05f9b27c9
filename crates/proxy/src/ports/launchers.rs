//! Which of the app's containers run under a launcher. It is kept in a file, for a proxy that restarts.

use std::{collections::BTreeMap, fs, path::PathBuf};

use borough_takeover::channel::Trouble;

use crate::{config::Config, files};

const FILE: &str = "launchers.json";

#[derive(Default)]
pub(crate) struct Launchers {
    file: PathBuf,
    /// Those that run for as long as the pod.
    expected: Vec<String>,
    heard: BTreeMap<String, Option<Trouble>>,
}

impl Launchers {
    pub(crate) fn restore(config: &Config) -> Self {
        let file = config.state_dir.join(FILE);
        let stored = fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Self { file, expected: config.containers.clone(), heard: stored.unwrap_or_default() }
    }

    pub(crate) fn note(&mut self, container: &str, trouble: Option<Trouble>) {
        if !self.expected.iter().any(|expected| expected == container) {
            return;
        }
        self.heard.insert(container.to_owned(), trouble);
        let bytes = serde_json::to_vec(&self.heard).unwrap_or_default();
        if let Err(error) = files::put(&self.file, &bytes) {
            tracing::error!(%error, "cannot record which containers are launched");
        }
    }

    pub(crate) fn unlaunched(&self) -> impl Iterator<Item = &String> {
        self.expected.iter().filter(|container| {
            self.heard.get(*container).is_none_or(|trouble| {
                matches!(trouble, Some(Trouble::FilterRefused | Trouble::SetuidInit))
            })
        })
    }

    /// Whether a launcher sees every bind and every `accept` of the app.
    pub(crate) fn see_everything(&self) -> bool {
        !self.expected.is_empty() && self.unlaunched().next().is_none() && !self.is_any_hidden()
    }

    pub(crate) fn is_any_hidden(&self) -> bool {
        self.heard.values().any(|trouble| *trouble == Some(Trouble::HiddenProcess))
    }

    pub(crate) fn trouble(&self) -> Option<String> {
        self.heard.iter().find_map(|(container, trouble)| {
            Some(match (*trouble)? {
                Trouble::FilterRefused => format!(
                    "the node refuses the launcher's filter in container {container}; that needs \
                     Linux 5.14, and a runtime that allows seccomp notification"
                ),
                Trouble::SetuidInit => format!(
                    "the init system of container {container} may need a setuid bit, which the \
                     launcher's filter would take away; set allowPrivilegeEscalation: false if it does not"
                ),
                Trouble::HiddenProcess => format!(
                    "the kernel hides a process of container {container} from the launcher; run the \
                     container as the user that the app changes to, with no init system, and with ptrace_scope below 2"
                ),
            })
        })
    }
}
