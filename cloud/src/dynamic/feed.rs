//! The cloud's half of a subscription: brings one edge level with a cache, and keeps it there.
//!
//! ```text
//! Waiting ──► Offered ──► Sending ──► Live ──► Asked ──► Waiting
//!    └── nothing held, or the same ──┘   (letters were lost)
//! ```

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::digest::{Buckets, Digest};
use holdfast_proto::object::Object;
use holdfast_proto::scope::Scope;
use holdfast_proto::wire::{Body, Changes, Commit, Empty, Held, Inventory, Objects, Offer, Passed};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::cache::{Cache, Target};
use super::mailbox::{Letter, MailboxId};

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
    Waiting(Held),
    Offered(Box<Sync>),
    Sending(Box<Sync>),
    /// The edge has every change up to this version.
    Live(Version),
}

/// A first sync or a catch-up.
struct Sync {
    objects: VecDeque<Arc<Object>>,
    kinds: u64,
    commit: Commit,
}

struct Barrier<T> {
    target: Target,
    ticket: T,
}

pub struct Feed<T> {
    cache: Arc<Mutex<Cache>>,
    mailbox: MailboxId,
    scope: Arc<Scope>,
    state: State,
    /// What a first sync must reach, so that it is no older than the read that asked for it.
    gate: Option<Box<Target>>,
    barriers: Vec<Barrier<T>>,
    wants_progress: bool,
}

impl<T> Feed<T> {
    /// `wake` is notified when [`Feed::next`] may have more.
    pub fn new(
        cache: Arc<Mutex<Cache>>,
        scope: Arc<Scope>,
        held: Held,
        gate: Option<Target>,
        wake: Arc<Notify>,
    ) -> Self {
        let mailbox = cache.lock().mailboxes.add(scope.clone(), wake);
        let (state, gate) = (State::Waiting(held), gate.map(Box::new));
        Self { cache, mailbox, scope, state, gate, barriers: Vec::new(), wants_progress: false }
    }

    pub fn held(&mut self, held: Held) {
        if matches!(self.state, State::Asked) {
            self.state = State::Waiting(held);
        }
    }

    pub fn inventory(&mut self, inventory: Inventory) {
        self.state = match std::mem::replace(&mut self.state, State::Asked) {
            State::Offered(mut sync) => {
                let buckets = Buckets::for_objects(sync.objects.len());
                let differing: HashSet<usize> = inventory.buckets.iter().map(|&index| index as usize).collect();
                let mut surplus: HashSet<u64> = inventory.hashes.into_iter().collect();
                sync.objects
                    .retain(|it| differing.contains(&buckets.index(it.key.as_bytes())) && !surplus.remove(&it.hash));
                sync.commit.dropped = surplus.into_iter().collect();
                sync.commit.dropped.sort_unstable();
                State::Sending(sync)
            }
            other => other,
        };
    }

    pub fn barrier(&mut self, target: Target, ticket: T) {
        self.barriers.push(Barrier { target, ticket });
    }

    pub fn retain_barriers(&mut self, keep: impl Fn(&T) -> bool) {
        self.barriers.retain(|barrier| keep(&barrier.ticket));
    }

    /// Tells the edge the cache's version even if nothing in the scope has changed. That costs it a disk write.
    pub fn report_progress(&mut self) {
        self.wants_progress = true;
    }

    /// `budget` is roughly how many bytes of objects one frame may stand for.
    pub fn next(&mut self, budget: usize) -> Vec<Output<T>> {
        match &mut self.state {
            State::Asked | State::Offered(_) => Vec::new(),
            &mut State::Waiting(held) => self.start(held, budget),
            State::Sending(sync) if sync.objects.is_empty() => {
                let commit = std::mem::take(&mut sync.commit);
                self.state = State::Live(commit.version);
                vec![Output::Send(Body::Commit(commit))]
            }
            State::Sending(sync) => {
                let (mut records, mut size) = (Vec::new(), 0);
                while size < budget
                    && let Some(object) = sync.objects.pop_front()
                {
                    size += object.record.len();
                    records.push(object.record.clone());
                }
                vec![Output::Send(Body::Objects(Objects { kinds: sync.kinds, records }))]
            }
            &mut State::Live(level) => self.follow(level, budget),
        }
    }

    fn start(&mut self, held: Held, budget: usize) -> Vec<Output<T>> {
        let mut cache = self.cache.lock();
        let objects: VecDeque<_> = cache.select(&self.scope).cloned().collect();
        let mut digest = Digest::default();
        objects.iter().for_each(|object| digest.add(object.key.as_bytes(), object.hash));
        let same = held.digest == digest.0 && held.kinds == cache.kinds_digest;
        let lags = cache.version() < held.version && !same;
        if lags || self.gate.as_ref().is_some_and(|gate| !cache.has_reached(gate)) {
            cache.mailboxes.wait(self.mailbox);
            return Vec::new();
        }
        if let Some(mailbox) = cache.mailboxes.get(self.mailbox) {
            mailbox.open();
        }
        let commit = Commit {
            version: cache.version().max(held.version),
            digest: digest.0,
            dropped: Vec::new(),
            kinds: (held.kinds != cache.kinds_digest).then(|| (*cache.kinds).clone()),
        };
        let objects = if same { VecDeque::new() } else { objects };
        let sync = Box::new(Sync { objects, kinds: cache.kinds_digest, commit });
        drop(cache);

        self.gate = None;
        if same || held.count == 0 {
            self.state = State::Sending(sync);
            return self.next(budget);
        }
        let mut buckets = Buckets::for_objects(sync.objects.len());
        sync.objects.iter().for_each(|object| buckets.add(object.key.as_bytes(), object.hash));
        self.state = State::Offered(sync);
        vec![Output::Send(Body::Offer(Offer { buckets: buckets.sums() }))]
    }

    fn follow(&mut self, level: Version, budget: usize) -> Vec<Output<T>> {
        let mut cache = self.cache.lock();
        let Some(mailbox) = cache.mailboxes.get(self.mailbox) else { return Vec::new() };
        let letters = mailbox.take(budget);
        // A letter that the edge has passed shows that a lagging cache only looked the same by chance.
        if mailbox.is_broken() || letters.first().is_some_and(|letter| letter.version() <= level) {
            mailbox.close();
            self.state = State::Asked;
            return vec![Output::Send(Body::Resync(Empty {}))];
        }
        let (version, passed) = match letters.last().filter(|_| !mailbox.is_empty()) {
            Some(last) => (last.version(), Vec::new()),
            None => {
                (cache.version().max(level), self.barriers.extract_if(.., |it| cache.has_reached(&it.target)).collect())
            }
        };
        if !self.barriers.is_empty() {
            cache.mailboxes.wait(self.mailbox);
        }
        drop(cache);

        let mut outputs = Vec::new();
        let progress = self.wants_progress && version > level;
        // It must still be reported when the barrier that asked for it passes.
        self.wants_progress &= !self.barriers.is_empty();
        if progress || !letters.is_empty() {
            self.state = State::Live(version);
            let changes = letters.iter().map(Letter::encode).collect();
            outputs.push(Output::Send(Body::Changes(Changes { version, changes })));
        }
        outputs.extend(passed.into_iter().map(|Barrier { target, ticket }| {
            Output::Passed(ticket, Passed { equal_until: version, cluster: target.version })
        }));
        outputs
    }
}

impl<T> Drop for Feed<T> {
    fn drop(&mut self) {
        self.cache.lock().mailboxes.remove(self.mailbox);
    }
}
