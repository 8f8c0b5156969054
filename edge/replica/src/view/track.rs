//! How far the stored view has come, and the steps that take it further.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;

use super::derivation::Derivation;
use super::groups::{self, Changes, Groups};
use super::history::History;
use crate::catalog::Subscription;
use crate::store::rows::Seq;
use crate::store::{Error, KeyRange, Result, Store};

/// How far the stored view has come. The stored view is what `derivation` makes of the source as it was after the event
/// `seq`.
pub struct Track {
    seq: Seq,
    derivation: Option<Arc<dyn Derivation>>,
    groups: Groups,
}

impl Track {
    /// Starts from whatever is stored, which follows the cluster up to `reached`. It reads all of the source.
    pub fn pick_up(
        source: &Subscription,
        derivation: Option<Arc<dyn Derivation>>,
        reached: Version,
        history: &mut History<'_>,
    ) -> Result<Self> {
        let (mut track, store) =
            (Self { seq: source.head.seq, derivation, groups: Groups::default() }, history.store());
        let mut changes = track.members(source, None, store)?;
        for key in store.unshared_keys(source.id)? {
            let current = store.current(source.id, &key)?;
            changes.insert(key, current);
        }
        track.take_in(changes, reached, history)?;
        Ok(track)
    }

    /// Whether the source's log still has all events that are yet to be taken in.
    pub fn is_in_log_of(&self, source: &Subscription) -> bool {
        self.seq >= source.head.tail
    }

    /// Takes the source's new events into the view.
    pub fn take_in_events(&mut self, source: &Subscription, history: &mut History<'_>) -> Result<()> {
        let mut changes = Changes::new();
        while self.seq < source.head.seq {
            self.seq += 1;
            let event = history.store().event(source.id, self.seq)?;
            let ends_catch_up = event.key.is_empty();
            if !ends_catch_up {
                changes.insert(event.key, event.new);
            }
            // A catch-up is taken in as a whole. Its deletions come first, and would leave groups incomplete.
            if ends_catch_up || event.gap_from.is_none() {
                self.take_in(std::mem::take(&mut changes), event.gap_from.unwrap_or(event.version), history)?;
            }
        }
        Ok(())
    }

    /// Derives all groups again, if the derivation is another one. The source must have no event left to take in.
    pub fn switch_to(
        &mut self,
        derivation: &Option<Arc<dyn Derivation>>,
        source: &Subscription,
        history: &mut History<'_>,
    ) -> Result<()> {
        let identity = |it: &Option<Arc<dyn Derivation>>| it.as_ref().map(|it| Arc::as_ptr(it).cast::<()>());
        if identity(derivation) == identity(&self.derivation) {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.derivation, derivation.clone());
        let mut changes = self.groups.members();
        match (before, derivation) {
            (Some(before), Some(now)) if before.basis() == now.basis() => {
                let new_groups = &now.sought() - &before.sought();
                for namespace in new_groups.iter().map(|group| &*group.namespace).collect::<BTreeSet<_>>() {
                    changes.append(&mut self.members(source, Some(namespace), history.store())?);
                }
            }
            _ => changes.append(&mut self.members(source, None, history.store())?),
        }
        self.take_in(changes, history.reached(), history)
    }

    fn take_in(&mut self, changes: Changes, deleted_at: Version, history: &mut History<'_>) -> Result<()> {
        history.tell(self.groups.take_in(changes, self.derivation.as_deref(), history.store())?, deleted_at)
    }

    /// The source's objects that are in a group: those of one namespace, or of all.
    fn members(&self, source: &Subscription, namespace: Option<&str>, store: &Store) -> Result<Changes> {
        let mut members = Changes::new();
        let Some(derivation) = &self.derivation else { return Ok(members) };
        let range = KeyRange::new(Scope::all(source.scope.resource.clone(), namespace).key_range(true));
        store.current_in(source.id, &range, |key, revision| {
            match groups::json(store, key, &revision) {
                Ok(json) => members.extend(derivation.group_of(&json).map(|_| (key.into(), Some(revision)))),
                // Whoever reads it reports it. Until it is fetched again, the others must still be derived.
                Err(Error::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
            Ok(())
        })?;
        Ok(members)
    }
}
