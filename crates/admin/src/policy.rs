//! What the Policies of a namespace allow, and where they are not in force.

pub mod explain;
mod lapse;
pub(crate) mod vacant;

use anyhow::{Context, Result};
use borough_api::v1::PoliciesResponse;
use borough_config::policy::InForce;

pub use self::lapse::Lapse;

/// The Policies that a plane reports.
pub fn in_force(response: &PoliciesResponse) -> Result<Vec<InForce>> {
    let policies =
        response.policies.iter().map(|json| serde_json::from_str(json)).collect::<Result<_, _>>();
    policies.context("cannot read the plane's Policies; use the CLI of its release")
}
