//! The view keeps the promises under random changes, outages, restarts and derivations. It runs the real engine on a
//! real store, with a derivation of its own.

mod cluster;
mod marks;

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_agent::serve::watch::{Event, Progress, Watch, WatchOptions};
use holdfast_proto::Version;
use holdfast_proto::api::object::Record;
use holdfast_proto::wire::{Approved, Body, Credential, Frame, Verb};
use holdfast_replica::LogLimits;
use holdfast_replica::auth::Caller;
use holdfast_replica::catalog::Catalog;
use holdfast_replica::engine::Engine;
use holdfast_replica::input::{Ask, Command, Input, Need};
use holdfast_replica::reading::read::{Freshness, Read, Served, Step};
use holdfast_replica::store::{FILE_NAME, Store};
use holdfast_tests::api::{name, version};
use serde_json::Value;
use tempfile::TempDir;

use self::cluster::{Cluster, Objects, scope};
use self::marks::Marks;

const SEEDS: u64 = 50;
const STEPS: usize = 120;

/// A client that lists, and then watches from wherever it last was.
#[derive(Default)]
struct Informer {
    objects: Objects,
    version: Version,
    takes_bookmarks: bool,
    watch: Option<Watch>,
}

struct Trial {
    random: fastrand::Rng,
    cluster: Cluster,
    marks: Option<Marks>,
    engine: Option<Engine>,
    /// That of the Application, while the link is up.
    stream: Option<u64>,
    /// For the engine's next batch.
    inputs: Vec<Input>,
    /// Of the last list from the view, if that still exists.
    version: Version,
    seen: BTreeMap<&'static str, u32>,
    directory: TempDir,
}

fn parse(record: Record<'_>) -> Value {
    serde_json::from_slice(record.json).unwrap()
}

fn without_versions(objects: &Objects) -> Objects {
    let mut objects = objects.clone();
    objects.values_mut().for_each(|object| object["metadata"]["resourceVersion"] = Value::Null);
    objects
}

impl Trial {
    fn new(seed: u64) -> Self {
        let (cluster, marks, engine, stream, inputs, version, seen) = Default::default();
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let random = fastrand::Rng::with_seed(seed);
        let mut trial = Self { random, cluster, marks, engine, stream, inputs, version, seen, directory };
        trial.restart();
        trial.connect();
        trial.commit();
        trial
    }

    fn count(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    fn catalog(&self) -> Arc<Catalog> {
        self.engine.as_ref().unwrap().catalog().borrow().clone()
    }

    fn has_view(&self) -> bool {
        self.catalog().view_of(&scope()).is_some()
    }

    fn commit(&mut self) -> Vec<Frame> {
        self.engine.as_mut().unwrap().process(std::mem::take(&mut self.inputs), 0)
    }

    fn derive(&mut self, marks: Option<Marks>) {
        let command = Command::Derive(marks.clone().map(|marks| Arc::new(marks) as _));
        self.inputs.push(Input::Command(command, tokio::sync::oneshot::channel().0));
        self.marks = marks;
    }

    fn restart(&mut self) {
        (self.engine, self.stream) = (None, None);
        let engine = Engine::new(Store::open(&self.directory.path().join(FILE_NAME)).unwrap()).unwrap();
        let limits = LogLimits { events: self.random.choice([2, 10, 100]).unwrap(), step: 2, ..LogLimits::default() };
        self.engine.insert(engine).limit_logs(limits);
        self.derive(self.marks.clone());
    }

    fn connect(&mut self) {
        let (caller, credential) = (Caller::Edge, Credential::EDGE);
        let ask = Ask { need: Need::Follow, caller, credential, verb: Verb::List, scope: scope().into() };
        let (reader, _waits) = tokio::sync::oneshot::channel();
        self.inputs.extend([Input::Connected, Input::Ask(ask, reader)]);
        self.stream = Some(self.commit()[0].stream);
        self.send(Body::Approved(Approved::new(&Verb::ALL)));
        for body in self.cluster.sync() {
            self.send(body);
        }
    }

    fn send(&mut self, body: Body) {
        self.inputs.extend(self.stream.map(|stream| Input::Frame(Frame::new(stream, body))));
    }

    /// One batch of the engine.
    fn step(&mut self) {
        match self.random.u8(..16) {
            0 => self.restart(),
            1 | 2 if self.stream.is_none() => self.connect(),
            1 => {
                self.inputs.push(Input::Disconnected { silent_for: Default::default() });
                self.stream = None;
            }
            3 => self.derive(None),
            4..8 => {
                let marks = Marks::random(&mut self.random);
                self.derive(Some(marks));
            }
            _ => {}
        }
        for _ in 0..self.random.choice([0, 1, 1, 1, 3, 25]).unwrap() {
            if let Some(body) = self.cluster.change(&mut self.random, self.stream.is_some()) {
                self.send(body);
            }
        }
        self.commit();
    }

    fn read(&self, verb: Verb, freshness: Freshness) -> Option<(Read, Served)> {
        let mut read = Read::new(Caller::Edge, Credential::EDGE, verb, scope().into(), freshness);
        read.offline = Some("no barrier is needed".into());
        match read.step(&self.catalog(), &self.engine.as_ref().unwrap().reader()) {
            Step::Serve(served) => Some((read, served)),
            Step::Refuse(reply) if reply.code == 410 => None,
            _ => panic!("{freshness:?} is not answered"),
        }
    }

    fn list(&self) -> (Objects, Version) {
        let cursor = self.read(Verb::List, Freshness::Newest).unwrap().1.cursor;
        let (mut scan, mut objects) = (cursor.scan(None, None).unwrap(), Objects::new());
        while !scan.done {
            let keep = |record: Record<'_>| {
                objects.insert(name(&parse(record)).into(), parse(record));
                Ok(())
            };
            cursor.list(&mut scan, keep).unwrap();
        }
        (objects, cursor.version)
    }

