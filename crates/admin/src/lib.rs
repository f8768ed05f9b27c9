//! What the commands of the CLI do, apart from their arguments and their output.
//!
//! Everything here acts with the caller's own rights, and nothing here prints.

pub mod ca;
pub mod check;
pub mod claims;
mod connection;
pub mod diagnose;
pub mod documents;
pub mod egress;
pub mod errors;
pub mod federation;
pub mod fleet_list;
pub mod live;
pub mod policy;
pub mod preview;
pub mod project;
pub mod protect;
pub mod pull_secrets;
pub mod registry;
pub mod rollout;
pub mod stat;
pub mod top;
pub mod uninstall;

pub use connection::Connection;
