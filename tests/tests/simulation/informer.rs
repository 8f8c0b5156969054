//! A cloud replica's informer: the real follower and cache, behind a watch that lags.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use holdfast_cloud::informers::cache::{Cache, Doubt, Event};
use holdfast_cloud::informers::follower::{Fault, Follower, Input, Step};
use holdfast_proto::Version;
use parking_lot::Mutex;

use crate::model::{Model, Query};

pub struct Replica {
    pub cache: Arc<Mutex<Cache>>,
    follower: Follower,
    step: Step,
    /// How far its watch has come. The cache learns of a version only through an event or a bookmark.
    at: Version,
    /// The events of that version that it has not had yet.
    unread: VecDeque<Event>,
    /// It stands still: the follower's own intervals are minutes.
    now: Instant,
}

impl Replica {
    pub fn start(model: &Model) -> Self {
        let cache = Arc::new(Mutex::new(Cache::new(model.listing())));
        let follower = Follower::new(cache.clone(), &Query::All.scope());
        Self { cache, follower, step: Step::Poll, at: model.version(), unread: VecDeque::new(), now: Instant::now() }
    }

    fn broken(&self) -> Input {
        Input::Broken(Doubt { confirmed: self.now, reason: "broken".into() })
    }

    /// Something happens to its watch, if it is listening to one.
    fn interrupt(&mut self, input: Input) {
        if matches!(self.step, Step::Poll | Step::Wait) {
            self.step = self.follower.step(input, self.now);
        }
    }

    pub fn break_watch(&mut self) {
        self.interrupt(self.broken());
    }

    /// It can end between two events of one version.
    pub fn expire_watch(&mut self) {
        self.interrupt(Input::Expired);
    }

    pub fn stall(&mut self) {
        self.interrupt(Input::Stalled);
    }

    /// It can come between two events of its own version.
    pub fn bookmark(&mut self) {
        self.interrupt(Input::Event(Event::Bookmark(self.at)));
    }

    /// Carries out one step. False if it has seen everything, or cannot reach the apiserver.
    pub fn advance(&mut self, model: &Model) -> bool {
        // So a count may come before the last deletion, after it, or never.
        let is_quick = (self.at + self.unread.len() as u64) % 2 == 1;
        let input = match self.step {
            Step::Poll => is_quick.then(|| self.next_event(model)).flatten().unwrap_or(Input::Drained),
            Step::Wait => match self.next_event(model) {
                Some(event) => event,
                None => return false,
            },
            Step::Count(_) | Step::Renew(_) if model.is_down => self.broken(),
            Step::Count(version) => Input::Counted(model.select(Query::All, version).len()),
            Step::Renew(from) => {
                (self.at, self.unread) = (from, VecDeque::new());
                Input::Renewed
            }
            Step::Abandon(Fault::Lags) => self.broken(),
            Step::ListAgain => {
                (self.at, self.unread) = (model.version(), VecDeque::new());
                Input::Listed(model.reach().map(|()| model.listing()))
            }
            Step::Abandon(Fault::Late) | Step::Fail(_) => panic!("the informer gives up: {:?}", self.step),
        };
        self.step = self.follower.step(input, self.now);
        !model.is_down
    }

    fn next_event(&mut self, model: &Model) -> Option<Input> {
        while self.unread.is_empty() && self.at < model.version() {
            self.at += 1;
            self.unread = model.events(self.at).into();
        }
        self.unread.pop_front().map(Input::Event)
    }
}
