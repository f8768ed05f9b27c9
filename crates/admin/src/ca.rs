//! What `borough ca` does: commands for a plane's CA, and its backups.

mod archive;
mod backup;
mod client;
mod revoke;

pub use age::secrecy::SecretString;

pub use self::{
    archive::{Archive, write_new},
    backup::Restored,
    client::{CaClient, PodNames},
    revoke::{Revoked, Target},
};
