//! What an informer holds: the objects of one resource at one version.

use std::collections::HashMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Instant;

use holdfast_proto::Version;
use holdfast_proto::api::object::Object;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::wire::Kinds;
use imbl::OrdMap;
use parking_lot::Mutex;

use super::mailbox::Mailboxes;
use super::notification::{Notification, Update};

/// The sums of so many scopes are kept, if each has at least so many objects.
const KEPT_SUMS: usize = 64;

/// A consistent list.
pub struct Listing {
    pub kinds: Kinds,
    pub version: Version,
    pub objects: Vec<Object>,
}

/// One event of a watch.
pub enum Event {
    Put(Object),
    Delete { key: String, version: Version },
    Bookmark(Version),
}

impl Event {
    /// Gives the cluster's version at the event.
    pub fn version(&self) -> Version {
        match self {
            Event::Put(object) => object.version,
            Event::Delete { version, .. } | Event::Bookmark(version) => *version,
        }
    }
}

/// How the cluster was, within a scope, when a barrier began.
#[derive(Debug, Clone)]
pub struct Target {
    pub scope: Scope,
    /// A version that is new enough.
    pub version: Version,
    /// Of names, UIDs and versions.
    pub identities: Digest,
}

/// The news that a cache's watch has broken. Until a new list takes its place, the cache may be of a cluster that has
/// since been restored, so its version proves nothing.
#[derive(Debug)]
pub struct Doubt {
    /// When the apiserver last showed that nothing was missing.
    pub confirmed: Instant,
    pub reason: String,
}

/// What the objects of a scope add up to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sums {
    pub count: usize,
    /// Of their content, as an edge has it.
    pub digest: Digest,
    /// As in a [`Target`].
    pub identities: Digest,
}

/// The cache at one moment. A copy costs next to nothing, so scans run on one and never under the cache's lock.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub version: Version,
    pub doubt: Option<Arc<Doubt>>,
    namespaced: bool,
    objects: OrdMap<Arc<str>, Arc<Object>>,
    /// Shared by all views with the same objects, so that a fleet with one scope has it scanned once.
    sums: Arc<Mutex<HashMap<Scope, Sums>>>,
}

impl Snapshot {
    /// Gives the scope's objects in the order of their keys, and only those after `after` if there is one.
    pub fn select<'a>(&'a self, scope: &'a Scope, after: Option<String>) -> impl Iterator<Item = &'a Arc<Object>> {
        let (start, end) = scope.key_range(self.namespaced);
        let start = after.map_or(start, Bound::Excluded);
        let range = self.objects.range::<_, Arc<str>>((start.map(Arc::from), end.map(Arc::from)));
        range.map(|(_, object)| object).filter(|object| scope.matches(&object.header))
    }

    /// Whether [`Snapshot::select`] finds the scope's objects without a scan.
    pub fn has_key_for(&self, scope: &Scope) -> bool {
        scope.key(self.namespaced).is_some()
    }

    /// Whether it is sure to be newer than the target, whatever it holds.
    pub fn is_past(&self, target: &Target) -> bool {
        self.doubt.is_none() && self.version > target.version
    }

    /// Whether the target's scope has the same names, UIDs and versions here as in the target.
    pub fn holds_the_same(&self, target: &Target) -> bool {
        self.sums(&target.scope).identities == target.identities
    }

    /// Gives the count and the digests of the scope's objects. It scans them unless their sums were kept.
    pub fn sums(&self, scope: &Scope) -> Sums {
        if let Some(sums) = self.sums.lock().get(scope) {
            return *sums;
        }
        let mut sums = Sums::default();
        for object in self.select(scope, None) {
            sums.count += 1;
            sums.digest.add(object.key.as_bytes(), object.hash);
            sums.identities.add_identity(&object.key, &object.header.metadata.uid, object.version);
        }
        let mut kept = self.sums.lock();
        if sums.count >= KEPT_SUMS {
            if kept.len() >= KEPT_SUMS {
                kept.clear();
            }
            kept.insert(scope.clone(), sums);
        }
        sums
    }

