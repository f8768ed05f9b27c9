//! Borough on a real cluster, driven by `borough` and kubectl as a tenant would drive it.
//!
//! Run these with `cargo xtask e2e`, and the slow ones with `cargo xtask e2e --long`. Each test has
//! namespaces of its own, which stay if it fails.

#![allow(clippy::unwrap_used, reason = "a panic in the harness is a failed test")]

mod harness;

mod alone;
mod audit;
mod auto_inject;
mod bad_federations;
mod blue_green;
mod broken_members;
mod ca_repair;
mod ca_rotation;
mod capture;
mod chaos;
mod check;
mod claims;
mod client_id;
mod clients;
mod connect;
mod coverage;
mod cut_off;
mod dashboard;
mod delivery;
mod documents;
mod federation;
mod federation_outages;
mod fleet;
mod flux;
mod gateways;
mod grants;
mod helm;
mod helm3;
mod identity;
mod ingress;
mod interface;
mod isolation;
mod keeping;
mod lasting_metrics;
mod locality;
mod main_job;
mod member_rights;
mod member_store;
mod membership;
mod names;
mod neighbours;
mod network_policies;
mod nftables;
mod node_port;
mod outages;
mod overload;
mod plane_overload;
mod platforms;
mod pod_causes;
mod pod_lifecycle;
mod policy;
mod preview;
mod programs;
mod projects;
mod prometheus;
mod proofs;
mod removal;
mod replicas;
mod revocation;
mod rollouts;
mod routes;
mod runtimes;
mod soak;
mod telemetry;
mod traces;
mod trail;
mod two_clusters;
mod upgrades;
mod walk_through;
mod workload_api;
mod wrong_server;
mod zone_bytes;
