//! The reads that wait for the cloud. Opens the Applications and barriers that they need, and tells them the outcome.

use std::collections::{BTreeMap, VecDeque};

use holdfast_proto::Version;
use holdfast_proto::wire::{self, Body, Failure, MAX_BARRIERS};
use tokio::sync::oneshot;

use crate::applications::{Application, Applications, Stage, Wants};
use crate::catalog::{FeedState, GrantKey};
use crate::grants::Refusal;
use crate::grants::room::{self, MAX_GRANTS, MAX_GRANTS_PER_CALLER, Room, SLACK};
use crate::holdings::Holdings;
use crate::input::{Ask, Need, Outcome};
use crate::store::Result;
use crate::store::rows::SubscriptionId;

const MAX_WAITING: usize = 1024;
/// Half the cloud's limit, which may count a barrier for a moment after it has answered it.
const OPEN_BARRIERS: usize = MAX_BARRIERS / 2;

type Readers = Vec<oneshot::Sender<Outcome>>;

/// All who ask the same.
struct Waiting {
    ask: Ask,
    readers: Readers,
}

/// The reads that wait for the cloud, or to be told their outcome.
#[derive(Default)]
pub struct Waiters {
    queue: VecDeque<Waiting>,
    /// Those whose barrier has been sent, by its stream. Nobody joins them: it began before a later read did.
    barriers: BTreeMap<u64, Waiting>,
    /// They are told once the batch is on disk.
    decided: Vec<(Readers, Outcome)>,
}

impl Waiters {
    /// Lets a read wait with those that ask the same. A new one is rejected if the link is down or too many wait.
    pub fn add(&mut self, ask: Ask, reader: oneshot::Sender<Outcome>, is_connected: bool) {
        self.queue.retain_mut(|waiting| {
            waiting.readers.retain(|reader| !reader.is_closed());
            !waiting.readers.is_empty()
        });
        if let Some(same) = self.queue.iter_mut().find(|waiting| waiting.ask == ask) {
            return same.readers.push(reader);
        }
        let waiting = Waiting { ask, readers: vec![reader] };
        match self.queue.len() {
            _ if !is_connected => self.decide(waiting, Failure::unavailable("the link to the cloud is down")),
            MAX_WAITING.. => self.decide(waiting, Failure::limit("too many different reads wait for the cloud")),
            _ => self.queue.push_back(waiting),
        }
    }

    fn decide(&mut self, waiting: Waiting, outcome: impl Into<Outcome>) {
        self.decided.push((waiting.readers, outcome.into()));
    }

    /// Tells the decided reads their outcome. To be called once the batch is on disk.
    pub fn tell_decided(&mut self) {
        for (readers, outcome) in self.decided.drain(..) {
            for reader in readers {
                let _ = reader.send(outcome.clone());
            }
        }
    }

    /// Moves each read on, as far as it can go.
    pub fn serve(&mut self, applications: &mut Applications, holdings: &mut Holdings) -> Result<()> {
        for _ in 0..self.queue.len() {
            let Some(waiting) = self.queue.pop_front() else { break };
            match waiting.ask.need {
                _ if waiting.readers.iter().all(|reader| reader.is_closed()) => {}
                _ if !holdings.disk.is_writable() => self.decide(waiting, Outcome::LookAgain),
                Need::Follow => self.follow(waiting, applications, holdings)?,
                Need::Barrier { subscription, version } => {
                    self.barrier(waiting, subscription, version, applications, holdings);
                }
            }
        }
        Ok(())
    }

    fn follow(&mut self, waiting: Waiting, applications: &mut Applications, holdings: &mut Holdings) -> Result<()> {
        let Ask { caller, credential, verb, scope, .. } = waiting.ask.clone();
        let is_granted = holdings.grants.allows(&caller, verb, &scope);
        let is_covered = holdings.subscriptions.iter().any(|it| it.covers(&scope) && it.is_followed());
        if is_granted && is_covered {
            self.decide(waiting, Outcome::LookAgain);
            return Ok(());
        }
        let is_syncing = applications.values().any(|it| it.follows() && it.scope == scope);
        let is_asked_for =
            applications.values().any(|it| !it.is_approved() && it.caller == caller && it.scope == scope);
        let key = (caller, scope);
        if is_asked_for || (is_granted && is_syncing) {
            self.queue.push_back(waiting);
        } else if has_room_for(&key, applications, holdings) {
            self.queue.push_back(waiting);
            let wants = if is_covered || is_syncing { Wants::Access } else { Wants::Objects };
            applications.open(key, credential, Stage::Asked(verb), wants, holdings)?;
        } else {
            let full = format!(
                "this edge follows at most {MAX_GRANTS} scopes, and {MAX_GRANTS_PER_CALLER} for one caller, and all are in use"
            );
            self.decide(waiting, Failure::limit(full));
        }
        Ok(())
    }

