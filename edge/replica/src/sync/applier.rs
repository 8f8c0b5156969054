//! The edge's half of a subscription: applies what the cloud sends to the store.

use std::collections::HashSet;
use std::sync::Arc;

use holdfast_proto::api::object::{Object, Record};
use holdfast_proto::sync::delta;
use holdfast_proto::sync::digest::{Buckets, Digest};
use holdfast_proto::wire::change::What;
use holdfast_proto::wire::{Body, Change, Changes, Commit, Inventory, MAX_FRAME_TO_EDGE, Objects, Offer, ReplicaState};
use holdfast_proto::{Malformed, Version};

use super::floors;
use super::log::{self, Log, LogLimits};
use crate::catalog::{FeedState, Subscription};
use crate::store::rows::{Event, State, VIEW};
use crate::store::{self, Packer, Sample, Store};

/// Why a frame could not be applied.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What is stored is still true, and a new sync can start from it.
    #[error("{0}")]
    OutOfStep(String),
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl From<Malformed> for Error {
    fn from(why: Malformed) -> Self {
        Self::OutOfStep(why.0)
    }
}

/// Applies the frames of a feed to one subscription.
pub struct Applier<'a> {
    pub store: &'a Store,
    pub subscription: &'a mut Subscription,
    pub limits: LogLimits,
}

