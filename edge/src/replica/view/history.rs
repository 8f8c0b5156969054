//! The view's events, and their versions. Each has a version of its own, so a watch can resume from any of them.

use bytes::Bytes;
use holdfast_proto::Version;
use holdfast_proto::api::json;
use holdfast_proto::api::object::{self, Object, Record};
use holdfast_proto::wire::Kinds;

use crate::replica::catalog::Subscription;
use crate::replica::sync::Log;
use crate::store::rows::{Event, Revision, VIEW};
use crate::store::{Result, Store};

pub struct Update {
    pub key: Vec<u8>,
    pub wanted: Wanted,
}

pub enum Wanted {
    /// The cluster's object, which has this version.
    Clusters(Revision, Version),
    /// `clusters` is the version of the cluster's object under the same key.
    Own {
        record: Bytes,
        clusters: Option<Version>,
    },
    Nothing,
}

pub struct History<'a> {
    log: Log<'a>,
    source: &'a Subscription,
}

impl<'a> History<'a> {
    /// `kinds` are those that watchers have been told of.
    pub fn new(mut log: Log<'a>, source: &'a Subscription, kinds: &Kinds) -> Result<Self> {
        if !std::ptr::eq(kinds, &*source.kinds) && kinds.digest() != source.kinds.digest() {
            log.end_watches()?;
        }
        Ok(Self { log, source })
    }

    pub fn store(&self) -> &'a Store {
        self.log.store
    }

    /// Logs those that change something. `cause` is the cluster's version that has led to them, or 0.
    pub fn tell(&mut self, updates: Vec<Update>, cause: Version) -> Result<()> {
        self.log.trim(self.log.limits.step.max(updates.len() as u64))?;
        let mut updates = updates.into_iter().peekable();
        while let Some(Update { key, wanted }) = updates.next() {
            let old = self.store().current(VIEW, &key)?;
            match wanted {
                Wanted::Clusters(new, _) if old == Some(new) => {}
                Wanted::Clusters(new, version) => self.put_clusters(key, old, new, version)?,
                Wanted::Own { record, clusters } => self.put_own(key, old, Record::split(&record)?, clusters)?,
                Wanted::Nothing if old.is_none() => {}
                Wanted::Nothing if updates.peek().is_some() => self.append(key, old, None, 0)?,
                Wanted::Nothing => self.append(key, old, None, cause)?,
            }
        }
        Ok(())
    }

    fn put_clusters(&mut self, key: Vec<u8>, old: Option<Revision>, new: Revision, version: Version) -> Result<()> {
        let old = self.delete_namesake(&key, old, new.uid)?;
        self.append(key, old, Some(new), version)
    }

    fn put_own(
        &mut self,
        key: Vec<u8>,
        old: Option<Revision>,
        record: Record<'_>,
        clusters: Option<Version>,
    ) -> Result<()> {
        // With the version of the cluster's object, it could be written back over that, or be taken for it.
        if let Some(old) = &old
            && let Some(version) = self.version_if_unchanged(&key, old, record)?
            && clusters != Some(version)
        {
            return Ok(());
        }
        let uid = json::scalar(record.json, "metadata.uid").unwrap_or_default();
        let old = self.delete_namesake(&key, old, holdfast_proto::sync::digest::hash(uid.as_bytes()))?;
        let next = self.log.head.version + 1;
        let version = next + u64::from(clusters == Some(next));
        let object =
            Object::parse(&self.source.scope.resource, self.source.kinds.digest(), record.at_version(version)?)?;
        let new = self.store().add_record(&object)?;
        self.append(key, old, Some(new), version)
    }

    fn version_if_unchanged(&self, key: &[u8], old: &Revision, record: Record<'_>) -> Result<Option<Version>> {
        let shown = self.store().record(key, old)?;
        let version = json::scalar(Record::split(&shown)?.json, "metadata.resourceVersion").unwrap_or_default();
        let version = object::parse_version(&version)?;
        Ok((record.at_version(version)? == shown).then_some(version))
    }

    /// An object that was deleted and made again is told as that. Gives what is left under the key.
    fn delete_namesake(&mut self, key: &[u8], old: Option<Revision>, uid: u64) -> Result<Option<Revision>> {
        if old.is_none_or(|old| old.uid == uid) {
            return Ok(old);
        }
        self.append(key.into(), old, None, 0).map(|()| None)
    }

    /// At `version`, or the last one plus one where that would not be greater.
    fn append(&mut self, key: Vec<u8>, old: Option<Revision>, new: Option<Revision>, version: Version) -> Result<()> {
        let version = version.max(self.log.head.version + 1);
        self.log.head.version = version;
        self.log.append(Event { version, gap_from: None, key, old, new })
    }

    /// Watchers get a bookmark, as they would from the source.
    pub fn end_catch_up(&mut self, version: Version) -> Result<()> {
        if version > self.log.head.version { self.append(Vec::new(), None, None, version) } else { Ok(()) }
    }

    /// The source has had no other event up to `version`.
    pub fn reach(&mut self, version: Version) {
        self.log.head.version = self.log.head.version.max(version);
    }
}
