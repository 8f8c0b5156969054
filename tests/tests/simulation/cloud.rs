//! Cloud replicas that lag, and one connection to them. The caches and feeds are the real ones.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;
use holdfast_cloud::dynamic::cache::{Cache, Doubt, Event};
use holdfast_cloud::dynamic::feed::{Feed, Output};
use holdfast_cloud::dynamic::intake::Intake;
use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Approved, Body, Failure, Frame, Rejected, Verb};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::{Model, Query, resource};

pub struct Replica {
    cache: Arc<Mutex<Cache>>,
    /// How far its watch has come. The cache learns of a version only through an event or a bookmark.
    at: Version,
    /// The events of that version that it has not had yet.
    unread: VecDeque<Event>,
    intake: Intake,
    is_broken: bool,
}

impl Replica {
    pub fn start(model: &Model) -> Self {
        let cache = Arc::new(Mutex::new(Cache::new(model.listing())));
        Self { cache, at: model.version(), unread: VecDeque::new(), intake: Intake::new(&resource()), is_broken: false }
    }

    /// It lists again when it next advances.
    pub fn break_watch(&mut self) {
        self.is_broken = true;
        self.cache.lock().put_in_doubt(Doubt { confirmed: std::time::Instant::now(), reason: "broken".into() });
    }

    /// Takes in one event, or a count. False if it has seen everything.
    pub fn advance(&mut self, model: &Model) -> bool {
        if std::mem::take(&mut self.is_broken) {
            self.relist(model);
        }
        let mut cache = self.cache.lock();
        // The count may come before the last deletion, after it, or too late to be needed.
        let is_due =
            |version: &Version| (version + self.unread.len() as u64).is_multiple_of(2) || self.at == model.version();
        if let Some(version) = self.intake.uncounted().filter(is_due) {
            self.intake.counted(&mut cache, model.select(Query::All, version).len());
            return true;
        }
        let lags = !self.unread.is_empty() || self.at < model.version();
        if lags && self.unread.is_empty() {
            self.at += 1;
            self.unread = model.events(self.at).into();
        }
        if let Some(event) = self.unread.pop_front() {
            self.intake.take(&mut cache, event).unwrap();
        }
        lags
    }

    /// It can come between two events of its own version.
    pub fn bookmark(&mut self) {
        self.intake.take(&mut self.cache.lock(), Event::Bookmark(self.at)).unwrap();
    }

    fn relist(&mut self, model: &Model) {
        self.cache.lock().replace(model.listing());
        (self.at, self.unread) = (model.version(), VecDeque::new());
        self.intake.restart();
    }
}

struct Running {
    feed: Feed<u64>,
    scope: Scope,
    held: Version,
    /// A feed gets its turn only when it was woken, as in the real cloud.
    wake: Arc<Notify>,
}

/// Versions that a subscription has passed without events: after `from`, up to `to`.
pub struct Gap {
    pub scope: Scope,
    pub from: Version,
    pub to: Version,
}

#[derive(Default)]
pub struct Connection {
    pub replica: usize,
    pub to_cloud: VecDeque<Frame>,
    pub to_edge: VecDeque<Frame>,
    feeds: BTreeMap<u64, Running>,
    /// Each open barrier's Application.
    barriers: BTreeMap<u64, u64>,
}

impl Connection {
    pub fn to(replica: usize) -> Self {
        Self { replica, ..Self::default() }
    }

    /// The cloud takes one frame, if there is one.
    pub fn receive(&mut self, replica: &Replica, model: &Model) -> bool {
        let Some(Frame { stream, body: Some(body) }) = self.to_cloud.pop_front() else { return false };
        let scope = |scope: Option<_>| Scope::try_from(scope.unwrap()).unwrap();
        let target = if let Body::Barrier(barrier) = &body { barrier.application } else { stream };
        self.feeds.get(&target).into_iter().for_each(|running| running.wake.notify_one());
        match (body, self.feeds.get_mut(&target)) {
            (Body::Application(application), _) => {
                let verb = application.verb.map(|_| application.verb());
                let scope = scope(application.scope);
                self.to_edge.push_back(Frame::new(stream, Body::Approved(Approved::new(&Verb::ALL))));
                if let Some(held) = application.held {
                    let (gate, wake) = (verb.map(|verb| model.target(scope.clone(), verb)), Arc::new(Notify::new()));
                    wake.notify_one();
                    let feed = Feed::new(replica.cache.clone(), scope.clone().into(), held, gate, wake.clone());
                    self.feeds.insert(stream, Running { feed, scope, held: held.version, wake });
                }
            }
            (Body::Barrier(barrier), Some(running)) => {
                if barrier.version > 0 {
                    running.feed.report_progress();
                }
                running.feed.barrier(model.target(scope(barrier.scope.clone()), barrier.verb()), stream);
                self.barriers.insert(stream, target);
            }
            (Body::Barrier(_), None) => {
                self.to_edge.push_back(Frame::new(stream, Body::Rejected(Failure::unavailable("ended").into())))
            }
            (Body::Held(held), Some(running)) => {
                running.held = held.version;
                running.feed.held(held);
            }
            (Body::Inventory(inventory), Some(running)) => running.feed.inventory(inventory),
            (Body::Cancel(_), _) => self.end(stream),
            _ => {}
        }
        true
    }

    fn end(&mut self, stream: u64) {
        self.feeds.remove(&stream);
        for (barrier, _) in self.barriers.extract_if(.., |_, application| *application == stream) {
            self.to_edge.push_back(Frame::new(barrier, Body::Rejected(Failure::unavailable("ended").into())));
        }
    }

    /// Ends one Application.
    pub fn reject(&mut self, random: &mut Rng, why: Rejected) {
        if let Some(stream) = random.choice(self.feeds.keys().copied()) {
            self.to_edge.push_back(Frame::new(stream, Body::Rejected(why)));
            self.end(stream);
        }
    }

    pub fn report_progress(&mut self) {
        for running in self.feeds.values_mut() {
            running.feed.report_progress();
            running.wake.notify_one();
        }
    }

    /// Gives one feed a turn. False if none was woken.
    pub fn send(&mut self, random: &mut Rng, gaps: &mut Vec<Gap>) -> bool {
        let mut streams: Vec<_> = self.feeds.keys().copied().collect();
        random.shuffle(&mut streams);
        let is_woken = |stream: &u64| futures::FutureExt::now_or_never(self.feeds[stream].wake.notified()).is_some();
        let Some(stream) = streams.into_iter().find(is_woken) else { return false };
        let running = self.feeds.get_mut(&stream).unwrap();
        for output in running.feed.next(random.usize(1..600)) {
            running.wake.notify_one();
            self.to_edge.push_back(match output {
                Output::Send(body) => {
                    if let Body::Commit(commit) = &body
                        && running.held > 0
                    {
                        gaps.push(Gap { scope: running.scope.clone(), from: running.held, to: commit.version });
                    }
                    Frame::new(stream, body)
                }
                Output::Stale(_) => Frame::new(stream, Body::Stale(Default::default())),
                Output::Passed(barrier, passed) => {
                    self.barriers.remove(&barrier);
                    Frame::new(barrier, Body::Passed(passed))
                }
            });
        }
        true
    }
}
