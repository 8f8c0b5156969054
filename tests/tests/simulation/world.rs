//! The schedule: each step is drawn from the seed, and nothing else decides what happens.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use holdfast_edge::replica::Catalog;
use holdfast_edge::replica::engine::Engine;
use holdfast_edge::replica::input::Input;
use holdfast_edge::replica::reading::read::Freshness;
use holdfast_edge::store::{FILE_NAME, Store};
use holdfast_proto::Version;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{Body, Cause, Failure, Rejected, Verb};
use tempfile::TempDir;

use crate::clients::{Ending, Request, Watcher};
use crate::cloud::{Connection, Gap, Replica};
use crate::model::{Model, Query, State};

const STEPS: usize = 500;

pub type Counts = BTreeMap<&'static str, u64>;

pub struct Simulation {
    pub random: Rng,
    pub model: Model,
    pub replicas: [Replica; 2],
    pub connection: Option<Connection>,
    pub faults: bool,
    traced: bool,
    pub gaps: Vec<Gap>,
    /// How far each read has been answered.
    pub latest: BTreeMap<(Query, Verb), Version>,
    requests: Vec<Request>,
    watchers: Vec<Watcher>,
    counts: Counts,
    engine: Option<Engine>,
    pub directory: TempDir,
}

impl Simulation {
    pub fn new(seed: u64) -> Self {
        let (mut random, model) = (Rng::with_seed(seed), Model::new());
        let mut simulation = Self {
            watchers: (0..2).map(|_| Watcher::new(Query::draw(&mut random))).collect(),
            replicas: [Replica::start(&model), Replica::start(&model)],
            random,
            model,
            connection: None,
            faults: true,
            traced: std::env::var_os("HOLDFAST_SEED").is_some(),
            gaps: Vec::new(),
            latest: BTreeMap::new(),
            requests: Vec::new(),
            counts: Counts::new(),
            engine: None,
            // In memory, where a sync costs nothing.
            directory: tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap(),
        };
        simulation.restart_edge();
        simulation
    }

    pub fn engine(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.engine().catalog().borrow().clone()
    }

    pub fn count(&mut self, name: &'static str) {
        *self.counts.entry(name).or_default() += 1;
    }

    fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.traced {
            println!("{:3} {:.300}", self.model.version(), what.to_string());
        }
    }

    pub fn process(&mut self, inputs: Vec<Input>) {
        for input in &inputs {
            match input {
                Input::Frame(frame) => self.trace(format_args!("to the edge: {frame:?}")),
                Input::Ask(ask, _) => self.trace(format_args!("asked: {:?} {:?} {}", ask.need, ask.verb, ask.scope)),
                Input::Connected => self.trace(format_args!("connected")),
                _ => {}
            }
        }
        let frames = self.engine.as_mut().unwrap().process(inputs, 0);
        frames.iter().for_each(|frame| self.trace(format_args!("to the cloud: {frame:?}")));
        self.connection.iter_mut().for_each(|connection| connection.to_cloud.extend(frames.clone()));
        assert_eq!(self.catalog().fault, None);
    }

    /// All that was not committed is lost, as in a crash.
    pub fn restart_edge(&mut self) {
        (self.engine, self.connection) = (None, None);
        self.requests.clear();
        self.watchers.iter_mut().for_each(Watcher::disconnect);
        self.engine = Some(Engine::new(Store::open(&self.directory.path().join(FILE_NAME)).unwrap()).unwrap());
    }

    pub fn cut(&mut self) {
        if self.connection.take().is_some() {
            self.process(vec![Input::Disconnected { silent_for: Duration::ZERO }]);
        }
    }

    pub fn connect(&mut self) {
        if self.connection.is_none() {
            self.connection = Some(Connection::to(self.random.usize(..2)));
            self.process(vec![Input::Connected]);
        }
    }

    /// Moves frames one step, in one of three places. False if there was nothing to move.
    pub fn carry(&mut self, place: u8) -> bool {
        let Some(connection) = &mut self.connection else { return false };
        match place {
            0 => connection.receive(&self.replicas[connection.replica], &self.model),
            1 => connection.send(&mut self.random, &mut self.gaps),
            _ => {
                let batch = self.random.usize(1..4).min(connection.to_edge.len());
                let frames: Vec<_> = connection.to_edge.drain(..batch).collect();
                for frame in &frames {
                    match frame.body {
                        Some(Body::Offer(_)) => self.count("catch-up"),
                        Some(Body::Resync(_)) => self.count("resync"),
                        Some(Body::Changes(ref it)) if it.changes.windows(2).any(|two| two[0].what == two[1].what) => {
                            self.count("shared version")
                        }
                        _ => {}
                    }
                }
                self.process(frames.into_iter().map(Input::Frame).collect());
                batch > 0
            }
        }
    }

    fn fault(&mut self, replica: usize) {
        match (self.random.u8(..10), &mut self.connection) {
            (0..=3, _) => self.cut(),
            (4, _) => self.restart_edge(),
            (5, connection) => {
                if connection.as_ref().is_some_and(|it| it.replica == replica) {
                    self.cut();
                }
                self.replicas[replica] = Replica::start(&self.model);
            }
            (6, _) => self.replicas[replica].break_watch(),
            (7, Some(connection)) => connection.reject(&mut self.random, Failure::unavailable("down").into()),
            (8, Some(connection)) => {
                connection.reject(&mut self.random, Rejected::new(Cause::Answer, Status::forbidden("withdrawn")))
            }
            (_, connection) => connection.iter_mut().for_each(Connection::report_progress),
        }
    }

    fn begin_read(&mut self) {
        let query = Query::draw(&mut self.random);
        let verb = if matches!(query, Query::Name(_)) && self.random.u8(..4) > 0 { Verb::Get } else { Verb::List };
        let some_version = self.random.u64(..=self.model.version());
        let freshness = [Freshness::Newest, Freshness::Newest, Freshness::AtLeast(0), Freshness::AtLeast(some_version)]
            [self.random.usize(..4)];
        self.requests.push(self.request(query, verb, freshness));
        self.advance_read(self.requests.len() - 1);
    }

    fn advance_read(&mut self, index: usize) {
        let mut request = self.requests.swap_remove(index);
        match self.poll(&mut request) {
            None => self.requests.push(request),
            Some(Ending::Served(served)) => _ = self.check(&request, &served),
            Some(_) => {}
        }
    }

    fn advance_watchers(&mut self, chosen: std::ops::Range<usize>) {
        let mut watchers = std::mem::take(&mut self.watchers);
        watchers[chosen].iter_mut().for_each(|watcher| self.advance_watcher(watcher));
        self.watchers = watchers;
    }

    pub fn run(mut self) -> Counts {
        // Each seed has its own weather.
        let (faults, paces) = (self.random.u8(1..6), [self.random.u8(1..=10), self.random.u8(1..=10)]);
        for _ in 0..STEPS {
            let which = self.random.usize(..2);
            match self.random.u8(..100) {
                roll if roll < faults => self.fault(which),
                0..=9 => self.connect(),
                10..=19 => self.model.write(&mut self.random),
                20..=34 => {
                    (0..self.random.u8(..=paces[which]) / 2).for_each(|_| _ = self.replicas[which].advance(&self.model))
                }
                35 => self.replicas[which].bookmark(),
                36 => self.process(vec![Input::Tick(Duration::from_secs(5))]),
                37..=45 => self.begin_read(),
                46..=57 if !self.requests.is_empty() => {
                    let index = self.random.usize(..self.requests.len());
                    self.advance_read(index);
                }
                58..=67 => self.advance_watchers(which..which + 1),
                roll => (0..self.random.u8(1..5)).for_each(|_| _ = self.carry(roll % 3)),
            }
        }
        self.converge();
        self.counts
    }

    /// Runs until no frame moves any more.
    pub fn drain(&mut self) {
        for replica in &mut self.replicas {
            while replica.advance(&self.model) {}
            replica.bookmark();
        }
        for _ in 0..10_000 {
            if [0, 1, 2].map(|place| self.carry(place)) == [false; 3] {
                return;
            }
        }
        panic!("does not converge: frames never stop");
    }

    /// A whole read, on a link without faults.
    pub fn read(&mut self, query: Query, freshness: Freshness) -> Option<State> {
        self.read_with(Verb::List, query, freshness)
    }

    pub fn read_with(&mut self, verb: Verb, query: Query, freshness: Freshness) -> Option<State> {
        let mut request = self.request(query, verb, freshness);
        for _ in 0..10 {
            match self.poll(&mut request) {
                None => self.drain(),
                Some(Ending::Served(served)) => return Some(self.check(&request, &served)),
                Some(_) => return None,
            }
        }
        panic!("does not converge: a read of {query:?} never ends");
    }

    fn converge(&mut self) {
        self.faults = false;
        self.connect();
        for _ in 0..10 {
            self.drain();
            self.process(vec![Input::Tick(Duration::from_secs(20))]);
            self.advance_watchers(0..2);
            (0..self.requests.len()).rev().for_each(|index| self.advance_read(index));
        }
        if let Some(request) = self.requests.first() {
            panic!("does not converge: {request} never ends");
        }
        let now = self.model.version();
        for watcher in &self.watchers {
            assert_eq!(
                watcher.state,
                self.model.select(watcher.query, now),
                "does not converge: a watcher of {:?}",
                watcher.query
            );
        }
        for query in [Query::Name("a"), Query::Label("1"), Query::NotLabel("2"), Query::All] {
            assert_eq!(
                self.read(query, Freshness::AtLeast(0)),
                Some(self.model.select(query, now)),
                "does not converge: {query:?}"
            );
        }
    }
}
