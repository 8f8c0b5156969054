//! The cloud's half of a subscription: brings one edge level with a cache, and keeps it there.
//!
//! ```text
//! Waiting ──► Offered ──► Sending ──► Live ──► Asked ──► Waiting
//!    └── nothing held, or the same ──┘   (notifications were lost)
//! ```

use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::endpoint_slice;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::digest::Buckets;
use holdfast_proto::wire::{Body, Changes, Commit, Empty, Inventory, Offer, Passed, ReplicaState};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::plan::Plan;
use crate::informers::cache::{Cache, Doubt, Snapshot, Sums, Target};
use crate::informers::echo::LastWrite;
use crate::informers::mailbox::{Backlog, MailboxId};
use crate::informers::notification::Notification;
use crate::sites::rules::Name;

/// What the feeds of one edge have in common.
#[derive(Clone, Default)]
pub struct Recipient {
    backlog: Backlog,
    pub(crate) last_write: LastWrite,
    /// Its name, if it is a node that gets no endpoints of other sites.
    node: Option<Name>,
}

impl Recipient {
    /// Makes the recipient for a node that gets no endpoints of other sites.
    pub fn in_site(node: &str) -> Self {
        Self { node: Some(node.into()), ..Self::default() }
    }

    /// Gives the node for whose site the scope is filtered, if it is. That takes a cache of all slices which is split.
    pub(crate) fn filters(&self, scope: &Scope) -> Option<&Name> {
        self.node.as_ref().filter(|_| scope.resource == endpoint_slice::all().resource)
    }
}

/// What to do next. `T` stands for whoever waits on a barrier.
#[expect(clippy::large_enum_variant, reason = "it is sent at once and never stored")]
pub enum Output<T> {
    Send(Body),
    /// All that was given out before must be sent first.
    Passed(T, Passed),
}

enum State {
    /// The edge was asked what it holds.
    Asked,
    /// The cache is not yet new enough to start from.
    Waiting(ReplicaState),
    /// In these two the mailbox collects the changes since the version that is being sent.
    Offered(Box<Plan>),
    Sending(Box<Plan>),
    /// The edge has every change up to this version.
    Live(Version),
}

struct Barrier<T> {
    target: Target,
    ticket: T,
    /// The scope was found to differ from the target, and has not changed since.
    differs: bool,
}

impl<T> Barrier<T> {
    fn passes(&mut self, snapshot: &Snapshot) -> bool {
        if snapshot.is_past(&self.target) {
            return true;
        }
        // An object that the barrier names can change outside the feed's selectors, with no notification to tell of it.
        if !self.differs || snapshot.has_key_for(&self.target.scope) {
            self.differs = !snapshot.holds_the_same(&self.target);
        }
        !self.differs
    }
}

/// What one edge still has to be sent of one scope. `T` stands for whoever waits on a barrier.
pub struct Feed<T> {
    cache: Arc<Mutex<Cache>>,
    mailbox: MailboxId,
    scope: Arc<Scope>,
    /// See [`Recipient::filters`].
    node: Option<Name>,
    last_write: LastWrite,
    state: State,
    /// What a first sync must reach, so that it is no older than the read that asked for it.
    gate: Option<Box<Target>>,
    barriers: Vec<Barrier<T>>,
    wants_progress: bool,
    /// That of the cache when the edge was last asked what it holds.
    relists: u64,
    /// The last one that was for the edge to know.
    doubt: Option<Arc<Doubt>>,
    is_doubt_untold: bool,
}

impl<T> Feed<T> {
    /// Subscribes to the cache for an edge that has `held`. `wake` is notified when [`Feed::next`] may have more.
    pub fn new(
        recipient: Recipient,
        cache: Arc<Mutex<Cache>>,
        scope: Arc<Scope>,
        held: ReplicaState,
        gate: Option<Target>,
        wake: Arc<Notify>,
    ) -> Self {
        let node = recipient.filters(&scope).cloned();
        let Recipient { backlog, last_write, .. } = recipient;
        let mailbox = cache.lock().mailboxes.add(scope.clone(), node.clone(), wake, backlog);
        let (state, gate, relists) = (State::Waiting(held), gate.map(Box::new), cache.lock().relists);
        Self {
            cache,
            mailbox,
            scope,
            node,
            last_write,
            state,
            gate,
            barriers: Vec::new(),
            wants_progress: false,
            relists,
            doubt: None,
            is_doubt_untold: false,
        }
    }

