//! Keeps a cache current, as a step function: goes from one watch to the next, and lists again after any break.

use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Failure;
use parking_lot::Mutex;

use super::cache::{Cache, Doubt, Event, Listing};
use super::intake::{Intake, Late};

/// How long a watch may bring nothing, while something waits for it, before it gives way to a new list.
pub const STALL: Duration = Duration::from_secs(10);
/// An edge can cause that wait, so it is heeded only this often.
const STALL_RELIST_INTERVAL: Duration = Duration::from_secs(300);
/// Edges are told of a new reason for the same outage only this often.
const NEWS_INTERVAL: Duration = Duration::from_secs(60);

/// What is to be done next. Whatever fails at the watch is answered with [`Input::Broken`].
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Take an event that has arrived already, or answer with [`Input::Drained`].
    Poll,
    /// Wait for an event, or answer with [`Input::Stalled`] after [`STALL`].
    Wait,
    /// Count the objects that there were at this version.
    Count(Version),
    /// Open the next watch, from this version.
    Renew(Version),
    /// Give the watch up, and answer with [`Input::Broken`].
    Abandon(Fault),
    /// After a pause, list and open a watch from there.
    ListAgain,
    /// The last step.
    Fail(Failure),
}

/// Why a watch is given up.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// An event has come for a version that was taken to be whole.
    Late,
    Lags,
}

/// The answer to a `Step`.
pub enum Input {
    Event(Event),
    Drained,
    Stalled,
    Counted(usize),
    /// The watch has ended when it was asked to, so nothing is missing.
    Expired,
    Renewed,
    Broken(Doubt),
    Listed(Result<Listing, Failure>),
}

/// From a break of the watch to the next list.
struct Outage {
    /// When the apiserver last showed that nothing was missing.
    confirmed: Instant,
    /// The reason that the edges were last given for a list that failed, and when.
    told: Option<(String, Instant)>,
}

/// The rules that keep one cache current.
pub struct Follower {
    cache: Arc<Mutex<Cache>>,
    scope: Scope,
    intake: Intake,
    outage: Option<Outage>,
    /// A feed was waiting for the cache at the last stall, and no event has come since.
    was_awaited: bool,
    /// When a stall last led to a list.
    last_stall: Option<Instant>,
}

impl Follower {
    /// Begins to follow, once a watch from the cache's version is open. The first step is [`Step::Poll`].
    pub fn new(cache: Arc<Mutex<Cache>>, scope: &Scope) -> Self {
        let (scope, intake) = (scope.clone(), Intake::new(&scope.resource));
        Self { cache, scope, intake, outage: None, was_awaited: false, last_stall: None }
    }

    /// Takes in an input, and gives what is to be done next.
    pub fn step(&mut self, input: Input, now: Instant) -> Step {
        let was_awaited = std::mem::take(&mut self.was_awaited);
        match input {
            Input::Event(event) => match self.intake.take(&mut self.cache.lock(), event) {
                Ok(()) => Step::Poll,
                Err(Late) => Step::Abandon(Fault::Late),
            },
            // Only now, since a later event would have made the count needless.
            Input::Drained => self.intake.uncounted().map_or(Step::Wait, Step::Count),
            Input::Counted(left) => {
                self.intake.counted(&mut self.cache.lock(), left);
                Step::Wait
            }
            Input::Stalled => self.stalled(was_awaited, now),
            Input::Expired => Step::Renew(self.cache.lock().version()),
            Input::Renewed => self.restart(),
            Input::Broken(doubt) => {
                self.outage = Some(Outage { confirmed: doubt.confirmed, told: None });
                self.cache.lock().put_in_doubt(doubt);
                Step::ListAgain
            }
            Input::Listed(Ok(listing)) => {
                self.outage = None;
                self.cache.lock().replace(listing);
                self.restart()
            }
            Input::Listed(Err(why)) if why.is_unavailable() => {
                self.tell_edges(why.message(), now);
                Step::ListAgain
            }
            Input::Listed(Err(why)) => Step::Fail(why),
        }
    }

    /// The new watch starts at the cache's version, so it brings the events that were held back again.
    fn restart(&mut self) -> Step {
        self.intake.restart();
        Step::Poll
    }

    /// Not every resource has bookmarks, so the version that a feed waits for may never come.
    fn stalled(&mut self, was_awaited: bool, now: Instant) -> Step {
        let may_list = self.last_stall.is_none_or(|last| now > last + STALL_RELIST_INTERVAL);
        let is_awaited = may_list && self.cache.lock().mailboxes.any_waits();
        if (is_awaited && was_awaited) || self.intake.unfinished().is_some() {
            self.last_stall = Some(now);
            return Step::Abandon(Fault::Lags);
        }
        self.was_awaited = is_awaited;
        Step::Wait
    }

    fn tell_edges(&mut self, reason: String, now: Instant) {
        let Some(Outage { confirmed, told }) = &mut self.outage else { return };
        if told.as_ref().is_none_or(|(last, at)| *last != reason && now > *at + NEWS_INTERVAL) {
            tracing::warn!(scope = %self.scope, reason, "an informer waits for the apiserver");
            self.cache.lock().put_in_doubt(Doubt { confirmed: *confirmed, reason: reason.clone() });
            *told = Some((reason, now));
        }
    }
}
