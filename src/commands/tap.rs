//! `borough tap`.

use anyhow::Result;
use borough_api::{
    Heard,
    v1::{RequestFilter, StatusRange, TapRequest, tap_request, tap_response::Message},
};

use crate::{
    access::Access,
    output::{self, tap::Lines},
    scope::Scope,
    selector::{FarEnd, Target},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  borough tap deploy/web                        what web receives and sends
  borough tap deploy/web --to svc/api           what it sends to api
  borough tap svc/api --path /v1 --status 5xx")]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The most requests to show in a second
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=1000))]
    max_rps: u32,
    /// Exit after this many requests
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// When the plane is lost, wait for it and go on
    #[arg(long)]
    reconnect: bool,
    #[command(flatten)]
    access: Access,
}

/// Which requests a tap is about.
#[derive(clap::Args)]
pub struct Selection {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    peer: FarEnd,
    /// Only requests with this method
    #[arg(long)]
    method: Option<String>,
    /// Only requests whose path starts with this
    #[arg(long, value_name = "PREFIX", value_parser = path_prefix)]
    path: Option<String>,
    /// Only responses with this HTTP status: 404, 5xx or 400-499
    #[arg(long, value_parser = status_range)]
    status: Option<StatusRange>,
    /// Only requests that failed, by HTTP status, by gRPC status or for want of a response
    #[arg(long)]
    failures: bool,
    /// Only calls that a Policy refused, or in audit would have
    #[arg(long)]
    refused: bool,
}

impl Selection {
    pub fn into_request(self, max_per_second: u32) -> Result<TapRequest> {
        Ok(TapRequest {
            target: self.target.into_resource()?,
            peer: self.peer.into_oneof(tap_request::Peer::From, tap_request::Peer::To),
            filter: Some(RequestFilter {
                method: self.method.unwrap_or_default(),
                path_prefix: self.path.unwrap_or_default(),
                status: self.status,
                only_failures: self.failures,
                only_refused: self.refused,
            }),
            max_per_second,
            ..TapRequest::default()
        })
    }
}

impl Args {
    pub async fn run(self, scope: &Scope) -> Result<()> {
        let request = self.selection.into_request(self.max_rps)?;
        let client = self.access.connect(scope).await?.client;
        let mut tap = client.lasting_tap(request).await?;
        let mut lines = Lines::default();
        let mut shown = 0;
        while self.count != Some(shown) {
            let message = match tap.next().await? {
                Heard::Message(message) => message,
                Heard::Gap(error) if !self.reconnect => return Err(error.into()),
                Heard::Gap(error) => {
                    output::note(&format!("Requests are being missed: {error}"));
                    continue;
                }
            };
            match (message, scope.output) {
                (Message::Started(started), _) => output::note(&match started.proxies {
                    0 => "No matching pod has a proxy yet. Waiting for one.".to_owned(),
                    1 => "Tapping 1 pod.".to_owned(),
                    pods => format!("Tapping {pods} pods."),
                }),
                (Message::Dropped(count), None) => {
                    output::note(&format!("Dropped {count}: narrow the tap, or raise --max-rps."))
                }
                (Message::Dropped(count), Some(format)) => {
                    output::record(format, output::tap::dropped_json(count))?
                }
                (Message::UnheardProxies(count), None) => output::note(
                    &output::partial(count).unwrap_or_else(|| "Every proxy is heard again.".into()),
                ),
                (Message::UnheardProxies(count), Some(format)) => {
                    output::record(format, output::tap::unheard_json(count))?
                }
                (Message::Event(event), format) => {
                    match format {
                        Some(format) => output::record(format, output::tap::json(&event))?,
                        None => output::say(&lines.line(&event))?,
                    }
                    shown += 1;
                }
            }
        }
        Ok(())
    }
}

fn path_prefix(text: &str) -> Result<String, &'static str> {
    let could_match = text.starts_with('/') && !text.contains('?');
    could_match
        .then(|| text.to_owned())
        .ok_or("a path starts with /, and tap does not see query strings")
}

fn status_range(text: &str) -> Result<StatusRange, &'static str> {
    let range = || {
        let (min, max) = match text.to_ascii_lowercase().strip_suffix("xx") {
            Some(class) => (format!("{class}00").parse().ok()?, format!("{class}99").parse().ok()?),
            None => {
                let (min, max) = text.split_once('-').unwrap_or((text, text));
                (min.parse().ok()?, max.parse().ok()?)
            }
        };
        (100 <= min && min <= max && max <= 999).then_some(StatusRange { min, max })
    };
    range().ok_or("write a status such as 404, a class such as 5xx, or a range such as 400-499")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_a_number_a_class_or_a_range() {
        let parse = |text| status_range(text).ok().map(|range| (range.min, range.max));
        assert_eq!(
            ["404", "5XX", "400-499"].map(parse),
            [Some((404, 404)), Some((500, 599)), Some((400, 499))]
        );
        assert_eq!(["", "xx", "50xx", "5", "499-400", "ok"].map(parse), [None; 6]);
    }
}
