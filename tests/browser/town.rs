//! A mesh with every kind of call, and its shared dashboard.
//!
//! In `shop`, `web` calls `api` and `legacy`, one of whose two pods has no proxy. `api` is also
//! called by `canary`, of the member `staging`, and by `teller`, of the peer `bank`.

use std::{process::Stdio, time::Duration};

use anyhow::{Result, ensure};
use borough_api::listen;
use borough_config::{Namespace, Role, ports};
use borough_demo::{
    app,
    sandbox::{Pod, PodSpec, Process, Sandbox, ServiceSpec, eventually},
};
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

use crate::chromium::Browser;

/// The admin of `shop`.
pub const ANN: &str = "ann";
/// The admin of `staging`.
pub const STAN: &str = "stan";

const SERVICE_PORT: u16 = 17_680;
const APP_PORT: u16 = 17_681;

pub struct Town {
    pub shop: Sandbox,
    pub plane: Option<Process>,
    pub web: Pod,
    pub dashboard: Child,
    /// With the last slash.
    pub url: String,
    _bank: Sandbox,
    _processes: Vec<Process>,
    _root: TempDir,
}

impl Town {
    pub async fn start() -> Self {
        Self::try_start().await.unwrap()
    }

    async fn try_start() -> Result<Self> {
        let root = tempfile::tempdir()?;
        let staging = "staging".parse::<Namespace>()?;
        let mut shop = Sandbox::create(root.path(), "shop/main".parse()?, ANN)?;
        let mut bank = shop.neighbour("bank/main".parse()?, "banker")?;
        shop.offer(&staging)?;
        shop.enroll(&staging, STAN)?;
        let web = shop.add_pod(PodSpec::meshed("web", &[]))?;
        let canary =
            shop.add_pod(PodSpec { namespace: Some(staging), ..PodSpec::meshed("canary", &[]) })?;
        let teller = bank.add_pod(PodSpec::meshed("teller", &[]))?;
        let api = shop.add_pod(PodSpec::meshed("api", &[APP_PORT]))?;
        let legacy = PodSpec { meshed: false, ..PodSpec::meshed("legacy", &[APP_PORT]) };
        let legacy = shop.add_pod(legacy)?;
        let half_meshed = shop.add_pod(PodSpec::meshed("legacy", &[APP_PORT]))?;
        for pod in [&api, &legacy, &half_meshed] {
            shop.put_service(ServiceSpec::of(&pod.spec.app, SERVICE_PORT, APP_PORT))?;
            tokio::spawn(app::serve_http(listen::bind((pod.address, APP_PORT).into())?));
        }

        let plane = Some(shop.start_plane().await?);
        let mut processes = vec![bank.start_plane().await?];
        shop.trust("bank", shop.federation_for(&bank, &["bank"], &["shop/api"]).await?)?;
        bank.trust("shop", bank.federation_for(&shop, &["shop"], &[]).await?)?;
        for pod in [&api, &half_meshed, &web, &canary, &teller] {
            processes.push(pod.start_proxy().await?);
        }
        let calls = [(&web, "api"), (&web, "legacy"), (&canary, "api.shop"), (&teller, "api.shop")];
        for (pod, service) in calls {
            eventually(async || get(pod, service, "/").await).await?;
            tokio::spawn(keep_calling(pod.clone(), service));
        }

        let (dashboard, url) = start_dashboard(&mut shop).await?;
        Ok(Self {
            shop,
            plane,
            web,
            dashboard,
            url,
            _bank: bank,
            _processes: processes,
            _root: root,
        })
    }

    /// A browser behind a login proxy that knows it as `user`.
    pub async fn browser_of(&self, user: &str) -> Browser {
        let browser = Browser::start().await;
        let token = self.shop.folder.user_token(user).unwrap();
        browser.send_header("authorization", &format!("Bearer {}", token.expose())).await;
        browser
    }

    pub fn page(&self, page: &str) -> String {
        format!("{}{page}", self.url)
    }

    pub async fn call_api(&self) -> TcpStream {
        self.web.connect("api", SERVICE_PORT).await.unwrap()
    }
}

async fn get(from: &Pod, service: &str, path: &str) -> Result<()> {
    let status = app::get(from.connect(service, SERVICE_PORT).await?, service, path).await?;
    ensure!(status == 200, "{service} answered with {status}");
    Ok(())
}

async fn keep_calling(pod: Pod, service: &str) {
    for path in
        ["/cart", "/products/1", "/products/2"].repeat(9).iter().chain([&app::FAILING_PATH]).cycle()
    {
        let _ = get(&pod, service, path).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// The real program, as its Deployment runs it.
async fn start_dashboard(shop: &mut Sandbox) -> Result<(Child, String)> {
    let plane = shop.plane.plane.clone();
    let account = plane.object_name(Role::Dashboard);
    let pod = shop.add_pod(PodSpec { meshed: false, ..PodSpec::meshed(&account, &[]) })?;
    let api = shop.plane_address(ports::API);
    let control = &pod.proxy.plane_address;
    let ip = pod.address;
    let host = format!("{ip}:{}", ports::DASHBOARD);
    let line = format!(
        "shared-dashboard --plane {plane} --host {host} --address {api} --control-address {control} --bind {ip} --log-level trace"
    );
    let mut command = Command::new(env!("CARGO_BIN_EXE_borough"));
    command.args(line.split(' '));
    command.arg("--trust-dir").arg(&pod.proxy.trust_dir);
    command.arg("--token-file").arg(&pod.proxy.token_file);
    let dashboard = command.env_clear().stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    eventually(async || {
        let status = app::get(TcpStream::connect((ip, ports::HEALTH)).await?, "", "/ready").await?;
        ensure!(status == 200, "the dashboard is not ready");
        Ok(())
    })
    .await?;
    Ok((dashboard, format!("https://{host}/")))
}
