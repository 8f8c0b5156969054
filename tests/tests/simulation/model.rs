//! The cluster: every state that it has ever had.

use std::collections::BTreeMap;

use fastrand::Rng;
use holdfast_cloud::informers::cache::{Event, Listing, Target};
use holdfast_proto::Version;
use holdfast_proto::api::object::{Object, Record};
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::wire::{Failure, Kinds, Verb};
use holdfast_tests::objects::random_hex;
use serde_json::{Value, json};

use crate::rights::Rights;

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// Objects by name.
pub type State = BTreeMap<String, Value>;

/// What a client asks for. The model selects by its own reading of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Query {
    All,
    Label(&'static str),
    NotLabel(&'static str),
    Name(&'static str),
}

impl Query {
    pub const ALL: [Self; 6] =
        [Self::All, Self::Label("1"), Self::Label("2"), Self::NotLabel("2"), Self::Name("a"), Self::Name("b")];
    pub fn draw(random: &mut Rng) -> Self {
        let choices = [
            Self::All,
            Self::Label("1"),
            Self::Label("1"),
            Self::Label("2"),
            Self::NotLabel("2"),
            Self::Name("a"),
            Self::Name("b"),
        ];
        choices[random.usize(..choices.len())]
    }

    pub fn scope(self) -> Scope {
        let all = Scope::all(resource(), Some("n"));
        match self {
            Self::All => all,
            Self::Label(value) => Scope { labels: format!("k={value}").parse().unwrap(), ..all },
            Self::NotLabel(value) => Scope { labels: format!("k!={value}").parse().unwrap(), ..all },
            Self::Name(name) => all.named(name),
        }
    }

    pub fn selects(self, object: &Value) -> bool {
        match self {
            Self::All => true,
            Self::Label(value) => object["metadata"]["labels"]["k"] == value,
            Self::NotLabel(value) => object["metadata"]["labels"]["k"] != value,
            Self::Name(name) => object["metadata"]["name"] == name,
        }
    }
}

/// Its objects expire, as its name tells the cloud.
pub fn resource() -> Resource {
    Resource::new("example.com", "v1", "events")
}

pub struct Model {
    /// Indexed by version.
    states: Vec<State>,
    pub rights: Rights,
    /// The apiserver does not answer.
    pub is_down: bool,
    /// Some objects take several chunks.
    pub has_large_objects: bool,
    /// Each object's row is this number. An informer sees a new one only if it starts anew.
    pub printer: u64,
}

impl Model {
    pub fn new() -> Self {
        Self {
            states: vec![State::new(), State::new()],
            rights: Rights::new(),
            is_down: false,
            has_large_objects: false,
            printer: 1,
        }
    }

    fn kinds(&self) -> Kinds {
        Kinds { kind: "Thing".into(), namespaced: true, printer: self.printer, ..Kinds::default() }
    }

    fn object(&self, value: &Value) -> Object {
        let row = self.printer.to_string();
        let record = Record { row: row.as_bytes(), json: value.to_string().as_bytes() }.join();
        Object::parse(&resource(), self.kinds().digest(), record).unwrap()
    }

    pub fn version(&self) -> Version {
        self.states.len() as Version - 1
    }

    pub fn reach(&self) -> Result<(), Failure> {
        if self.is_down { Err(Failure::unavailable("the apiserver is down")) } else { Ok(()) }
    }

    pub fn write(&mut self, random: &mut Rng) {
        let mut state = self.states.last().unwrap().clone();
        let name = NAMES[random.usize(..NAMES.len()).min(random.usize(..NAMES.len()))];
        match random.u8(..10) {
            // A write to some other resource.
            0 => {}
            // Several objects expire at once.
            9 if random.bool() => state.retain(|_, _| random.u8(..3) == 0),
            1..=3 if state.contains_key(name) => _ = state.remove(name),
            _ => return self.put(name, &random.u8(..3).to_string()),
        }
        self.states.push(state);
    }

    pub fn put(&mut self, name: &str, label: &str) {
        let size = if self.has_large_objects && label == "1" { 12_000 } else { 0 };
        self.put_data(name, label, random_hex(&mut Rng::with_seed(self.version()), size));
    }

    pub fn delete(&mut self, name: &str) {
        let mut state = self.states.last().unwrap().clone();
        state.remove(name);
        self.states.push(state);
    }

    pub fn put_data(&mut self, name: &str, label: &str, data: String) {
        let (mut state, version) = (self.states.last().unwrap().clone(), self.states.len().to_string());
        let uid = state.get(name).map_or(json!(version), |old| old["metadata"]["uid"].clone());
        let metadata =
            json!({ "namespace": "n", "name": name, "uid": uid, "resourceVersion": version, "labels": { "k": label } });
        state.insert(name.into(), json!({ "metadata": metadata, "data": data }));
        self.states.push(state);
    }

    pub fn select(&self, query: Query, version: Version) -> State {
        self.states[version as usize]
            .iter()
            .filter(|(_, object)| query.selects(object))
            .map(|(name, object)| (name.clone(), object.clone()))
            .collect()
    }

    /// The first version from `from` on at which `answer` was right.
    pub fn first_true(&self, query: Query, answer: &State, from: Version) -> Option<Version> {
        (from..=self.version()).find(|&version| self.select(query, version) == *answer)
    }

    pub fn listing(&self) -> Listing {
        Listing {
            kinds: self.kinds(),
            version: self.version(),
            objects: self.states.last().unwrap().values().map(|it| self.object(it)).collect(),
        }
    }

    /// What a watch of the apiserver would say of a version.
    pub fn events(&self, version: Version) -> Vec<Event> {
        let (before, after) = (&self.states[version as usize - 1], &self.states[version as usize]);
        let put = after.iter().filter(|(name, value)| before.get(*name) != Some(value));
        let deleted = before.keys().filter(|name| !after.contains_key(*name));
        let deletions = deleted.map(|name| Event::Delete { key: format!("n/{name}"), version });
        put.map(|(_, value)| Event::Put(self.object(value))).chain(deletions).collect()
    }

    /// What a barrier's read at the apiserver would see now.
    pub fn target(&self, scope: Scope, verb: Verb) -> Target {
        let objects: Vec<_> =
            self.listing().objects.into_iter().filter(|object| scope.matches(&object.header)).collect();
        let mut identities = Digest::default();
        objects.iter().for_each(|it| identities.add_identity(&it.key, &it.header.metadata.uid, it.version));
        let version = objects.first().filter(|_| verb == Verb::Get).map_or(self.version(), |it| it.version);
        Target { scope, version, identities }
    }
}