    /// Whether [`Feed::next`] may scan the scope and make a large frame.
    pub fn is_syncing(&self) -> bool {
        matches!(self.state, State::Waiting(_) | State::Sending(_))
    }

    /// Takes in what the edge holds, if it was asked for that.
    pub fn held(&mut self, held: ReplicaState) {
        if matches!(self.state, State::Asked) {
            self.state = State::Waiting(held);
        }
    }

    /// Takes in the edge's answer to an Offer, if one is open.
    pub fn inventory(&mut self, inventory: Inventory) {
        self.state = match std::mem::replace(&mut self.state, State::Asked) {
            State::Offered(mut plan) => {
                plan.learn(inventory);
                State::Sending(plan)
            }
            other => other,
        };
    }

    /// Adds a barrier, which passes once the edge has been brought up to `target`.
    pub fn barrier(&mut self, target: Target, ticket: T) {
        self.barriers.push(Barrier { target, ticket, differs: false });
    }

    /// Forgets the barriers whose tickets `keep` turns down.
    pub fn retain_barriers(&mut self, keep: impl Fn(&T) -> bool) {
        self.barriers.retain(|barrier| keep(&barrier.ticket));
    }

    /// Tells the edge the cache's version even if nothing in the scope has changed. That costs it a disk write.
    pub fn report_progress(&mut self) {
        self.wants_progress = true;
    }

    /// Gives the next frame, if there is one, and the barriers that pass behind it. `budget` is roughly how many bytes
    /// of objects one frame may stand for.
    pub fn next(&mut self, budget: usize) -> Vec<Output<T>> {
        match self.state {
            State::Asked | State::Offered(_) => Vec::new(),
            State::Waiting(held) => self.start(held, budget),
            State::Sending(_) => self.send(budget),
            State::Live(level) => self.follow(level, budget),
        }
    }

    /// Gives the cache's doubt, if the edge has yet to be told of it. With the frames of [`Feed::next`] the edge has
    /// all that the cache has, and should know that this may be old.
    pub fn take_doubt(&mut self) -> Option<Arc<Doubt>> {
        self.doubt.clone().filter(|_| std::mem::take(&mut self.is_doubt_untold))
    }

    fn start(&mut self, held: ReplicaState, budget: usize) -> Vec<Output<T>> {
        let cache = self.cache.clone();
        let mut cache = cache.lock();
        let (snapshot, kinds, kinds_digest) = (cache.snapshot(), cache.kinds.clone(), cache.kinds_digest);
        if snapshot.doubt.is_some() {
            self.note_doubt(snapshot.doubt.clone());
            return Vec::new();
        }
        // The cluster may have been restored, and then the versions that it would wait for mean nothing.
        if cache.relists != self.relists {
            drop(cache);
            self.gate = None;
            return self.give_out(Body::Resync(Empty {}));
        }
        // Both before the scan, so that no event in the meantime is missed.
        cache.mailboxes.set_waiting(self.mailbox, true);
        if let Some(mailbox) = cache.mailboxes.get(self.mailbox) {
            mailbox.open();
        }
        drop(cache);

        let shown = snapshot.shown_to(self.node.as_deref());
        let Sums { digest, count, .. } = shown.sums(&self.scope);
        let reprint = held.kinds == kinds_digest && kinds.outdates(held.printer());
        let same = held.digest == digest.0 && held.kinds == kinds_digest && !reprint;
        // Other content needs a version of its own, or a watch could not tell which of the two it resumes from.
        let lags = snapshot.version <= held.version && !same;
        if lags || self.gate.as_ref().is_some_and(|gate| !snapshot.is_past(gate) && !snapshot.holds_the_same(gate)) {
            if let Some(mailbox) = self.cache.lock().mailboxes.get(self.mailbox) {
                mailbox.close();
            }
            return Vec::new();
        }
        self.cache.lock().mailboxes.set_waiting(self.mailbox, false);
        self.gate = None;

        let has_other_notes =
            held.printer.is_some_and(|it| it != kinds.printer || held.warnings != kinds.warnings_hash());
        let commit = Commit {
            version: snapshot.version.max(held.version),
            digest: digest.0,
            dropped: Vec::new(),
            kinds: (held.kinds != kinds_digest || has_other_notes).then(|| (*kinds).clone()),
        };
        if same {
            return self.give_out(Body::Commit(commit));
        }
        let mut plan = Box::new(Plan::new(kinds_digest, kinds.printer, commit));
        if held.count == 0 {
            self.state = State::Sending(plan);
            return self.send(budget);
        }
        let mut buckets = Buckets::for_objects(count);
        for object in shown.select(&self.scope, None) {
            buckets.add(object.key.as_bytes(), object.hash);
        }
        let offer = Offer { buckets: buckets.sums(), reprint };
        (plan.buckets, plan.reprint) = (offer.buckets.len(), reprint);
        self.state = State::Offered(plan);
        self.give_out(Body::Offer(offer))
    }

