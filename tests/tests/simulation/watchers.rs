//! Watchers, through the real steps of a watch, and the checks of what they are given.

use std::collections::BTreeSet;

use holdfast_agent::serve::watch::{Event, Progress, Watch, WatchOptions};
use holdfast_proto::Version;
use holdfast_proto::wire::{Credential, Verb};
use holdfast_replica::reading::read::Freshness;
use holdfast_replica::store::Error;
use holdfast_tests::api::{name, version};

use crate::model::{Query, State};
use crate::readers::{Ending, Request, parse};
use crate::world::Simulation;

/// A client that lists and watches, as an informer does.
pub struct Watcher {
    pub query: Query,
    pub state: State,
    /// Of the last event. Zero if it must list.
    version: Version,
    /// Objects whose deletion it got in a catch-up that it then left. It may resume in another subscription, and
    /// there get their last changes before it gets the deletion again.
    deleted_early: BTreeSet<String>,
    has_token: bool,
    request: Option<Request>,
    watch: Option<(Watch, Credential)>,
}

impl Watcher {
    pub fn new(query: Query, has_token: bool) -> Self {
        let (state, deleted_early) = Default::default();
        Self { query, state, version: 0, deleted_early, has_token, request: None, watch: None }
    }

    pub fn disconnect(&mut self) {
        (self.request, self.watch) = (None, None);
    }
}

impl Simulation {
    /// For a moment at which the edge has heard of all changes of rights. A token that is not its account's newest is
    /// checked only when it is used.
    pub fn check_may_watch(&self, Watcher { watch, query, .. }: &Watcher) {
        if let Some((_, credential)) = watch {
            let verdict = self.model.rights.authorize(self.edge.name, credential, Verb::Watch, &query.scope());
            assert_ne!(verdict.map_err(|why| why.code()), Err(403), "a watch outlives its right: {query:?}");
        }
    }

    pub fn advance_watcher(&mut self, watcher: &mut Watcher) {
        if let Some(watch) = watcher.watch.take() {
            return self.read_events(watcher, watch);
        }
        let credential = if watcher.has_token { self.model.rights.newest_token() } else { Credential::EDGE };
        let mut request = watcher.request.take().unwrap_or_else(|| match watcher.version {
            0 => self.request_as(credential, watcher.query, Verb::List, Freshness::AtLeast(0)),
            from => self.request_as(credential, watcher.query, Verb::Watch, Freshness::Resume(from)),
        });
        match self.poll(&mut request) {
            None => watcher.request = Some(request),
            Some(Ending::Served(served)) if watcher.version == 0 => {
                (watcher.state, watcher.version) = (self.check(&request, &served), served.cursor.version)
            }
            Some(Ending::Served(served)) => {
                self.count("resumed watch");
                let (read, options) = (request.read(), WatchOptions { bookmarks: true, ..WatchOptions::default() });
                let watch = Watch::new(read, served.cursor, options, &self.catalog()).unwrap();
                watcher.watch = Some((watch, read.credential.clone()));
            }
            Some(Ending::Expired) => {
                self.count("expired watch");
                watcher.version = 0;
            }
            Some(Ending::Forwarded | Ending::Refused) => {}
        }
    }

    fn read_events(&mut self, watcher: &mut Watcher, (mut watch, credential): (Watch, Credential)) {
        let (query, from, mut events) = (watcher.query, watch.cursor.version, Vec::new());
        let mut note = |event: Event<'_>| {
            events.push(match event {
                Event::Added(record) => ("ADDED", parse(record)),
                Event::Modified(record) => ("MODIFIED", parse(record)),
                Event::Deleted(record) => ("DELETED", parse(record)),
                Event::Bookmark(at) | Event::InitialEnd(at) => {
                    ("BOOKMARK", serde_json::json!({ "metadata": { "resourceVersion": at.to_string() } }))
                }
            });
            Ok(())
        };
        let progress = loop {
            match watch.step(&self.catalog(), &mut note) {
                Ok(Progress::More) => {}
                progress => break progress,
            }
        };
        let cursor = &watch.cursor;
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
        match progress {
            Err(Error::Expired) => watcher.version = 0,
            Err(error) => panic!("store: {error}"),
            Ok(_) if taken < events.len() => {}
            Ok(Progress::Over) => {}
            Ok(_) => {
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
                    let in_gap = self
                        .edge
                        .gaps
                        .iter()
                        .any(|gap| gap.scope == *cursor.subscription.scope && gap.from < at && at <= gap.to);
                    // Of deletions that share a version, all but the subscription's last are told at the one before.
                    let is_shared = self.model.events(at).len() > 1 && seen.contains(&(at - 1));
                    assert!(seen.contains(&at) || is_shared || in_gap, "missed event: {query:?} at {at}");
                }
                watcher.deleted_early.clear();
                watcher.watch = Some((watch, credential));
            }
        }
    }
}
