//! The last day of what the proxies have counted, and the queries over it.
//!
//! `store` holds a `series` for each `key` of each `observer`, and the `totals` that Prometheus scrapes.
//! `stat`, `routes`, `edges`, `history` and `suggest` are pure functions of what the store returns.
//! `archive` carries the store through a restart.

pub(crate) mod archive;
pub(crate) mod call_end;
pub(crate) mod edges;
#[cfg(test)]
pub(crate) mod fixtures;
mod hashed;
pub(crate) mod history;
mod host_filter;
mod key;
mod known_series;
mod locality;
mod losses;
mod observer;
mod route_label;
pub(crate) mod routes;
pub(crate) mod selector;
pub(crate) mod series;
pub(crate) mod stat;
pub(crate) mod store;
pub(crate) mod suggest;
#[cfg(test)]
mod tests;
pub(crate) mod totals;
pub(crate) mod totals_message;