    fn send(&mut self, budget: usize) -> Vec<Output<T>> {
        let mut cache = self.cache.lock();
        let since = cache.mailboxes.get(self.mailbox).and_then(|mailbox| mailbox.peek());
        let snapshot = cache.snapshot();
        drop(cache);
        // What the edge has staged so far counts in the next attempt.
        let (Some(since), State::Sending(plan)) = (since, &mut self.state) else {
            return self.give_out(Body::Resync(Empty {}));
        };
        let mut shown = snapshot.shown_to(self.node.as_deref());
        shown.undo(&since);
        let body = plan.next(&shown, &self.scope, budget);
        self.give_out(body)
    }

    fn note_doubt(&mut self, doubt: Option<Arc<Doubt>>) {
        if let Some(news) = doubt.filter(|doubt| self.doubt.as_ref().is_none_or(|told| !Arc::ptr_eq(told, doubt))) {
            (self.doubt, self.is_doubt_untold) = (Some(news), true);
        }
    }

    /// Enters the state that the frame leads to.
    fn give_out(&mut self, body: Body) -> Vec<Output<T>> {
        if !matches!(&body, Body::Changes(progress) if progress.changes.is_empty()) {
            self.barriers.iter_mut().for_each(|barrier| barrier.differs = false);
        }
        match &body {
            Body::Resync(_) => (self.state, self.relists) = (State::Asked, self.cache.lock().relists),
            Body::Commit(Commit { version, .. }) | Body::Changes(Changes { version, .. }) => {
                self.state = State::Live(*version);
            }
            _ => {}
        }
        vec![Output::Send(body)]
    }

    fn follow(&mut self, level: Version, budget: usize) -> Vec<Output<T>> {
        let mut cache = self.cache.lock();
        let Some(mailbox) = cache.mailboxes.get(self.mailbox) else { return Vec::new() };
        let notifications = mailbox.take(budget);
        // A notification that the edge has passed shows that a lagging cache only looked the same by chance.
        let is_passed = notifications.first().is_some_and(|notification| notification.version() <= level);
        if mailbox.is_broken() || is_passed {
            mailbox.close();
            drop(cache);
            return self.give_out(Body::Resync(Empty {}));
        }
        let unsent_after = notifications.last().filter(|_| !mailbox.is_empty()).map(Notification::version);
        let version = unsent_after.unwrap_or(cache.version().max(level));
        // A barrier passes only behind all that the cache has had.
        let snapshot = (unsent_after.is_none() && !self.barriers.is_empty()).then(|| cache.snapshot());
        let doubt = cache.doubt().filter(|_| unsent_after.is_none());
        cache.mailboxes.set_waiting(self.mailbox, !self.barriers.is_empty());
        drop(cache);

        let mut outputs = Vec::new();
        if !notifications.is_empty() || (self.wants_progress && version > level) {
            let changes =
                notifications.iter().map(|notification| notification.encode_beside(&self.last_write)).collect();
            outputs = self.give_out(Body::Changes(Changes { version, changes }));
        }
        self.note_doubt(doubt);
        if let Some(snapshot) = snapshot {
            // A target is of the cluster's slices, which can change with no notification for this site.
            self.barriers.iter_mut().for_each(|barrier| barrier.differs &= self.node.is_none());
            for Barrier { target, ticket, .. } in self.barriers.extract_if(.., |barrier| barrier.passes(&snapshot)) {
                outputs.push(Output::Passed(ticket, Passed { equal_until: version, cluster: target.version }));
            }
        }
        // It must still be reported when the barrier that asked for it passes.
        self.wants_progress &= !self.barriers.is_empty();
        outputs
    }
}

impl<T> Drop for Feed<T> {
    fn drop(&mut self) {
        self.cache.lock().mailboxes.remove(self.mailbox);
    }
}
