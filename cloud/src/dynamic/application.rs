//! One Application from start to end: authorises it, finds its informer, and runs its feed.

use std::sync::Arc;
use std::time::Duration;

use holdfast_common::connection::Stream;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Approved, Body, Empty, Failure, Held, Inventory, Passed, Stale, Verb};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use super::Controller;
use super::cache::{Cache, Target};
use super::feed::{Feed, Output, Recipient};
use super::grant::{self, Grant};
use super::informers::Lease;
use super::source::not_replicable;
use crate::apiserver::{Actor, Identity};

/// What a frame should weigh on the link: little enough to cross a slow one between two cuts.
const FRAME_ON_LINK: usize = 24 << 10;
const BUDGET: std::ops::RangeInclusive<usize> = (16 << 10)..=(256 << 10);
const RECHECK_RETRY: Duration = Duration::from_secs(30);

/// How a message shows that a rule for the cloud is missing.
pub const MAY_NOT_INFORM: &str = "the cloud's account may not list and watch";

/// What reaches an Application while it runs. Boxed, as a channel allocates room for 32 at once.
pub type BarrierQueue = mpsc::Sender<Box<Message>>;

pub enum Message {
    Held(Held),
    /// With its share of the memory that the edge may occupy, until the sync that it leads to is over.
    Inventory(Inventory, OwnedSemaphorePermit),
    Barrier {
        target: Option<Target>,
        wants_progress: bool,
        ticket: Ticket,
    },
}

pub struct Ticket {
    pub passed: oneshot::Sender<Passed>,
    /// A barrier that has timed out takes memory until its Application gets to it.
    pub _room: OwnedSemaphorePermit,
}

/// What the Applications and barriers of one connection share.
pub struct Applicant {
    pub controller: Arc<Controller>,
    pub identity: Arc<Identity>,
    /// So that one edge cannot take all of the cloud's turns at the apiserver.
    pub application_turns: Semaphore,
    pub barrier_turns: Semaphore,
    /// So that the frames of its syncs do not pile up while the link is slow.
    pub sync_turns: Semaphore,
    /// So that the scans of its scopes take one processor at most.
    pub scan_turn: Semaphore,
    pub recipient: Recipient,
    /// For the inventories and barriers that its Applications have taken from their streams.
    pub handed_bytes: Arc<Semaphore>,
    /// The edge's last connection ended inside a frame. Frames then keep their first size, so that the next
    /// connection makes the same ones and can resume whichever this one ends in.
    pub was_cut_short: bool,
    /// Ticks when access is to be checked again: for all at once, so that the edge's disk wakes once.
    pub recheck: watch::Sender<()>,
}

impl Applicant {
    pub fn room(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Failure> {
        let room = self.handed_bytes.clone().try_acquire_many_owned(bytes as u32);
        room.map_err(|_| Failure::limit("too many inventories and barriers wait for this edge's Applications"))
    }
}

pub struct Application<'a> {
    pub applicant: Arc<Applicant>,
    pub stream: &'a Stream,
    pub actor: Actor,
    pub scope: Arc<Scope>,
    /// The verbs of the edge's grant.
    pub granted: Vec<Verb>,
}

struct Following {
    lease: Lease,
    cache: Arc<Mutex<Cache>>,
    feed: Feed<Ticket>,
    wake: Arc<Notify>,
    budget: usize,
    inventory_room: Option<OwnedSemaphorePermit>,
}

/// How an Application ends, unless the edge cancels it.
pub enum End {
    Failed(Failure),
    Restored,
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// An edge of the first release erases a scope that it is told cannot be replicated.
fn keep_replica(why: Failure) -> Failure {
    if matches!(why, Failure::NotReplicable(_)) { why.into_unavailable() } else { why }
}

impl Application<'_> {
    pub async fn run(
        mut self,
        verb: Option<Verb>,
        held: Option<Held>,
        inbox: mpsc::Receiver<Box<Message>>,
    ) -> Result<(), Failure> {
        let recheck = self.applicant.recheck.subscribe();
        // The futures of the start are large, and would otherwise be kept for as long as the Application lives.
        let started = Box::pin(self.start(verb, held)).await;
        let outcome = match &started {
            Ok(_) | Err(End::Restored) => "approved",
            Err(End::Failed(why)) => match why {
                Failure::Answer(_) => "denied",
                Failure::NotReplicable(_) => "not_replicable",
                Failure::Limit(_) => "limited",
                Failure::Unavailable(_) => "unavailable",
            },
        };
        self.applicant.controller.metrics.applications.get_or_create(&[("outcome", outcome)]).inc();
        let Err(end) = match started {
            Ok(following) => self.serve(following, inbox, recheck).await,
            Err(end) => Err(end),
        };
        match end {
            End::Failed(why) => Err(why),
            End::Restored => self.send(Body::Restored(Empty {})).await.map(drop),
        }
    }

