//! One connected edge, as its feeds see it: its share of the apiserver, of the processors and of memory.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use holdfast_common::mux::MAX_HELD_BYTES;
use holdfast_proto::wire::{Failure, MAX_PERMITS, Passed};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot, watch};

use super::barrier::{self, Barrier};
use super::feed::Recipient;
use super::{Backend, freshness};
use crate::apiserver::{Actor, Identity};
use crate::authz::access::Asker;
use crate::authz::wider::Questions;
use crate::coalescer::{Need, Urgency};
use crate::informers::cache::Target;
use crate::informers::informer::Informer;

/// How many requests one edge's Applications, and its barriers, may have at the apiserver at once, and how many
/// frames its syncs may have waiting.
const TURNS: usize = 8;
/// The edge has stopped waiting by then.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(6);
/// What a barrier takes beside its frame.
const BARRIER_BYTES: usize = 512;

/// With fewer Applications, reviews of wider scopes would save too little to be worth their memory.
const MANY_APPLICATIONS: usize = 32;

/// What the Applications and barriers of one connection share.
pub struct Applicant {
    pub backend: Arc<Backend>,
    pub identity: Arc<Identity>,
    pub recipient: Recipient,
    /// So that one edge cannot take all of the cloud's turns at the apiserver.
    pub application_turns: Semaphore,
    barrier_turns: Semaphore,
    /// So that the frames of its syncs do not pile up while the link is slow.
    pub sync_turns: Semaphore,
    /// So that the scans of its scopes take one processor at most.
    pub scan_turn: Semaphore,
    /// For the permits that it has the hub check, each of which is a review at every recheck.
    pub permit_places: Semaphore,
    /// For the inventories and barriers that its feeds hold.
    handed_bytes: Arc<Semaphore>,
    /// The edge's last connection ended inside a frame. Frames then keep their first size, so that the next
    /// connection makes the same ones and can resume whichever this one ends in.
    pub was_cut_short: bool,
    /// Ticks when access is to be checked again: for all at once, so that the edge's disk wakes once.
    pub recheck: watch::Sender<()>,
    questions: Questions,
}

/// The way back to whoever waits on a barrier.
pub struct Ticket {
    pub passed: oneshot::Sender<Passed>,
    /// A barrier that has timed out takes memory until its Application gets to it.
    _room: OwnedSemaphorePermit,
}

/// A barrier, what its read has seen, and its ticket.
type Probed = (Barrier, Option<Target>, Ticket);

/// The barriers that wait for their Application to take them. Their tickets' room bounds it. A channel would cost a
/// kilobyte for each Application, most of which never see a barrier.
#[derive(Default)]
pub struct BarrierQueue(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Probed>,
    /// That of the Application, once it has one.
    informer: Weak<Informer>,
}

/// A handle that adds to a [`BarrierQueue`], for as long as that lives.
#[derive(Clone)]
pub struct BarrierSender {
    queue: Weak<Mutex<Queue>>,
    wake: Arc<Notify>,
}

impl BarrierQueue {
    /// Gives a handle that adds to this queue. `wake` is that of the Application.
    pub fn sender(&self, wake: Arc<Notify>) -> BarrierSender {
        BarrierSender { queue: Arc::downgrade(&self.0), wake }
    }

    /// Notes the Application's informer, for the reads of later barriers.
    pub fn set_informer(&self, informer: &Arc<Informer>) {
        self.0.lock().informer = Arc::downgrade(informer);
    }

    /// Takes the barrier that has waited longest.
    pub fn take(&self) -> Option<Probed> {
        let queue = &mut self.0.lock().waiting;
        let first = queue.pop_front();
        if queue.is_empty() {
            queue.shrink_to_fit();
        }
        first
    }
}

impl BarrierSender {
    /// Whether the Application has ended.
    pub fn is_closed(&self) -> bool {
        self.queue.strong_count() == 0
    }

    fn informer(&self) -> Option<Arc<Informer>> {
        self.queue.upgrade()?.lock().informer.upgrade()
    }

    /// If the Application has ended, the ticket is dropped, which tells whoever waits.
    fn send(&self, probed: Probed) {
        if let Some(queue) = self.queue.upgrade() {
            queue.lock().waiting.push_back(probed);
            self.wake.notify_one();
        }
    }
}

impl Applicant {
    /// Sets up the turns and the room of an edge that has just connected.
    pub fn new(backend: Arc<Backend>, identity: Identity, recipient: Recipient, was_cut_short: bool) -> Self {
        Self {
            backend,
            identity: Arc::new(identity),
            recipient,
            application_turns: Semaphore::new(TURNS),
            barrier_turns: Semaphore::new(TURNS),
            sync_turns: Semaphore::new(TURNS),
            scan_turn: Semaphore::new(1),
            permit_places: Semaphore::new(MAX_PERMITS),
            handed_bytes: Semaphore::new(MAX_HELD_BYTES).into(),
            was_cut_short,
            recheck: watch::Sender::new(()),
            questions: Questions::default(),
        }
    }

    /// Gives the asker for a review of one of this edge's callers.
    pub fn asker<'a>(&'a self, actor: &'a Actor, need: Need) -> Asker<'a> {
        Asker { actor, need, own_questions: self.has_many_applications().then_some(&self.questions) }
    }

    /// Whether the edge has enough Applications for shared reviews and gathered frames to pay.
    pub fn has_many_applications(&self) -> bool {
        self.recheck.receiver_count() >= MANY_APPLICATIONS
    }

    /// Reserves memory for an inventory or a barrier, or fails if the edge has used up its share.
    pub fn room(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Failure> {
        let room = self.handed_bytes.clone().try_acquire_many_owned(bytes as u32);
        room.map_err(|_| Failure::limit("too many inventories and barriers wait for this edge's Applications"))
    }

    /// Takes a barrier through its read at the apiserver and its Application's feed. Resolves once all that the barrier
    /// waits for has left. `weight` is that of its frame.
    pub async fn pass(
        &self,
        barrier: Barrier,
        weight: usize,
        actor: &Actor,
        application: &BarrierSender,
    ) -> Result<Passed, Failure> {
        let _room = self.room(weight + BARRIER_BYTES)?;
        let asker = self.asker(actor, Need::now(Urgency::ReadWaits));
        let pass = async {
            let (turn, informer) = (self.barrier_turns.acquire().await, application.informer());
            let seen =
                freshness::for_barrier(&self.backend, &asker, &barrier, informer.as_deref(), &self.scan_turn).await?;
            drop(turn);
            let (passed, passing) = oneshot::channel();
            application.send((barrier, seen, Ticket { passed, _room }));
            passing.await.map_err(|_| barrier::orphaned())
        };
        let late = |_| Failure::unavailable("the cloud could not catch up with its apiserver in time");
        tokio::time::timeout(BARRIER_TIMEOUT, pass).await.map_err(late)?
    }
}
