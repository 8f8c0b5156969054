//! A few objects that change, and the frames in which a cloud would send that.

use std::collections::BTreeMap;

use bytes::Bytes;
use holdfast_proto::Version;
use holdfast_proto::api::object::Object;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::sync::delta;
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::wire::change::What;
use holdfast_proto::wire::{self, Body, Change, Changes, Commit, Kinds};
use serde_json::{Value, json};

/// By name.
pub type Objects = BTreeMap<String, Value>;

pub fn scope() -> Scope {
    Scope::all(Resource::new("example.com", "v1", "things"), None)
}

fn kinds() -> Kinds {
    Kinds { namespaced: true, ..Kinds::default() }
}

pub fn record(object: &Value) -> Bytes {
    format!("{{}}\n{object}").into()
}

fn stored(object: &Value) -> Object {
    Object::parse(&scope().resource, kinds().digest(), record(object)).unwrap()
}

#[derive(Default)]
pub struct Cluster {
    objects: Objects,
    version: Version,
    /// What the edge has.
    pub sent: Objects,
}

impl Cluster {
    /// Mostly in steps of one, so that the view's own versions get in the way.
    pub fn change(&mut self, random: &mut fastrand::Rng, is_connected: bool) -> Option<Body> {
        self.version += random.choice([1, 1, 1, 2, 30]).unwrap();
        let (number, version) = (random.u8(..8), self.version);
        let (name, namespace) = (format!("thing-{number}"), format!("space-{}", number % 2));
        let old = self.objects.remove(&name);
        let what = if old.is_some() && random.u8(..4) == 0 {
            What::DeletedAt(version)
        } else {
            let uid = old.as_ref().map_or(version.to_string().into(), |old| old["metadata"]["uid"].clone());
            let metadata =
                json!({ "namespace": namespace, "name": name, "uid": uid, "resourceVersion": version.to_string() });
            let new = json!({ "metadata": metadata, "group": random.u8(..3).to_string() });
            let base = old.as_ref().map(Value::to_string).unwrap_or_default();
            What::Delta(delta::encode(base.as_bytes(), &record(self.objects.entry(name).or_insert(new))))
        };
        is_connected.then(|| {
            self.sent = self.objects.clone();
            let (key, base) = old.as_ref().map(stored).map(|old| (old.key, old.hash)).unwrap_or_default();
            Body::Changes(Changes { version, changes: vec![Change { key, base, what: Some(what), version: 0 }] })
        })
    }

    /// A first sync, or a catch-up.
    pub fn sync(&mut self) -> [Body; 2] {
        self.version += 1;
        let before = std::mem::replace(&mut self.sent, self.objects.clone());
        let changed = self.objects.iter().filter(|&(name, object)| before.get(name) != Some(object));
        let records = changed.map(|(_, object)| record(object)).collect();
        let dropped = before.iter().filter(|(name, _)| !self.objects.contains_key(*name));
        let dropped = dropped.map(|(_, object)| stored(object).hash).collect();
        let mut digest = Digest::default();
        self.objects.values().map(stored).for_each(|object| digest.add(object.key.as_bytes(), object.hash));
        let commit = Commit { version: self.version, digest: digest.0, dropped, kinds: Some(kinds()) };
        [Body::Objects(wire::Objects { kinds: kinds().digest(), printer: 0, records }), Body::Commit(commit)]
    }
}
