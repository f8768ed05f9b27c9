//! Where this machine has the list, and the logins that it names.

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use borough_api::{
    Login,
    fleet::{Entry, FleetSource},
};
use borough_cluster::folder::Folder;
use borough_demo::{ADMIN, BANKER, Bank, RESEARCHER, Shop};
use tokio::runtime::Handle;

use super::list;
use crate::{commands::DemoDir, input, scope::Scope};

const VARIABLE: &str = "BOROUGH_FLEET";

pub struct LocalSource {
    source: Source,
    scope: Scope,
    /// Whether `--context`, `--plane` and `-n` pick from the list.
    picks: bool,
    demo: Option<Folder>,
}

enum Source {
    /// Read each time, so that an open dashboard follows it.
    File(PathBuf),
    /// The same, but it need not exist.
    Usual(PathBuf),
    /// What can be read only once, such as a pipe.
    Fixed(String, Vec<Entry>),
}

impl LocalSource {
    pub fn new(scope: &Scope, file: Option<PathBuf>, demo_user: Option<&str>) -> Result<Self> {
        let source = match (file, demo_user) {
            (None, Some(user)) => Source::Fixed("the demo".into(), demo_entries(user)),
            (file, _) => match file.or_else(|| path_in(VARIABLE)) {
                Some(path) if path == Path::new("-") || (path.exists() && !path.is_file()) => {
                    let (name, entries) = read(&path)?;
                    Source::Fixed(name, entries)
                }
                Some(path) => Source::File(path),
                None => Source::Usual(usual_path()),
            },
        };
        let demo = demo_user.map(|_| DemoDir::locate()?.running_cluster()).transpose()?;
        Ok(Self { source, scope: scope.clone(), picks: false, demo })
    }

    /// Has only the entries that the common options name.
    pub fn picking(self) -> Self {
        Self { picks: true, ..self }
    }

    fn picked(&self) -> Result<Vec<Entry>> {
        let mut entries = match &self.source {
            Source::Usual(path) if path.try_exists().is_ok_and(|exists| !exists) => Vec::new(),
            Source::File(path) | Source::Usual(path) => read(path)?.1,
            Source::Fixed(_, entries) => entries.clone(),
        };
        if self.picks && !entries.is_empty() {
            let Scope { context, plane, namespace, .. } = &self.scope;
            entries.retain(|entry| {
                context.as_ref().is_none_or(|it| *it == entry.context)
                    && plane.as_ref().is_none_or(|it| *it == entry.plane)
                    && namespace
                        .as_ref()
                        .is_none_or(|it| [&entry.namespace, &entry.plane.namespace].contains(&it))
            });
            ensure!(
                !entries.is_empty(),
                "no plane in {} matches --context, --plane and -n",
                self.location()
            );
        }
        Ok(entries)
    }
}

impl FleetSource for LocalSource {
    fn location(&self) -> String {
        match &self.source {
            Source::File(path) | Source::Usual(path) => path.display().to_string(),
            Source::Fixed(name, _) => name.clone(),
        }
    }

    fn entries(&self) -> Result<Vec<Entry>, String> {
        self.picked().map_err(|error| format!("{error:#}"))
    }

    fn login(&self, context: &str) -> Result<Arc<dyn Login>, String> {
        if let Some(demo) = &self.demo {
            return Ok(demo.login(context));
        }
        let login = Handle::current().block_on(self.scope.in_context(context).login());
        Ok(login.map_err(|error| format!("{error:#}"))?)
    }
}

fn read(path: &Path) -> Result<(String, Vec<Entry>)> {
    let (name, bytes) = input::read(path)?;
    let entries = list::parse(&bytes).with_context(|| name.clone())?;
    Ok((name, entries))
}

fn usual_path() -> PathBuf {
    // With no home folder, the path is one to show and not to find.
    let home = || env::home_dir().unwrap_or_else(|| "~".into()).join(".config");
    let folder = path_in("XDG_CONFIG_HOME").filter(|it| it.is_absolute()).unwrap_or_else(home);
    folder.join("borough/fleet.yaml")
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The demo's admin has the banker's login too, and anyone else has their own alone.
fn demo_entries(user: &str) -> Vec<Entry> {
    let mut bank = Entry::new(if user == ADMIN { BANKER } else { user }, Bank::plane());
    if user == RESEARCHER {
        bank.namespace = Bank::lab();
    }
    vec![Entry::new(user, Shop::plane()), bank]
}
