//! An edge with a view: its derivation, what readers are to get from it, and the faults of its store.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;

use fastrand::Rng;
use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Verb;
use holdfast_replica::input::Command;
use holdfast_replica::reading::read::Freshness;
use holdfast_replica::store::FILE_NAME;
use holdfast_replica::view::{Derivation, Derived, Group, Object};
use holdfast_tests::api::{name, version};
use serde_json::Value;

use crate::model::{Query, State};
use crate::reflectors::Reflector;
use crate::world::Simulation;

/// Marks one object, and adds a copy of it if the mark is odd.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    marked: &'static str,
    mark: u8,
}

impl Plan {
    fn draw(random: &mut Rng) -> Self {
        Self { marked: random.choice(["a", "b"]).unwrap(), mark: random.u8(..4) }
    }

    fn own(&self, clusters: &Value) -> Vec<Value> {
        let mut marked = clusters.clone();
        marked["mark"] = self.mark.into();
        let mut added = marked.clone();
        added["metadata"]["name"] = "added".into();
        added["metadata"]["uid"] = "added".into();
        if self.mark % 2 == 1 { vec![marked, added] } else { vec![marked] }
    }

    fn group(&self) -> Group {
        Group { namespace: "n".into(), name: self.marked.into() }
    }
}

impl Derivation for Plan {
    fn scope(&self) -> Arc<Scope> {
        Query::All.scope().into()
    }

    fn sought(&self) -> BTreeSet<Group> {
        [self.group()].into()
    }

    fn group_of(&self, json: &[u8]) -> Option<Group> {
        (name(&serde_json::from_slice(json).unwrap()) == self.marked).then(|| self.group())
    }

    fn derive(&self, _: &Group, objects: &[Object<'_>]) -> Vec<Derived> {
        let derived =
            |own: Value| Derived { key: format!("n/{}", name(&own)), record: Some(format!("{{}}\n{own}").into()) };
        self.own(&serde_json::from_slice(objects[0].json).unwrap()).into_iter().map(derived).collect()
    }
}

pub fn is_made_by_view(object: &Value) -> bool {
    !object["mark"].is_null()
}

/// The model cannot know the versions of the view's own objects.
pub fn without_view_versions(mut state: State) -> State {
    for object in state.values_mut().filter(|it| is_made_by_view(it)) {
        object["metadata"]["resourceVersion"] = Value::Null;
    }
    state
}

/// The files of a store, by their names.
type Backup = BTreeMap<std::ffi::OsString, Vec<u8>>;

#[derive(Default)]
pub struct ViewEdge {
    /// What the engine was last given.
    plan: Option<Plan>,
    /// What the last commit went by.
    stored_plan: Option<Plan>,
    pub reflectors: Vec<Reflector>,
    pub is_disk_full: bool,
    /// Each object of the view's own that a client has been given, by its version.
    objects: BTreeMap<Version, Value>,
    /// The same for what each list has given.
    lists: BTreeMap<(Query, Version), State>,
    backup: Backup,
}

impl Simulation {
    pub fn view_edge(&mut self) -> &mut ViewEdge {
        self.edge.view.as_mut().unwrap()
    }

    pub fn change_plan(&mut self) {
        let plan = (self.random.u8(..3) > 0).then(|| Plan::draw(&mut self.random));
        self.go_by(plan);
    }

    pub fn turn_view_on(&mut self) {
        let plan = Plan::draw(&mut self.random);
        self.go_by(Some(plan));
    }

    /// As at each start of the program.
    pub fn repeat_plan(&mut self) {
        if let Some(view) = &self.edge.view {
            self.go_by(view.plan);
        }
    }

    fn go_by(&mut self, plan: Option<Plan>) {
        self.trace(format_args!("the view goes by {plan:?}"));
        self.view_edge().plan = plan;
        self.command(Some(Command::Derive(plan.map(|plan| Arc::new(plan) as _))));
        // The view's source is followed only if someone reads it.
        if plan.is_some() {
            self.edge.requests.push(self.request(Query::All, Verb::List, Freshness::AtLeast(0)));
        }
    }

    /// To be called after each batch of the engine.
    pub fn note_commit(&mut self) {
        let is_stored = self.catalog().fault.is_none();
        if let Some(view) = self.edge.view.as_mut().filter(|_| is_stored) {
            view.stored_plan = view.plan;
        }
    }

