//! One node: the real engine on a real store, the hub's real Application for it, and a client that watches.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use holdfast_agent::serve::watch::{Event, Progress, Watch, WatchOptions};
use holdfast_cloud::authz::grant::Verdicts;
use holdfast_cloud::feeds::application::{self, Application, Step};
use holdfast_cloud::feeds::barrier::Barrier;
use holdfast_cloud::feeds::feed::Recipient;
use holdfast_cloud::informers::cache::Cache;
use holdfast_proto::Version;
use holdfast_proto::api::endpoint_slice;
use holdfast_proto::api::object::Record;
use holdfast_proto::wire::{Body, Credential, Frame, Verb};
use holdfast_replica::auth::Caller;
use holdfast_replica::catalog::Catalog;
use holdfast_replica::engine::Engine;
use holdfast_replica::input::{Ask, Input, Need};
use holdfast_replica::reading::read::{self, Freshness, Read, Served};
use holdfast_replica::store::{FILE_NAME, Store};
use holdfast_tests::api::{name, version};
use parking_lot::Mutex;
use serde_json::Value;
use tempfile::TempDir;

use crate::model::{Model, Slices};

/// A barrier's ticket is the cluster's version when it began.
struct Connection {
    stream: u64,
    cache: Arc<Mutex<Cache>>,
    application: Application<Version>,
    step: Step<Version>,
    news: VecDeque<application::Input<Version>>,
}

/// A client that lists, and then watches from wherever it last was.
#[derive(Default)]
pub struct Client {
    pub slices: Slices,
    version: Version,
    watch: Option<Watch>,
}

pub struct Node {
    pub name: &'static str,
    pub client: Client,
    /// How many frames it has been sent.
    pub frames: usize,
    pub barriers: usize,
    /// No list may be older than this.
    floor: Version,
    connection: Option<Connection>,
    engine: Option<Engine>,
    directory: TempDir,
}

fn parse(record: Record<'_>) -> Value {
    serde_json::from_slice(record.json).unwrap()
}

impl Node {
    pub fn new(name: &'static str) -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let (client, frames, barriers, floor, connection, engine) = Default::default();
        let mut node = Self { name, client, frames, barriers, floor, connection, engine, directory };
        node.restart();
        node
    }

    pub fn restart(&mut self) {
        (self.engine, self.connection, self.client.watch, self.barriers) = Default::default();
        self.engine = Some(Engine::new(Store::open(&self.directory.path().join(FILE_NAME)).unwrap()).unwrap());
    }

    fn process(&mut self, inputs: Vec<Input>) -> Vec<Frame> {
        self.engine.as_mut().unwrap().process(inputs, 0)
    }

    fn catalog(&self) -> Arc<Catalog> {
        self.engine.as_ref().unwrap().catalog().borrow().clone()
    }

    /// Ends any connection, and connects to the replica with this cache.
    pub fn connect(&mut self, cache: &Arc<Mutex<Cache>>) {
        self.process(vec![Input::Disconnected { silent_for: Default::default() }]);
        let scope = endpoint_slice::all().into();
        let ask =
            Ask { need: Need::Follow, caller: Caller::Edge, credential: Credential::EDGE, verb: Verb::List, scope };
        let (reader, _waits) = tokio::sync::oneshot::channel();
        let Frame { stream, body } = self.process(vec![Input::Connected, Input::Ask(ask, reader)]).remove(0);
        let Some(Body::Application(first)) = body else { panic!("{body:?}") };
        let mut application = Application::new(first, Recipient::in_site(self.name)).unwrap();
        let step = application.step(application::Input::Done);
        self.connection = Some(Connection { stream, cache: cache.clone(), application, step, news: VecDeque::new() });
        self.barriers = 0;
    }

    pub fn begin_barrier(&mut self, model: &Model) {
        if let Some(connection) = &mut self.connection {
            let barrier = Barrier { scope: endpoint_slice::all(), verb: Verb::List, wants_progress: false };
            connection.news.push_back(application::Input::Barrier(barrier, Some(model.target()), model.version()));
            self.barriers += 1;
        }
    }

    pub fn recheck(&mut self) {
        self.connection.iter_mut().for_each(|it| it.news.push_back(application::Input::Recheck));
    }

