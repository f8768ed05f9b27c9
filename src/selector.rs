//! The arguments that say which calls a command is about: their target, their far end and their time.

use std::time::Duration;

use anyhow::{Result, bail};
use borough_api::{resource::parse, v1::Resource};

#[derive(clap::Args)]
pub struct Target {
    /// ns, deploy, sts, ds, rs, rc, job, pod, svc or workload, as KIND or KIND/NAME. Stat and edges take host too [default: workload]
    #[arg(value_parser = parse, value_name = "RESOURCE")]
    resource: Option<Resource>,
    /// Its name, if that was not given after a slash
    name: Option<String>,
}

#[derive(clap::Args)]
pub struct FarEnd {
    /// Only the calls received from this: KIND/NAME, or of another namespace ns/NAME or NAMESPACE/sa/NAME
    #[arg(long, value_parser = parse, value_name = "RESOURCE", conflicts_with = "to")]
    from: Option<Resource>,
    /// The calls made to this: the same, or NAMESPACE/svc/NAME. Add @PEER for one peer's only. Stat takes host/NAME[:PORT] too
    #[arg(long, value_parser = parse, value_name = "RESOURCE")]
    to: Option<Resource>,
}

#[derive(clap::Args)]
pub struct Window {
    /// How far back to look, from 5s to 24h
    #[arg(short = 't', long, value_parser = humantime::parse_duration, default_value = "1m", value_name = "DURATION")]
    window: Duration,
}

impl Target {
    pub fn into_resource(self) -> Result<Option<Resource>> {
        match (self.resource, self.name) {
            (Some(resource), Some(name)) if !resource.name.is_empty() => {
                bail!("give one name, not both {:?} and {name:?}", resource.name)
            }
            (Some(resource), Some(name)) => Ok(Some(Resource { name, ..resource })),
            (resource, _) => Ok(resource),
        }
    }
}

impl FarEnd {
    pub fn into_oneof<T>(self, from: fn(Resource) -> T, to: fn(Resource) -> T) -> Option<T> {
        self.from.map(from).or(self.to.map(to))
    }
}

impl Window {
    pub fn to_message(&self) -> Result<Option<prost_types::Duration>> {
        Ok(Some(self.window.try_into()?))
    }
}