impl Applier<'_> {
    /// Takes in a frame of the feed, and gives the reply if it calls for one.
    pub fn receive(&mut self, body: Body) -> Result<Option<Body>, Error> {
        let (state, reply) = match body {
            Body::Resync(_) => (FeedState::NotYet, Some(Body::ReplicaState(self.held()?))),
            Body::Offer(offer) => (FeedState::NotYet, Some(Body::Inventory(self.inventory(&offer)?))),
            Body::Objects(objects) => {
                self.stage(objects)?;
                (FeedState::NotYet, None)
            }
            Body::Commit(commit) => {
                self.subscription.trouble = None;
                self.commit(commit)?;
                (FeedState::Live, None)
            }
            Body::Changes(changes) => {
                self.apply(changes)?;
                (FeedState::Live, None)
            }
            _ => return Ok(None),
        };
        self.subscription.following = state;
        Ok(reply)
    }

    /// Gives what the subscription holds, for the cloud to start from. Staged objects count, so that a sync that was
    /// cut goes on where it was.
    pub fn held(&self) -> store::Result<ReplicaState> {
        let Subscription { id, head, kinds, .. } = &*self.subscription;
        let (mut digest, mut count) = (Digest(head.digest), head.count);
        if self.store.has_staged(*id)? {
            (digest, count) = Default::default();
            self.store.working_set(*id, |key, revision| {
                digest.add(key, revision.hash);
                count += 1;
            })?;
        }
        let (printer, warnings) = (Some(kinds.printer), kinds.warnings_hash());
        let (version, floor) = (head.version, head.floor);
        Ok(ReplicaState { version, digest: digest.0, count, kinds: kinds.digest(), floor, printer, warnings })
    }

    fn inventory(&self, offer: &Offer) -> store::Result<Inventory> {
        let id = self.subscription.id;
        let mut buckets = Buckets::new(offer.buckets.len());
        self.store.working_set(id, |key, revision| buckets.add(key, revision.hash))?;
        let is_other = |(index, sum)| offer.reprint || offer.buckets.get(index) != Some(sum);
        let sums = buckets.sums();
        let differs: Vec<bool> = sums.iter().enumerate().map(is_other).collect();
        let mut hashes = Vec::new();
        self.store
            .working_set(id, |key, revision| hashes.extend(differs[buckets.index(key)].then_some(revision.hash)))?;
        let mut reprinted = Vec::new();
        if offer.reprint {
            self.store.staged(id, |_, _, revision| {
                reprinted.push(revision.hash);
                Ok(())
            })?;
        }
        let buckets = (0..differs.len() as u32).filter(|&index| differs[index as usize]).collect();
        Ok(Inventory { buckets, hashes, reprinted })
    }

    fn stage(&self, Objects { kinds, printer, records }: Objects) -> Result<(), Error> {
        self.check_staged_printer(printer)?;
        let Subscription { id, scope, .. } = &*self.subscription;
        let parse = |record| Object::parse(&scope.resource, kinds, record);
        let objects: Vec<_> = records.into_iter().map(parse).collect::<Result<_, _>>()?;
        if !self.store.has_staged(*id)? {
            self.store.set_staged_printer(*id, printer)?;
        }
        let sample = self.sample_for(&objects)?;
        let mut packer = Packer::new(sample.as_ref());
        Ok(objects.iter().try_for_each(|object| self.store.stage(*id, object, &mut packer))?)
    }

    /// The cloud goes by hashes, which leave out the rows. So it cannot see that an interrupted sync has staged old
    /// ones.
    fn check_staged_printer(&self, printer: u64) -> Result<(), Error> {
        let staged = self.store.staged_printer(self.subscription.id)?;
        if staged == 0 || printer == 0 || staged == printer {
            return Ok(());
        }
        self.store.discard_staged(self.subscription.id)?;
        Err(Error::OutOfStep("the printer columns have changed during a sync".into()))
    }

    /// A Secret is never copied, not even for the moment that a sample outlasts its record.
    fn sample_for(&self, objects: &[Object]) -> store::Result<Option<Sample>> {
        let Subscription { id, scope, .. } = &*self.subscription;
        if scope.resource.is_core("secrets") { Ok(None) } else { self.store.sample_for(*id, objects) }
    }

    /// Makes a first sync or a catch-up visible, all at once.
    fn commit(&mut self, commit: Commit) -> Result<(), Error> {
        let Subscription { id, head, .. } = *self.subscription;
        if commit.version < head.version {
            return Err(Error::OutOfStep("the cloud would roll the subscription back".into()));
        }
        self.check_staged_printer(commit.kinds.as_ref().unwrap_or(&self.subscription.kinds).printer)?;
        if head.state() != State::Complete {
            self.drop_objects(&commit)?;
            self.adopt(commit.version)?;
        } else if !commit.dropped.is_empty() || self.store.has_staged(id)? {
            let gone = self.drop_objects(&commit)?;
            let reprint = commit.kinds.as_ref().is_some_and(|kinds| kinds.outdates(self.subscription.kinds.printer));
            self.catch_up(gone, commit.version, reprint)?;
        } else if commit.version > head.version {
            // It is the same as before, but nothing is known of the versions in between.
            self.log().append(Event { version: commit.version, gap_from: Some(head.version), ..Event::default() })?;
            self.log().trim_one_step()?;
        }
        if self.subscription.head.digest != commit.digest {
            return Err(store::Error::Damaged("the objects do not add up to the cloud's digest").into());
        }
        self.subscription.head.version = commit.version;
        self.subscription.head.set_state(State::Complete);
        if let Some(kinds) = commit.kinds {
            let before = std::mem::replace(&mut self.subscription.kinds, Arc::new(kinds));
            if before.digest() != self.subscription.kinds.digest() {
                self.log().end_watches()?;
            }
        }
        Ok(())
    }

    /// Takes the dropped objects off the stage, and gives their keys.
    fn drop_objects(&self, commit: &Commit) -> store::Result<Vec<Vec<u8>>> {
        let id = self.subscription.id;
        let dropped: HashSet<_> = commit.dropped.iter().collect();
        let mut gone = Vec::new();
        if !dropped.is_empty() {
            self.store
                .working_set(id, |key, revision| gone.extend(dropped.contains(&revision.hash).then(|| key.to_vec())))?;
        }
        gone.iter().try_for_each(|key| self.store.unstage(id, key))?;
        Ok(gone)
    }

    /// A first sync has no watchers, so it needs no events.
    fn adopt(&mut self, version: Version) -> store::Result<()> {
        let Subscription { id, head, .. } = self.subscription;
        self.store.working_set(*id, |key, revision| log::count_in(head, key, &revision))?;
        head.tail_version = version;
        self.store.adopt_staged(*id, head.seq)?;
        self.store.release_staged(*id)
    }

    /// Logs the deletions, then the rest in version order, then the end. In a reprint, rows may differ where hashes do
    /// not.
    fn catch_up(&mut self, mut gone: Vec<Vec<u8>>, version: Version, reprint: bool) -> store::Result<()> {
        let (store, id, from) = (self.store, self.subscription.id, self.subscription.head.version);
        let event =
            |key: &[u8], old, new| Event { version, gap_from: Some(from), key: key.into(), old, new, deleted_at: None };
        self.log().trim(u64::MAX)?;
        store.staged(id, |key, _, new| {
            // Deleted, and made again under the same name.
            gone.extend(store.current(id, key)?.filter(|old| old.uid != new.uid).map(|_| key.to_vec()));
            Ok(())
        })?;
        for key in &gone {
            if let Some(old) = store.current(id, key)? {
                self.log().append(event(key, Some(old), None))?;
            }
        }
        // A change that is not newer than what watchers have seen cannot be told to them as an event.
        let mut rewrites_history = version == from && !gone.is_empty();
        // Nor can two with the same version: a watch could resume between them.
        let mut told = from;
        store.staged(id, |key, object_version, new| match store.current(id, key)? {
            Some(old)
                if old.hash == new.hash && (!reprint || store.record(key, &old)? == store.record(key, &new)?) =>
            {
                store.delete_record(&new)
            }
            old => {
                rewrites_history |= object_version <= std::mem::replace(&mut told, object_version);
                self.log().append(event(key, old, Some(new)))
            }
        })?;
        store.release_staged(id)?;
        self.log().append(event(&[], None, None))?;
        (self.subscription.head.version, self.subscription.head.caught_up_at) = (version, version);
        if rewrites_history { self.log().end_watches() } else { Ok(()) }
    }

    fn apply(&mut self, Changes { version, changes }: Changes) -> Result<(), Error> {
        if !self.subscription.is_complete() {
            return Err(Error::OutOfStep("changes came before the first sync".into()));
        }
        let kinds = self.subscription.kinds.digest();
        let share_a_version = |a: &Change, b: &Change| matches!(a.what, Some(What::DeletedAt(_))) && a.what == b.what;
        for changes in changes.chunk_by(share_a_version) {
            self.apply_version(changes, kinds)?;
            self.log().trim_one_step()?;
        }
        self.subscription.head.version = self.subscription.head.version.max(version);
        Ok(())
    }

    /// Applies the changes of one version: all of them, or none.
    fn apply_version(&mut self, changes: &[Change], kinds: u64) -> Result<(), Error> {
        let events: Vec<_> =
            changes.iter().map(|change| self.event(change.clone(), kinds)).collect::<Result<_, _>>()?;
        let mut events = events.into_iter().peekable();
        while let Some(mut event) = events.next() {
            // Watchers get all but the last at the version before, so that one that leaves among them gets the rest.
            event.gap_from = events.peek().map(|_| event.version - 1);
            self.subscription.head.version = event.version;
            self.log().append(event)?;
        }
        Ok(())
    }

    /// Stores the change's record, if the change follows from what is stored.
    fn event(&self, Change { key, base, what, version: given }: Change, kinds: u64) -> Result<Event, Error> {
        let out_of_step = || Error::OutOfStep("a change does not fit what is stored".into());
        let id = self.subscription.id;
        let old = match key.as_str() {
            "" => None,
            key => {
                Some(self.store.current(id, key.as_bytes())?.filter(|old| old.hash == base).ok_or_else(out_of_step)?)
            }
        };
        let unpack = |base: &[u8], packed: &[u8]| {
            let record = delta::decode(base, packed, MAX_FRAME_TO_EDGE)?;
            Object::parse(&self.subscription.scope.resource, kinds, record).map(|object| (object.version, Some(object)))
        };
        let (version, new) = match what.ok_or_else(out_of_step)? {
            What::DeletedAt(version) => (version, None),
            What::Delta(packed) => {
                let base = old.map(|old| self.store.record(key.as_bytes(), &old)).transpose()?;
                let base = base.as_deref().map(Record::split).transpose()?.map_or(&[][..], |record| record.json);
                unpack(base, &packed)?
            }
            What::Echo(echo) => unpack(&echo.body, &echo.delta)?,
        };
        let version = if given == 0 { version } else { given };
        let key = new.as_ref().map_or(&key, |object| &object.key).as_bytes();
        if version <= self.subscription.head.version || self.store.current(id, key)? != old {
            return Err(out_of_step());
        }
        let sample = self.sample_for(new.as_slice())?;
        let new = new.as_ref().map(|it| self.store.add_record(it, &mut Packer::new(sample.as_ref()))).transpose()?;
        Ok(Event { version, key: key.into(), old, new, ..Event::default() })
    }

    /// Closes the subscription, for a resource that is gone. Open watches get DELETED for what remained, and nothing
    /// else is served.
    pub fn close(&mut self) -> store::Result<()> {
        let (id, from) = (self.subscription.id, self.subscription.head.version);
        let mut keys = Vec::new();
        self.store.working_set(id, |key, _| keys.push(key.to_vec()))?;
        for key in keys {
            if let Some(old) = self.store.current(id, &key)? {
                let deletion =
                    Event { version: from + 1, gap_from: Some(from), key, old: Some(old), ..Event::default() };
                self.log().append(deletion)?;
            }
        }
        self.subscription.head.set_state(State::Closed);
        Ok(())
    }

    /// Forgets all but how far it had come.
    pub fn clear(&mut self) -> store::Result<()> {
        self.subscription.head = floors::cleared_head(self.subscription);
        self.store.clear(self.subscription.id)
    }

    fn log(&mut self) -> Log<'_> {
        let Subscription { id, head, .. } = self.subscription;
        Log { store: self.store, id: *id, twin: VIEW, head, limits: self.limits }
    }
}
