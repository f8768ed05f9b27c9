//! Keeps one kind of object of one member within its limits.
//!
//! Objects that no call can reach are left out first. If that is not enough, the member is in breach:
//! a list that lacked a running pod or a Service would send calls to it in plaintext.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    marker::PhantomData,
    sync::Arc,
};

use crate::{
    budget::Share,
    model::{Followed, Footprint, Observed, Snapshot},
};

/// A share of the budget is never smaller than this, so a small member need not work its own out.
const ALWAYS_ALLOWED_BYTES: usize = 32 << 10;

pub(crate) type Objects<K> = BTreeMap<String, Arc<<K as Followed>::Model>>;

/// The accounts of one list of objects. The list itself is in the snapshot.
pub(crate) struct Ledger<K> {
    sizes: HashMap<String, usize>,
    /// The size and the name of each object that can be left out, and has not finished.
    dispensable: BTreeSet<(usize, String)>,
    /// Likewise of those that have finished. They go first, and that is no shortage.
    finished: BTreeSet<(usize, String)>,
    bytes: usize,
    /// The limit for which an object that has not finished was last left out.
    shortage: Option<String>,
    kind: PhantomData<fn(K)>,
}

/// The limit that a member has passed, in words that follow "NAMESPACE has".
#[derive(Debug)]
pub(crate) struct Breach(String);

impl<K> Default for Ledger<K> {
    fn default() -> Self {
        Self {
            sizes: HashMap::new(),
            dispensable: BTreeSet::new(),
            finished: BTreeSet::new(),
            bytes: 0,
            shortage: None,
            kind: PhantomData,
        }
    }
}

impl<K: Followed> Ledger<K> {
    /// Adds or replaces an object, and returns whether `objects` has changed.
    pub(crate) fn put(
        &mut self,
        objects: &mut Objects<K>,
        observed: Observed<K>,
        share: &Share,
    ) -> Result<bool, Breach> {
        let Observed { name, model, is_cut, .. } = observed;
        if is_cut && model.as_deref().is_some_and(K::is_finished) {
            return Ok(self.remove(objects, &name));
        }
        if is_cut {
            let limit = format!(
                "the {} {name} with a field of over {} KiB",
                K::KIND,
                K::MAX_FIELD_BYTES >> 10
            );
            if !model.is_some_and(|model| K::is_dispensable(&model)) {
                return Err(Breach(limit));
            }
            self.shortage = Some(limit);
            return Ok(self.remove(objects, &name));
        }
        let Some(model) = model else { return Ok(self.remove(objects, &name)) };
        if objects.get(&name) == Some(&model) {
            return Ok(false);
        }
        self.remove(objects, &name);
        let size = model.bytes();
        self.bytes += size;
        self.sizes.insert(name.clone(), size);
        if K::is_finished(&model) {
            self.finished.insert((size, name.clone()));
        } else if K::is_dispensable(&model) {
            self.dispensable.insert((size, name.clone()));
        }
        objects.insert(name, model);
        self.fit(objects, share).map(|_| true)
    }

    /// Returns whether the object was there.
    pub(crate) fn remove(&mut self, objects: &mut Objects<K>, name: &str) -> bool {
        let Some((name, size)) = self.sizes.remove_entry(name) else { return false };
        self.bytes -= size;
        objects.remove(&name);
        let entry = (size, name);
        self.dispensable.remove(&entry);
        self.finished.remove(&entry);
        true
    }

    /// Leaves out the largest dispensable objects until the rest fit. Returns whether it left out any.
    pub(crate) fn fit(&mut self, objects: &mut Objects<K>, share: &Share) -> Result<bool, Breach> {
        let mut has_changed = false;
        while let Some(limit) = self.passed_limit(share) {
            if let Some((_, name)) = self.finished.last().cloned() {
                has_changed |= self.remove(objects, &name);
                continue;
            }
            let Some((_, name)) = self.dispensable.last().cloned() else {
                return Err(Breach(limit));
            };
            has_changed |= self.remove(objects, &name);
            self.shortage = Some(limit);
        }
        share.set_used(self.bytes);
        Ok(has_changed)
    }

    pub(crate) fn has_shortage(&self) -> bool {
        self.shortage.is_some()
    }

    /// Records in the snapshot whether objects were left out, and returns whether that is news.
    pub(crate) fn report(&self, snapshot: &mut Snapshot) -> bool {
        let kind = K::URL_PATH_SEGMENT;
        let was_withheld = snapshot.withheld.remove(kind);
        let Some(limit) = &self.shortage else {
            return snapshot.breaches.remove(kind).is_some() || was_withheld;
        };
        let text = format!("{limit}, so the plane leaves out some that are not running");
        snapshot.breaches.insert(kind, text.clone()) != Some(text)
    }

    fn passed_limit(&self, share: &Share) -> Option<String> {
        let kinds = K::URL_PATH_SEGMENT;
        if self.sizes.len() > K::MAX_OBJECTS {
            return Some(format!("more than {} {kinds}", K::MAX_OBJECTS));
        }
        if self.bytes > K::MAX_BYTES {
            return Some(format!("{kinds} that take over {} MiB in the plane", K::MAX_BYTES >> 20));
        }
        (self.bytes > ALWAYS_ALLOWED_BYTES && self.bytes > share.limit()).then(|| {
            let total = share.total_bytes() >> 20;
            format!(
                "{kinds} that take over their share of the {total} MiB for all members' objects"
            )
        })
    }
}

impl Breach {
    /// Records the breach in the snapshot, and returns whether that is news. Objects by which calls
    /// are routed are withheld, and the last known objects of other kinds stay.
    pub(crate) fn report<K: Followed>(&self, snapshot: &mut Snapshot) -> bool {
        let kind = K::URL_PATH_SEGMENT;
        let text = if K::ROUTES_CALLS {
            *K::slot_in(snapshot) = Some(BTreeMap::new());
            snapshot.errors.remove(kind);
            snapshot.withheld.insert(kind);
            format!("{}, so the plane serves none of its pods and Services", self.0)
        } else {
            snapshot.errors.insert(kind, format!("cannot follow {kind}, as they are over a limit"));
            format!("{}, so the plane follows none of them", self.0)
        };
        snapshot.breaches.insert(kind, text.clone()) != Some(text)
    }
}
