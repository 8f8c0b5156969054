//! The view: a subscription that is derived from another, its source, and answers in its place. `docs/sync.md` has
//! how its versions go.
//!
//! It is stored like any other, so cursors read it like any other. Where it agrees with its source the two share one
//! record, and only the objects of a [`Group`] are ever derived.

mod derivation;
mod groups;
mod history;
mod track;

use std::sync::Arc;

use holdfast_proto::api::scope::Scope;

use self::history::History;
use self::track::Track;
use super::catalog::Subscription;
use super::sync::{Log, Subscriptions};
use crate::store::rows::{Head, State, VIEW};
use crate::store::{Error, Result, Store};

pub use self::derivation::{Derivation, Derived, Group, Object};

#[derive(Default)]
pub struct View {
    derivation: Option<Arc<dyn Derivation>>,
    /// Until then it stays as it was stored, unless its source moves on.
    has_been_told: bool,
    /// `None` while all of the source must be looked through, as after a start.
    track: Option<Track>,
}

impl View {
    pub fn go_by(&mut self, derivation: Option<Arc<dyn Derivation>>) {
        (self.derivation, self.has_been_told) = (derivation, true);
    }

    /// What was written since the last commit is lost.
    pub fn lose_track(&mut self) {
        self.track = None;
    }

    /// An error means that the store cannot be written.
    pub fn update(&mut self, subscriptions: &mut Subscriptions, store: &Store) -> Result<()> {
        let Some((mut view, source)) = self.find(subscriptions, store)? else { return Ok(()) };
        let before = view.clone();
        let log = Log { store, id: VIEW, twin: source.id, head: &mut view.head, limits: subscriptions.log_limits };
        self.has_been_told |= source.is_current();
        if self.has_been_told && !subscriptions.is_to_refetch(source.id) {
            match self.follow(&source, &mut History::new(log, &source, &before.kinds)?) {
                Ok(()) => {}
                Err(Error::Damaged(_)) => subscriptions.report_damage(source.id),
                Err(error) => return Err(error),
            }
        }
        (view.kinds, view.trouble) = (source.kinds.clone(), source.trouble.clone());
        view.head.confirmed = source.head.confirmed;
        let has_changed =
            view.head != before.head || view.trouble != before.trouble || !Arc::ptr_eq(&view.kinds, &before.kinds);
        // From here on its versions are the cluster's again, and so are its objects.
        let has_ended = self.derivation.is_none() && self.track.is_some() && view.head.version == source.head.version;
        if has_ended {
            // A watch from its floor or before gets 410. One from its last version need not.
            view.head.version = view.head.version.saturating_sub(1);
        }
        if has_changed || has_ended {
            subscriptions.replace(view);
        }
        if has_ended { subscriptions.clear(VIEW, store) } else { Ok(()) }
    }

    /// The view and its source. It starts a view that is due, and ends one that has lost its source.
    fn find(
        &mut self,
        subscriptions: &mut Subscriptions,
        store: &Store,
    ) -> Result<Option<(Subscription, Arc<Subscription>)>> {
        let source_of = |scope: &Scope| {
            let source = subscriptions.exactly(scope).and_then(|id| subscriptions.all().get(&id));
            source.filter(|it| it.is_complete()).cloned()
        };
        if let Some(view) = subscriptions.all().get(&VIEW).filter(|view| view.is_complete()) {
            return match source_of(&view.scope) {
                Some(source) => Ok(Some(((**view).clone(), source))),
                None => subscriptions.clear(VIEW, store).map(|()| None),
            };
        }
        self.lose_track();
        // Other subscriptions may have served what a source that lags does not have yet.
        let source = self.derivation.as_ref().and_then(|it| source_of(&it.scope())).filter(|it| it.is_current());
        let Some(source) = source else { return Ok(None) };
        let view = start(&source, subscriptions, store)?;
        subscriptions.replace(view.clone());
        Ok(Some((view, source)))
    }

    /// Takes in the source's new events, and then the derivation if that is new.
    fn follow(&mut self, source: &Subscription, history: &mut History<'_>) -> Result<()> {
        // An error leaves no track behind.
        let mut track = match self.track.take().filter(|track| track.is_in_log_of(source)) {
            Some(track) => track,
            None => Track::pick_up(source, self.derivation.clone(), history)?,
        };
        track.take_in_events(source, history)?;
        track.switch_to(&self.derivation, source, history)?;
        history.reach(source.head.version);
        self.track = Some(track);
        Ok(())
    }
}

/// A view that equals its source, at a version from which no earlier watch can resume with other objects.
fn start(source: &Subscription, subscriptions: &Subscriptions, store: &Store) -> Result<Subscription> {
    let ended = subscriptions.all().get(&VIEW).map(|view| view.head).unwrap_or_default();
    let others = subscriptions.iter().filter(|it| it.scope.resource == source.scope.resource);
    let version = others.map(|it| it.floor() + u64::from(it.is_view())).max().unwrap_or_default();
    let Head { digest, count, bytes, .. } = source.head;
    let mut head = Head { version, tail_version: version, digest, count, bytes, ..ended };
    head.set_state(State::Complete);
    store.share_with_view(source.id, head.seq)?;
    // The store finds those who share a record by these rows.
    store.put_head(source.id, &source.head)?;
    store.put_head(VIEW, &head)?;
    Ok(Subscription::new(VIEW, (*source.scope).clone(), (*source.kinds).clone(), head))
}
