use super::*;
use crate::documents::{
    Records, Spec, adopt_records,
    fixtures::{MemoryStorage, config_map, in_home},
    merge_records,
};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Numbers {
    numbers: Records<Spec<u32>>,
}

impl Contents for Numbers {
    const VERSION: u32 = 1;
    const IS_STORED_WHEN_EMPTY: bool = false;

    fn merge(&mut self, before: &Self, stored: &Self) {
        merge_records(&mut self.numbers, &before.numbers, &stored.numbers);
    }

    fn adopt(&mut self, stored: &Self, exists: &dyn Fn(&str) -> bool) {
        adopt_records(&mut self.numbers, &stored.numbers, exists);
    }
}

/// The one record of the ConfigMap `c1`.
fn number(value: u32) -> Numbers {
    Numbers { numbers: [("c1".to_owned(), Spec(value))].into() }
}

fn store_with(value: u32) -> LastValidStore<Numbers> {
    let store = LastValidStore::default();
    store.change(|contents| *contents = number(value));
    store
}

async fn sync(
    store: &LastValidStore<Numbers>,
    storage: &MemoryStorage,
    is_writer: bool,
) -> Result<(), ClusterError> {
    let loaded = store.load(storage).await?;
    store.save(storage, loaded, is_writer).await
}

#[tokio::test]
async fn only_the_writer_writes() {
    let store = store_with(1);
    let storage = MemoryStorage::default();
    sync(&store, &storage, false).await.unwrap();
    assert_eq!(storage.text(), None);
    sync(&store, &storage, true).await.unwrap();
    assert_eq!(storage.text().unwrap(), r#"{"version":1,"numbers":{"c1":1}}"#);
}

#[tokio::test]
async fn an_empty_config_map_stays_empty_while_there_are_no_records() {
    let storage = MemoryStorage::default();
    sync(&LastValidStore::default(), &storage, true).await.unwrap();
    assert_eq!(storage.text(), None);
}

#[tokio::test]
async fn the_writer_replaces_damaged_content() {
    let storage = MemoryStorage::default();
    storage.put("{");
    sync(&store_with(1), &storage, true).await.unwrap();
    assert_eq!(storage.text().unwrap(), encode(&number(1)));
}

#[tokio::test]
async fn a_later_format_is_an_error_on_every_replica_and_is_never_overwritten() {
    let later = r#"{"version":2,"numbers":[]}"#;
    let storage = MemoryStorage::default();
    storage.put(later);
    for is_writer in [true, false] {
        let error = sync(&store_with(1), &storage, is_writer).await.unwrap_err();
        assert!(error.to_string().contains("it has version 2"), "{error}");
        assert_eq!(storage.text().unwrap(), later);
    }
}

#[tokio::test]
async fn a_write_that_came_after_the_read_is_not_undone() {
    let store = store_with(1);
    let storage = MemoryStorage::default();
    let loaded = store.load(&storage).await.unwrap();
    storage.put(&encode(&number(2)));
    assert!(store.save(&storage, loaded, true).await.is_err());
    assert_eq!(storage.text().unwrap(), encode(&number(2)));
}

#[tokio::test]
async fn a_replica_keeps_its_own_record_until_the_writer_stores_another() {
    let store = store_with(2);
    let merges = store.subscribe_to_merges();
    let storage = MemoryStorage::default();
    storage.put(&encode(&number(1)));
    for _ in 0..2 {
        sync(&store, &storage, false).await.unwrap();
        assert_eq!(store.current(), number(2));
    }
    assert!(!merges.has_changed().unwrap());

    storage.put(&encode(&number(3)));
    sync(&store, &storage, false).await.unwrap();
    assert_eq!(store.current(), number(3));
    assert!(merges.has_changed().unwrap());
}

#[tokio::test]
async fn a_stored_record_is_adopted_only_once_its_config_map_is_seen() {
    let store = LastValidStore::default();
    let storage = MemoryStorage::default();
    storage.put(&encode(&number(1)));
    sync(&store, &storage, false).await.unwrap();
    store.adopt(&in_home(&[config_map("member.lab", "c2", "")]));
    assert_eq!(store.current(), Numbers::default());
    store.adopt(&in_home(&[config_map("member.lab", "c1", "")]));
    assert_eq!(store.current(), number(1));
}
