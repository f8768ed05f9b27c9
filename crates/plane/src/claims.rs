//! Makes an instance of a provider's Template for each Claim on it, and takes it away again.
//!
//! The objects are made as the Template's account, and the outputs are written as the claimant's
//! agent. Nothing but those outputs passes from one to the other.

mod admit;
mod instance;
mod outputs;
mod plan;
mod provider;
mod readiness;
mod record;
mod sweep;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    admit::parse_claim,
    provider::{ClaimsController, keep_providing},
};