    async fn send(&self, body: Body) -> Result<usize, Failure> {
        Ok(self.stream.send(body).await?)
    }

    async fn start(&mut self, verb: Option<Verb>, held: Option<Held>) -> Result<Option<Box<Following>>, End> {
        let applicant = self.applicant.clone();
        let Applicant { controller, identity, application_turns, .. } = &*applicant;
        let turn = application_turns.acquire().await;
        let gate = match verb {
            Some(verb) => controller.access.probe(&self.actor, &self.scope, verb).await?,
            None => None,
        };
        let Grant { verbs, unproven } = self.check_access(verb).await?;
        drop(turn);
        // A grant that exists is narrowed at once, whatever becomes of the informer.
        let is_renewal = verb.is_none() || !self.granted.is_empty();
        if is_renewal {
            self.approve(verbs.clone()).await?;
        }
        if let Some(why) = unproven {
            return Err(why.into());
        }

        let mut following = None;
        if let Some(held) = held {
            let lease = controller.informers.lease(&self.scope, &identity.name)?;
            let cache = lease.informer.synced().await.map_err(|why| match self.explain(why) {
                why if verb.is_none() || held.version > 0 => keep_replica(why),
                why => why,
            })?;
            let wake = Arc::new(Notify::new());
            wake.notify_one();
            let feed =
                Feed::to(applicant.recipient.clone(), cache.clone(), self.scope.clone(), held, gate, wake.clone());
            let following = following.insert(Box::new(Following {
                lease,
                cache,
                feed,
                wake,
                budget: 2 * BUDGET.start(),
                inventory_room: None,
            }));
            self.check_restored(following, held).await?;
        }
        if !is_renewal {
            self.approve(verbs).await?;
        }
        Ok(following)
    }

    /// `known` is a verb that the caller was just seen to have.
    async fn check_access(&self, known: Option<Verb>) -> Result<Grant, Failure> {
        let verdicts = self.applicant.controller.access.verbs(&self.actor, &self.scope, known).await?;
        match verdicts.undecided.first() {
            // The edge has a grant and has not said of what, so any answer might narrow it.
            Some((_, why)) if known.is_none() && self.granted.is_empty() => Err(why.clone()),
            _ => grant::decide(&self.scope, &self.granted, verdicts),
        }
    }

    async fn approve(&mut self, verbs: Vec<Verb>) -> Result<(), Failure> {
        self.granted = verbs;
        self.send(Body::Approved(Approved::new(&self.granted))).await.map(drop)
    }

    async fn check_restored(&self, following: &Following, held: Held) -> Result<(), End> {
        let _turn = self.applicant.application_turns.acquire().await;
        let restored = following.lease.informer.is_restored(&following.cache, held.version.max(held.floor)).await?;
        if restored { Err(End::Restored) } else { Ok(()) }
    }

    /// An informer fails as the cloud, which is not always an answer to the caller.
    fn explain(&self, why: Failure) -> Failure {
        match (&why, why.code()) {
            (Failure::Answer(_), 403) => {
                let resource = &self.scope.resource;
                let message = format!(
                    "{MAY_NOT_INFORM} {resource}: add the rule \
                     {{apiGroups: [{:?}], resources: [{:?}], verbs: [list, watch]}} to the chart's edgeAccess.rules \
                     or cloudAccess.rules",
                    resource.group, resource.plural
                );
                Failure::NotReplicable(Status::forbidden(message).into())
            }
            (Failure::Answer(_), 405 | 406) => not_replicable(&self.scope, why.message()),
            _ => why,
        }
    }