    fn check_list(&mut self) -> Objects {
        let ((listed, at), sent) = (self.list(), self.cluster.sent.clone());
        let marks = self.marks.as_ref().filter(|_| self.has_view());
        assert!(marks.is_some() || self.marks.is_none(), "the view does not start");
        let expected = marks.map_or(sent.clone(), |marks| marks.apply(&sent));
        assert_eq!(without_versions(&listed), without_versions(&expected));
        for (name, object) in &listed {
            assert!(version(object) <= at);
            match sent.get(name) {
                Some(clusters) if object["mark"].is_null() => assert_eq!(object, clusters),
                Some(clusters) => assert_ne!(version(object), version(clusters)),
                None => self.count("added object"),
            }
        }
        assert!(self.version <= at || !self.has_view(), "a list goes backwards");
        self.version = if self.has_view() { at } else { 0 };
        listed
    }

    /// Takes the informer as far as it can go, or has it leave on the way. True if it is up to date.
    fn advance(&mut self, informer: &mut Informer) -> bool {
        let Some(mut watch) = informer.watch.take() else {
            match self.read(Verb::Watch, Freshness::Resume(informer.version)) {
                Some((read, Served { cursor, .. })) => {
                    self.count("resumed watch");
                    let options = WatchOptions { bookmarks: informer.takes_bookmarks, ..WatchOptions::default() };
                    informer.watch = Some(Watch::new(&read, cursor, options, &self.catalog()).unwrap());
                }
                None => (informer.objects, informer.version) = self.list(),
            }
            return false;
        };
        let (is_view, mut left) = (watch.cursor.subscription.is_view(), self.random.choice([1, 2, 999, 999]).unwrap());
        let progress = watch.step(&self.catalog(), |event| {
            if left > 0 {
                informer.apply(event, is_view);
            }
            left -= 1;
            Ok(())
        });
        match progress {
            Ok(Progress::More | Progress::UpToDate) if left > 0 => informer.watch = Some(watch),
            Ok(_) => {}
            Err(holdfast_replica::store::Error::Expired) => (informer.objects, informer.version) = self.list(),
            Err(error) => panic!("{error}"),
        }
        informer.watch.is_some() && matches!(progress, Ok(Progress::UpToDate))
    }

    /// Each record is there for as long as a row points to it, and no longer.
    fn check_records(&self) {
        let store = rusqlite::Connection::open(self.directory.path().join(FILE_NAME)).unwrap();
        let ids = |sql| -> Vec<i64> {
            store.prepare(sql).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
        };
        assert_eq!(
            ids("SELECT id FROM records ORDER BY 1"),
            ids("SELECT DISTINCT abs(record) FROM objects ORDER BY 1")
        );
    }
}

impl Informer {
    fn apply(&mut self, event: Event<'_>, is_view: bool) {
        let (object, was_there, is_there) = match event {
            Event::Added(record) => (parse(record), false, true),
            Event::Modified(record) => (parse(record), true, true),
            Event::Deleted(record) => (parse(record), true, false),
            Event::Bookmark(at) | Event::InitialEnd(at) => return self.version = at,
        };
        let name = name(&object).to_owned();
        if is_view {
            let is_own = !object["mark"].is_null();
            assert!(!is_own || version(&object) > self.version, "{object} comes after {}", self.version);
            assert_eq!(self.objects.contains_key(&name), was_there, "{object}");
            assert!(self.objects.get(&name).is_none_or(|old| old["metadata"]["uid"] == object["metadata"]["uid"]));
        }
        self.version = version(&object);
        self.objects.remove(&name);
        self.objects.extend(is_there.then_some((name, object)));
    }
}

#[test]
fn the_view_is_what_its_derivation_makes_of_the_cluster_for_lists_and_watches() {
    let mut seen = BTreeMap::<_, u32>::new();
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut trial = Trial::new(seed);
        let mut informers =
            [true, true, false].map(|takes_bookmarks| Informer { takes_bookmarks, ..Informer::default() });
        for _ in 0..STEPS {
            let (had_view, engine) = (trial.has_view(), trial.stream);
            trial.step();
            let listed = trial.check_list();
            if had_view && !trial.has_view() {
                trial.count("ended view");
            }
            for (informer, one_in) in informers.iter_mut().zip([1, 5, 2]) {
                // Its cursor does not outlast the store's connection.
                if engine != trial.stream || trial.stream.is_none() {
                    informer.watch = None;
                }
                if trial.random.u8(..one_in) == 0 {
                    while !trial.advance(informer) {}
                    assert_eq!(informer.objects, listed);
                }
            }
        }
        trial.check_records();
        trial.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
    }
    for what in ["added object", "ended view", "resumed watch"] {
        assert!(seen.get(what) > Some(&(SEEDS as u32)), "too few of {what}: {seen:?}");
    }
}