    /// Takes the notifications' scope back to how it was before them.
    pub fn undo(&mut self, notifications: &[Notification]) {
        self.sums = Arc::default();
        for (key, before) in notifications.iter().rev().map(Notification::before) {
            match before {
                Some(object) => self.objects.insert(key.into(), object.clone()),
                None => self.objects.remove(key),
            };
        }
    }
}

/// An informer's objects, and the mailboxes of those who follow them.
pub struct Cache {
    pub(crate) kinds: Arc<Kinds>,
    pub(crate) kinds_digest: u64,
    /// Of its objects' records.
    pub(crate) bytes: usize,
    /// How many times a new list has replaced it.
    pub(crate) relists: u64,
    snapshot: Snapshot,
    pub(crate) mailboxes: Mailboxes,
}

impl Cache {
    /// Builds a cache from a list, with no subscribers yet.
    pub fn new(Listing { kinds, version, objects }: Listing) -> Self {
        let bytes = objects.iter().map(|object| object.record.len()).sum();
        let objects = objects.into_iter().map(|object| (Arc::<str>::from(&*object.key), Arc::new(object))).collect();
        Self {
            snapshot: Snapshot { version, doubt: None, namespaced: kinds.namespaced, objects, sums: Arc::default() },
            kinds_digest: kinds.digest(),
            bytes,
            relists: 0,
            kinds: Arc::new(kinds),
            mailboxes: Mailboxes::default(),
        }
    }

    /// Gives the cluster's version that the cache has reached.
    pub fn version(&self) -> Version {
        self.snapshot.version
    }

    /// Gives the number of its objects.
    pub(crate) fn count(&self) -> usize {
        self.snapshot.objects.len()
    }

    /// Gives a cheap copy of the cache as it is now.
    pub(crate) fn snapshot(&self) -> Snapshot {
        self.snapshot.clone()
    }

    /// Gives the reason why the cache may be old, if there is one.
    pub(crate) fn doubt(&self) -> Option<Arc<Doubt>> {
        self.snapshot.doubt.clone()
    }

    /// Marks the cache as possibly old until the next list, and wakes all subscribers.
    pub fn put_in_doubt(&mut self, doubt: Doubt) {
        self.snapshot.doubt = Some(doubt.into());
        self.mailboxes.wake_all();
    }

    /// Starts afresh after a gap in the events. Every subscriber must then resync.
    pub fn replace(&mut self, listing: Listing) {
        let mut mailboxes = std::mem::take(&mut self.mailboxes);
        mailboxes.break_all();
        *self = Self { mailboxes, relists: self.relists + 1, ..Self::new(listing) };
    }

    /// Takes in an event that has its version to itself.
    pub fn apply(&mut self, event: Event) {
        self.apply_all(vec![event]);
    }

    /// Takes in all events of one version, so that nobody sees a part of them.
    pub fn apply_all(&mut self, events: Vec<Event>) {
        let Some(version) = events.first().map(Event::version).filter(|&it| it >= self.version()) else { return };
        let is_late = std::mem::replace(&mut self.snapshot.version, version) == version;
        let updates: Vec<_> = events.into_iter().filter_map(|event| self.update(event)).collect();
        // An edge's log can tell of a version once, and can resume in the middle of it only among deletions.
        let fits_a_log = !is_late && (updates.len() == 1 || updates.iter().all(Update::is_deletion));
        for update in updates {
            self.bytes = self.bytes.saturating_add_signed(update.growth());
            if fits_a_log { self.mailboxes.deliver(update) } else { self.mailboxes.break_concerned(update) }
        }
        self.mailboxes.wake_waiting();
    }

    /// `None` if the event changes nothing.
    fn update(&mut self, event: Event) -> Option<Update> {
        let Snapshot { version, objects, sums, .. } = &mut self.snapshot;
        if !matches!(event, Event::Bookmark(_)) {
            *sums = Arc::default();
        }
        match event {
            Event::Put(object) => {
                let new = Arc::new(object);
                let old = objects.insert((&*new.key).into(), new.clone());
                old.as_ref().is_none_or(|old| old.hash != new.hash).then(|| Update::new(*version, old, Some(new)))
            }
            Event::Delete { key, .. } => Some(Update::new(*version, Some(objects.remove(&*key)?), None)),
            Event::Bookmark(_) => None,
        }
    }
}
