//! Tells a real refusal from that of an API server which is still starting.
//!
//! An API server answers requests before it has read the Roles and their bindings, and until then it
//! refuses what they allow. In a large cluster that lasts for minutes.

use borough_api::Token;
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use kube::Client;

use super::requests::{has_code, may, timed};

const READINESS_PATH: &str = "/readyz";
const DISCOVERY_PATH: &str = "/api";

/// Call it after a refusal. It fails unless the API server has read the rights.
///
/// Every account may ask for the server's readiness by default. Where a cluster has closed that path,
/// the server must instead confirm `held`, a right that the client is known to have.
pub(super) async fn confirm(client: &Client, held: ResourceAttributes) -> kube::Result<()> {
    let request = http::Request::get(READINESS_PATH).body(Vec::new());
    let readiness = timed(client.request_text(request.map_err(kube::Error::HttpError)?)).await;
    let has_read_rights = match readiness {
        Ok(_) => true,
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {
            timed(may(client, held)).await?
        }
        Err(kube::Error::Api(status)) if status.code == 500 => has_started(&status.message),
        Err(error) => return Err(error),
    };
    if has_read_rights {
        return Ok(());
    }
    Err(still_starting())
}

/// Like [`confirm`], for an agent that may have no right left. It has a connection of its own, which can
/// lead to another API server than the plane's does.
pub(super) async fn confirm_with_token(client: &Client, token: &Token) -> kube::Result<()> {
    match get_with_token(client, READINESS_PATH, token).await {
        Ok(_) => Ok(()),
        // A server that has read the Roles lets every account discover its APIs.
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {
            match get_with_token(client, DISCOVERY_PATH, token).await {
                Err(error) if has_code(&error, 403) => Err(still_starting()),
                discovered => discovered.map(drop),
            }
        }
        Err(kube::Error::Api(status)) if status.code == 500 => {
            has_started(&status.message).then_some(()).ok_or_else(still_starting)
        }
        Err(error) => Err(error),
    }
}

async fn get_with_token(client: &Client, path: &str, token: &Token) -> kube::Result<String> {
    let request = http::Request::get(path).header(http::header::AUTHORIZATION, token.header());
    timed(client.request_text(request.body(Vec::new()).map_err(kube::Error::HttpError)?)).await
}

fn still_starting() -> kube::Error {
    kube::Error::Service("the API server is still starting, so its refusal is in doubt".into())
}

/// A right that the agent of every member has.
pub(super) fn agents_right(namespace: &str) -> ResourceAttributes {
    ResourceAttributes {
        namespace: Some(namespace.into()),
        verb: Some("list".into()),
        resource: Some("pods".into()),
        ..Default::default()
    }
}

/// Reads the list of checks that a server gives when it is not ready. One that fails only other checks,
/// such as that of its key service, knows the rights, and must not hold up a withdrawal.
fn has_started(checks: &str) -> bool {
    // `informer-sync` also passes before a hook has started the informers.
    checks.contains("[+]informer-sync ok") && !checks.contains("[-]poststarthook/")
}
