//! What the proxy leaves for the pod's other containers, which start after it.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use borough_config::pod;
use borough_takeover::callers::{self, CallerTable};
use tokio::net::UnixListener;

use crate::config::Config;

/// Returns the socket that they ask by, and the table that they read. They may run as any user.
pub(crate) fn install(config: &Config) -> io::Result<(UnixListener, CallerTable)> {
    let folder = config.state_dir.join(pod::TAKEOVER_FOLDER);
    let install = || {
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        put(&folder.join(pod::LIBRARY_FILE), borough_takeover::LIBRARY)?;
        match fs::read(pod::LAUNCHER_PROGRAM) {
            // Outside the image, as in tests, the launcher is run from where it was built.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            program => put(&folder.join(pod::LAUNCHER_FILE), &program?)?,
        }
        // Emptied and not replaced, as a launcher may have it open.
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(true);
        let table = options.open(folder.join(callers::FILE))?;
        table.set_permissions(Permissions::from_mode(0o644))?;

        let path = folder.join(pod::SOCKET_FILE);
        let _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        io::Result::Ok((socket, CallerTable(table)))
    };
    install().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot fill {}: {error}", folder.display()))
    })
}

/// Whole or not at all, and never into a file that an app has mapped.
pub(crate) fn put(path: &Path, content: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|there| there == content) {
        return Ok(());
    }
    put_with(path, |file| file.write_all(content))
}

/// Like [`put`], for content that is not in memory.
pub(crate) fn put_with(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let draft = path.with_extension("draft");
    let mut file = BufWriter::new(File::create(&draft)?);
    write(&mut file)?;
    // A program that is still open for writing cannot be run.
    drop(file.into_inner()?);
    fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
    fs::rename(draft, path)
}
