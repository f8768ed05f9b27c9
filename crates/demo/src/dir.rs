//! The folder in which a second terminal finds the running demo.

use std::{
    env,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use borough_cluster::folder::Folder;

const DIR_VARIABLE: &str = "BOROUGH_DEMO_DIR";

pub struct DemoDir(PathBuf);

impl DemoDir {
    pub fn locate() -> Result<Self> {
        let cache = env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")));
        let dir = env::var_os(DIR_VARIABLE)
            .map(PathBuf::from)
            .or_else(|| Some(cache?.join("borough/demo")));
        dir.map(Self)
            .with_context(|| format!("there is no home folder; name a folder in {DIR_VARIABLE}"))
    }

    pub fn running_cluster(&self) -> Result<Folder> {
        match File::open(self.lock_file()).map(|lock| lock.try_lock_shared()) {
            Ok(Err(TryLockError::WouldBlock)) => Ok(Folder::open(&self.cluster())?),
            _ => bail!("no demo is running; start `borough demo` in another terminal"),
        }
    }

    /// Takes the folder for a new demo. The lock is held for as long as the file is open, so a killed demo leaves none.
    pub fn claim(&self) -> Result<File> {
        let unusable =
            || format!("cannot use {}; name another folder in {DIR_VARIABLE}", self.0.display());
        let lock = fs::create_dir_all(&self.0)
            .and_then(|()| File::create(self.lock_file()))
            .with_context(unusable)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "a demo is running already; stop it, or name another folder in {DIR_VARIABLE}"
            ),
            locked => locked.with_context(unusable)?,
        }
        self.clear()
            .and_then(|()| fs::DirBuilder::new().mode(0o700).create(self.cluster()))
            .with_context(unusable)?;
        Ok(lock)
    }

    pub fn clear(&self) -> io::Result<()> {
        match fs::remove_dir_all(self.cluster()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn lock_file(&self) -> PathBuf {
        self.0.join("borough-demo.lock")
    }

    pub fn cluster(&self) -> PathBuf {
        self.0.join("borough-demo-cluster")
    }
}
