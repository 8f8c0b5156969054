//! The subscriptions, and how the cloud's frames change them. `docs/design/sync.md` follows one from its start.

mod applier;
mod floors;
mod log;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::wire::{Body, Kinds, ReplicaState};

use self::applier::Applier;
pub use self::log::{Log, LogLimits};
use super::catalog::{FeedState, Subscription};
use crate::store::rows::{Head, Seq, State, SubscriptionId, VIEW};
use crate::store::{Error, Result, Store};

/// Subscriptions by their number.
pub type ById = BTreeMap<SubscriptionId, Arc<Subscription>>;

/// What a frame of a feed leads to.
pub enum Fed {
    Applied,
    Reply(Box<Body>),
    /// Its first sync has ended below its floor. A new Application raises its version, so that it can be served
    /// offline.
    BelowFloor,
    /// The frame does not fit what is stored. A new Application starts from that.
    OutOfStep,
}

/// All subscriptions as they are now, on disk or not.
#[derive(Default)]
pub struct Subscriptions {
    by_id: ById,
    /// A number is never used again, so a cursor cannot end up in another subscription.
    last_id: SubscriptionId,
    /// Damaged or closed. They are served as far as they can be until the link is up.
    to_refetch: BTreeSet<SubscriptionId>,
    /// One has gone live, or is to be fetched again. Mere events do not count.
    has_changed: bool,
    /// The newest event of each, as of the last [`Subscriptions::forget_old_events`].
    old_events: BTreeMap<SubscriptionId, Seq>,
    pub log_limits: LogLimits,
}

impl Subscriptions {
    /// Starts from the stored subscriptions. `last_id` is the highest number that one has had.
    pub fn new(by_id: ById, last_id: SubscriptionId) -> Self {
        Self { by_id, last_id, ..Self::default() }
    }

    /// Gives all subscriptions by their number.
    pub fn all(&self) -> &ById {
        &self.by_id
    }

    /// Gives each subscription, the view included.
    pub fn iter(&self) -> impl Iterator<Item = &Subscription> {
        self.by_id.values().map(Arc::as_ref)
    }

    /// Gives the number of the subscription of exactly `scope`, which is never the view.
    pub fn exactly(&self, scope: &Scope) -> Option<SubscriptionId> {
        self.iter().find(|it| it.follows_exactly(scope)).map(|it| it.id)
    }

    /// Puts a subscription in the place of the one with its number. It is for the view, which no feed changes.
    pub fn replace(&mut self, subscription: Subscription) {
        self.by_id.insert(subscription.id, subscription.into());
    }

    /// Whether one has gone live since the last call, or may have to be fetched again.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// It makes a new catalog, so call it only for a real change.
    fn edit(&mut self, id: SubscriptionId) -> Option<&mut Subscription> {
        self.by_id.get_mut(&id).map(Arc::make_mut)
    }

    fn applier<'a>(&'a mut self, id: SubscriptionId, store: &'a Store) -> Option<Applier<'a>> {
        let limits = self.log_limits;
        Some(Applier { store, subscription: self.edit(id)?, limits })
    }

    fn ids(&self, wanted: impl Fn(&Subscription) -> bool) -> Vec<SubscriptionId> {
        self.iter().filter(|it| wanted(it)).map(|it| it.id).collect()
    }

    fn inherited_floor(&self, scope: &Scope) -> Version {
        floors::inherited(scope, self.iter())
    }

    /// Gives the newest of the cluster's versions at which any of the resource's objects may have been served.
    pub fn highest_floor(&self, resource: &Resource) -> Version {
        let copies = self.iter().filter(|it| !it.is_view() && it.scope.resource == *resource);
        copies.map(Subscription::floor).max().unwrap_or_default()
    }

    /// Adds an empty subscription of `scope`, and gives its number.
    pub fn create(&mut self, scope: &Scope) -> SubscriptionId {
        tracing::info!(%scope, "following a new scope");
        self.last_id += 1;
        let head = Head { floor: self.inherited_floor(scope), ..Head::default() };
        self.by_id.insert(self.last_id, Subscription::new(self.last_id, scope.clone(), Kinds::default(), head).into());
        self.last_id
    }

