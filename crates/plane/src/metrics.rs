//! The last hour of what the proxies have counted, and the queries over it.
//!
//! `store` holds a `series` for each `key` of each pod, and the `totals` that Prometheus scrapes.
//! `stat`, `edges`, `history` and `suggest` are pure functions of what the store returns.

pub(crate) mod call_end;
pub(crate) mod edges;
#[cfg(test)]
pub(crate) mod fixtures;
pub(crate) mod history;
mod key;
pub(crate) mod selector;
pub(crate) mod series;
pub(crate) mod stat;
pub(crate) mod store;
pub(crate) mod suggest;
#[cfg(test)]
mod tests;
pub(crate) mod totals;
