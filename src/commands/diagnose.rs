//! `borough diagnose`. What cannot be read is noted in the bundle, which is most wanted when
//! little works.

mod bundle;
mod redact;

use std::{path::PathBuf, time::SystemTime};

use anyhow::{Result, anyhow};
use borough_api::Client;
use borough_cluster::kubernetes::{describe, timed};
use borough_config::{PlaneRef, VERSION, keys, pod::PROXY_CONTAINER};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{
    Api,
    api::{ListParams, LogParams},
};
use serde_json::{Value, json};

use self::bundle::Bundle;
use super::check;
use crate::{
    live::{CONFIG_MAP, Live, OWN_KINDS, POD, items, name_of},
    output,
    scope::{Access, Connection, Scope},
};

const MAX_PODS_WITH_LOGS: usize = 50;
const LOG_LINES: i64 = 2000;
const LOG_BYTES: i64 = 1 << 20;

#[derive(clap::Args)]
#[command(
    after_help = "It holds what you may read of one namespace and its plane: names, addresses, Borough's logs and
figures. It holds no Secret's data, and none of your apps' variables, arguments or logs."
)]
pub struct Args {
    /// The archive to write [default: borough-NAMESPACE-TIME.tar.gz]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    access: Access,
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let Connection { client, cluster } = self.access.connect(scope).await?;
        let (plane, namespace) = (client.plane(), client.namespace());
        let now = Timestamp::try_from(SystemTime::now())?;
        let path = self.out.unwrap_or_else(|| {
            format!("borough-{namespace}-{}.tar.gz", now.strftime("%Y%m%dT%H%M%SZ")).into()
        });
        let mut bundle = Bundle::create(&path)?;

        let about = json!({"format": 1, "version": VERSION, "time": now.to_string(), "plane": plane.to_string(), "namespace": namespace});
        bundle.add_json("about.json", Ok(about))?;
        bundle.add_json("check.json", Ok(check::report(&self.access, scope).await))?;
        of_plane(&mut bundle, &client).await?;
        if let Some(login) = &cluster {
            of_namespace(&mut bundle, Live { client: login.client(), namespace }, plane).await?;
            if *namespace != plane.namespace {
                let home = Live { client: login.client(), namespace: &plane.namespace };
                let pods = own_pods(home, plane).await;
                add_pods(&mut bundle, home, pods).await?;
            }
        }

        let missing = bundle.finish()?;
        output::report(scope.output, json!({"file": path, "missing": missing}), || {
            match missing.len() {
                0 => format!("Wrote {}.", path.display()),
                count => format!(
                    "Wrote {}. Its missing.txt says why {count} of its parts could not be read.",
                    path.display()
                ),
            }
        })
    }
}

async fn of_plane(bundle: &mut Bundle, client: &Client) -> Result<()> {
    let members = client.members().await;
    // Each of the others would wait as long for the same answer.
    let is_reachable = !members.as_ref().is_err_and(|error| error.may_pass());
    bundle.add_json(
        "members.json",
        members.map(|it| output::members::json(client.plane(), &it)).map_err(Into::into),
    )?;
    if is_reachable {
        bundle.add_json(
            "peers.json",
            async { Ok(output::peers::json(client.plane(), &client.peers().await?)) }.await,
        )?;
        bundle.add_json(
            "stat.json",
            async { Ok(output::stat::json(&client.stat(Default::default()).await?)) }.await,
        )?;
        bundle.add_json(
            "edges.json",
            async { Ok(output::edges::json(&client.edges(Default::default()).await?)) }.await,
        )?;
    }
    Ok(())
}

async fn of_namespace(bundle: &mut Bundle, live: Live<'_>, plane: &PlaneRef) -> Result<()> {
    let (namespace, all) = (live.namespace, ListParams::default());
    let mut add = |file: &str, listed: Result<Vec<Value>>, redact: fn(&Value) -> Value| {
        bundle.add_json(
            &format!("{namespace}/{file}.json"),
            listed.map(|objects| objects.iter().map(redact).collect()),
        )
    };
    for kind in OWN_KINDS {
        add(&format!("borough/{}", kind.1), live.own(kind, plane).await, redact::own)?;
    }
    add(
        "documents",
        live.list(CONFIG_MAP, &ListParams::default().labels(keys::DOCUMENT)).await,
        redact::own,
    )?;
    for kind in [
        ("v1", "Service"),
        ("networking.k8s.io/v1", "NetworkPolicy"),
        ("v1", "ResourceQuota"),
        ("v1", "LimitRange"),
    ] {
        add(kind.1, live.list(kind, &all).await, redact::users)?;
    }
    add("Event", live.list(("v1", "Event"), &all).await, redact::event)?;
    let pods =
        async { Ok([own_pods(live, plane).await?, live.meshed_pods(plane).await?].concat()) };
    add_pods(bundle, live, pods.await).await
}

async fn own_pods(live: Live<'_>, plane: &PlaneRef) -> Result<Vec<Value>> {
    let labels = format!(
        "{}={},{}={},{}",
        keys::PLANE_NAMESPACE,
        plane.namespace,
        keys::PLANE_NAME,
        plane.name,
        keys::ROLE
    );
    let mut pods = live.list(POD, &ListParams::default().labels(&labels)).await?;
    pods.retain(|pod| {
        plane.ordinal_of(name_of(pod)).is_some()
            || name_of(pod).starts_with(&plane.dashboard_name())
    });
    Ok(pods)
}

async fn add_pods(bundle: &mut Bundle, live: Live<'_>, pods: Result<Vec<Value>>) -> Result<()> {
    let (namespace, api) =
        (live.namespace, Api::<Pod>::namespaced(live.client.clone(), live.namespace.as_str()));
    let mut logged = pods.as_ref().cloned().unwrap_or_default();
    bundle.add_json(
        &format!("{namespace}/Pod.json"),
        pods.map(|pods| pods.iter().map(redact::pod).collect()),
    )?;
    // Borough's own first, and then those in trouble.
    logged.sort_by_key(|pod| {
        (pod["metadata"]["labels"][keys::ROLE].is_null(), pod["status"]["phase"] == "Running")
    });
    if logged.len() > MAX_PODS_WITH_LOGS {
        bundle.note_missing(format!(
            "the logs of {} pods: a bundle holds those of {MAX_PODS_WITH_LOGS}",
            logged.len() - MAX_PODS_WITH_LOGS
        ));
    }
    for pod in logged.iter().take(MAX_PODS_WITH_LOGS) {
        let statuses = ["initContainerStatuses", "containerStatuses"]
            .into_iter()
            .flat_map(|key| items(&pod["status"][key]));
        let role = &pod["metadata"]["labels"][keys::ROLE];
        for status in statuses.filter(|it| it["name"] == PROXY_CONTAINER || it["name"] == *role) {
            let container = status["name"].as_str().map(str::to_owned);
            for previous in [false, true]
                .into_iter()
                .filter(|previous| !previous || status["restartCount"] != 0)
            {
                let params = LogParams {
                    container: container.clone(),
                    previous,
                    tail_lines: Some(LOG_LINES),
                    limit_bytes: Some(LOG_BYTES),
                    ..Default::default()
                };
                let log = timed(api.logs(name_of(pod), &params))
                    .await
                    .map_err(|error| anyhow!(describe(&error)));
                let file = format!(
                    "{namespace}/logs/{}{}.log",
                    name_of(pod),
                    if previous { ".previous" } else { "" }
                );
                bundle.add(&file, log.map(|log| redact::log(&log)))?;
            }
        }
    }
    Ok(())
}
