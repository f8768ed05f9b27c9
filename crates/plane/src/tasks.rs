//! One task for each of a changing set of things.

use std::collections::BTreeMap;

use tokio_util::task::AbortOnDropHandle;

/// A task that fails, or is slow, disturbs no other.
pub(crate) struct Tasks<K, V>(BTreeMap<K, (V, AbortOnDropHandle<()>)>);

impl<K: Ord + Clone, V: PartialEq + Clone> Tasks<K, V> {
    pub(crate) fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Stops the tasks whose key is gone or whose value has changed, and only then starts those
    /// that are missing.
    pub(crate) async fn match_to<F>(&mut self, wanted: BTreeMap<K, V>, start: impl Fn(K, V) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let outdated: Vec<_> =
            self.0.extract_if(.., |key, (value, _)| wanted.get(key) != Some(value)).collect();
        for (_, (_, task)) in outdated {
            task.abort();
            let _ = task.await;
        }
        for (key, value) in wanted {
            self.0.entry(key.clone()).or_insert_with(|| {
                (value.clone(), AbortOnDropHandle::new(tokio::spawn(start(key, value))))
            });
        }
    }
}
