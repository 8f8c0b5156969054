//! What a first sync or a catch-up still has to send.
//!
//! It holds no objects, only the key that it has come to. So an edge that stalls costs the same whatever its scope's size.

use std::collections::HashSet;

use holdfast_proto::api::object::Object;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::digest::Buckets;
use holdfast_proto::wire::{Body, Commit, Inventory, Objects};

use crate::informers::cache::Snapshot;

/// The progress of one sync, and what the edge is known to hold.
pub struct Plan {
    kinds: u64,
    printer: u64,
    commit: Commit,
    /// The last key that was looked at.
    after: Option<String>,
    /// How many buckets the Offer had.
    pub buckets: usize,
    /// Objects are sent although the edge has their hash.
    pub reprint: bool,
    /// Without it the edge holds nothing.
    inventory: Option<Differences>,
}

struct Differences {
    /// Sorted.
    buckets: Vec<u32>,
    /// What the edge holds in those, less what has been found in the cache so far.
    surplus: HashSet<u64>,
    reprinted: HashSet<u64>,
}

impl Plan {
    /// Plans to send every object, and then `commit`.
    pub fn new(kinds: u64, printer: u64, commit: Commit) -> Self {
        Self { kinds, printer, commit, after: None, buckets: 0, reprint: false, inventory: None }
    }

    /// Takes in the edge's inventory, so that only the differences are sent.
    pub fn learn(&mut self, Inventory { mut buckets, hashes, reprinted }: Inventory) {
        buckets.sort_unstable();
        self.inventory = Some(Differences {
            buckets,
            surplus: HashSet::from_iter(hashes),
            reprinted: HashSet::from_iter(reprinted),
        });
    }

    /// Gives the next frame: objects of about `budget` bytes, and at last the Commit. `snapshot` is the cache as it was
    /// when the sync began.
    pub fn next(&mut self, snapshot: &Snapshot, scope: &Scope, budget: usize) -> Body {
        let (mut records, mut size, mut last) = (Vec::new(), 0, None);
        for object in snapshot.select(scope, self.after.clone()) {
            // A large object has a frame to itself, which is then the same on any connection.
            if size >= budget || (size > 0 && object.record.len() >= budget) {
                break;
            }
            last = Some(&object.key);
            if self.is_missing(object) {
                size += object.record.len();
                records.push(object.record.clone());
            }
        }
        if !records.is_empty() {
            self.after = last.cloned();
            return Body::Objects(Objects { kinds: self.kinds, printer: self.printer, records });
        }
        let mut commit = std::mem::take(&mut self.commit);
        commit.dropped = self.inventory.take().into_iter().flat_map(|it| it.surplus).collect();
        commit.dropped.sort_unstable();
        Body::Commit(commit)
    }

    /// To be asked once for each object.
    fn is_missing(&mut self, object: &Object) -> bool {
        let Some(Differences { buckets, surplus, reprinted }) = &mut self.inventory else { return true };
        let bucket = Buckets::index_among(self.buckets, object.key.as_bytes()) as u32;
        let is_held = buckets.binary_search(&bucket).is_err() || surplus.remove(&object.hash);
        !is_held || (self.reprint && !reprinted.contains(&object.hash))
    }
}
