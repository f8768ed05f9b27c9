//! What the proxy leaves for the pod's other containers, which start after it.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use borough_config::{Mode, pod};
use tokio::net::UnixListener;

use crate::Config;

/// Returns the socket that they ask by. They may run as any user.
pub(super) fn install(config: &Config) -> io::Result<UnixListener> {
    let folder = config.state_dir.join(pod::TAKEOVER_FOLDER);
    let install = || {
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        put(&folder.join(pod::LIBRARY_FILE), borough_takeover::LIBRARY)?;
        if config.mode == Mode::Launcher {
            put(&folder.join(pod::LAUNCHER_FILE), &fs::read(pod::LAUNCHER_PROGRAM)?)?;
        }
        let list = format!("{}/{}\n", pod::TAKEOVER_DIR, pod::LIBRARY_FILE);
        put(&config.state_dir.join(pod::PRELOAD_LIST_FILE), list.as_bytes())?;

        let path = folder.join(pod::SOCKET_FILE);
        let _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        io::Result::Ok(socket)
    };
    install().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot fill {}: {error}", folder.display()))
    })
}

/// Whole or not at all, and never into a file that an app has mapped.
pub(super) fn put(path: &Path, content: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|there| there == content) {
        return Ok(());
    }
    let draft = path.with_extension("draft");
    fs::write(&draft, content)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
    fs::rename(draft, path)
}
