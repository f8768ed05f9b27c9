//! Putting the launcher before what a container runs, and taking it out again.

use borough_config::{Mode, pod};
use serde_json::{Value, json};

use super::{
    Flaw, Inject, Workload,
    capture::Capture,
    containers, is_empty, list, name,
    record::{Entrypoint, Record},
};
use crate::{CommandSource, Image, ImageUse};

impl Workload {
    /// The images of the containers that would get the launcher, and have no command of their own.
    pub fn images_to_read(&self, options: &Inject) -> Result<Vec<ImageUse>, Flaw> {
        let bare = match self.record()? {
            Some(record) => self.without_proxy(&record),
            None => self.clone(),
        };
        if bare.obstacle().is_some() || Capture::of(&bare, options)?.mode != Mode::Launcher {
            return Ok(Vec::new());
        }
        let spec = &bare.template["spec"];
        let mut accounts = ["serviceAccountName", "serviceAccount"].into_iter();
        let account =
            accounts.find_map(|key| spec[key].as_str().filter(|account| !account.is_empty()));
        let own_secrets =
            list(&spec["imagePullSecrets"]).iter().map(|secret| name(secret).to_owned());
        let pull_secrets = Vec::from_iter(own_secrets.chain(options.image_pull_secrets.clone()));
        let images = without_command(spec).filter_map(|container| bare.image_of(container));
        let uses = images.map(|image| ImageUse {
            image,
            namespace: bare.namespace().map(str::to_owned),
            service_account: account.unwrap_or("default").to_owned(),
            pull_secrets: pull_secrets.clone(),
        });
        Ok(uses.collect())
    }

    pub fn command_sources(&self) -> Vec<CommandSource> {
        let Ok(Some(record)) = self.record() else { return Vec::new() };
        let sources = containers(&self.template["spec"]).filter_map(|container| {
            let entrypoint = record.entrypoint_in(container)?;
            Some(CommandSource {
                container: name(container).to_owned(),
                read_from: entrypoint.image.name.clone(),
                config: entrypoint.config.clone(),
                image: container["image"].as_str().unwrap_or_default().to_owned(),
            })
        });
        sources.collect()
    }

    /// The containers of an injected workload that should have the launcher, and could not get it.
    pub fn unlaunched(&self) -> Vec<&str> {
        if self.mode() != Some(Mode::Launcher) {
            return Vec::new();
        }
        without_command(&self.template["spec"]).map(name).collect()
    }

    /// The containers that start with the launcher.
    pub fn launched(&self) -> Vec<&str> {
        containers(&self.template["spec"])
            .filter(|container| has_launcher(container))
            .map(name)
            .collect()
    }

    /// What a container with no command runs, if its image has been read.
    pub(super) fn entrypoint_of(&self, container: &Value, options: &Inject) -> Option<Entrypoint> {
        let image = self.image_of(container).filter(|_| is_empty(&container["command"]))?;
        let config = options.image_configs.get(&image)?.clone();
        let wrote_args = is_empty(&container["args"]) && !config.cmd.is_empty();
        Some(Entrypoint { image, config, wrote_args })
    }

    fn image_of(&self, container: &Value) -> Option<Image> {
        let architecture = self.template["spec"]["nodeSelector"]["kubernetes.io/arch"].as_str();
        Some(Image {
            name: container["image"].as_str()?.to_owned(),
            architecture: architecture.map(str::to_owned),
        })
    }
}

impl Record {
    /// The container's entrypoint, unless its owner has written another command since.
    fn entrypoint_in(&self, container: &Value) -> Option<&Entrypoint> {
        self.entrypoints
            .get(name(container))
            .filter(|entrypoint| container["command"] == entrypoint.command())
    }
}

impl Entrypoint {
    fn command(&self) -> Value {
        [program()].into_iter().chain(self.config.entrypoint.iter().map(escape)).collect()
    }

    /// CMD goes in `args`, so that whoever sets those later replaces it, as with no mesh.
    fn args(&self) -> Value {
        self.config.cmd.iter().map(escape).collect()
    }
}

/// Returns whether the container got it: one whose command is not known cannot.
pub(super) fn add(container: &mut Value, entrypoint: Option<&Entrypoint>) -> bool {
    if let Some(entrypoint) = entrypoint {
        container["command"] = entrypoint.command();
        if entrypoint.wrote_args {
            container["args"] = entrypoint.args();
        }
        return true;
    }
    let Some(Value::Array(command)) =
        container.get_mut("command").filter(|command| !is_empty(command))
    else {
        return false;
    };
    command.insert(0, program().into());
    true
}

/// A command or arguments that the owner has changed since are the owner's, and stay.
pub(super) fn remove(container: &mut Value, record: &Record) {
    if let Some(entrypoint) = record.entrypoint_in(container) {
        container["command"] = json!([]);
        if entrypoint.wrote_args && container["args"] == entrypoint.args() {
            container["args"] = json!([]);
        }
    } else if has_launcher(container)
        && let Some(command) = container["command"].as_array_mut()
    {
        command.remove(0);
    }
}

fn has_launcher(container: &Value) -> bool {
    container["command"][0] == program()
}

fn without_command(spec: &Value) -> impl Iterator<Item = &Value> {
    containers(spec).filter(|container| is_empty(&container["command"]))
}

fn program() -> String {
    format!("{}/{}", pod::TAKEOVER_DIR, pod::LAUNCHER_FILE)
}

/// The kubelet expands `$(NAME)` and halves `$$` in a manifest's words, but not in an image's.
fn escape(word: impl AsRef<str>) -> String {
    word.as_ref().replace('$', "$$")
}
