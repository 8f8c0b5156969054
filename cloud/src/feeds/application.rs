//! One Application from start to end, as a step function: authorises it, finds its informer, and runs its feed.
//!
//! ```text
//! Probe ─► Review ─► FindInformer ─► ClusterVersion ─► Started ─► Wait ◄─► Turn ─► Send
//!                                    (if the edge is ahead)        └─► Review, now and then
//! ```

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{self, Approved, Body, Empty, Failure, Inventory, Passed, ReplicaState, Verb};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::barrier::Barrier;
use super::feed::{Feed, Output, Recipient};
use crate::authz::grant::{self, Grant, Verdicts};
use crate::informers::cache::{Cache, Doubt, Target};
use crate::informers::source::not_replicable;

const RECHECK_RETRY: Duration = Duration::from_secs(30);

/// What is to be done next. Unless it names its answer, that is [`Input::Done`]. `T` stands for whoever waits on a barrier.
pub enum Step<T> {
    /// Make the caller's own read. Answer with [`Input::Probed`].
    Probe(Verb),
    /// Ask which verbs the caller has, besides one that it was just seen to have. Answer with [`Input::Reviewed`].
    Review {
        known: Option<Verb>,
    },
    /// Answer with [`Input::Found`].
    FindInformer,
    /// Read the cluster's version. Answer with [`Input::ClusterAt`].
    ClusterVersion,
    /// It is approved, and has all that it needs.
    Started,
    /// The frame must have left before the next step.
    Send(Box<Body>),
    /// Tell the edge that what it has may be old.
    Stale(Arc<Doubt>),
    Pass(T, Passed),
    /// The apiserver could not say, so the next [`Input::Recheck`] is due sooner than usual.
    RecheckIn(Duration),
    /// Answer with [`Input::Turn`] once the feed may work. One that syncs may scan its scope and make a large frame.
    Turn {
        is_syncing: bool,
    },
    /// Answer with whichever of the inputs from [`Input::Woken`] on comes first.
    Wait,
    /// The last step. An error is for the edge.
    End(Result<(), Failure>),
}

/// The answer to a `Step`, or what has ended a wait.
pub enum Input<T> {
    Done,
    Probed(Result<Option<Target>, Failure>),
    Reviewed(Result<Verdicts, Failure>),
    Found(Result<Arc<Mutex<Cache>>, Failure>),
    ClusterAt(Result<Version, Failure>),
    /// `budget` is roughly how many bytes of objects one frame may stand for.
    Turn {
        budget: usize,
    },
    /// [`Application::wake`] was notified.
    Woken,
    /// Access is due to be checked again.
    Recheck,
    InformerFailed(Failure),
    ReplicaState(ReplicaState),
    Inventory(Inventory),
    /// With what its read has seen.
    Barrier(Barrier, Option<Target>, T),
}

/// What only matters until the Application has started.
struct Start {
    /// Of the read that waits for it. `None` if it renews a grant unasked.
    verb: Option<Verb>,
    /// `None` if it asks for access alone.
    held: Option<ReplicaState>,
    /// What the probe has seen.
    gate: Option<Target>,
    /// A new grant is given only once its scope can be followed.
    to_approve: Option<Vec<Verb>>,
}

/// The hub's state of one edge's request to follow a scope for a caller.
pub struct Application<T> {
    pub scope: Arc<Scope>,
    /// Notified when the feed may have more.
    pub wake: Arc<Notify>,
    recipient: Recipient,
    /// The verbs of the edge's grant.
    granted: Vec<Verb>,
    start: Option<Box<Start>>,
    following: Option<(Arc<Mutex<Cache>>, Feed<T>)>,
    /// What the edge says that it holds, while that is checked against the cluster's version.
    unchecked: Option<ReplicaState>,
    due: VecDeque<Step<T>>,
    /// It follows all else that is due.
    is_review_due: bool,
}

impl<T> Application<T> {
    /// Begins an Application from its first frame, or fails if its scope is invalid. Its first input is
    /// [`Input::Done`].
    pub fn new(application: wire::Application, recipient: Recipient) -> Result<Self, Failure> {
        let verb = application.verb.map(|_| application.verb());
        let granted = Verb::ALL.into_iter().filter(|verb| application.granted().any(|it| it == *verb)).collect();
        Ok(Self {
            scope: application.scope.unwrap_or_default().parse()?.into(),
            wake: Arc::default(),
            recipient,
            granted,
            start: Some(Box::new(Start { verb, held: application.held, gate: None, to_approve: None })),
            following: None,
            unchecked: None,
            due: [verb.map_or(Step::Review { known: None }, Step::Probe)].into(),
            is_review_due: false,
        })
    }

