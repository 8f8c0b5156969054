//! What the engine does unasked: keeps grants, subscriptions and Applications in line, and lets the unused lapse.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::api::scope::Scope;

use super::catalog::{FeedState, GrantKey, Subscription};
use super::engine::Engine;
use crate::store::Result;
use crate::store::rows::{State, SubscriptionId};

const HOUR: Duration = Duration::from_secs(3600);
const LAPSE_HOURS: u32 = 7 * 24;
/// Cleared subscriptions, which are kept for their floor.
const MAX_CLEARED: usize = 256;

/// When to try again what has failed.
#[derive(Default)]
pub(super) struct Pause {
    left: Duration,
    next: Duration,
}

impl Pause {
    const FIRST: Duration = Duration::from_secs(1);
    const LONGEST: Duration = Duration::from_secs(20);

    pub fn start(&mut self) {
        if self.left.is_zero() {
            self.left = self.next.max(Self::FIRST);
            self.next = (self.left * 2).min(Self::LONGEST);
        }
    }
}

impl Subscription {
    /// Whether reads that it can answer would be refused offline for the floor that `cleared` leaves behind.
    fn is_held_back_by(&self, cleared: &Subscription) -> bool {
        let (ours, theirs) = (&*self.scope, &*cleared.scope);
        let differ = |a: Option<&str>, b: Option<&str>| a.zip(b).is_some_and(|(a, b)| a != b);
        let are_apart = ours.resource != theirs.resource
            || differ(ours.namespace.as_deref(), theirs.namespace.as_deref())
            || differ(ours.name(), theirs.name());
        let answers_some = self.head.count > 0 || ours.covers(theirs) || theirs.covers(ours);
        !are_apart && answers_some && self.head.version < cleared.floor()
    }
}

impl Engine {
    pub(super) fn settle(&mut self) -> Result<()> {
        for _ in 0..2 {
            if std::mem::take(&mut self.unsettled) {
                self.clear_unsupported()?;
                if self.connected {
                    self.renew()?;
                }
            }
            self.serve_waiting()?;
            if !self.unsettled {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn tick(&mut self, elapsed: Duration) -> Result<()> {
        if self.connected {
            self.connected_time += elapsed;
            while self.connected_time >= HOUR {
                self.connected_time -= HOUR;
                self.pass_hour();
            }
        }
        let was_running = !self.pause.left.is_zero();
        self.pause.left = self.pause.left.saturating_sub(elapsed);
        if !self.pause.left.is_zero() {
            return Ok(());
        }
        if was_running {
            self.paused.clear();
            self.unsettled = true;
        } else {
            self.pause.next = self.pause.next.saturating_sub(elapsed);
        }
        self.repair()
    }

    /// One more hour of connected time.
    fn pass_hour(&mut self) {
        let read: BTreeSet<_> =
            self.catalog.subscriptions.values().filter(|it| it.read.take()).map(|it| it.scope.clone()).collect();
        let mut lapsed = BTreeSet::new();
        for (key, grant) in Arc::make_mut(&mut self.catalog.grants) {
            let is_held = || self.catalog.holds.any_within(&key.1, |holder| *holder == key.0);
            grant.idle_hours =
                if grant.read.take() || read.contains(&key.1) || is_held() { 0 } else { grant.idle_hours + 1 };
            if grant.idle_hours >= LAPSE_HOURS {
                tracing::info!(scope = %key.1, "a scope has lapsed");
                lapsed.insert(key.clone());
            }
        }
        self.withdraw(|key| lapsed.contains(key));
        let closed: Vec<_> = self.ids(|state| state == State::Closed);
        self.to_refetch.extend(closed);
        self.unsettled = true;
    }

    fn ids(&self, wanted: impl Fn(State) -> bool) -> Vec<SubscriptionId> {
        self.catalog.subscriptions.values().filter(|it| wanted(it.head.state())).map(|it| it.id).collect()
    }

    /// Takes off the disk what is damaged, or has no grant left.
    fn clear_unsupported(&mut self) -> Result<()> {
        if self.catalog.fault.is_some() {
            return Ok(());
        }
        let mut supported: BTreeSet<_> = self.catalog.grants.keys().map(|(_, scope)| scope.clone()).collect();
        supported.extend(self.applications.values().filter(|it| it.follows && !it.approved).map(|it| it.scope.clone()));
        let mut cleared = Vec::new();
        for subscription in self.catalog.subscriptions.clone().into_values() {
            let (id, state) = (subscription.id, subscription.head.state());
            let unsupported = !supported.contains(&subscription.scope);
            let holds_objects =
                state == State::Complete || (state == State::Empty && unsupported && self.store.has_staged(id)?);
            if (self.connected && self.to_refetch.remove(&id)) || (unsupported && holds_objects) {
                // Renewing the others raises their versions to this one's floor.
                let behind = self.catalog.subscriptions.values().filter(|it| it.is_held_back_by(&subscription));
                let behind: BTreeSet<_> = behind.map(|it| Some(it.id)).collect();
                self.cancel_where(|it| it.approved && behind.contains(&it.subscription));
                self.cancel_where(|it| it.subscription == Some(id));
                self.sync(id).map_or(Ok(()), |mut sync| sync.clear())?;
            }
            cleared.extend(unsupported.then_some(id));
        }
        for id in cleared.iter().rev().skip(MAX_CLEARED) {
            self.catalog.subscriptions.remove(id);
        }
        Ok(())
    }

    /// Gives each grant one Application, and each scope that a grant needs a subscription that is followed.
    fn renew(&mut self) -> Result<()> {
        let mut open: BTreeMap<GrantKey, u64> = BTreeMap::new();
        let mut applications: Vec<_> =
            self.applications.iter().map(|(stream, it)| (!it.follows, *stream, it.key(), it.approved)).collect();
        applications.sort();
        for (only_access, stream, key, approved) in applications {
            if *open.entry(key).or_insert(stream) != stream && only_access && approved {
                self.cancel(stream);
            }
        }
        let mut followed: BTreeSet<Arc<Scope>> =
            self.applications.values().filter(|it| it.follows).map(|it| it.scope.clone()).collect();

        let credentials: Vec<_> = self
            .catalog
            .grants
            .keys()
            .filter_map(|key| Some((key.clone(), self.catalog.credential(&key.0)?)))
            .collect();
        let usable: BTreeSet<_> = credentials.iter().map(|((_, scope), _)| scope.clone()).collect();
        for subscription in self.catalog.subscriptions.clone().into_values() {
            match (
                usable.contains(&subscription.scope) || followed.contains(&subscription.scope),
                subscription.following,
            ) {
                (false, _) => self.set_following(subscription.id, FeedState::Orphaned),
                (true, FeedState::Orphaned) => self.set_following(subscription.id, FeedState::NotYet),
                (true, _) => {}
            }
        }

        for (key, credential) in credentials {
            let scope = &key.1;
            let follows = self.catalog.fault.is_none()
                && !followed.contains(scope)
                && (self.catalog.exactly(scope).is_some()
                    || !self.catalog.covering(scope).any(|it| it.following != FeedState::Orphaned));
            if self.paused.contains(&key) || (open.contains_key(&key) && !follows) {
                continue;
            }
            followed.extend(follows.then(|| scope.clone()));
            self.apply(key, credential, None, follows)?;
        }
        Ok(())
    }
}
