//! `borough grant`.

use anyhow::{Context, Result};
use borough_config::Right;
use borough_manifest::Subject;

use crate::{output, scope::Scope};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("who").required(true).multiple(true))]
#[command(after_help = "To revoke, pipe the same output to `kubectl delete -f -`.")]
pub struct Args {
    /// stat, or tap, which includes stat
    right: Right,
    /// A user's name. May be repeated
    #[arg(long = "user", group = "who", value_name = "NAME")]
    users: Vec<String>,
    /// A group's name. May be repeated
    #[arg(long = "group", group = "who", value_name = "NAME")]
    groups: Vec<String>,
    /// A ServiceAccount. May be repeated
    #[arg(long = "service-account", group = "who", value_name = "NAMESPACE:NAME", value_parser = account)]
    accounts: Vec<Subject>,
}

impl Args {
    pub fn run(self, scope: &Scope) -> Result<()> {
        let (namespace, plane) = scope.offline()?;
        if scope.plane.is_none() {
            output::note(&format!(
                "This grant is for the plane {plane}. If {namespace} belongs to another, name that with --plane."
            ));
        }
        let subjects = self
            .users
            .into_iter()
            .map(Subject::User)
            .chain(self.groups.into_iter().map(Subject::Group))
            .chain(self.accounts);
        let bindings = subjects
            .map(|subject| borough_manifest::grant(&plane, self.right, &namespace, &subject));
        output::objects(scope.output, &bindings.collect::<Result<Vec<_>, _>>()?)
    }
}

fn account(text: &str) -> Result<Subject> {
    let (namespace, name) = text.split_once(':').context("write NAMESPACE:NAME")?;
    Ok(Subject::ServiceAccount(namespace.parse()?, name.parse()?))
}
