//! Every request that `borough preview` sends. Each is a GET.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use borough_cluster::kubernetes::{describe, has_code, timed};
use borough_config::{Role, keys};
use borough_manifest::preview::{Api, Cluster, Live, Wanted};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{Client, api::ListParams, core::Request};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

const AT_ONCE: usize = 8;
/// The name of a Role can hold nearly anything.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

pub struct Reader<'a> {
    client: &'a Client,
}

impl<'a> Reader<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client }
    }

    /// What the server says of the API versions of these objects.
    pub async fn apis(&self, objects: impl Iterator<Item = &Value>) -> Result<Cluster> {
        let versions: BTreeSet<_> =
            objects.filter_map(|object| object["apiVersion"].as_str()).collect();
        let apis = each(versions, async |version| {
            let path = Api::path_of(version);
            let resources = match self.get(&path).await? {
                Live::Found(resources) => resources,
                Live::Forbidden => {
                    return Err(anyhow!("you may not read {path}, which lists the kinds"));
                }
                _ => return Ok(None),
            };
            let openapi = match self.get(&format!("/openapi/v3{path}")).await? {
                Live::Found(document) => document,
                _ => Value::Null,
            };
            Ok(Some((version.to_owned(), Api { resources, openapi })))
        });
        Ok(Cluster { apis: apis.await?.into_iter().flatten().collect(), ..Cluster::default() })
    }

    pub async fn objects(&self, wanted: Vec<Wanted>) -> Result<Vec<(Wanted, Live)>> {
        let mut objects = each(wanted, async |wanted| {
            let name = utf8_percent_encode(&wanted.id.name, ESCAPED);
            let live = match &wanted.collection {
                Some(collection) => self.get(&format!("{collection}/{name}")).await?,
                None => Live::Absent,
            };
            Ok((wanted, live))
        })
        .await?;
        let absent = objects.iter().filter(|(_, live)| *live == Live::Absent);
        let homes: BTreeSet<_> =
            absent.filter_map(|(wanted, _)| wanted.id.namespace.clone()).collect();
        for home in homes {
            if self.get(&format!("/api/v1/namespaces/{home}")).await? == Live::Absent {
                let within =
                    objects.iter_mut().filter(|pair| pair.0.id.namespace.as_ref() == Some(&home));
                for (_, live) in within {
                    *live = Live::NoNamespace;
                }
            }
        }
        Ok(objects)
    }

    /// The documents and the planes' roots, in each namespace where they bear on the change.
    pub async fn neighbours(&self, wanted: &[Wanted]) -> Result<BTreeMap<String, Vec<Value>>> {
        let namespaces: BTreeSet<_> = wanted.iter().flat_map(Wanted::neighbourhood).collect();
        let listed = each(namespaces, async |namespace| {
            let path = format!("/api/v1/namespaces/{namespace}/configmaps");
            let mut found = Vec::new();
            for labels in [keys::DOCUMENT, &format!("{}={}", keys::ROLE, Role::Trust.as_str())] {
                let request = Request::new(&path).list(&ListParams::default().labels(labels))?;
                match answer(&path, self.client.request(request)).await? {
                    Live::Found(list) => {
                        found.extend(list["items"].as_array().into_iter().flatten().cloned())
                    }
                    _ => return Ok(None),
                }
            }
            Ok(Some((namespace, found)))
        });
        Ok(listed.await?.into_iter().flatten().collect())
    }

    async fn get(&self, path: &str) -> Result<Live> {
        let request = http::Request::get(path).body(Vec::new())?;
        answer(path, self.client.request(request)).await
    }
}

/// Any other failure is an error: an object is never taken for new because a read went wrong.
async fn answer(path: &str, request: impl Future<Output = kube::Result<Value>>) -> Result<Live> {
    match timed(request).await {
        Ok(value) => Ok(Live::Found(value)),
        Err(error) if has_code(&error, 404) => Ok(Live::Absent),
        Err(error) if has_code(&error, 403) => Ok(Live::Forbidden),
        Err(error) => Err(anyhow!("cannot read {path} from the cluster: {}", describe(&error))),
    }
}

async fn each<T, U>(
    all: impl IntoIterator<Item = T>,
    read: impl AsyncFn(T) -> Result<U>,
) -> Result<Vec<U>> {
    stream::iter(all).map(|one| read(one)).buffered(AT_ONCE).try_collect().await
}