    fn barrier(
        &mut self,
        waiting: Waiting,
        id: SubscriptionId,
        version: Version,
        applications: &mut Applications,
        holdings: &Holdings,
    ) {
        let Some(subscription) = holdings.subscriptions.all().get(&id).filter(|it| it.is_followed()) else {
            return self.decide(waiting, Outcome::LookAgain);
        };
        let feeding = applications.iter().find(|(_, it)| it.subscription == Some(id)).map(|(stream, _)| stream);
        let Some(application) = feeding else {
            // Someone waits, so try again now.
            applications.resume(|scope| *scope == *subscription.scope);
            return self.queue.push_back(waiting);
        };
        if subscription.following != FeedState::Live || self.barriers.len() >= OPEN_BARRIERS {
            return self.queue.push_back(waiting);
        }
        let Ask { scope, credential, verb, .. } = &waiting.ask;
        let (scope, credential, verb) = (Some((&**scope).into()), Some(credential.clone()), (*verb).into());
        let barrier = wire::Barrier { application, scope, credential, verb, version };
        self.barriers.insert(applications.open_stream(Body::Barrier(barrier)), waiting);
    }

    /// Whether the stream is that of an open barrier.
    pub fn has_barrier(&self, stream: u64) -> bool {
        self.barriers.contains_key(&stream)
    }

    /// Decides the reads of a barrier by the cloud's answer to it.
    pub fn end_barrier(&mut self, stream: u64, body: Body, holdings: &mut Holdings, now: u64) {
        let Some(waiting) = self.barriers.remove(&stream) else { return };
        let Ask { need, caller, credential, verb, scope } = &waiting.ask;
        let through = match need {
            Need::Barrier { subscription, .. } => holdings.subscriptions.all().get(subscription),
            Need::Follow => None,
        };
        let live = through.filter(|it| it.following == FeedState::Live).cloned();
        let outcome = match (body, live) {
            (Body::Passed(passed), Some(subscription)) => Outcome::Passed(passed, subscription),
            (Body::Rejected(why), live) => match Failure::from(why) {
                why @ Failure::Answer(_) => {
                    holdings.heed(&Refusal { caller, credential, verb: Some(*verb), scope, why: &why }, now);
                    why.into()
                }
                why if live.is_some() => why.into(),
                _ => Outcome::LookAgain,
            },
            // The subscription fell out of step on the way, so what was sent before may not have been applied.
            _ => Outcome::LookAgain,
        };
        self.decide(waiting, outcome);
    }

    /// Decides the reads for which the end of this Application is the answer.
    pub fn rejected(&mut self, application: &Application, why: &Failure) {
        let Application { credential, scope, subscription, .. } = application;
        let is_its_answer = |ask: &Ask| match (why, ask.need) {
            // A verdict holds for the very read that it was given on.
            (Failure::Answer(_), Need::Follow) => {
                application.verb() == Some(ask.verb) && ask.credential == *credential && ask.scope == *scope
            }
            (Failure::Answer(_), Need::Barrier { .. }) => false,
            (_, Need::Follow) => ask.scope == *scope,
            (_, Need::Barrier { subscription: id, .. }) => Some(id) == *subscription,
        };
        let (answered, others) = std::mem::take(&mut self.queue).into_iter().partition(|it| is_its_answer(&it.ask));
        self.queue = others;
        for waiting in answered {
            self.decide(waiting, why.clone());
        }
    }

    /// Rejects all waiting reads, since their connection is gone.
    pub fn link_lost(&mut self) {
        for waiting in std::mem::take(&mut self.barriers).into_values().chain(std::mem::take(&mut self.queue)) {
            self.decide(waiting, Failure::unavailable("the link to the cloud was lost"));
        }
    }

    /// Has the waiting reads look again, after a write has failed. What this batch has written is lost, so no barrier
    /// of it has passed.
    pub fn store_failed(&mut self) {
        for (_, outcome) in self.decided.iter_mut().filter(|(_, outcome)| matches!(outcome, Outcome::Passed(..))) {
            *outcome = Outcome::LookAgain;
        }
        // The barriers stay, without readers: the cloud counts them, and its answer may be a verdict.
        let interrupted = self.barriers.values_mut().chain(&mut self.queue).flat_map(|it| it.readers.drain(..));
        self.decided.push((interrupted.collect(), Outcome::LookAgain));
        self.queue.clear();
    }
}

fn has_room_for(key: &GrantKey, applications: &Applications, holdings: &Holdings) -> bool {
    let its_own = applications.values().filter(|it| it.caller == key.0).count();
    let may_ask = applications.values().count() < MAX_GRANTS + SLACK && its_own < MAX_GRANTS_PER_CALLER + SLACK;
    holdings.grants.all().contains_key(key)
        || (may_ask && !matches!(room::find(&holdings.catalog(), &key.0), Room::Full))
}