    /// The cluster's version that the view is made from.
    pub fn source_version(&self) -> Version {
        self.catalog().view_of(&Query::All.scope()).unwrap().1.head.version
    }

    /// What the view must hold now, worked out from scratch.
    pub fn expected_in_view(&self, query: Query) -> State {
        let mut state = self.model.select(Query::All, self.source_version());
        let plan = self.edge.view.as_ref().unwrap().stored_plan;
        let own = plan.and_then(|plan| Some(plan.own(state.get(plan.marked)?))).unwrap_or_default();
        state.extend(own.into_iter().map(|object| (name(&object).into(), object)));
        state.retain(|_, object| query.selects(object));
        without_view_versions(state)
    }

    /// The cluster's objects have the cluster's version. The view's have one that nothing else has, or ever will.
    pub fn check_version(&mut self, object: &Value) {
        let at = version(object);
        if !is_made_by_view(object) {
            let clusters = (at <= self.model.version()).then(|| self.model.select(Query::All, at));
            assert_eq!(clusters.unwrap_or_default().get(name(object)), Some(object), "not the cluster's version");
            return;
        }
        self.count("object of the view");
        self.check_not_writable(object);
        let first = self.view_edge().objects.entry(at).or_insert_with(|| object.clone());
        assert_eq!(first, object, "a version means two things");
    }

    pub fn check_not_writable(&self, object: &Value) {
        assert!(version(object) > u32::MAX.into(), "a write with its version could succeed: {object}");
    }

    pub fn check_view_answer(&mut self, query: Query, at: Version, answer: &State) {
        assert_eq!(without_view_versions(answer.clone()), self.expected_in_view(query), "wrong view: {query:?}");
        answer.values().for_each(|object| self.check_version(object));
        assert!(answer.values().all(|object| version(object) <= at), "an object is newer than its list");
        let first = self.view_edge().lists.entry((query, at)).or_insert_with(|| answer.clone());
        assert_eq!(first, answer, "a list's version means two things");
    }

    /// While it is full, each commit that would change a subscription fails.
    pub fn set_disk_full(&mut self, is_full: bool) {
        self.trace(format_args!("the disk is full: {is_full}"));
        self.view_edge().is_disk_full = is_full;
        let sql = match is_full {
            true => "CREATE TRIGGER IF NOT EXISTS full BEFORE INSERT ON subscriptions BEGIN SELECT zeroblob(1e12); END",
            false => "DROP TRIGGER IF EXISTS full",
        };
        let file = rusqlite::Connection::open(self.edge.directory.path().join(FILE_NAME)).unwrap();
        file.execute_batch(sql).unwrap();
    }

    pub fn store_fault(&mut self) {
        match self.random.u8(..10) {
            0..=3 => self.set_disk_full(true),
            4..=5 => self.restart_edge(),
            6..=7 => self.back_up_store(),
            8 => self.replace_store(Backup::new()),
            _ => {
                let backup = self.view_edge().backup.clone();
                self.replace_store(backup);
            }
        }
    }

    fn back_up_store(&mut self) {
        let files = fs::read_dir(self.edge.directory.path()).unwrap().map(Result::unwrap);
        // SQLite makes its index anew, and closing that file would release the engine's locks.
        let files = files.filter(|file| !file.file_name().to_string_lossy().ends_with("-shm"));
        self.view_edge().backup = files.map(|file| (file.file_name(), fs::read(file.path()).unwrap())).collect();
    }

    /// With no files the store is lost. With older ones it has lost its last commits.
    fn replace_store(&mut self, files: Backup) {
        self.trace(format_args!("the store is replaced with {} files", files.len()));
        self.count("replaced store");
        self.edge.stop();
        self.edge.directory = crate::edge::directory();
        for (name, bytes) in files {
            fs::write(self.edge.directory.path().join(name), bytes).unwrap();
        }
        self.edge.latest.clear();
        self.edge.steady_grants.clear();
        self.view_edge().reflectors.iter_mut().for_each(Reflector::note_lost_store);
        self.edge.restart();
        self.set_disk_full(false);
        self.repeat_plan();
    }
}
