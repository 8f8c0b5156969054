//! What an informer holds: the objects of one resource at one version.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::digest::Digest;
use holdfast_proto::object::Object;
use holdfast_proto::scope::Scope;
use holdfast_proto::wire::Kinds;

use super::mailbox::{Mailboxes, Update};

/// A consistent list.
pub struct Listing {
    pub kinds: Kinds,
    pub version: Version,
    pub objects: Vec<Object>,
}

pub enum Event {
    Put(Object),
    Delete { key: String, version: Version },
    Bookmark(Version),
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

pub struct Cache {
    pub(super) kinds: Arc<Kinds>,
    pub(super) kinds_digest: u64,
    version: Version,
    objects: BTreeMap<String, Arc<Object>>,
    pub(super) mailboxes: Mailboxes,
}

impl Cache {
    pub fn new(Listing { kinds, version, objects }: Listing) -> Self {
        Self {
            kinds_digest: kinds.digest(),
            kinds: Arc::new(kinds),
            version,
            objects: objects.into_iter().map(|object| (object.key.clone(), Arc::new(object))).collect(),
            mailboxes: Mailboxes::default(),
        }
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// Starts afresh after a gap in the events. Every subscriber must then resync.
    pub fn replace(&mut self, listing: Listing) {
        let mut mailboxes = std::mem::take(&mut self.mailboxes);
        mailboxes.break_all();
        *self = Self { mailboxes, ..Self::new(listing) };
    }

    pub fn apply(&mut self, event: Event) {
        let version = match &event {
            Event::Put(object) => object.version,
            Event::Delete { version, .. } | Event::Bookmark(version) => *version,
        };
        if version <= self.version {
            return;
        }
        self.version = version;
        let (old, new) = match event {
            Event::Put(object) => {
                let object = Arc::new(object);
                (self.objects.insert(object.key.clone(), object.clone()), Some(object))
            }
            Event::Delete { key, .. } => (self.objects.remove(&key), None),
            Event::Bookmark(_) => (None, None),
        };
        self.mailboxes.deliver(Update::new(version, old, new));
    }

    pub(super) fn select<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Arc<Object>> {
        let range = self.objects.range(scope.key_range(self.kinds.namespaced));
        range.map(|(_, object)| object).filter(|object| scope.matches(&object.header))
    }

    /// Whether the cache has passed the target's version, or holds the same objects.
    pub(super) fn has_reached(&self, target: &Target) -> bool {
        if self.version >= target.version {
            return true;
        }
        let mut identities = Digest::default();
        for object in self.select(&target.scope) {
            identities.add_identity(&object.key, &object.header.metadata.uid, object.version);
        }
        identities == target.identities
    }
}
