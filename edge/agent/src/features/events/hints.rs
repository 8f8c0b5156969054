//! What the edge has last done with Events that are not in its queue. A writer may send such an Event again, and a hint
//! then keeps it from being counted twice or not at all. Hints are on disk, since a writer outlives a restart of the
//! edge.

use std::collections::BTreeMap;

use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::ledger::Entry;

/// The key of an entry, which is followed by its place. This is a file format.
const HINT: &str = "hint/";
/// A writer tries again within seconds, and at most 256 requests are under way.
const PLACES: u64 = 1024;

/// What the edge has last done with an Event.
#[derive(Clone, Copy)]
pub enum Hint {
    /// It was sent, so the cluster may have it. It takes no part in folding.
    Sent = 0,
    /// A patch of it got 404 from the edge. The cluster may have it, and would refuse the create that follows.
    AskedFor = 1,
}

/// A hint as it is stored. This is a file format.
#[derive(Clone, Copy, Message)]
pub struct Noted {
    /// Higher for a later hint.
    #[prost(uint64, tag = "3")]
    number: u64,
    #[prost(fixed64, tag = "4")]
    hash: u64,
}

impl Noted {
    fn key(self) -> String {
        format!("{HINT}{}", self.number % PLACES)
    }

    /// Gives the entry that stores it.
    pub fn entry(self) -> Entry {
        Entry::set(self.key(), self.encode_to_vec())
    }

    /// Gives the entry that empties its place.
    pub fn removal(self) -> Entry {
        Entry::remove(self.key())
    }
}

/// The latest hints. A new hint takes the place of the oldest.
#[derive(Default)]
pub struct Hints {
    hashes: BTreeMap<u64, u64>,
    next: u64,
}

fn hash(hint: Hint, namespace: &str, name: &str) -> u64 {
    xxh3_64(format!("{}/{namespace}/{name}", hint as u8).as_bytes())
}

impl Hints {
    /// Takes in an entry of the ledger, if it is a hint's.
    pub fn enter(&mut self, Entry { key, value }: Entry) {
        let Some(place) = key.strip_prefix(HINT).and_then(|place| place.parse().ok()) else { return };
        match value.and_then(|value| Noted::decode(value).ok()) {
            Some(Noted { number, hash }) => {
                self.hashes.insert(place, hash);
                self.next = self.next.max(number + 1);
            }
            None => _ = self.hashes.remove(&place),
        }
    }

    /// Whether this hint is noted for the Event.
    pub fn has(&self, hint: Hint, namespace: &str, name: &str) -> bool {
        let wanted = hash(hint, namespace, name);
        self.hashes.values().any(|&it| it == wanted)
    }

    /// Makes the next hint. It counts once its entry is made.
    pub fn note(&self, hint: Hint, namespace: &str, name: &str) -> Noted {
        Noted { number: self.next, hash: hash(hint, namespace, name) }
    }
}
