//! What the Egress documents of a namespace allow, and the NetworkPolicies that stand behind them.

pub mod explain;
pub mod fence;

use anyhow::{Context, Result};
use borough_api::v1::PoliciesResponse;
use borough_config::egress::EgressInForce;

/// The Egress documents that a plane reports.
pub fn in_force(response: &PoliciesResponse) -> Result<Vec<EgressInForce>> {
    let reported = response.egress.as_ref();
    let reported = reported.context("the plane's release has no Egress; upgrade the plane")?;
    let documents = reported.in_force.iter().map(|json| serde_json::from_str(json));
    let documents = documents.collect::<Result<_, _>>();
    documents.context("cannot read the plane's Egress documents; use the CLI of its release")
}
