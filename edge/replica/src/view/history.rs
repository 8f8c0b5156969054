//! The view's events. Each has a view version, from which a watch can resume.

use bytes::Bytes;
use holdfast_proto::Version;
use holdfast_proto::api::json;
use holdfast_proto::api::object::{self, Object, Record};
use holdfast_proto::wire::Kinds;

use crate::catalog::Subscription;
use crate::store::rows::{Event, Revision, VIEW};
use crate::store::{Error, Packer, Result, Store};
use crate::sync::Log;
use holdfast_proto::view_version;

/// What the view is to have under one key.
pub struct Update {
    pub key: Vec<u8>,
    pub wanted: Wanted,
}

/// What the view is to show of an object.
pub enum Wanted {
    /// The cluster's object, which keeps the cluster's version.
    Clusters(Revision),
    /// A record that the view has made. It gets the version of its event.
    Own(Bytes),
    Nothing,
}

/// The writer of the view's log, which gives each event its version.
pub struct History<'a> {
    log: Log<'a>,
    source: &'a Subscription,
    /// Whether an event has left a gap since the store was opened. The first one does.
    has_left_gap: &'a mut bool,
}

impl<'a> History<'a> {
    /// Takes up the view's log, and ends its watches if the source's kinds have changed. `kinds` are those that
    /// watchers have been told of.
    pub fn new(mut log: Log<'a>, source: &'a Subscription, kinds: &Kinds, has_left_gap: &'a mut bool) -> Result<Self> {
        if !std::ptr::eq(kinds, &*source.kinds) && kinds.digest() != source.kinds.digest() {
            log.end_watches()?;
        }
        let mut history = Self { log, source, has_left_gap };
        if !view_version::is_view_version(history.log.head.version) {
            history.renumber()?;
        }
        Ok(history)
    }

    /// Gives the store that it writes to.
    pub fn store(&self) -> &'a Store {
        self.log.store
    }

    /// Gives the cluster's version that the view has come to.
    pub fn reached(&self) -> Version {
        self.log.head.floor
    }

    /// Notes that the view has come at least to the cluster's `version`.
    pub fn reach(&mut self, version: Version) {
        self.log.head.floor = self.log.head.floor.max(version);
    }

    /// Logs the updates that change something. The cluster's objects that go are told as deleted at `deleted_at`.
    pub fn tell(&mut self, updates: Vec<Update>, deleted_at: Version) -> Result<()> {
        self.log.trim(self.log.limits.step.max(updates.len() as u64))?;
        for Update { key, wanted } in updates {
            let old = self.store().current(VIEW, &key)?;
            match wanted {
                Wanted::Clusters(new) if old == Some(new) => {}
                Wanted::Clusters(new) => {
                    let old = self.delete_namesake(&key, old, new.uid, deleted_at)?;
                    let event = self.next_event(key, old);
                    self.log.append(Event { new: Some(new), ..event })?;
                }
                Wanted::Own(record) => {
                    let record = Record::split(&record)?;
                    if !self.is_shown(&key, old, record)? {
                        let old = self.delete_namesake(&key, old, uid_of(record), deleted_at)?;
                        self.put_own(key, old, record)?;
                    }
                }
                Wanted::Nothing if old.is_none() => {}
                Wanted::Nothing => self.delete(key, old, deleted_at)?,
            }
        }
        Ok(())
    }

    /// Converts a view that an earlier release has stored, whose versions are among the cluster's.
    fn renumber(&mut self) -> Result<()> {
        self.reach(self.log.head.version);
        self.log.head.version = view_version::first();
        for key in self.store().unshared_keys(self.source.id)? {
            let Some(old) = self.store().current(VIEW, &key)? else { continue };
            match self.store().record(&key, &old) {
                Ok(record) => self.put_own(key, Some(old), Record::split(&record)?)?,
                // It is never served.
                Err(Error::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        self.log.end_watches()
    }

    /// Whether `old` is an object of the view's own that differs from `record` in nothing but its version.
    fn is_shown(&self, key: &[u8], old: Option<Revision>, record: Record<'_>) -> Result<bool> {
        let Some(old) = old else { return Ok(false) };
        let shown = self.store().record(key, &old)?;
        let version = json::scalar(Record::split(&shown)?.json, "metadata.resourceVersion").unwrap_or_default();
        let version = object::parse_version(&version)?;
        Ok(view_version::is_view_version(version) && record.at_version(version)? == shown)
    }

    fn put_own(&mut self, key: Vec<u8>, old: Option<Revision>, record: Record<'_>) -> Result<()> {
        let event = self.next_event(key, old);
        let record = record.at_version(event.version)?;
        let object = Object::parse(&self.source.scope.resource, self.source.kinds.digest(), record)?;
        let new = self.store().add_record(&object, &mut Packer::default())?;
        self.log.append(Event { new: Some(new), ..event })
    }

    /// An object that was deleted and made again is told as that. Gives what is left under the key.
    fn delete_namesake(
        &mut self,
        key: &[u8],
        old: Option<Revision>,
        uid: u64,
        deleted_at: Version,
    ) -> Result<Option<Revision>> {
        if old.is_none_or(|old| old.uid == uid) {
            return Ok(old);
        }
        self.delete(key.into(), old, deleted_at).map(|()| None)
    }

    fn delete(&mut self, key: Vec<u8>, old: Option<Revision>, deleted_at: Version) -> Result<()> {
        let event = self.next_event(key, old);
        self.log.append(Event { deleted_at: Some(deleted_at), ..event })
    }

    /// Takes the view to its next version.
    fn next_event(&mut self, key: Vec<u8>, old: Option<Revision>) -> Event {
        let last = self.log.head.version;
        let gap_from = (!*self.has_left_gap).then_some(last);
        let version = gap_from.map_or(last + 1, view_version::after_gap);
        *self.has_left_gap = true;
        self.log.head.version = version;
        Event { version, gap_from, key, old, ..Event::default() }
    }
}

fn uid_of(record: Record<'_>) -> u64 {
    let uid = json::scalar(record.json, "metadata.uid").unwrap_or_default();
    holdfast_proto::sync::digest::hash(uid.as_bytes())
}
