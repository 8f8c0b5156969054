//! The view: a subscription that is derived from another, its source, and answers in its place. `docs/design/sync.md`
//! has an example.
//!
//! It is stored like any other, so cursors read it like any other. Where it agrees with its source the two share one
//! record, and only the objects of a [`Group`] are ever derived.

mod derivation;
mod groups;
mod history;
mod track;

use std::sync::Arc;

use holdfast_proto::api::scope::Scope;

pub use self::derivation::{Derivation, Derived, Group, Object};
use self::history::History;
use self::track::Track;
use super::catalog::Subscription;
use super::sync::{Log, Subscriptions};
use crate::store::rows::{Head, State, SubscriptionId, VIEW};
use crate::store::{Error, Result, Store};
use holdfast_proto::view_version;

/// Keeps the stored view equal to what its derivation makes of its source.
#[derive(Default)]
pub struct View {
    derivation: Option<Arc<dyn Derivation>>,
    /// Until then it stays as it was stored, unless its source moves on.
    has_been_told: bool,
    /// `None` while all of the source must be looked through, as after a start.
    track: Option<Track>,
    /// See [`History`].
    has_left_gap: bool,
}

impl View {
    /// Sets the derivation. Without one, the view comes to equal its source and then ends.
    pub fn go_by(&mut self, derivation: Option<Arc<dyn Derivation>>) {
        (self.derivation, self.has_been_told) = (derivation, true);
    }

    /// Forgets how far the view has come, as when what was written since the last commit is lost.
    pub fn lose_track(&mut self) {
        self.track = None;
        self.has_left_gap = false;
    }

    /// Starts, ends or advances the view, as its source and its derivation demand. An error means that the store cannot
    /// be written.
    pub fn update(&mut self, subscriptions: &mut Subscriptions, store: &Store) -> Result<()> {
        let Some((mut view, source)) = self.find(subscriptions, store)? else { return Ok(()) };
        self.has_been_told |= source.is_current();
        // Watches from the versions that it has shown get 410 afterwards, so a list must be able to give a newer one.
        if self.has_been_told && self.derivation.is_none() && source.head.version > view.floor() {
            return subscriptions.clear(VIEW, store);
        }
        let before = view.clone();
        let log = Log { store, id: VIEW, twin: source.id, head: &mut view.head, limits: subscriptions.log_limits };
        let mut has_left_gap = self.has_left_gap;
        let followed = History::new(log, &source, &before.kinds, &mut has_left_gap).and_then(|mut history| {
            let may_follow = self.has_been_told && !subscriptions.is_to_refetch(source.id);
            if may_follow { self.follow(&source, &mut history) } else { Ok(()) }
        });
        self.has_left_gap = has_left_gap;
        match followed {
            Ok(()) => {}
            Err(Error::Damaged(_)) => subscriptions.report_damage(source.id),
            Err(error) => return Err(error),
        }
        view.kinds = source.kinds.clone();
        view.trouble = source.trouble.clone();
        view.head.confirmed = source.head.confirmed;
        if view.head != before.head || view.trouble != before.trouble || !Arc::ptr_eq(&view.kinds, &before.kinds) {
            subscriptions.replace(view);
        }
        Ok(())
    }

    /// Gives the source of a view that cannot start yet. A new Application raises its version, even if nothing has
    /// changed.
    pub fn lagging_source(&self, subscriptions: &Subscriptions) -> Option<SubscriptionId> {
        let source = self.due_source(subscriptions)?;
        (source.is_current() && lags(&source, subscriptions)).then_some(source.id)
    }

    /// The source of a view that is wanted and has not started.
    fn due_source(&self, subscriptions: &Subscriptions) -> Option<Arc<Subscription>> {
        let has_started = subscriptions.all().get(&VIEW).is_some_and(|view| view.is_complete());
        source_of(&self.derivation.as_ref().filter(|_| !has_started)?.scope(), subscriptions)
    }

    /// The view and its source. It starts a view that is due, and ends one that has lost its source.
    fn find(
        &mut self,
        subscriptions: &mut Subscriptions,
        store: &Store,
    ) -> Result<Option<(Subscription, Arc<Subscription>)>> {
        if let Some(view) = subscriptions.all().get(&VIEW).filter(|view| view.is_complete()) {
            return match source_of(&view.scope, subscriptions) {
                Some(source) => Ok(Some(((**view).clone(), source))),
                None => subscriptions.clear(VIEW, store).map(|()| None),
            };
        }
        self.lose_track();
        let source = self.due_source(subscriptions).filter(|source| !lags(source, subscriptions));
        let Some(source) = source else { return Ok(None) };
        let view = start(&source, subscriptions, store)?;
        subscriptions.replace(view.clone());
        Ok(Some((view, source)))
    }

    /// Takes in the source's new events, and then the derivation if that is new.
    fn follow(&mut self, source: &Subscription, history: &mut History<'_>) -> Result<()> {
        let reached = history.reached();
        history.reach(source.head.version);
        // An error leaves no track behind.
        let mut track = match self.track.take().filter(|track| track.is_in_log_of(source)) {
            Some(track) => track,
            None => Track::pick_up(source, self.derivation.clone(), reached, history)?,
        };
        track.take_in_events(source, history)?;
        track.switch_to(&self.derivation, source, history)?;
        self.track = Some(track);
        Ok(())
    }
}

fn source_of(scope: &Scope, subscriptions: &Subscriptions) -> Option<Arc<Subscription>> {
    let source = subscriptions.all().get(&subscriptions.exactly(scope)?)?;
    source.is_complete().then(|| source.clone())
}

/// Whether reads would go backwards, were a view of `source` to take them over from the other subscriptions.
fn lags(source: &Subscription, subscriptions: &Subscriptions) -> bool {
    source.head.version < subscriptions.highest_floor(&source.scope.resource)
}

/// A view that equals its source. No earlier watch can resume in it.
fn start(source: &Subscription, subscriptions: &Subscriptions, store: &Store) -> Result<Subscription> {
    let ended = subscriptions.all().get(&VIEW).map(|view| view.head).unwrap_or_default();
    let version = view_version::first();
    let floor = ended.floor.max(source.head.version);
    let Head { digest, count, bytes, .. } = source.head;
    let mut head = Head { version, tail_version: version, floor, digest, count, bytes, ..ended };
    head.set_state(State::Complete);
    store.share_with_view(source.id, head.seq)?;
    // The store finds those who share a record by these rows.
    store.put_head(source.id, &source.head)?;
    store.put_head(VIEW, &head)?;
    Ok(Subscription::new(VIEW, (*source.scope).clone(), (*source.kinds).clone(), head))
}
