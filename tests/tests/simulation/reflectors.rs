//! Clients of an edge with a view. They list, watch and resume as client-go's reflector does, wherever the edge sends them.

use holdfast_agent::serve::watch::{Event, Progress, Watch, WatchOptions};
use holdfast_proto::Version;
use holdfast_proto::wire::Verb;
use holdfast_replica::reading::read::{Freshness, Served};
use holdfast_replica::store::Error;
use holdfast_tests::api::{name, version};
use serde_json::Value;

use crate::model::{Query, State};
use crate::readers::{Ending, Request, parse};
use crate::view::{is_made_by_view, without_view_versions};
use crate::world::Simulation;

#[derive(Default)]
enum Stage {
    /// It asks for something no older than its version.
    #[default]
    List,
    /// The last list got 410.
    ListNewest,
    Resume,
    Watching(Box<Watch>),
    /// The apiserver sends the events.
    Forwarded,
}

pub struct Reflector {
    pub query: Query,
    pub state: State,
    /// Of the last list, object or bookmark.
    version: Version,
    takes_bookmarks: bool,
    stage: Stage,
    request: Option<Request>,
    /// It holds the view's objects at one of the cluster's versions, and the edge has lost its record of that view.
    /// Only the next view can tell it so.
    awaits_view: bool,
}

enum Told {
    Put(Value),
    Deleted(Value),
    Bookmark(Version),
}

impl Reflector {
    pub fn new(query: Query, takes_bookmarks: bool) -> Self {
        Self {
            query,
            state: State::new(),
            version: 0,
            takes_bookmarks,
            stage: Stage::List,
            request: None,
            awaits_view: false,
        }
    }

    pub fn disconnect(&mut self) {
        self.request = None;
        if matches!(self.stage, Stage::Watching(_)) {
            self.stage = Stage::Resume;
        }
        self.end_forwarded_watch();
    }

    pub fn end_forwarded_watch(&mut self) {
        if matches!(self.stage, Stage::Forwarded) {
            self.stage = Stage::Resume;
        }
    }

    pub fn note_lost_store(&mut self) {
        self.awaits_view |= self.version <= u32::MAX.into() && self.state.values().any(is_made_by_view);
    }

    pub fn awaits_view(&self) -> bool {
        self.awaits_view
    }

    fn replace(&mut self, state: State, version: Version) {
        self.state = state;
        self.version = version;
        self.stage = Stage::Resume;
        self.awaits_view = false;
    }
}

impl Simulation {
    pub fn advance_reflector(&mut self, reflector: &mut Reflector) {
        let (verb, freshness) = match std::mem::take(&mut reflector.stage) {
            Stage::Watching(watch) => return self.read_watch(reflector, watch),
            Stage::Forwarded => return self.read_forwarded_watch(reflector),
            Stage::List => (Verb::List, Freshness::AtLeast(reflector.version)),
            Stage::ListNewest => {
                reflector.stage = Stage::ListNewest;
                (Verb::List, Freshness::Newest)
            }
            Stage::Resume => {
                reflector.stage = Stage::Resume;
                (Verb::Watch, Freshness::Resume(reflector.version))
            }
        };
        let mut request = reflector.request.take().unwrap_or_else(|| self.request(reflector.query, verb, freshness));
        let Some(ending) = self.poll(&mut request) else { return reflector.request = Some(request) };
        match (ending, verb) {
            (Ending::Served(served), Verb::List) => {
                reflector.replace(self.check(&request, &served), served.cursor.version)
            }
            (Ending::Served(Served { cursor, .. }), _) => {
                if cursor.subscription.is_view() {
                    self.count("watch resumed in the view");
                }
                let options = WatchOptions { bookmarks: reflector.takes_bookmarks, ..WatchOptions::default() };
                let watch = Watch::new(request.read(), cursor, options, &self.catalog()).unwrap();
                reflector.stage = Stage::Watching(watch.into());
            }
            (Ending::Forwarded, _) => {
                let is_clusters = freshness == Freshness::Newest || reflector.version <= self.model.version();
                assert!(is_clusters, "the apiserver is asked for a version that is not its own: {request}");
                match verb {
                    Verb::List => reflector
                        .replace(self.model.select(reflector.query, self.model.version()), self.model.version()),
                    _ => reflector.stage = Stage::Forwarded,
                }
            }
            (Ending::Expired, Verb::List) => {
                assert_ne!(freshness, Freshness::Newest, "a list without a version gets 410");
                reflector.stage = Stage::ListNewest;
            }
            (Ending::Expired, _) => reflector.stage = Stage::List,
            (Ending::Refused, _) => {}
        }
    }