    /// Carries out one step of its Application. False if that has to wait.
    pub fn work(&mut self, model: &Model) -> bool {
        use application::Input as Answer;
        let Some(mut it) = self.connection.take() else { return false };
        let input = match std::mem::replace(&mut it.step, Step::Wait) {
            Step::Probe(_) => Some(Answer::Probed(Ok(Some(model.target())))),
            Step::Review { .. } => {
                Some(Answer::Reviewed(Ok(Verdicts { allowed: Verb::ALL.into(), undecided: Vec::new() })))
            }
            Step::FindInformer => Some(Answer::Found(Ok(it.cache.clone()))),
            Step::ClusterVersion => Some(Answer::ClusterAt(Ok(model.version()))),
            Step::Turn { .. } => Some(Answer::Turn { budget: 1 }),
            Step::Wait => {
                it.news.pop_front().or_else(|| it.application.wake.notified().now_or_never().map(|()| Answer::Woken))
            }
            Step::Send(body) => {
                self.frames += 1;
                for reply in self.process(vec![Input::Frame(Frame::new(it.stream, *body))]) {
                    it.news.push_back(match reply.body {
                        Some(Body::ReplicaState(held)) => Answer::ReplicaState(held),
                        Some(Body::Inventory(inventory)) => Answer::Inventory(inventory),
                        other => panic!("the edge is out of step: {other:?}"),
                    });
                }
                Some(Answer::Done)
            }
            Step::Pass(began, _) => {
                self.barriers -= 1;
                assert!(
                    model.has_shown(self.name, &self.list().unwrap().0, began..=model.version()),
                    "a barrier has passed early"
                );
                Some(Answer::Done)
            }
            Step::Started | Step::Stale(_) | Step::RecheckIn(_) => Some(Answer::Done),
            Step::End(end) => panic!("the Application ends: {end:?}"),
        };
        let has_worked = input.map(|input| it.step = it.application.step(input)).is_some();
        self.connection = Some(it);
        has_worked
    }

    fn read(&self, verb: Verb, freshness: Freshness) -> Option<(Read, Served)> {
        let mut read = Read::new(Caller::Edge, Credential::EDGE, verb, endpoint_slice::all().into(), freshness);
        read.offline = Some("no barrier is needed".into());
        match read.step(&self.catalog(), &self.engine.as_ref().unwrap().reader()) {
            read::Step::Serve(served) => Some((read, served)),
            _ => None,
        }
    }

    /// `None` before its first sync.
    pub fn list(&self) -> Option<(Slices, Version)> {
        let cursor = self.read(Verb::List, Freshness::Newest)?.1.cursor;
        let (mut scan, mut slices) = (cursor.scan(None, None).unwrap(), Slices::new());
        while !scan.done {
            let keep = |record: Record<'_>| {
                slices.insert(name(&parse(record)).into(), parse(record));
                Ok(())
            };
            cursor.list(&mut scan, keep).unwrap();
        }
        Some((slices, cursor.version))
    }

    /// Checks that a list is right for the version that it names, and is no older than the last.
    pub fn check_list(&mut self, model: &Model) {
        let Some((slices, at)) = self.list() else { return };
        assert!(at >= std::mem::replace(&mut self.floor, at), "a list goes backwards");
        assert!(model.has_shown(self.name, &slices, at..=at), "{}: {slices:#?}", self.name);
    }

    /// Takes the client as far as it can go.
    pub fn follow(&mut self) {
        for _ in 0..100 {
            let resumed = || {
                let (read, Served { cursor, .. }) = self.read(Verb::Watch, Freshness::Resume(self.client.version))?;
                Watch::new(&read, cursor, WatchOptions::default(), &self.catalog()).ok()
            };
            let new = if self.client.watch.is_none() && self.client.version > 0 { resumed() } else { None };
            let catalog = self.catalog();
            let mut watch = self.client.watch.take().or(new);
            let apply = |event: Event<'_>| {
                self.client.apply(event);
                Ok(())
            };
            match watch.as_mut().map(|watch| watch.step(&catalog, apply)) {
                Some(Ok(Progress::More)) => self.client.watch = watch,
                Some(Ok(Progress::UpToDate)) => return self.client.watch = watch,
                _ => match self.list() {
                    Some(listed) => (self.client.slices, self.client.version) = listed,
                    None => return,
                },
            }
        }
        panic!("the client never catches up");
    }
}

impl Client {
    fn apply(&mut self, event: Event<'_>) {
        let (slice, is_there) = match event {
            Event::Added(record) | Event::Modified(record) => (parse(record), true),
            Event::Deleted(record) => (parse(record), false),
            Event::Bookmark(_) | Event::InitialEnd(_) => return,
        };
        self.version = version(&slice);
        let before = self.slices.remove(name(&slice));
        // client-go takes an update with the same version for a resync, and tells most handlers nothing.
        assert!(!is_there || before.is_none_or(|before| version(&before) != self.version || before == slice));
        self.slices.extend(is_there.then(|| (name(&slice).into(), slice)));
    }
}
