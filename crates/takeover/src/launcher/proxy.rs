//! The launcher's side of its talks with the proxy, and the files that the proxy leaves for it.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use borough_config::pod;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{
    callers::{self, CallerTable},
    channel::{self, Answer, Question, Trouble},
    local,
    snapshot::{MeshSnapshot, SnapshotCache},
};

/// Names another folder than [`pod::TAKEOVER_DIR`].
const FOLDER_VARIABLE: &str = "BOROUGH_TAKEOVER_DIR";
/// After this, a proxy that says nothing counts as away.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(2);
const REPORT_RETRY: Duration = Duration::from_secs(1);

pub(super) struct Proxy {
    folder: PathBuf,
    /// `None` if this launcher does not speak for its container.
    container: Option<String>,
    is_local: bool,
    callers: OnceLock<CallerTable>,
    snapshot: SnapshotCache,
    trouble: OnceLock<Trouble>,
}

/// One question, and its answers.
pub(super) struct Conversation {
    stream: BufReader<UnixStream>,
    line: Vec<u8>,
}

impl Proxy {
    pub(super) fn new(container: Option<String>) -> Arc<Self> {
        let folder = env::var_os(FOLDER_VARIABLE).map_or(pod::TAKEOVER_DIR.into(), PathBuf::from);
        Arc::new(Self { container, ..Self::in_folder(folder) })
    }

    /// The proxy of a `borough connect`.
    pub(super) fn local(folder: PathBuf) -> Arc<Self> {
        Arc::new(Self { is_local: true, ..Self::in_folder(folder) })
    }

    fn in_folder(folder: PathBuf) -> Self {
        Self {
            snapshot: SnapshotCache::new(folder.clone()),
            folder,
            container: None,
            is_local: false,
            callers: OnceLock::new(),
            trouble: OnceLock::new(),
        }
    }

    pub(super) fn is_local(&self) -> bool {
        self.is_local
    }

    /// The mesh's names, which only a local proxy lists.
    pub(super) fn hosts(&self) -> io::Result<String> {
        fs::read_to_string(self.folder.join(local::HOSTS_FILE))
    }

    pub(super) fn speaks_for_container(&self) -> bool {
        self.container.is_some()
    }

    pub(super) fn is_running(&self) -> bool {
        self.connect().is_ok()
    }

    pub(super) fn ask(&self, question: &Question) -> io::Result<Conversation> {
        let mut stream = self.connect()?;
        stream.write_all(&channel::encode(question)?)?;
        Ok(Conversation { stream: BufReader::with_capacity(64, stream), line: Vec::new() })
    }

    /// `None` if the proxy is away.
    pub(super) fn tell(&self, question: &Question) -> Option<Conversation> {
        let mut conversation = self.ask(question).ok()?;
        (conversation.next(TIME_LIMIT).ok()? == Some(Answer::Done)).then_some(conversation)
    }

    /// For a launcher that is about to become the app.
    pub(super) fn report_once(&self, trouble: Trouble) {
        self.trouble.get_or_init(|| trouble);
        self.try_report();
    }

    pub(super) fn note_trouble(self: &Arc<Self>, trouble: Trouble) {
        if self.trouble.set(trouble).is_ok() {
            self.report();
        }
    }

    /// Tells the proxy that the container is launched, as soon as the proxy is there.
    pub(super) fn report(self: &Arc<Self>) {
        let proxy = self.clone();
        let _ = thread::Builder::new().spawn(move || {
            while !proxy.try_report() {
                thread::sleep(REPORT_RETRY);
            }
        });
    }

    pub(super) fn callers(&self) -> Option<&CallerTable> {
        if self.callers.get().is_none() {
            let _ =
                self.callers.set(CallerTable(File::open(self.folder.join(callers::FILE)).ok()?));
        }
        self.callers.get()
    }

    pub(super) fn snapshot(&self) -> Option<Arc<MeshSnapshot>> {
        self.snapshot.read()
    }

    /// Where the proxy leaves its files.
    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    fn connect(&self) -> io::Result<UnixStream> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_write_timeout(Some(TIME_LIMIT))?;
        socket.connect(&SockAddr::unix(self.folder.join(pod::SOCKET_FILE))?)?;
        Ok(socket.into())
    }

    fn try_report(&self) -> bool {
        let trouble = self.trouble.get().copied();
        let Some(container) = self.container.clone() else { return true };
        self.tell(&Question::Launched { container, trouble }).is_some()
    }
}

impl Conversation {
    /// `None` if no answer comes in time.
    pub(super) fn next(&mut self, patience: Duration) -> io::Result<Option<Answer>> {
        self.stream.get_ref().set_read_timeout(Some(patience))?;
        match self.stream.read_until(b'\n', &mut self.line) {
            Ok(_) => Ok(Some(serde_json::from_slice(&std::mem::take(&mut self.line))?)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn pass(self, socket: &Socket) -> io::Result<()> {
        channel::send_descriptor(self.stream.get_ref(), socket.as_fd())
    }
}
