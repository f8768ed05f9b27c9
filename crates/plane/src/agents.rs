//! The plane's logins in its members.

use std::{collections::BTreeMap, sync::Arc};

use borough_cluster::Agent;
use borough_config::Namespace;
use parking_lot::RwLock;

/// The agent of each namespace that is a member now.
pub(crate) type Agents = Arc<RwLock<BTreeMap<Namespace, Arc<dyn Agent>>>>;
