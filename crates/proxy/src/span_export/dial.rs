//! Reaches the collector as the pod's app would: under mutual TLS in the mesh, and subject to the pod's
//! Egress outside it.

use std::{io, net::IpAddr, pin::pin, sync::Arc};

use borough_api::v1::OtlpCollector;
use borough_config::document::CollectorUrl;
use borough_pki::tls::{self, collector};
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    capture::{Names, variables},
    egress::Forbidden,
    io::Stream,
    relay,
};

const PIPE_BYTES: usize = 32 * 1024;

pub(super) struct Dialer {
    pub(super) url: CollectorUrl,
    names: Arc<Names>,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Dialer {
    /// Fails with the cause if the settings are not valid.
    pub(super) fn new(settings: &OtlpCollector, names: Arc<Names>) -> Result<Self, String> {
        let url = settings.endpoint.parse::<CollectorUrl>().map_err(|error| error.to_string())?;
        if !url.is_https() {
            return Ok(Self { url, names, tls: None });
        }
        let alpn: &[u8] = if settings.is_grpc { tls::H2 } else { b"http/1.1" };
        let ca = Some(settings.ca.as_str()).filter(|ca| !ca.is_empty());
        let config = collector::client_config(ca, alpn).map_err(|error| error.to_string())?;
        let name =
            ServerName::try_from(url.host().to_owned()).map_err(|error| error.to_string())?;
        Ok(Self { url, names, tls: Some((Arc::new(config).into(), name)) })
    }

    /// Dropping the handle resets the connection, whatever still holds the stream.
    pub(super) async fn dial(&self) -> io::Result<(Box<dyn Stream>, AbortOnDropHandle<()>)> {
        let plan = variables::connect(&self.names, self.url.host(), self.url.port()).await;
        let plan = plan.map_err(|error| self.with_remedy(error))?;
        let (near, mut far) = tokio::io::duplex(PIPE_BYTES);
        let relaying = AbortOnDropHandle::new(tokio::spawn(async move {
            let account = plan.handler.account.clone();
            let _pipes = account.charge(2 * PIPE_BYTES);
            // A failure shows at the near end, as a connection that closes early.
            let _ = account.guard(pin!(relay::relay(&mut far, plan))).await;
        }));
        let near: Box<dyn Stream> = Box::new(near);
        let Some((connector, name)) = &self.tls else { return Ok((near, relaying)) };
        Ok((Box::new(connector.connect(name.clone(), near).await?), relaying))
    }

    fn with_remedy(&self, error: io::Error) -> io::Error {
        if !Forbidden::is_cause_of(&error) {
            return error;
        }
        let host = self.url.host();
        let field = if host.parse::<IpAddr>().is_ok() { "networks" } else { "hosts" };
        let rule = format!("{{{field}: [\"{host}\"], ports: [{}]}}", self.url.port());
        io::Error::new(error.kind(), format!("{error}; allow it with the rule {rule}"))
    }
}