    fn read_forwarded_watch(&mut self, reflector: &mut Reflector) {
        self.count("forwarded watch");
        let query = reflector.query;
        for at in reflector.version + 1..=self.model.version() {
            let before = self.model.select(query, at - 1);
            let after = self.model.select(query, at);
            reflector.state.retain(|name, _| after.contains_key(name) || !before.contains_key(name));
            reflector.state.extend(after.into_iter().filter(|(name, object)| before.get(name) != Some(object)));
        }
        reflector.version = self.model.version();
        if !reflector.awaits_view {
            assert_eq!(reflector.state, self.model.select(query, reflector.version), "a forwarded watcher is wrong");
        }
        // Its time runs out.
        reflector.stage = if self.faults && self.random.u8(..4) > 0 { Stage::Forwarded } else { Stage::Resume };
    }

    fn read_watch(&mut self, reflector: &mut Reflector, mut watch: Box<Watch>) {
        let mut events = Vec::new();
        let mut note = |event: Event<'_>| {
            events.push(match event {
                Event::Added(record) | Event::Modified(record) => Told::Put(parse(record)),
                Event::Deleted(record) => Told::Deleted(parse(record)),
                Event::Bookmark(at) | Event::InitialEnd(at) => Told::Bookmark(at),
            });
            Ok(())
        };
        let progress = loop {
            match watch.step(&self.catalog(), &mut note) {
                Ok(Progress::More) => {}
                progress => break progress,
            }
        };
        // Sometimes the connection breaks, even between an object and its bookmark.
        let breaks = self.faults && self.random.u8(..3) == 0;
        let taken = if breaks { self.random.usize(..=events.len()) } else { events.len() };
        for told in events.into_iter().take(taken) {
            self.take_in(reflector, told);
        }
        reflector.stage = match progress {
            Err(Error::Expired) if !breaks => Stage::List,
            Ok(Progress::UpToDate) if !breaks => {
                self.check_up_to_date(reflector, &watch);
                let is_forwarded_next = self.catalog().fault.is_some() && self.edge.connection.is_some();
                if is_forwarded_next { Stage::Resume } else { Stage::Watching(watch) }
            }
            Ok(_) | Err(Error::Expired) => Stage::Resume,
            Err(error) => panic!("store: {error}"),
        };
    }

    fn take_in(&mut self, reflector: &mut Reflector, told: Told) {
        match told {
            Told::Put(object) => {
                self.check_version(&object);
                reflector.version = version(&object);
                reflector.state.insert(name(&object).into(), object);
            }
            Told::Deleted(object) => {
                if is_made_by_view(&object) {
                    self.check_not_writable(&object);
                }
                reflector.version = version(&object);
                reflector.state.remove(name(&object));
            }
            Told::Bookmark(at) => reflector.version = at,
        }
    }

    fn check_up_to_date(&self, Reflector { query, state, awaits_view, .. }: &Reflector, watch: &Watch) {
        let cursor = &watch.cursor;
        if cursor.subscription.is_view() {
            let expected = self.expected_in_view(*query);
            assert_eq!(without_view_versions(state.clone()), expected, "a watcher of the view is wrong: {query:?}");
        } else if !awaits_view {
            assert_eq!(*state, self.model.select(*query, cursor.version), "a watcher is wrong: {query:?}");
        }
    }
}
