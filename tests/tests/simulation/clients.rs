//! Readers and watchers, and the checks of all that they are given.

use std::collections::BTreeSet;

use holdfast_edge::auth::Caller;
use holdfast_edge::replica::input::{Input, Outcome};
use holdfast_edge::replica::reading::cursor::{Cursor, Notice};
use holdfast_edge::replica::reading::read::{Freshness, Read, Served, Step};
use holdfast_edge::store::Error;
use holdfast_proto::Version;
use holdfast_proto::api::object::Record;
use holdfast_proto::wire::{Credential, Verb};
use holdfast_tests::api::{name, version};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::model::{Query, State};
use crate::world::Simulation;

/// A read that is under way.
pub struct Request {
    query: Query,
    read: Read,
    /// The cluster's version when it began.
    began: Version,
    outcome: Option<oneshot::Receiver<Outcome>>,
}

impl std::fmt::Display for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {:?} {:?}, begun at {}", self.read.verb, self.query, self.read.freshness, self.began)
    }
}

pub enum Ending {
    Served(Served),
    Expired,
    /// 503, or forwarded.
    Elsewhere,
}

/// A client that lists and watches, as an informer does.
pub struct Watcher {
    pub query: Query,
    pub state: State,
    /// Of the last event. Zero if it must list.
    version: Version,
    /// Objects whose deletion it got in a catch-up that it then left. It may resume in another subscription, and
    /// there get their last changes before it gets the deletion again.
    deleted_early: BTreeSet<String>,
    request: Option<Request>,
    cursor: Option<Cursor>,
}

impl Watcher {
    pub fn new(query: Query) -> Self {
        Self { query, state: State::new(), version: 0, deleted_early: BTreeSet::new(), request: None, cursor: None }
    }

    pub fn disconnect(&mut self) {
        (self.request, self.cursor) = (None, None);
    }
}

fn parse(record: Record<'_>) -> Value {
    serde_json::from_slice(record.json).unwrap()
}

impl Simulation {
    pub fn request(&self, query: Query, verb: Verb, freshness: Freshness) -> Request {
        let mut read = Read::new(Caller::Edge, Credential::EDGE, verb, query.scope().into(), freshness);
        read.offline = self.connection.is_none().then(|| "no link".into());
        Request { query, read, began: self.model.version(), outcome: None }
    }

    /// One step of a read.
    pub fn poll(&mut self, request: &mut Request) -> Option<Ending> {
        let mut decided = None;
        if let Some(outcome) = &mut request.outcome {
            decided = request.read.learn(outcome.try_recv().ok()?);
            request.outcome = None;
        }
        match decided.unwrap_or_else(|| request.read.step(&self.catalog(), &self.engine().reader())) {
            Step::Ask(ask) => {
                let (reader, outcome) = oneshot::channel();
                request.outcome = Some(outcome);
                self.process(vec![Input::Ask(ask, reader)]);
                None
            }
            Step::Serve(served) => Some(Ending::Served(served)),
            Step::Refuse(reply) if reply.code == 410 => Some(Ending::Expired),
            Step::Refuse(_) | Step::Forward | Step::Uncovered => Some(Ending::Elsewhere),
            Step::Failed(_, error) => panic!("store: {error}"),
        }
    }

    /// Reads the answer to a get or a list, and checks it.
    pub fn check(&mut self, Request { query, read, began, .. }: &Request, Served { cursor, stale }: &Served) -> State {
        let mut objects = Vec::new();
        if read.verb == Verb::Get {
            objects.extend(cursor.get().unwrap().map(|record| parse(Record::split(&record).unwrap())));
        } else {
            let mut scan = cursor.scan(None, None).unwrap();
            while !scan.done {
                let keep = |record: Record<'_>| {
                    objects.push(parse(record));
                    Ok(())
                };
                cursor.list(&mut scan, keep).unwrap();
            }
        }
        let answer: State = objects.into_iter().map(|object| (name(&object).into(), object)).collect();
        assert_eq!(answer, self.model.select(*query, cursor.version), "wrong answer: {query:?} at {}", cursor.version);

        // A list says when it was true. For a get, assume the earliest moment that fits.
        let earlier = self.latest.get(&(*query, read.verb)).copied().unwrap_or_default();
        let moment =
            if read.verb == Verb::Get { self.model.first_true(*query, &answer, earlier) } else { Some(cursor.version) };
        assert!(moment >= Some(earlier), "backwards: {query:?} at {} after {earlier}", cursor.version);
        self.latest.insert((*query, read.verb), moment.unwrap());

