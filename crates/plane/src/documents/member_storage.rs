//! The storage for the last valid versions of one member's documents.

use borough_cluster::{Agent, ClusterError, MemberStore};
use borough_config::Namespace;

use super::store::Storage;

pub(crate) struct MemberStorage<'a> {
    pub(crate) namespace: &'a Namespace,
    pub(crate) agent: &'a dyn Agent,
    pub(crate) store: MemberStore,
}

#[async_trait::async_trait]
impl Storage for MemberStorage<'_> {
    fn describe(&self) -> String {
        format!("{} of {}", self.store.contents(), self.namespace)
    }

    async fn read(&self) -> Result<Option<Vec<u8>>, ClusterError> {
        Ok(self.agent.read_stored(self.store).await?.map(String::into_bytes))
    }

    async fn write(&self, read: Option<&[u8]>, content: &str) -> Result<bool, ClusterError> {
        self.agent.swap_stored(self.store, read, content).await
    }
}

#[cfg(test)]
mod tests {
    use borough_cluster::folder::Folder;
    use borough_config::PlaneRef;

    use super::*;

    #[tokio::test]
    async fn a_former_writer_cannot_undo_what_its_successor_has_stored_in_a_member() {
        let dir = tempfile::tempdir().unwrap();
        let plane: PlaneRef = "shop/main".parse().unwrap();
        let cluster = Folder::create(dir.path()).unwrap().cluster(plane.clone());
        let agent = cluster.agent(&plane.namespace).unwrap();
        for store in [MemberStore::Policies, MemberStore::Routes, MemberStore::Rollouts] {
            let storage = MemberStorage { namespace: &plane.namespace, agent: &*agent, store };
            assert!(storage.write(None, "the successor's").await.unwrap());
            assert!(!storage.write(None, "the former writer's").await.unwrap());
            assert_eq!(storage.read().await.unwrap().unwrap(), b"the successor's");
        }
    }
}
