//! The Kubernetes objects that Borough prints or rewrites. No I/O.
//!
//! [`Install`], [`enroll`], [`grant`] and [`render`] make objects, which [`to_yaml`] prints.
//! [`inject`] and [`uninject`] take someone's manifest and change no byte of it but their own.

pub mod auto;
mod base64;
mod container;
mod documents;
mod enroll;
mod entrypoints;
mod error;
mod gateway_options;
mod grant;
mod images;
mod install;
mod limits;
mod network;
mod note;
mod objects;
pub mod openapi;
mod options;
mod patch;
mod pod;
pub mod preview;
mod print;
mod project;
mod provide;
mod render;
mod resources;
mod rewrite;
mod update;
mod workload;
mod yaml;

pub use documents::{
    Entry, check_provider, owners_policies, read_carried, read_documents, read_own_file, roots_of,
    target_of_broken,
};
pub use enroll::{Consent, EnrollError, consent_in_words, enroll};
pub use entrypoints::{command_sources, coverage_warnings, images_to_inject};
pub use error::ManifestError;
pub use gateway_options::{
    Annotation, BadGateway, GatewayOptions, MAX_GATEWAY_REPLICAS, ServiceType,
};
pub use grant::{GrantError, Subject, grant, grant_connect};
pub use images::{CommandSource, Image, ImageConfig, ImageConfigs, ImageUse};
pub use install::{CaOptions, Install, InstallError, MAX_REPLICAS, ca_secret, copies};
pub use limits::{
    MAX_ALIASED_BYTES, MAX_ALIASED_NODES, MAX_DEPTH, MAX_INPUT_BYTES, MAX_NODES, MAX_PODS,
};
pub use network::{
    EGRESS_FENCE_PREFIX, EgressFence, FenceOptions, PLAINTEXT_OPENING_PREFIX, PlaintextPeers,
    UNMESHED_FENCE_PREFIX, network_policy, open_to_plane, plaintext_opening, unmeshed_fence,
};
pub use note::{Note, Outcome};
pub use objects::forward_role;
pub use options::{ImageRef, InvalidOption, LogLevel, PullPolicy};
pub use patch::patches;
pub use pod::{CaptureMode, Inject, Takeover};
pub use print::{to_json_list, to_yaml};
pub use project::{OwnersRights, ProjectConsent};
pub use provide::{ObjectKind, needs, provide};
pub use render::{render, render_fence, render_for_gateways, render_in, render_policy};
pub use resources::{Quantity, RequestAboveLimit, Resources};
pub use rewrite::{Rewritten, inject, objects_in, only_document, uninject};
pub use update::{LAST_APPLIED, Update, images_to_update, update};
pub use workload::{LIVE_KINDS, plane_of};
