//! Lists and watches one kind of object, holding one filtered object at a time. kube's own watcher
//! holds each page three times over, and a member decides how large its objects are.

use std::{io, pin::Pin, time::Duration};

use borough_config::Namespace;
use futures::AsyncBufRead;
use kube::{
    Client,
    api::{ListParams, ObjectMeta, WatchParams},
    core::{ListMeta, Request, Status},
};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    json_filter::{JsonFilter, Shape},
    model::{Followed, NAME_AND_VERSION, Observed, parse},
};

const PAGE_SIZE: u32 = 100;
/// The API server ends a watch after 290 seconds, so a longer silence means that it is gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(295);
/// For the values that the API server writes itself.
const MAX_VALUE_BYTES: usize = 64 << 10;

type Body = JsonFilter<Pin<Box<dyn AsyncBufRead + Send>>>;

/// One list, over all its pages.
pub(super) struct List<'a> {
    client: &'a Client,
    namespace: &'a Namespace,
    /// The page whose items are being read.
    page: Option<Body>,
    /// Of the last page. `None` before the first.
    metadata: Option<ListMeta>,
}

pub(super) struct Watch(Body);

pub(super) enum Event<K: Followed> {
    Put(Observed<K>),
    Deleted(ObjectMeta),
    Bookmark(ObjectMeta),
}

#[derive(Deserialize)]
struct Head {
    #[serde(default)]
    metadata: ObjectMeta,
}

impl<'a> List<'a> {
    pub(super) fn new(client: &'a Client, namespace: &'a Namespace) -> Self {
        Self { client, namespace, page: None, metadata: None }
    }

    pub(super) async fn next<K: Followed>(&mut self) -> kube::Result<Option<Observed<K>>> {
        let next = tokio::time::timeout(SILENCE_LIMIT, self.read_next()).await;
        next.unwrap_or_else(|_| Err(failure(io::ErrorKind::TimedOut.into())))
    }

    /// The version from which a watch goes on, once the list has ended.
    pub(super) fn into_version(self) -> kube::Result<String> {
        let version = self.metadata.and_then(|metadata| metadata.resource_version);
        version.ok_or_else(|| kube::Error::Service("the list has no resource version".into()))
    }

    async fn read_next<K: Followed>(&mut self) -> kube::Result<Option<Observed<K>>> {
        loop {
            if let Some(mut page) = self.page.take() {
                if page.has_item().await.map_err(failure)? {
                    let observed = Observed::read(&mut page).await.map_err(failure)?;
                    self.page = Some(page);
                    return Ok(Some(observed));
                }
                self.read_up_to_items(page).await.map_err(failure)?;
                continue;
            }
            let token = self.metadata.as_ref().map(|metadata| metadata.continue_.clone());
            let token = token.map(|token| token.filter(|token| !token.is_empty()));
            if token == Some(None) {
                return Ok(None);
            }
            let params = ListParams {
                label_selector: K::LABEL.map(Into::into),
                limit: Some(PAGE_SIZE),
                continue_token: token.flatten(),
                ..ListParams::default()
            };
            let mut page = open(self.client, requests::<K>(self.namespace).list(&params)).await?;
            self.metadata = Some(ListMeta::default());
            if page.enter(b'{').await.map_err(failure)? {
                self.read_up_to_items(page).await.map_err(failure)?;
            }
        }
    }

    /// Reads on to the page's items, or to its end. A custom resource's list has its metadata last.
    async fn read_up_to_items(&mut self, mut page: Body) -> io::Result<()> {
        while let Some(key) = page.next_key().await? {
            if key == "metadata" {
                self.metadata = Some(value(&mut page, Shape::Whole).await?);
            } else if key != "items" {
                page.skip().await?;
            } else if page.enter(b'[').await? {
                self.page = Some(page);
                break;
            }
        }
        Ok(())
    }
}

impl Watch {
    pub(super) async fn open<K: Followed>(
        client: &Client,
        namespace: &Namespace,
        version: &str,
    ) -> kube::Result<Self> {
        let params =
            WatchParams { label_selector: K::LABEL.map(Into::into), ..WatchParams::default() };
        let opening = open(client, requests::<K>(namespace).watch(&params, version));
        let opened = tokio::time::timeout(SILENCE_LIMIT, opening).await;
        opened.unwrap_or_else(|_| Err(failure(io::ErrorKind::TimedOut.into()))).map(Self)
    }

    /// `None` when the watch has ended, and another may go on from its last version.
    pub(super) async fn next<K: Followed>(&mut self) -> kube::Result<Option<Event<K>>> {
        match tokio::time::timeout(SILENCE_LIMIT, self.read_event()).await {
            Ok(Ok(Ok(event))) => Ok(Some(event)),
            Ok(Ok(Err(status))) => Err(kube::Error::Api(status)),
            Ok(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => Err(failure(error)),
            Ok(Err(_)) | Err(_) => Ok(None),
        }
    }

    /// The API server writes an event's type before its object.
    async fn read_event<K: Followed>(&mut self) -> io::Result<Result<Event<K>, Box<Status>>> {
        let body = &mut self.0;
        let mut kind = String::new();
        let mut event = None;
        let is_object = body.enter(b'{').await?;
        while is_object && let Some(key) = body.next_key().await? {
            match (key.as_str(), kind.as_str()) {
                ("type", _) => kind = value(body, Shape::Whole).await?,
                ("object", "ADDED" | "MODIFIED") => {
                    event = Some(Ok(Event::Put(Observed::read(body).await?)));
                }
                ("object", "DELETED") => event = Some(Ok(Event::Deleted(head(body).await?))),
                ("object", "BOOKMARK") => event = Some(Ok(Event::Bookmark(head(body).await?))),
                ("object", "ERROR") => event = Some(Err(value(body, Shape::Whole).await?)),
                _ => body.skip().await?,
            }
        }
        body.yield_if_due().await;
        event.ok_or_else(|| io::Error::other("the watch brought an event of no known type"))
    }
}

fn requests<K: Followed>(namespace: &Namespace) -> Request {
    Request::new(K::url_path(&(), Some(namespace.as_str())))
}

async fn open(
    client: &Client,
    request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
) -> kube::Result<Body> {
    let body = client.request_stream(request.map_err(kube::Error::BuildRequest)?).await?;
    Ok(JsonFilter::new(Box::pin(body)))
}

async fn head(body: &mut Body) -> io::Result<ObjectMeta> {
    Ok(value::<Head>(body, NAME_AND_VERSION).await?.metadata)
}

async fn value<T: DeserializeOwned>(body: &mut Body, shape: Shape) -> io::Result<T> {
    parse(&body.read(shape, MAX_VALUE_BYTES).await?.json)
}

fn failure(error: io::Error) -> kube::Error {
    kube::Error::Service(error.into())
}
