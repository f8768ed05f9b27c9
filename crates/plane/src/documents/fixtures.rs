//! Documents and storage in memory, for tests.

use std::sync::{Arc, LazyLock};

use borough_cluster::{ClusterError, model::ConfigMap};
use borough_config::PlaneRef;
use parking_lot::Mutex;

use super::{Documents, Storage};

static PLANE: LazyLock<PlaneRef> = LazyLock::new(|| "shop/main".parse().unwrap());

/// The ConfigMap `borough.shop.main.<name>`, which holds `text`.
pub(crate) fn config_map(name: &str, uid: &str, text: &str) -> Arc<ConfigMap> {
    Arc::new(ConfigMap {
        name: format!("borough.shop.main.{name}"),
        uid: uid.to_owned(),
        document: Some(text.to_owned()),
        ..ConfigMap::default()
    })
}

/// The documents of `shop`, which is the namespace of the plane `shop/main`.
pub(crate) fn in_home(config_maps: &[Arc<ConfigMap>]) -> Documents<'_> {
    Documents { plane: &PLANE, namespace: &PLANE.namespace, config_maps }
}

#[derive(Default)]
pub(crate) struct MemoryStorage(Mutex<Option<Vec<u8>>>);

impl MemoryStorage {
    pub(crate) fn put(&self, text: &str) {
        *self.0.lock() = Some(text.into());
    }

    pub(crate) fn text(&self) -> Option<String> {
        self.0.lock().clone().map(|bytes| String::from_utf8(bytes).unwrap())
    }
}

#[async_trait::async_trait]
impl Storage for MemoryStorage {
    fn describe(&self) -> String {
        "the records".into()
    }

    async fn read(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        Ok(self.0.lock().clone())
    }

    async fn write(&self, read: Option<&[u8]>, content: &str) -> Result<bool, ClusterError> {
        let is_unchanged = self.0.lock().as_deref() == read;
        if is_unchanged {
            self.put(content);
        }
        Ok(is_unchanged)
    }
}
