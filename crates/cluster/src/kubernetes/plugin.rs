//! A login by a kubeconfig's credential plugin.
//!
//! kube would run the plugin itself, but three times for each client, with no time limit and with no
//! way to end it.

mod credential;
mod process;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use http::{Request, StatusCode};
use kube::{Client, Config, client::Body, config::ExecConfig};
use tokio::{sync::Mutex, time::Instant};

use super::client_certificate::client_of;

/// A person may have to sign in with a browser meanwhile.
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// A credential is replaced this long before it expires, so that no request carries one that has.
const RENEWAL_MARGIN: Duration = Duration::from_secs(10);
/// A refused credential is not replaced sooner than this, since the plugin may open a browser.
const SHORTEST_LIFE: Duration = Duration::from_secs(60);

/// No message quotes what the plugin printed or was given, which may be a token or a key.
#[derive(Debug, thiserror::Error)]
enum PluginError {
    #[error("its login plugin does not start: {0}")]
    Start(String),
    #[error("its login plugin failed, with {0}")]
    Failed(std::process::ExitStatus),
    #[error("its login plugin printed no credential")]
    NoCredential,
    #[error("its login plugin did not finish within {0:?}, and was ended")]
    Late(Duration),
    #[error("the login was interrupted")]
    Interrupted,
}

impl From<PluginError> for kube::Error {
    fn from(error: PluginError) -> Self {
        Self::Service(error.into())
    }
}

struct PluginLogin {
    /// The configuration without the plugin.
    config: Config,
    plugin: ExecConfig,
    session: Arc<Mutex<Option<Arc<Session>>>>,
}

/// A client with one of the plugin's credentials.
struct Session {
    client: Client,
    expires: Option<SystemTime>,
    started: Instant,
    /// The API server has answered it with 401.
    is_refused: AtomicBool,
}

/// The plugin, unless the user has another credential that kube prefers.
pub(super) fn plugin_of(config: &Config) -> Option<&ExecConfig> {
    let user = &config.auth_info;
    let has_other = user.auth_provider.is_some()
        || user.password.is_some()
        || user.token.is_some()
        || user.token_file.is_some();
    user.exec.as_ref().filter(|_| !has_other)
}

/// Runs the plugin now, and again whenever its credential has expired or is refused.
pub(super) async fn client_with(config: &Config, plugin: &ExecConfig) -> kube::Result<Client> {
    let namespace = config.default_namespace.clone();
    let mut config = config.clone();
    config.auth_info.exec = None;
    let login = Arc::new(PluginLogin { config, plugin: plugin.clone(), session: Arc::default() });
    login.clone().current_session().await?;
    let service = tower::service_fn(move |request: Request<Body>| {
        let login = login.clone();
        async move {
            let session = login.current_session().await?;
            let response = session.client.send(request).await?;
            if response.status() == StatusCode::UNAUTHORIZED {
                session.is_refused.store(true, Ordering::Relaxed);
            }
            Ok::<_, kube::Error>(response)
        }
    });
    Ok(Client::new(service, namespace))
}

impl PluginLogin {
    async fn current_session(self: Arc<Self>) -> kube::Result<Arc<Session>> {
        let mut session = self.session.clone().lock_owned().await;
        if let Some(session) = session.as_ref().filter(|session| session.is_current()) {
            return Ok(Arc::clone(session));
        }
        // As a task, the plugin outlasts a request that gives up, and ends with the runtime.
        let renewal = tokio::spawn(async move {
            let renewed = Arc::new(self.log_in().await?);
            *session = Some(Arc::clone(&renewed));
            Ok::<_, kube::Error>(renewed)
        });
        renewal.await.unwrap_or_else(|_| Err(PluginError::Interrupted.into()))
    }

    async fn log_in(&self) -> kube::Result<Session> {
        let output = process::run(&self.plugin, TIME_LIMIT).await?;
        let mut config = self.config.clone();
        let expires = credential::apply(&output, &mut config.auth_info)?;
        Ok(Session {
            client: client_of(&config)?,
            expires,
            started: Instant::now(),
            is_refused: AtomicBool::new(false),
        })
    }
}

impl Session {
    fn is_current(&self) -> bool {
        if self.is_refused.load(Ordering::Relaxed) && self.started.elapsed() >= SHORTEST_LIFE {
            return false;
        }
        self.expires.is_none_or(|expires| SystemTime::now() + RENEWAL_MARGIN < expires)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;

    async fn refusing_server() -> Config {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let mut stream = BufReader::new(stream);
                let mut head = String::new();
                while stream.read_line(&mut head).await.is_ok_and(|length| length > 2) {}
                let answer = "HTTP/1.1 401 X\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
                let _ = stream.write_all(answer.as_bytes()).await;
            }
        });
        Config::new(url.parse().unwrap())
    }

    #[tokio::test]
    async fn a_refused_credential_is_replaced_at_most_once_a_minute() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let script = "echo >> \"$0\"; echo 'status: {token: t}'";
        let plugin = json!({"command": "/bin/sh", "args": ["-c", script, log.path()]});
        let plugin: ExecConfig = serde_json::from_value(plugin).unwrap();
        let client = client_with(&refusing_server().await, &plugin).await.unwrap();
        for runs in [1, 2] {
            for _ in 0..2 {
                client.apiserver_version().await.unwrap_err();
            }
            assert_eq!(std::fs::read(log.path()).unwrap().len(), runs);
            tokio::time::pause();
            tokio::time::advance(SHORTEST_LIFE).await;
            tokio::time::resume();
        }
    }
}