    async fn serve(
        &mut self,
        mut following: Option<Box<Following>>,
        mut inbox: mpsc::Receiver<Box<Message>>,
        mut recheck: watch::Receiver<()>,
    ) -> Result<std::convert::Infallible, End> {
        let mut retry = None;
        loop {
            let step = async {
                match &mut following {
                    Some(following) => self.idle(following, &mut inbox).await,
                    None => std::future::pending().await,
                }
            };
            let due = async {
                match retry {
                    Some(at) => Box::pin(tokio::time::sleep_until(at)).await,
                    None => recheck.changed().await.unwrap_or_default(),
                }
            };
            tokio::select! {
                biased;
                () = due => {
                    retry = Box::pin(self.recheck()).await?;
                    following.iter_mut().for_each(|following| following.feed.report_progress());
                }
                message = step => {
                    let Some(following) = &mut following else { continue };
                    if let Some(message) = message? {
                        Box::pin(self.receive(following, *message)).await?;
                    }
                }
            }
            if let Some(following) = &mut following {
                self.flush(following).await?;
            }
        }
    }

    /// Waits until there may be something to do.
    async fn idle(
        &self,
        following: &Following,
        inbox: &mut mpsc::Receiver<Box<Message>>,
    ) -> Result<Option<Box<Message>>, Failure> {
        tokio::select! {
            biased;
            Some(message) = inbox.recv() => Ok(Some(message)),
            body = self.stream.message() => Ok(match *body? {
                Body::Held(held) => Some(Box::new(Message::Held(held))),
                Body::Inventory(inventory) => {
                    let room = self.applicant.room(Body::Inventory(inventory.clone()).encoded_len())?;
                    Some(Box::new(Message::Inventory(inventory, room)))
                }
                _ => None,
            }),
            () = following.wake.notified() => Ok(None),
            why = following.lease.informer.failed() => Err(keep_replica(self.explain(why))),
        }
    }

    /// Gives the time to try again, if the apiserver could not say.
    async fn recheck(&mut self) -> Result<Option<tokio::time::Instant>, Failure> {
        let turn = self.applicant.application_turns.acquire().await;
        let grant = self.check_access(None).await;
        drop(turn);
        let later = Some(tokio::time::Instant::now() + RECHECK_RETRY);
        match grant {
            Ok(Grant { verbs, unproven }) => self.approve(verbs).await.map(|()| unproven.and(later)),
            Err(why) if why.is_unavailable() => Ok(later),
            Err(why) => Err(why),
        }
    }

    async fn receive(&self, following: &mut Following, message: Message) -> Result<(), End> {
        match message {
            Message::Held(held) => {
                self.check_restored(following, held).await?;
                following.feed.held(held);
            }
            Message::Inventory(inventory, room) => {
                following.inventory_room.get_or_insert(room);
                following.feed.inventory(inventory);
            }
            Message::Barrier { target, wants_progress, ticket } => {
                following.feed.retain_barriers(|ticket| !ticket.passed.is_closed());
                if wants_progress {
                    following.feed.report_progress();
                }
                // For a caller that may not list, the informer as it is will do.
                let any = || Target { scope: (*self.scope).clone(), version: 0, identities: Default::default() };
                following.feed.barrier(target.unwrap_or_else(any), ticket);
            }
        }
        Ok(())
    }

    /// Sends one step of the feed, and makes sure of another turn if there was one.
    async fn flush(&self, following: &mut Following) -> Result<(), Failure> {
        let _sync_turn = match following.feed.is_syncing() {
            true => Some(Box::pin(self.applicant.sync_turns.acquire()).await),
            false => None,
        };
        let scan_turn = self.applicant.scan_turn.acquire().await;
        let outputs = following.feed.next(following.budget);
        drop(scan_turn);
        for output in outputs {
            following.wake.notify_one();
            match output {
                Output::Send(body) => {
                    let raw = body.encoded_len();
                    let is_objects = matches!(body, Body::Objects(_));
                    let ends_sync = matches!(body, Body::Commit(_) | Body::Resync(_));
                    let on_link = self.send(body).await?;
                    following.inventory_room.take_if(|_| ends_sync);
                    if is_objects && !self.applicant.was_cut_short {
                        following.budget = (raw * FRAME_ON_LINK / on_link.max(1)).clamp(*BUDGET.start(), *BUDGET.end());
                    }
                }
                Output::Passed(ticket, passed) => _ = ticket.passed.send(passed),
                Output::Stale(doubt) => {
                    let (seconds, reason) = (doubt.confirmed.elapsed().as_secs(), doubt.reason.clone());
                    self.send(Body::Stale(Stale { seconds, reason })).await?;
                }
            }
        }
        Ok(())
    }
}