    /// Gives what an Application for the scope tells the cloud to start from. It clears a subscription that is closed,
    /// or turns out to be damaged.
    pub fn held(&mut self, scope: &Scope, store: &Store) -> Result<ReplicaState> {
        // A view waits for its source to reach every floor. So the cloud must say if one is from before a restore.
        let is_all = scope.namespace.is_none() && !scope.has_selectors();
        let floor = if is_all { self.highest_floor(&scope.resource) } else { 0 };
        let Some(mut applier) = self.exactly(scope).and_then(|id| self.applier(id, store)) else {
            return Ok(ReplicaState { floor: floor.max(self.inherited_floor(scope)), ..ReplicaState::default() });
        };
        if applier.subscription.head.state() == State::Closed {
            applier.clear()?;
        }
        let held = match applier.held() {
            Err(Error::Damaged(_)) => applier.clear().and_then(|()| applier.held())?,
            held => held?,
        };
        Ok(ReplicaState { floor: floor.max(held.floor), ..held })
    }

    /// Applies a frame of a subscription's feed. An error means that the store cannot be written.
    pub fn feed(&mut self, id: SubscriptionId, body: Body, store: &Store, now: u64) -> Result<Fed> {
        let Some(mut applier) = self.applier(id, store) else { return Ok(Fed::Applied) };
        let (before, was_live) = (applier.subscription.head, applier.subscription.following == FeedState::Live);
        let reply = match applier.receive(body) {
            Ok(reply) => reply,
            Err(applier::Error::Store(error)) if !matches!(error, Error::Damaged(_)) => return Err(error),
            Err(error) => {
                tracing::warn!(scope = %applier.subscription.scope, %error, "a subscription must sync again");
                if matches!(error, applier::Error::Store(_)) {
                    applier.clear()?;
                }
                return Ok(Fed::OutOfStep);
            }
        };
        let subscription = applier.subscription;
        // Only beside a change, which is written anyway.
        if subscription.head != before && subscription.trouble.is_none() {
            subscription.head.confirmed = now;
        }
        let ends_first_sync = before.state() != State::Complete && subscription.is_complete();
        self.has_changed |= !was_live && subscription.following == FeedState::Live;
        Ok(match reply {
            Some(reply) => Fed::Reply(reply.into()),
            None if ends_first_sync => self.inherit_floor(id),
            None => Fed::Applied,
        })
    }

    /// The others have gone on answering while its first sync was under way.
    fn inherit_floor(&mut self, id: SubscriptionId) -> Fed {
        let floor = self.by_id.get(&id).map_or(0, |it| self.inherited_floor(&it.scope));
        let Some(subscription) = self.edit(id).filter(|it| it.floor() < floor) else { return Fed::Applied };
        subscription.head.floor = floor;
        Fed::BelowFloor
    }

    /// Notes whether the cloud sends a subscription's changes.
    pub fn set_feed_state(&mut self, id: SubscriptionId, state: FeedState) {
        if self.by_id.get(&id).is_some_and(|it| it.following != state)
            && let Some(subscription) = self.edit(id)
        {
            subscription.following = state;
        }
    }

    /// Notes that the cloud has not kept a subscription current after the Unix time `since`.
    pub fn note_trouble(&mut self, id: SubscriptionId, reason: &str, since: u64) {
        let Some(subscription) = self.edit(id) else { return };
        if subscription.is_current() {
            subscription.head.confirmed = since;
        }
        subscription.trouble = Some(reason.into());
    }

    /// Notes that the link is gone, and was last heard at the Unix time `heard`.
    pub fn note_link_lost(&mut self, heard: u64) {
        for subscription in self.by_id.values_mut().filter(|it| it.is_current()) {
            Arc::make_mut(subscription).head.confirmed = heard;
        }
    }

    /// Gives the scopes of those that were read since the last call.
    pub fn take_read(&self) -> BTreeSet<Arc<Scope>> {
        self.iter().filter(|it| it.read.take()).map(|it| it.scope.clone()).collect()
    }