    /// Takes in an input, and gives what is to be done next.
    pub fn step(&mut self, input: Input<T>) -> Step<T> {
        if let Err(why) = self.learn(input) {
            self.due.push_back(Step::End(Err(why)));
        }
        self.due.pop_front().unwrap_or_else(|| {
            // A replica has tens of thousands that wait.
            self.due.shrink_to_fit();
            if std::mem::take(&mut self.is_review_due) { Step::Review { known: None } } else { Step::Wait }
        })
    }

    /// Gives the verbs of the edge's grant.
    pub(crate) fn granted(&self) -> &[Verb] {
        &self.granted
    }

    /// Whether the last review has found that the caller could run an informer itself.
    pub(crate) fn may_list_and_watch(&self) -> bool {
        let verbs = self.start.as_ref().and_then(|start| start.to_approve.as_ref()).unwrap_or(&self.granted);
        verbs.contains(&Verb::List) && verbs.contains(&Verb::Watch)
    }

    /// Whether it is still to start, and asks for more than access.
    pub(crate) fn wants_objects(&self) -> bool {
        self.start.as_ref().is_some_and(|start| start.held.is_some())
    }

    /// Forgets the barriers for which nobody waits any more.
    pub fn retain_barriers(&mut self, keep: impl Fn(&T) -> bool) {
        if let Some((_, feed)) = &mut self.following {
            feed.retain_barriers(keep);
        }
    }

    fn learn(&mut self, input: Input<T>) -> Result<(), Failure> {
        match input {
            Input::Done => {}
            Input::Probed(seen) => self.probed(seen?),
            Input::Reviewed(verdicts) if self.start.is_some() => self.first_review(verdicts?)?,
            Input::Reviewed(verdicts) => self.later_review(verdicts)?,
            Input::Found(cache) => self.found(cache)?,
            Input::ClusterAt(version) => self.cluster_is_at(version.map_err(Failure::into_unavailable)?),
            Input::Turn { budget } => self.take_turn(budget),
            Input::Woken => self.tell_feed(|_| {}),
            Input::Recheck => self.recheck(),
            Input::InformerFailed(why) => return Err(self.explain(why)),
            Input::ReplicaState(held) => self.check_held(held),
            Input::Inventory(inventory) => self.tell_feed(|feed| feed.inventory(inventory)),
            Input::Barrier(barrier, seen, ticket) => self.add_barrier(&barrier, seen, ticket),
        }
        Ok(())
    }

    fn probed(&mut self, seen: Option<Target>) {
        let Some(start) = &mut self.start else { return };
        start.gate = seen;
        self.due.push_back(Step::Review { known: start.verb });
    }

    fn first_review(&mut self, verdicts: Verdicts) -> Result<(), Failure> {
        let Some(mut start) = self.start.take() else { return Ok(()) };
        let Grant { verbs, unproven } = self.decide(start.verb, verdicts)?;
        // A grant that exists is narrowed at once, whatever becomes of the informer.
        if start.verb.is_none() || !self.granted.is_empty() {
            self.approve(verbs);
        } else {
            start.to_approve = Some(verbs);
        }
        if let Some(why) = unproven {
            return Err(why);
        }
        let follows = start.held.is_some();
        self.start = Some(start);
        if follows {
            self.due.push_back(Step::FindInformer);
        } else {
            self.finish_start();
        }
        Ok(())
    }

    /// All of an edge's feeds report their progress now, so that it takes one packet and one write.
    fn recheck(&mut self) {
        if self.following.as_ref().is_some_and(|(_, feed)| !feed.is_syncing()) {
            self.tell_feed(Feed::report_progress);
        }
        self.is_review_due = true;
    }

    fn later_review(&mut self, verdicts: Result<Verdicts, Failure>) -> Result<(), Failure> {
        let is_settled = match verdicts.and_then(|verdicts| self.decide(None, verdicts)) {
            Ok(Grant { verbs, unproven }) => {
                if verbs != self.granted {
                    self.approve(verbs);
                }
                unproven.is_none()
            }
            Err(why) if why.is_unavailable() => false,
            Err(why) => return Err(why),
        };
        if !is_settled {
            self.due.push_back(Step::RecheckIn(RECHECK_RETRY));
        }
        Ok(())
    }

