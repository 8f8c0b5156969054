//! Two edges, two cloud replicas and the cluster, and the moves that can be made among them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use holdfast_common::mux::Event;
use holdfast_proto::wire::{Body, Credential, Frame, Verb};
use holdfast_replica::Catalog;
use holdfast_replica::engine::Engine;
use holdfast_replica::input::Input;
use holdfast_replica::reading::read::Freshness;

use crate::cloud::Surroundings;
use crate::edge::Edge;
use crate::informer::Replica;
use crate::link::{Carried, Connection};
use crate::model::{Model, Query, State};
use crate::readers::Ending;
use crate::reflectors::Reflector;
use crate::rights::EDGES;

pub type Counts = BTreeMap<&'static str, u64>;

pub struct Simulation {
    pub random: Rng,
    pub model: Model,
    pub replicas: [Replica; 2],
    /// The one that moves are made at.
    pub edge: Edge,
    other_edge: Edge,
    pub faults: bool,
    pub now: Instant,
    pub counts: Counts,
    traced: bool,
}

impl Simulation {
    pub fn new(seed: u64) -> Self {
        // The view draws its versions from this.
        fastrand::seed(seed);
        let model = Model::new();
        Self {
            random: Rng::with_seed(seed),
            replicas: [Replica::start(&model), Replica::start(&model)],
            model,
            edge: Edge::new(EDGES[0]),
            other_edge: Edge::new(EDGES[1]),
            faults: false,
            now: Instant::now(),
            counts: Counts::new(),
            traced: std::env::var_os("HOLDFAST_SEED").is_some(),
        }
    }

    pub fn switch_edges(&mut self) {
        std::mem::swap(&mut self.edge, &mut self.other_edge);
    }

    pub fn at_each_edge(&mut self, act: impl Fn(&mut Self)) {
        for _ in EDGES {
            act(self);
            self.switch_edges();
        }
    }

    pub fn engine(&self) -> &Engine {
        self.edge.engine.as_ref().unwrap()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.edge.catalog()
    }

