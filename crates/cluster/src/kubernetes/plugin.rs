//! A login by a kubeconfig's credential plugin.
//!
//! kube would run the plugin itself, but three times for each client, with no time limit and with no
//! way to end it.

mod credential;
mod process;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use http::Request;
use kube::{Client, Config, client::Body, config::ExecConfig};
use tokio::sync::Mutex;

use super::client_certificate::client_of;

/// A person may have to sign in with a browser meanwhile.
const TIME_LIMIT: Duration = Duration::from_secs(300);
/// A credential is replaced this long before it expires, so that no request carries one that has.
const RENEWAL_MARGIN: Duration = Duration::from_secs(10);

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
    session: Arc<Mutex<Option<Session>>>,
}

/// A client with one of the plugin's credentials.
struct Session {
    client: Client,
    expires: Option<SystemTime>,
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

/// Runs the plugin now, and again whenever its credential has expired.
pub(super) async fn client_with(config: &Config, plugin: &ExecConfig) -> kube::Result<Client> {
    let namespace = config.default_namespace.clone();
    let mut config = config.clone();
    config.auth_info.exec = None;
    let login = Arc::new(PluginLogin { config, plugin: plugin.clone(), session: Arc::default() });
    login.clone().current_client().await?;
    let service = tower::service_fn(move |request: Request<Body>| {
        let login = login.clone();
        async move { login.current_client().await?.send(request).await }
    });
    Ok(Client::new(service, namespace))
}

impl PluginLogin {
    async fn current_client(self: Arc<Self>) -> kube::Result<Client> {
        let mut session = self.session.clone().lock_owned().await;
        if let Some(session) = session.as_ref().filter(|session| session.is_current()) {
            return Ok(session.client.clone());
        }
        // As a task, the plugin outlasts a request that gives up, and ends with the runtime.
        let renewal = tokio::spawn(async move {
            let renewed = self.log_in().await?;
            Ok(session.insert(renewed).client.clone())
        });
        renewal.await.unwrap_or_else(|_| Err(PluginError::Interrupted.into()))
    }

    async fn log_in(&self) -> kube::Result<Session> {
        let output = process::run(&self.plugin, TIME_LIMIT).await?;
        let mut config = self.config.clone();
        let expires = credential::apply(&output, &mut config.auth_info)?;
        Ok(Session { client: client_of(&config)?, expires })
    }
}

impl Session {
    fn is_current(&self) -> bool {
        self.expires.is_none_or(|expires| SystemTime::now() + RENEWAL_MARGIN < expires)
    }
}
