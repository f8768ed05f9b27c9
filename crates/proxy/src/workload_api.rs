//! The SPIFFE Workload API, on a Unix socket that only the pod's containers can reach.
//!
//! `control` fills the [`Store`] with what the plane says and issues, and `service` answers from it. The
//! server is built on the proxy's own HTTP/2: gRPC's C core sends the socket's path, percent-encoded, as
//! `:authority`, which the h2 crate refuses.

mod bundles;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod grpc;
mod server;
mod service;
mod store;
#[cfg(test)]
mod tests;
mod tokens;

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    sync::Arc,
};

use borough_config::pod;
use tokio::net::UnixListener;

pub(crate) use self::{
    store::{Access, Grant, Store},
    tokens::Issued,
};
use crate::config::Config;

/// Serves until the proxy exits, if the pod was injected with the API. The socket is there on return, and
/// so before the proxy is ready and the app starts.
pub(crate) fn start(config: &Config) -> io::Result<Option<Arc<Store>>> {
    if !config.serves_workload_api {
        return Ok(None);
    }
    // The app mounts the folder and not the socket, so it finds the new socket after a restart of the proxy.
    let folder = config.state_dir.join(pod::WORKLOAD_API_FOLDER);
    let path = folder.join(pod::SOCKET_FILE);
    let bind = || {
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        io::Result::Ok(listener)
    };
    let listener = bind().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen on {}: {error}", path.display()))
    })?;
    let store = Arc::new(Store::new());
    tokio::spawn(server::serve(listener, store.clone()));
    Ok(Some(store))
}