    pub fn count(&mut self, name: &'static str) {
        *self.counts.entry(name).or_default() += 1;
    }

    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.traced {
            println!("{:3} {}: {:.300}", self.model.version(), self.edge.name, what.to_string());
        }
    }

    pub fn process(&mut self, inputs: Vec<Input>) {
        let mut feed_weight = 0;
        for input in &inputs {
            match input {
                Input::Frame(frame) => {
                    self.trace(format_args!("to the edge: {frame:?}"));
                    feed_weight += frame.body.as_ref().map_or(0, Body::feed_weight);
                }
                Input::Ask(ask, _) => self.trace(format_args!("asked: {:?} {:?} {}", ask.need, ask.verb, ask.scope)),
                Input::Connected => self.trace(format_args!("connected")),
                _ => {}
            }
        }
        let before = self.catalog();
        let frames = self.edge.engine.as_mut().unwrap().process(inputs, 0);
        frames.iter().for_each(|frame| self.trace(format_args!("to the cloud: {frame:?}")));
        if let Some(connection) = &mut self.edge.connection {
            frames.into_iter().for_each(|frame| connection.edge.post(frame.stream, frame.body.unwrap()));
            connection.edge.feed_written(feed_weight);
        }
        let is_disk_full = self.edge.view.as_ref().is_some_and(|view| view.is_disk_full);
        assert!(is_disk_full || before.fault.is_some() || self.catalog().fault.is_none(), "{:?}", self.catalog().fault);
        self.note_commit();
        self.edge.check_steady_grants();
        self.count_changes(&before, &self.catalog());
    }

    fn count_changes(&mut self, before: &Catalog, after: &Catalog) {
        if before.grants.keys().any(|key| !after.grants.contains_key(key)) {
            self.count("withdrawn grant");
        }
        if before.view_of(&Query::All.scope()).is_some() && after.view_of(&Query::All.scope()).is_none() {
            self.count("ended view");
        }
        if before.tokens.keys().any(|token| !after.tokens.contains_key(token)) {
            self.count("retired token");
        }
        for (id, now) in after.subscriptions.iter().filter(|(_, it)| it.head.tail < it.head.seq) {
            if before.subscriptions.get(id).is_some_and(|it| it.head.tail < now.head.tail) {
                self.count("trimmed log");
            }
        }
    }

    pub fn restart_edge(&mut self) {
        self.trace(format_args!("restarted"));
        self.edge.restart();
        self.repeat_plan();
    }

    pub fn cut(&mut self) {
        if let Some(connection) = self.edge.connection.take() {
            self.trace(format_args!("cut"));
            self.edge.remnants = connection.into_remnants();
            self.edge.reflectors().for_each(Reflector::end_forwarded_watch);
            self.process(vec![Input::Disconnected { silent_for: Duration::ZERO }]);
        }
    }

    pub fn connect(&mut self) {
        if self.edge.connection.is_none() {
            let remnants = std::mem::take(&mut self.edge.remnants);
            self.edge.connection = Some(Connection::new(self.edge.name, self.random.usize(..2), remnants));
            self.process(vec![Input::Connected]);
        }
    }

    /// Moves things one step: on the way to the cloud, in the cloud, or at the edge. False if there was nothing to move.
    pub fn carry(&mut self, place: u8) -> bool {
        match place {
            0 => self.edge.connection.as_mut().is_some_and(Connection::carry_up),
            1 => self.work_in_cloud(),
            _ => self.deliver(),
        }
    }

    fn work_in_cloud(&mut self) -> bool {
        let Self { edge: Edge { connection: Some(connection), gaps, .. }, replicas, model, random, faults, .. } = self
        else {
            return false;
        };
        let replica = &replicas[connection.replica];
        let has_worked = connection.cloud.work(&mut Surroundings { replica, model, random, gaps, has_jitter: *faults });
        // With faults, a frame may be left half sent.
        let most = if *faults { random.usize(1..4) } else { usize::MAX };
        let carried: Vec<_> = std::iter::from_fn(|| connection.carry_down()).take(most).collect();
        for message in &carried {
            match message {
                Carried::Chunk => self.count("chunk"),
                Carried::Resumption => self.count("resumed frame"),
                Carried::Other => {}
            }
        }
        if self.faults && matches!(carried.last(), Some(Carried::Chunk)) && self.random.u8(..3) == 0 {
            self.cut();
            self.connect();
        }
        has_worked || !carried.is_empty()
    }

    fn deliver(&mut self) -> bool {
        let Some(connection) = &mut self.edge.connection else { return false };
        let batch = self.random.usize(1..4).min(connection.to_edge.len());
        let for_engine = |event| match event {
            Event::Frame(frame) => frame,
            Event::Opened(..) => panic!("the cloud opens a stream"),
        };
        let frames: Vec<Frame> = connection
            .to_edge
            .drain(..batch)
            .filter_map(|frame| connection.edge.receive(frame))
            .map(for_engine)
            .collect();
        for frame in &frames {
            match &frame.body {
                Some(Body::Offer(_)) => self.count("catch-up"),
                Some(Body::Resync(_)) => self.count("resync"),
                Some(Body::Changes(it)) if it.changes.windows(2).any(|two| two[0].what == two[1].what) => {
                    self.count("shared version")
                }
                _ => {}
            }
        }
        if !frames.is_empty() {
            self.process(frames.into_iter().map(Input::Frame).collect());
        }
        batch > 0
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
        self.read_as(Credential::EDGE, verb, query, freshness)
    }

    pub fn read_as(&mut self, credential: Credential, verb: Verb, query: Query, freshness: Freshness) -> Option<State> {
        let mut request = self.request_as(credential, query, verb, freshness);
        for _ in 0..10 {
            match self.poll(&mut request) {
                None => self.drain(),
                Some(Ending::Served(served)) => return Some(self.check(&request, &served)),
                Some(_) => return None,
            }
        }
        panic!("does not converge: a read of {query:?} never ends");
    }
}
