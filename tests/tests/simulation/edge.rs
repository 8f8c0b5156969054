//! One edge: the real engine on a real store, and what its clients have been told so far.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_agent::serve::callers::Callers;
use holdfast_proto::Version;
use holdfast_proto::sync::transfer::Remnants;
use holdfast_proto::wire::Verb;
use holdfast_replica::auth::Caller;
use holdfast_replica::catalog::GrantKey;
use holdfast_replica::engine::Engine;
use holdfast_replica::store::{FILE_NAME, Store};
use holdfast_replica::{Catalog, LogLimits};
use tempfile::TempDir;

use crate::cloud::Gap;
use crate::link::Connection;
use crate::model::Query;
use crate::readers::Request;
use crate::reflectors::Reflector;
use crate::rights::STEADY;
use crate::view::ViewEdge;
use crate::watchers::Watcher;

pub struct Edge {
    pub name: &'static str,
    pub connection: Option<Connection>,
    pub remnants: Remnants,
    pub callers: Callers,
    pub log_limits: LogLimits,
    pub gaps: Vec<Gap>,
    /// How far each read has been answered.
    pub latest: BTreeMap<(Query, Verb), Version>,
    pub requests: Vec<Request>,
    pub watchers: Vec<Watcher>,
    /// Every grant that the steady caller has had.
    pub steady_grants: BTreeSet<GrantKey>,
    /// Such an edge has reflectors in the place of watchers.
    pub view: Option<ViewEdge>,
    pub engine: Option<Engine>,
    pub directory: TempDir,
}

/// In memory, where a sync costs nothing.
pub fn directory() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

impl Edge {
    pub fn new(name: &'static str) -> Self {
        let (remnants, callers, log_limits, gaps, latest, requests, watchers, steady_grants) = Default::default();
        let (connection, engine) = (None, None);
        let mut edge = Self {
            name,
            connection,
            remnants,
            callers,
            log_limits,
            gaps,
            latest,
            requests,
            watchers,
            steady_grants,
            view: None,
            engine,
            directory: directory(),
        };
        edge.restart();
        edge
    }

    /// All that was not committed is lost, as in a crash.
    pub fn stop(&mut self) {
        if self.engine.is_some() && self.catalog().fault.is_some() {
            self.steady_grants.clear();
        }
        (self.engine, self.connection, self.remnants, self.callers) = Default::default();
        self.requests.clear();
        self.watchers.iter_mut().for_each(Watcher::disconnect);
        self.reflectors().for_each(Reflector::disconnect);
    }

    pub fn reflectors(&mut self) -> impl Iterator<Item = &mut Reflector> {
        self.view.iter_mut().flat_map(|view| &mut view.reflectors)
    }

    pub fn restart(&mut self) {
        self.stop();
        let engine = Engine::new(Store::open(&self.directory.path().join(FILE_NAME)).unwrap()).unwrap();
        self.engine.insert(engine).limit_logs(self.log_limits);
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.engine.as_ref().unwrap().catalog().borrow().clone()
    }

    /// Only a verdict on the caller takes a grant away, and there is never one on this caller.
    pub fn check_steady_grants(&mut self) {
        let catalog = self.catalog();
        let is_steady =
            |(caller, _): &&GrantKey| matches!(caller, Caller::Account(account) if account.as_str().contains(STEADY));
        self.steady_grants.extend(catalog.grants.keys().filter(is_steady).cloned());
        for key in &self.steady_grants {
            assert!(catalog.grants.get(key).is_some_and(|it| !it.verbs.is_empty()), "lost a grant: {}", key.1);
        }
    }
}