    fn decide(&self, known: Option<Verb>, verdicts: Verdicts) -> Result<Grant, Failure> {
        match verdicts.undecided.first() {
            // The edge has a grant and has not said of what, so any answer might narrow it.
            Some((_, why)) if known.is_none() && self.granted.is_empty() => Err(why.clone()),
            _ => grant::decide(&self.scope, &self.granted, verdicts),
        }
    }

    fn approve(&mut self, verbs: Vec<Verb>) {
        self.send(Body::Approved(Approved::new(&verbs)));
        self.granted = verbs;
    }

    fn found(&mut self, cache: Result<Arc<Mutex<Cache>>, Failure>) -> Result<(), Failure> {
        let Some(Start { held: Some(held), gate, .. }) = self.start.as_deref_mut() else { return Ok(()) };
        let (held, gate) = (*held, gate.take());
        let cache = cache.map_err(|why| self.explain(why))?;
        let feed = Feed::new(self.recipient.clone(), cache.clone(), self.scope.clone(), held, gate, self.wake.clone());
        self.following = Some((cache, feed));
        self.check_held(held);
        Ok(())
    }

    /// An edge that is ahead of the cache may only have come from a quicker replica. One that is ahead of the cluster
    /// shows that the cluster was restored from a backup.
    fn check_held(&mut self, held: ReplicaState) {
        let Some((cache, _)) = &self.following else { return };
        if held.version.max(held.floor) <= cache.lock().version() {
            return self.accept_held(held);
        }
        self.unchecked = Some(held);
        self.due.push_back(Step::ClusterVersion);
    }

    fn cluster_is_at(&mut self, version: Version) {
        match self.unchecked.take() {
            Some(held) if version < held.version.max(held.floor) => {
                self.send(Body::Restored(Empty {}));
                self.due.push_back(Step::End(Ok(())));
            }
            Some(held) => self.accept_held(held),
            None => {}
        }
    }

    fn accept_held(&mut self, held: ReplicaState) {
        self.finish_start();
        self.tell_feed(|feed| feed.held(held));
    }

    fn finish_start(&mut self) {
        let Some(start) = self.start.take() else { return };
        if let Some(verbs) = start.to_approve {
            self.approve(verbs);
        }
        self.due.push_back(Step::Started);
    }

    fn add_barrier(&mut self, barrier: &Barrier, seen: Option<Target>, ticket: T) {
        // For a caller that may not list, the informer as it is will do.
        let any = || Target { scope: (*self.scope).clone(), version: 0, identities: Default::default() };
        let target = seen.unwrap_or_else(any);
        self.tell_feed(|feed| {
            if barrier.wants_progress {
                feed.report_progress();
            }
            feed.barrier(target, ticket);
        });
    }

    /// Whatever the feed learns may give it something to send.
    fn tell_feed(&mut self, tell: impl FnOnce(&mut Feed<T>)) {
        if let Some((_, feed)) = &mut self.following {
            tell(feed);
            self.due.push_back(Step::Turn { is_syncing: feed.is_syncing() });
        }
    }

    fn take_turn(&mut self, budget: usize) {
        let Some((_, feed)) = &mut self.following else { return };
        let mut passes = Vec::new();
        for output in feed.next(budget) {
            match output {
                Output::Send(body) => self.due.push_back(Step::Send(body.into())),
                Output::Passed(ticket, passed) => passes.push(Step::Pass(ticket, passed)),
            }
        }
        self.due.extend(feed.take_doubt().map(Step::Stale));
        self.due.extend(passes);
        // There may be more, but a recheck or a barrier gets in first.
        if !self.due.is_empty() {
            self.wake.notify_one();
        }
    }

    fn send(&mut self, body: Body) {
        self.due.push_back(Step::Send(body.into()));
    }

    /// An informer fails as the cloud, which is not always an answer to the caller.
    fn explain(&self, why: Failure) -> Failure {
        match (&why, why.code()) {
            (Failure::Answer(_), 403) => {
                let resource = &self.scope.resource;
                let message = format!(
                    "the cloud's account may not list and watch {resource}: add the rule \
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
}
