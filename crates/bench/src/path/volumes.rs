//! A pod's volumes, and programs that run with them. No kubelet runs, so this does its part.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use borough_config::{PlaneRef, TrustRecord, pod};

use super::network::Side;
use crate::{cluster::Pod, process};

/// In memory, as a pod's are.
pub fn folder(side: Side) -> PathBuf {
    Path::new("/run/pods").join(side.name)
}

/// Runs its arguments as a container of a new pod, whose volumes hold only its token and the roots.
pub fn new_container(
    side: Side,
    pod: &Pod,
    plane: &PlaneRef,
    record: &TrustRecord,
) -> Result<Command> {
    let folder = folder(side);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(folder.join("state"))?;
    // A proxy has the roots beside its token, and a gateway has them in a volume of their own.
    for volume in ["identity", "trust"] {
        fs::create_dir(folder.join(volume))?;
        for (key, value) in record.to_data() {
            fs::write(folder.join(volume).join(key), value)?;
        }
    }
    fs::write(folder.join("identity").join(pod::TOKEN_FILE), pod.token.expose())?;
    let mut command = shell(side, r#"mount --bind $0 /run/borough && exec "$@""#);
    command.env(pod::PLANE_VARIABLE, plane.to_string());
    command.env(pod::POD_IP_VARIABLE, side.address.to_string());
    Ok(command)
}

/// Waits until that side's proxy gives an address for a Service's full name.
pub async fn resolve(side: Side, name: &str) -> Result<IpAddr> {
    process::eventually(&format!("the name {name}"), async || resolve_at_once(side, name).await)
        .await
}

pub async fn resolve_at_once(side: Side, name: &str) -> Result<IpAddr> {
    let script =
        format!("mount --bind $0/state/resolv.conf /etc/resolv.conf && getent hosts {name}.");
    let answer = process::output(shell(side, &script)).await?;
    Ok(answer.split(' ').next().unwrap_or_default().parse()?)
}

/// `$0` is the folder of that side's volumes.
pub fn shell(side: Side, script: &str) -> Command {
    let mut command = side.command("sh -c");
    command.arg(script).arg(folder(side));
    command
}
