//! Reads one scope out of a subscription: as it was at one version, and its events from there on.

use std::ops::{Bound, ControlFlow};
use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::json;
use holdfast_proto::api::object::{Header, Record};
use holdfast_proto::api::scope::Scope;

use crate::catalog::Subscription;
use crate::store::rows::{Event, Revision, Seq};
use crate::store::{Error, KeyRange, Reader, Result, Snapshot};
use holdfast_proto::view_version::is_view_version;

/// How many bytes one step reads, so that a large list neither fills memory nor keeps others waiting.
const STEP: usize = 96 << 10;

/// A reader's place in a subscription: one scope, at one version.
pub struct Cursor {
    pub subscription: Arc<Subscription>,
    pub scope: Arc<Scope>,
    pub version: Version,
    seq: Seq,
    reader: Reader,
}

/// How far a list has come.
pub struct Scan {
    pub range: KeyRange,
    /// How many more objects it may return.
    pub room: u64,
    /// How many objects the rest of the range holds, if an earlier page has counted them.
    pub left: Option<u64>,
    pub done: bool,
}

/// An event, as a watcher is to be told of it.
pub enum Notice<'a> {
    Added(Record<'a>),
    Modified(Record<'a>),
    Deleted(Record<'a>),
    /// A version to resume from, which the last object does not give.
    Bookmark(Version),
}

impl Cursor {
    /// Makes a cursor at the subscription's newest version.
    pub fn at_head(subscription: Arc<Subscription>, scope: Arc<Scope>, reader: Reader) -> Self {
        Self { version: subscription.head.version, seq: subscription.head.seq, subscription, scope, reader }
    }

    /// Moves to `version`, unless that is before the log or inside a catch-up.
    pub fn rewind(&mut self, version: Version) -> Result<()> {
        let head = &self.subscription.head;
        if version < head.tail_version {
            return Err(Error::Expired);
        }
        self.seq = self.reader.at(self.subscription.id, head.tail, |snapshot| {
            for seq in (head.tail + 1..=head.seq).rev() {
                let event = snapshot.event(seq)?;
                if event.version <= version {
                    return Ok(seq);
                }
                check_gap(&event, version)?;
            }
            Ok(head.tail)
        })?;
        self.version = version;
        Ok(())
    }

    /// Whether objects must be looked into, or their keys decide.
    fn filters(&self) -> bool {
        self.scope.has_selectors()
            && (self.scope.labels != self.subscription.scope.labels
                || self.scope.fields != self.subscription.scope.fields)
    }

    fn selects(&self, record: Record<'_>) -> Result<bool> {
        Ok(!self.filters() || self.scope.matches(&Header::parse(&self.scope.resource, record.json)?))
    }

    fn range(&self) -> KeyRange {
        KeyRange::new(self.scope.key_range(self.subscription.kinds.namespaced))
    }

    /// Gives the record under the scope's name, if the subscription holds one.
    pub fn find(&self) -> Result<Option<Vec<u8>>> {
        let mut found = None;
        if self.scope.key(self.subscription.kinds.namespaced).is_some() {
            let keep = |_: &[u8], record: &[u8]| match found.replace(record.to_vec()) {
                None => Ok(ControlFlow::Continue(())),
                Some(_) => Err(Error::Damaged("an object has two versions at once")),
            };
            let _ = self.reader.at(self.subscription.id, self.seq, |snapshot| snapshot.objects(&self.range(), keep))?;
        }
        Ok(found)
    }

    /// Gives the record that `single` names, if that is in the scope at the cursor's version.
    pub fn find_within(&self, single: Scope) -> Result<Option<Vec<u8>>> {
        if !self.scope.may_hold(&single) {
            return Ok(None);
        }
        let (subscription, reader) = (self.subscription.clone(), self.reader.clone());
        let Some(record) = (Self { subscription, scope: single.into(), reader, ..*self }).find()? else {
            return Ok(None);
        };
        Ok(self.selects(Record::split(&record)?)?.then_some(record))
    }

    /// Gives what [`Cursor::find`] does, but makes sure that a missing row is not mistaken for an absent object.
    pub fn get(&self) -> Result<Option<Vec<u8>>> {
        let found = self.find()?;
        if found.is_none() && !self.subscription.audited.is_set() {
            self.audit()?;
        }
        Ok(found)
    }

    /// Checks that no row is missing. Each row's own checksum is checked when it is read.
    fn audit(&self) -> Result<()> {
        let Subscription { id, head, audited, .. } = &*self.subscription;
        let all = KeyRange::new((Bound::Unbounded, Bound::Unbounded));
        if self.reader.at(*id, head.seq, |snapshot| snapshot.tally(&all))?.1.0 != head.digest {
            audited.take();
            return Err(Error::Damaged("the objects do not add up to their digest"));
        }
        audited.set();
        Ok(())
    }

    /// Begins a list, or with `start` a further page of one.
    pub fn scan(&self, start: Option<Vec<u8>>, limit: Option<u64>) -> Result<Scan> {
        if !self.subscription.audited.is_set() || (start.is_none() && self.scope.name().is_none()) {
            self.audit()?;
        }
        let Subscription { scope, head, .. } = &*self.subscription;
        let is_all = start.is_none() && self.scope == *scope && self.seq == head.seq;
        let mut range = self.range();
        range.start = range.start.max(start.unwrap_or_default());
        Ok(Scan { range, room: limit.unwrap_or(u64::MAX), left: is_all.then_some(head.count), done: false })
    }

    /// Gives the next few objects to `emit`.
    pub fn list(&self, scan: &mut Scan, mut emit: impl FnMut(Record<'_>) -> Result<()>) -> Result<()> {
        let (mut read, range) = (0, scan.range.clone());
        let visit = |key: &[u8], bytes: &[u8]| {
            let record = Record::split(bytes)?;
            if self.selects(record)? {
                emit(record)?;
                scan.room -= 1;
            }
            read += bytes.len();
            scan.left = scan.left.map(|left| left.saturating_sub(1));
            if read < STEP && scan.room > 0 {
                return Ok(ControlFlow::Continue(()));
            }
            scan.range.start = KeyRange::after(key);
            Ok(ControlFlow::Break(()))
        };
        let flow = self.reader.at(self.subscription.id, self.seq, |snapshot| snapshot.objects(&range, visit))?;
        scan.done = flow.is_continue() || scan.room == 0;
        Ok(())
    }

    /// Whether any object follows a scan that is done, selected or not.
    pub fn has_more(&self, scan: &Scan) -> Result<bool> {
        let first = |snapshot: &Snapshot<'_>| snapshot.objects(&scan.range, |_, _| Ok(ControlFlow::Break(())));
        Ok(scan.room == 0 && self.reader.at(self.subscription.id, self.seq, first)?.is_break())
    }

    /// Counts the objects that follow a scan that is done, selected or not.
    pub fn remaining(&self, scan: &Scan) -> Result<u64> {
        let count = || Ok(self.reader.at(self.subscription.id, self.seq, |snapshot| snapshot.tally(&scan.range))?.0);
        scan.left.map_or_else(count, Ok)
    }

    /// Whether [`Cursor::watch`] would read the store.
    pub fn is_behind(&self, subscription: &Subscription) -> bool {
        self.seq < subscription.head.seq
    }

    /// Gives the next few events to `emit`, up to `subscription` as it is now. True if there are more.
    pub fn watch(
        &mut self,
        subscription: &Arc<Subscription>,
        mut emit: impl FnMut(Notice<'_>) -> Result<()>,
    ) -> Result<bool> {
        let (head, range) = (&subscription.head, self.range());
        if self.seq < head.seq {
            self.seq = self.reader.at(subscription.id, self.seq, |snapshot| {
                let (mut seq, mut read) = (self.seq, 0);
                while seq < head.seq && read < STEP {
                    seq += 1;
                    let event = snapshot.event(seq)?;
                    read += 256;
                    if event.version <= self.version {
                        continue;
                    }
                    check_gap(&event, self.version)?;
                    if event.old.is_none() && event.new.is_none() {
                        emit(Notice::Bookmark(event.version))?;
                    } else if (&range.start..&range.end).contains(&&event.key) {
                        let load = |it: Option<Revision>| {
                            it.map(|revision| snapshot.record(&event.key, &revision)).transpose()
                        };
                        // The old object matters only if it may have left the scope.
                        let (old, new) =
                            (load(event.old.filter(|_| self.filters() || event.new.is_none()))?, load(event.new)?);
                        read += old.iter().chain(&new).map(Vec::len).sum::<usize>();
                        let is_told = self.notify(&event, old.as_deref(), new.as_deref(), &mut emit)?;
                        // The cluster's objects keep their versions in the view, and no watch resumes from those.
                        if is_told && subscription.is_view() {
                            emit(Notice::Bookmark(event.version))?;
                        }
                    }
                }
                Ok(seq)
            })?;
        }
        if self.seq >= head.seq {
            self.version = self.version.max(head.version);
        }
        Ok(self.seq < head.seq)
    }

    /// False if the event does not concern the scope.
    fn notify(
        &self,
        event: &Event,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
        emit: &mut impl FnMut(Notice<'_>) -> Result<()>,
    ) -> Result<bool> {
        let (old, new) = (old.map(Record::split).transpose()?, new.map(Record::split).transpose()?);
        let was_in = old.map_or(Ok(event.old.is_some()), |old| self.selects(old))?;
        let is_in = new.map_or(Ok(false), |new| self.selects(new))?;
        match (old, new) {
            (_, Some(new)) if is_in => emit(if was_in { Notice::Modified(new) } else { Notice::Added(new) })?,
            // As at the apiserver: the last state that was in the scope, at the version at which it left.
            (Some(old), new) if was_in => {
                emit(Notice::Deleted(Record::split(&old.at_version(left_at(event, old, new))?)?))?
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// The version at which `old` has left a scope. What the view has made never gets one of the cluster's.
fn left_at(event: &Event, old: Record<'_>, new: Option<Record<'_>>) -> Version {
    let version_of = |record: Record<'_>| json::scalar(record.json, "metadata.resourceVersion")?.parse().ok();
    if version_of(old).is_some_and(is_view_version) {
        return event.version;
    }
    new.and_then(version_of).or(event.deleted_at).or(event.gap_from).unwrap_or(event.version)
}

/// Nothing is known of the versions inside a catch-up.
fn check_gap(event: &Event, version: Version) -> Result<()> {
    if event.gap_from.is_some_and(|from| from < version) { Err(Error::Expired) } else { Ok(()) }
}