    /// Marks a damaged subscription to be fetched again.
    pub fn report_damage(&mut self, id: SubscriptionId) {
        if let Some(subscription) = self.by_id.get(&id).filter(|_| !self.to_refetch.contains(&id)) {
            tracing::error!(scope = %subscription.scope, "the store is damaged: a subscription must be fetched again");
            self.refetch([id]);
        }
    }

    /// Marks the closed subscriptions to be fetched again. Their watchers have had time for their last events.
    pub fn refetch_closed(&mut self) {
        self.refetch(self.ids(|it| it.head.state() == State::Closed));
    }

    /// Forgets the events that were there at the last call already. A quiet log would keep a deleted object for good.
    pub fn forget_old_events(&mut self, store: &Store) -> Result<()> {
        let newest = self.iter().map(|it| (it.id, it.head.seq)).collect();
        let source = self.by_id.get(&VIEW).and_then(|view| self.exactly(&view.scope)).unwrap_or(VIEW);
        let limits = self.log_limits;
        for (id, seq) in std::mem::replace(&mut self.old_events, newest) {
            let Some(subscription) = self.by_id.get_mut(&id).filter(|it| it.head.tail < seq) else { continue };
            let twin = if id == VIEW { source } else { VIEW };
            let mut log = Log { store, id, twin, head: &mut Arc::make_mut(subscription).head, limits };
            match log.forget_up_to(seq) {
                Err(Error::Damaged(_)) => self.report_damage(id),
                forgotten => forgotten?,
            }
        }
        Ok(())
    }

    fn refetch(&mut self, ids: impl IntoIterator<Item = SubscriptionId>) {
        self.to_refetch.extend(ids);
        self.has_changed = true;
    }

    /// Whether a subscription is marked to be fetched again.
    pub fn is_to_refetch(&self, id: SubscriptionId) -> bool {
        self.to_refetch.contains(&id)
    }

    /// Closes a complete subscription whose resource is gone.
    pub fn close(&mut self, id: SubscriptionId, store: &Store) -> Result<()> {
        let complete = self.applier(id, store).filter(|applier| applier.subscription.is_complete());
        complete.map_or(Ok(()), |mut applier| applier.close())
    }

    /// Gives those that could no longer be served offline, were `cleared` to leave only its floor.
    pub fn held_back_by(&self, cleared: &Subscription) -> Vec<SubscriptionId> {
        self.ids(|it| floors::is_held_back(it, cleared))
    }

    /// Takes its objects off the disk. Its floor stays.
    pub fn clear(&mut self, id: SubscriptionId, store: &Store) -> Result<()> {
        self.to_refetch.remove(&id);
        self.applier(id, store).map_or(Ok(()), |mut applier| applier.clear())
    }

    /// Clears the resource's subscriptions after the cluster was restored from a backup. Its versions then say nothing
    /// about ours, so the floors go too.
    pub fn start_afresh(&mut self, resource: &Resource, store: &Store) -> Result<()> {
        for id in self.ids(|it| it.scope.resource == *resource) {
            self.clear(id, store)?;
            if let Some(Subscription { head, .. }) = self.edit(id) {
                (head.floor, head.lost_at, head.caught_up_at) = (0, 0, 0);
            }
        }
        Ok(())
    }

    /// Forgets a subscription with its floor. The next save deletes it from the store.
    pub fn remove(&mut self, id: SubscriptionId) {
        self.by_id.remove(&id);
    }

    /// Goes back to the subscriptions of the last commit. The writes since `durable` are lost, so no feed is in step
    /// any more.
    pub fn go_back_to(&mut self, durable: &ById) {
        self.by_id = durable.clone();
        for &id in durable.keys() {
            self.set_feed_state(id, FeedState::NotYet);
        }
    }

    /// Empties all subscriptions, for a store that is made anew. Only the floors are carried over.
    pub fn forget_objects(&mut self) {
        for subscription in self.by_id.values_mut() {
            Arc::make_mut(subscription).head = floors::cleared_head(subscription);
        }
        self.to_refetch.clear();
    }

    /// Forgets all subscriptions. Their numbers are still not used again.
    pub fn erase(&mut self) {
        (self.by_id, self.to_refetch) = Default::default();
    }
}
