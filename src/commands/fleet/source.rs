//! Where this machine has the list, and the logins that it names.

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use borough_admin::fleet_list;
use borough_api::{
    Login,
    fleet::{Entry, FleetSource},
};

use crate::{backend::Backend, input, scope::Scope};

const VARIABLE: &str = "BOROUGH_FLEET";

pub struct LocalSource {
    list: List,
    scope: Scope,
    /// Whether `--context`, `--plane` and `-n` pick from the list.
    picks: bool,
    backend: Box<dyn Backend>,
}

enum List {
    /// A file that was named. It is read each time, so that an open dashboard follows it.
    File(PathBuf),
    /// The default file. It is read each time too, and need not exist.
    Usual(PathBuf),
    /// A list that can be read only once, as from a pipe, with its name.
    Fixed(String, Vec<Entry>),
}

impl LocalSource {
    pub fn new(scope: &Scope, file: Option<PathBuf>, backend: Box<dyn Backend>) -> Result<Self> {
        let list = match (file, backend.own_fleet()) {
            (None, Some((name, entries))) => List::Fixed(name, entries),
            (file, _) => match file.or_else(|| path_in(VARIABLE)) {
                Some(path) if path == Path::new("-") || (path.exists() && !path.is_file()) => {
                    let (name, entries) = read(&path)?;
                    List::Fixed(name, entries)
                }
                Some(path) => List::File(path),
                None => List::Usual(usual_path()),
            },
        };
        Ok(Self { list, scope: scope.clone(), picks: false, backend })
    }

    /// Keeps only the entries that the common options name.
    pub fn picking(self) -> Self {
        Self { picks: true, ..self }
    }

    fn picked(&self) -> Result<Vec<Entry>> {
        let mut entries = match &self.list {
            List::Usual(path) if path.try_exists().is_ok_and(|exists| !exists) => Vec::new(),
            List::File(path) | List::Usual(path) => read(path)?.1,
            List::Fixed(_, entries) => entries.clone(),
        };
        if self.picks && !entries.is_empty() {
            let Scope { context, plane, namespace, .. } = &self.scope;
            entries.retain(|entry| {
                context.as_ref().is_none_or(|wanted| *wanted == entry.context)
                    && plane.as_ref().is_none_or(|wanted| *wanted == entry.plane)
                    && namespace.as_ref().is_none_or(|wanted| {
                        [&entry.namespace, &entry.plane.namespace].contains(&wanted)
                    })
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
        match &self.list {
            List::File(path) | List::Usual(path) => path.display().to_string(),
            List::Fixed(name, _) => name.clone(),
        }
    }

    fn entries(&self) -> Result<Vec<Entry>, String> {
        self.picked().map_err(|error| format!("{error:#}"))
    }

    fn login(&self, context: &str) -> Result<Arc<dyn Login>, String> {
        self.backend.login(context).map_err(|error| format!("{error:#}"))
    }
}

fn read(path: &Path) -> Result<(String, Vec<Entry>)> {
    let (name, bytes) = input::read(path)?;
    let entries = fleet_list::parse(&bytes).with_context(|| name.clone())?;
    Ok((name, entries))
}

fn usual_path() -> PathBuf {
    // With no home folder, the path is only shown in messages.
    let home = || env::home_dir().unwrap_or_else(|| "~".into()).join(".config");
    let folder = path_in("XDG_CONFIG_HOME").filter(|path| path.is_absolute()).unwrap_or_else(home);
    folder.join("borough/fleet.yaml")
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