        match read.freshness {
            Freshness::Newest if !stale => {
                assert!(
                    self.model.first_true(*query, &answer, *began).is_some(),
                    "stale: {query:?} is older than {began}"
                );
                self.count("fresh read");
            }
            Freshness::AtLeast(wanted) => {
                assert!(cursor.version >= wanted, "stale: {query:?} is older than it asked for")
            }
            _ => self.count("offline read"),
        }
        answer
    }

    pub fn advance_watcher(&mut self, watcher: &mut Watcher) {
        if let Some(cursor) = watcher.cursor.take() {
            return self.read_events(watcher, cursor);
        }
        let mut request = watcher.request.take().unwrap_or_else(|| match watcher.version {
            0 => self.request(watcher.query, Verb::List, Freshness::AtLeast(0)),
            from => self.request(watcher.query, Verb::Watch, Freshness::Resume(from)),
        });
        match self.poll(&mut request) {
            None => watcher.request = Some(request),
            Some(Ending::Served(served)) if watcher.version == 0 => {
                (watcher.state, watcher.version) = (self.check(&request, &served), served.cursor.version)
            }
            Some(Ending::Served(served)) => {
                self.count("resumed watch");
                watcher.cursor = Some(served.cursor);
            }
            Some(Ending::Expired) => {
                self.count("expired watch");
                watcher.version = 0;
            }
            Some(Ending::Elsewhere) => {}
        }
    }

    fn read_events(&mut self, watcher: &mut Watcher, mut cursor: Cursor) {
        let (catalog, query, from) = (self.catalog(), watcher.query, cursor.version);
        let Some(subscription) = catalog.subscriptions.get(&cursor.subscription.id) else { return };
        if !catalog.allows(&Caller::Edge, Verb::Watch, &cursor.scope)
            || subscription.is_superseded(&catalog, &cursor.scope)
        {
            return;
        }
        let mut events = Vec::new();
        let more = cursor.watch(subscription, |notice| {
            events.push(match notice {
                Notice::Added(record) => ("ADDED", parse(record)),
                Notice::Modified(record) => ("MODIFIED", parse(record)),
                Notice::Deleted(record) => ("DELETED", parse(record)),
                Notice::CaughtUp(at) => {
                    ("BOOKMARK", serde_json::json!({ "metadata": { "resourceVersion": at.to_string() } }))
                }
            });
            Ok(())
        });
        // Sometimes the client goes away in the middle, and resumes from its last event.
        let taken =
            if self.faults && self.random.u8(..4) == 0 { self.random.usize(..=events.len()) } else { events.len() };
        for (kind, object) in &events[..taken] {
            self.count("event");
            assert!(
                version(object) >= watcher.version,
                "event out of order: {kind} {object} after {}",
                watcher.version
            );
            watcher.version = version(object);
            match *kind {
                "BOOKMARK" => {}
                "DELETED" => {
                    watcher.state.remove(name(object));
                    watcher.deleted_early.extend((taken < events.len()).then(|| name(object).into()));
                }
                _ => {
                    let old = watcher.state.insert(name(object).into(), object.clone());
                    let old_uid = old.as_ref().map(|old| &old["metadata"]["uid"]);
                    let fits = old_uid == (*kind == "MODIFIED").then(|| &object["metadata"]["uid"]);
                    assert!(fits || watcher.deleted_early.contains(name(object)), "wrong event: {kind} {object}");
                }
            }
        }
        match more {
            Err(Error::Expired) => watcher.version = 0,
            Err(error) => panic!("store: {error}"),
            Ok(_) if taken < events.len() => {}
            Ok(more) => {
                assert!(!more, "the logs are short");
                assert_eq!(
                    watcher.state,
                    self.model.select(query, cursor.version),
                    "watcher is wrong: {query:?} at {}",
                    cursor.version
                );
                let seen: BTreeSet<_> = events.iter().map(|(_, object)| version(object)).collect();
                for at in (from + 1..=cursor.version)
                    .filter(|&at| self.model.select(query, at) != self.model.select(query, at - 1))
                {
                    let in_gap =
                        self.gaps.iter().any(|gap| gap.scope == *subscription.scope && gap.from < at && at <= gap.to);
                    // Of deletions that share a version, all but the subscription's last are told at the one before.
                    let is_shared = self.model.events(at).len() > 1 && seen.contains(&(at - 1));
                    assert!(seen.contains(&at) || is_shared || in_gap, "missed event: {query:?} at {at}");
                }
                watcher.deleted_early.clear();
                watcher.cursor = Some(cursor);
            }
        }
    }
}
