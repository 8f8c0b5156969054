//! An update of the cache, and what it means for one scope.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use holdfast_proto::Version;
use holdfast_proto::api::object::Object;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::delta;
use holdfast_proto::wire::Change;
use holdfast_proto::wire::change::What;

use super::echo::LastWrite;

/// What a notification takes beside its objects.
const ENVELOPE: usize = 128;

/// One event, shared by all who get it.
pub struct Update {
    version: Version,
    old: Option<Arc<Object>>,
    new: Option<Arc<Object>>,
    whole: OnceLock<Bytes>,
    delta: OnceLock<Bytes>,
}

impl Update {
    /// Describes how one object has changed at `version`. A creation has no `old`, and a deletion no `new`.
    pub fn new(version: Version, old: Option<Arc<Object>>, new: Option<Arc<Object>>) -> Self {
        Self { version, old, new, whole: OnceLock::new(), delta: OnceLock::new() }
    }

    /// Gives by how many bytes the update makes the cache grow, which may be negative.
    pub fn growth(&self) -> isize {
        let size = |object: &Option<Arc<Object>>| object.as_ref().map_or(0, |it| it.record.len() as isize);
        size(&self.new) - size(&self.old)
    }

    /// Whether the object is gone from the cache.
    pub fn is_deletion(&self) -> bool {
        self.new.is_none()
    }

    /// Gives the object's key.
    pub fn key(&self) -> &str {
        self.objects().next().map_or("", |object| &object.key)
    }

    /// Gives the old object and then the new one, as far as they exist.
    pub fn objects(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.old.iter().chain(&self.new)
    }
}

/// Whether the updates of one version can reach an edge one by one. Its log can tell of a version once, and can resume
/// in the middle of it only among deletions.
pub fn fit_a_log(updates: &[Arc<Update>]) -> bool {
    updates.len() == 1 || updates.iter().all(|update| update.is_deletion())
}

/// An update as one scope sees it.
#[derive(Clone)]
pub struct Notification {
    update: Arc<Update>,
    was_in: bool,
    is_in: bool,
}

impl Notification {
    /// Gives the update as the scope sees it. `None` unless it concerns the scope.
    pub fn new(update: &Arc<Update>, scope: &Scope) -> Option<Self> {
        let is_in = |object: &Option<Arc<Object>>| object.as_ref().is_some_and(|it| scope.matches(&it.header));
        let (was_in, is_in) = (is_in(&update.old), is_in(&update.new));
        (was_in || is_in).then(|| Self { was_in, is_in, update: update.clone() })
    }

    /// Gives the cluster's version at the update.
    pub fn version(&self) -> Version {
        self.update.version
    }

    /// Gives how many bytes it counts for in a mailbox.
    pub fn size(&self) -> usize {
        ENVELOPE + self.update.objects().map(|object| object.record.len()).sum::<usize>()
    }

    /// Gives its key, and what the scope had under that.
    pub fn before(&self) -> (&str, Option<&Arc<Object>>) {
        (self.update.key(), self.update.old.as_ref().filter(|_| self.was_in))
    }

    /// Encodes it as [`Notification::encode`] does, or against the edge's last write if that is much smaller.
    pub fn encode_beside(&self, write: &LastWrite) -> Change {
        let change = self.encode();
        let echo = match (&change.what, &self.update.new) {
            (Some(What::Delta(usual)), Some(new)) => write.echo(new, usual.len()),
            _ => None,
        };
        Change { what: echo.map(What::Echo).or(change.what), ..change }
    }

    /// Encodes it for the link. Each delta is made once, for all who get the update.
    pub fn encode(&self) -> Change {
        let Update { version, old, new, whole, delta } = &*self.update;
        let base = old.as_ref().filter(|_| self.was_in);
        let what = match (base, new.as_ref().filter(|_| self.is_in)) {
            (_, None) => What::DeletedAt(*version),
            (None, Some(new)) => What::Delta(whole.get_or_init(|| delta::encode(&[], &new.record)).clone()),
            (Some(old), Some(new)) => What::Delta(delta.get_or_init(|| delta::encode(old.json(), &new.record)).clone()),
        };
        let (key, base) = base.map(|old| (old.key.clone(), old.hash)).unwrap_or_default();
        let has_other_version = self.is_in && new.as_ref().is_some_and(|new| new.version != *version);
        Change { key, base, what: Some(what), version: if has_other_version { *version } else { 0 } }
    }
}
