//! A derivation whose result depends on all objects of a group: it marks the first with their number, and may add one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use holdfast_proto::api::scope::Scope;
use holdfast_replica::view::{Derivation, Derived, Group, Object};
use holdfast_tests::api::name;
use serde_json::{Value, json};

use crate::cluster::{Objects, record, scope};

#[derive(Clone)]
pub struct Marks(BTreeMap<Group, u8>);

fn group(object: &Value) -> Group {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    Group { namespace: text(&object["metadata"]["namespace"]), name: text(&object["group"]) }
}

impl Marks {
    pub fn random(random: &mut fastrand::Rng) -> Self {
        let mut mark = |_| {
            let (namespace, name) = (format!("space-{}", random.u8(..2)), random.u8(..3).to_string());
            (Group { namespace, name }, random.u8(..3))
        };
        Self((0..3).map(&mut mark).collect())
    }

    /// The objects that differ from the cluster's.
    fn own(&self, group: &Group, members: &[Value]) -> Vec<Value> {
        let mut first = members[0].clone();
        first["mark"] = json!([self.0[group], members.len()]);
        let mut added = first.clone();
        added["metadata"]["name"] = format!("added-{}-{}", group.namespace, group.name).into();
        added["metadata"]["uid"] = "added".into();
        [first, added].into_iter().take(self.0[group].into()).collect()
    }

    /// What a reader is to see, worked out from scratch.
    pub fn apply(&self, objects: &Objects) -> Objects {
        let mut shown = objects.clone();
        for marked in self.0.keys() {
            let members: Vec<_> = objects.values().filter(|it| group(it) == *marked).cloned().collect();
            if !members.is_empty() {
                shown.extend(self.own(marked, &members).into_iter().map(|it| (name(&it).into(), it)));
            }
        }
        shown
    }
}

impl Derivation for Marks {
    fn scope(&self) -> Arc<Scope> {
        scope().into()
    }

    fn sought(&self) -> BTreeSet<Group> {
        self.0.keys().cloned().collect()
    }

    fn group_of(&self, json: &[u8]) -> Option<Group> {
        Some(group(&serde_json::from_slice(json).unwrap())).filter(|group| self.0.contains_key(group))
    }

    fn derive(&self, group: &Group, objects: &[Object<'_>]) -> Vec<Derived> {
        let members: Vec<Value> = objects.iter().map(|it| serde_json::from_slice(it.json).unwrap()).collect();
        let mut records: BTreeMap<_, _> = objects.iter().map(|it| (it.key.to_owned(), None)).collect();
        for own in self.own(group, &members) {
            records.insert(format!("{}/{}", group.namespace, name(&own)), Some(record(&own)));
        }
        records.into_iter().rev().map(|(key, record)| Derived { key, record }).collect()
    }
}
