//! What an informer holds: the objects of one resource at one version.

use std::collections::{BTreeSet, HashMap};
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
use super::notification::{Notification, Update, fit_a_log};
use crate::sites::rules::Rules;
use crate::sites::splitter::{Splits, Splitter};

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
    /// These two are empty unless it has EndpointSlices that are split by site.
    rules: Arc<Rules>,
    splits: Splits,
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

    /// Gives it as a node is shown it. `None` stands for an edge that gets the cluster's objects.
    pub fn shown_to(&self, node: Option<&str>) -> Self {
        let Some(node) = node.filter(|_| !self.splits.is_empty()) else { return self.clone() };
        let site = self.rules.site_shown_to(node);
        let mut shown = Self { sums: Arc::default(), ..self.clone() };
        for (key, split) in &self.splits {
            match split.shown_to(Some(site)) {
                Some(object) => shown.objects.insert(key.clone(), object.clone()),
                None => shown.objects.remove(key),
            };
        }
        shown
    }

    /// Gives what a site is shown under one key. `None` stands for any site that the key's split does not name.
    fn get(&self, key: &str, site: Option<&str>) -> Option<&Arc<Object>> {
        self.splits.get(key).map_or_else(|| self.objects.get(key), |split| split.shown_to(site))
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
    /// `None` until a node asks for the slices of its site.
    splitter: Option<Box<Splitter>>,
    pub(crate) mailboxes: Mailboxes,
}

impl Cache {
    /// Builds a cache from a list, with no subscribers yet.
    pub fn new(Listing { kinds, version, objects }: Listing) -> Self {
        let bytes = objects.iter().map(|object| object.record.len()).sum();
        let objects = objects.into_iter().map(|object| (Arc::<str>::from(&*object.key), Arc::new(object))).collect();
        let (sums, rules, splits) = Default::default();
        Self {
            snapshot: Snapshot { version, doubt: None, namespaced: kinds.namespaced, objects, sums, rules, splits },
            splitter: None,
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
        let rules = self.splitter.as_ref().map(|_| self.snapshot.rules.clone());
        *self = Self { mailboxes, relists: self.relists + 1, ..Self::new(listing) };
        if let Some(rules) = rules {
            self.split_by(rules);
        }
    }

    /// Whether [`Cache::split_by`] has been called.
    pub(crate) fn is_split(&self) -> bool {
        self.splitter.is_some()
    }

    /// Splits its EndpointSlices by these rules from now on. The nodes that are shown something else must resync.
    pub fn split_by(&mut self, rules: Arc<Rules>) {
        let before = self.snapshot();
        self.snapshot.rules = rules.clone();
        let Some(splitter) = &mut self.splitter else {
            let mut splitter = Splitter::new(rules, self.kinds_digest, before.objects.values());
            self.snapshot.splits = splitter.take_changes().0;
            self.splitter = Some(splitter.into());
            return;
        };
        if before.rules != rules {
            self.mailboxes.break_nodes(|node| before.rules.site_shown_to(node) != rules.site_shown_to(node));
            splitter.set_rules(rules);
            self.tell_sites(&before, BTreeSet::new());
        }
    }

    /// Takes in an event that has its version to itself.
    pub fn apply(&mut self, event: Event) {
        self.apply_all(vec![event]);
    }

    /// Takes in all events of one version, so that nobody sees a part of them.
    pub fn apply_all(&mut self, events: Vec<Event>) {
        let Some(version) = events.first().map(Event::version).filter(|&it| it >= self.version()) else { return };
        let before = self.splitter.as_ref().map(|_| self.snapshot());
        let is_late = std::mem::replace(&mut self.snapshot.version, version) == version;
        let updates: Vec<_> = events.into_iter().filter_map(|event| self.update(event)).map(Arc::new).collect();
        let fits_a_log = !is_late && fit_a_log(&updates);
        for update in &updates {
            self.bytes = self.bytes.saturating_add_signed(update.growth());
            if fits_a_log { self.mailboxes.deliver(update) } else { self.mailboxes.break_concerned(update) }
        }
        if let Some(before) = before {
            self.tell_sites(&before, updates.iter().map(|update| update.key().into()).collect());
        }
        self.mailboxes.wake_waiting();
    }

    /// Takes the splitter's changes, and tells the nodes of each site what is new to it since `before`. `keys` are those
    /// of the objects that have changed.
    fn tell_sites(&mut self, before: &Snapshot, mut keys: BTreeSet<String>) {
        let Some((splits, touched)) = self.splitter.as_mut().map(|it| it.take_changes()) else { return };
        self.snapshot.splits = splits;
        keys.extend(touched);

        let now = &self.snapshot;
        let updates_for = |site: Option<&str>| {
            let update = |key: &String| {
                let (old, new) = (before.get(key, site), now.get(key, site));
                let has_changed = old.map(|it| it.hash) != new.map(|it| it.hash);
                has_changed.then(|| Arc::new(Update::new(now.version, old.cloned(), new.cloned())))
            };
            let updates: Vec<_> = keys.iter().filter_map(update).collect();
            let fits_a_log = now.version > before.version && fit_a_log(&updates);
            (!updates.is_empty()).then_some((updates, fits_a_log))
        };
        let splits = keys.iter().flat_map(|key| [before, now].map(|it| it.splits.get(key.as_str()))).flatten();
        let named: BTreeSet<&str> = splits.flat_map(|split| split.by_site.keys()).map(|site| &**site).collect();
        for site in &named {
            if let Some((updates, fits_a_log)) = updates_for(Some(site)) {
                now.rules.shown_by(site).for_each(|node| self.mailboxes.deliver_to(node, &updates, fits_a_log));
            }
        }
        if let Some((updates, fits_a_log)) = updates_for(None) {
            for node in self.mailboxes.nodes().iter().filter(|node| !named.contains(now.rules.site_shown_to(node))) {
                self.mailboxes.deliver_to(node, &updates, fits_a_log);
            }
        }
    }

    /// `None` if the event changes nothing.
    fn update(&mut self, event: Event) -> Option<Update> {
        let Snapshot { version, objects, sums, .. } = &mut self.snapshot;
        if !matches!(event, Event::Bookmark(_)) {
            *sums = Arc::default();
        }
        let (old, new) = match event {
            Event::Put(object) => {
                let new = Arc::new(object);
                let old = objects.insert((&*new.key).into(), new.clone());
                old.as_ref().is_none_or(|old| old.hash != new.hash).then_some((old, Some(new)))?
            }
            Event::Delete { key, .. } => (Some(objects.remove(&*key)?), None),
            Event::Bookmark(_) => return None,
        };
        if let Some(splitter) = &mut self.splitter {
            splitter.update(old.as_ref(), new.as_ref());
        }
        Some(Update::new(*version, old, new))
    }
}
