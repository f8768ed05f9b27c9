//! The demo's second plane, with a CA of its own: `teller` runs in `bank`, and `probe` in `bank-lab`.

use anyhow::{Result, ensure};
use borough_config::{Namespace, PlaneRef};

use crate::{
    app::{self, SERVICE_PORT},
    sandbox::{Pod, PodSpec, Process, Sandbox},
};

/// The admin of `bank`.
pub const BANKER: &str = "banker";
/// The admin of `bank-lab`.
pub const RESEARCHER: &str = "researcher";

pub struct Bank {
    pub(crate) sandbox: Sandbox,
    pub(crate) teller: Pod,
    /// Its proxy can start only once its namespace has joined.
    pub(crate) probe: Pod,
    pub(crate) processes: Vec<Process>,
}

impl Bank {
    pub fn plane() -> PlaneRef {
        "bank/main".parse().expect("a valid name")
    }

    pub fn lab() -> Namespace {
        "bank-lab".parse().expect("a valid name")
    }

    pub(crate) async fn start(beside: &Sandbox) -> Result<Self> {
        let mut sandbox = beside.neighbour(Self::plane(), BANKER)?;
        let teller = sandbox.add_pod(PodSpec::meshed("teller", &[]))?;
        let probe = sandbox
            .add_pod(PodSpec { namespace: Some(Self::lab()), ..PodSpec::meshed("probe", &[]) })?;
        let processes = vec![sandbox.start_plane().await?, teller.start_proxy().await?];
        Ok(Self { sandbox, teller, probe, processes })
    }

    pub(crate) async fn call_api(from: &Pod) -> Result<()> {
        let status =
            app::get(from.connect("api.shop", SERVICE_PORT).await?, "api.shop", "/orders").await?;
        ensure!(status == 200, "api answered with {status}");
        Ok(())
    }
}
