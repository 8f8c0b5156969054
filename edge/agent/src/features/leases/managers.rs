//! `managedFields`: who has set which field of a lease. Server-side apply goes by that.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_proto::api::status::{Details, FieldCause, MAX_CAUSES, Status};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::objects::{Kind, Lease, Time};

/// The keys that lead to a field in the format `FieldsV1`.
type Path = Vec<String>;
/// A list or a map has null, beside the fields for its items.
type Fields = BTreeMap<Path, Value>;

/// The kind of write by which a manager has set its fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Operation {
    Apply,
    Update,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Manager {
    operation: Operation,
    time: Time,
    name: String,
    fields: BTreeSet<Path>,
}

/// The managers of a lease, each with its fields.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Managers(Vec<Manager>);

/// Who writes, and when.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub name: &'a str,
    pub time: Time,
}

fn item_key(list: &str, item: &Value) -> String {
    if list == "finalizers" { format!("v:{item}") } else { format!("k:{}", json!({ "uid": item["uid"] })) }
}

fn fields_of(lease: &Value) -> Fields {
    let members = |object: &Value| -> Vec<(String, Value)> {
        object.as_object().into_iter().flatten().map(|(name, value)| (format!("f:{name}"), value.clone())).collect()
    };
    let mut fields: Fields =
        members(&lease["spec"]).into_iter().map(|(key, it)| (vec!["f:spec".into(), key], it)).collect();
    for name in ["annotations", "finalizers", "generateName", "labels", "ownerReferences"] {
        let (value, path) = (&lease["metadata"][name], vec!["f:metadata".into(), format!("f:{name}")]);
        let inside = match value {
            Value::Null => continue,
            Value::Array(items) => items.iter().map(|item| (item_key(name, item), item.clone())).collect(),
            _ => members(value),
        };
        fields.extend(inside.into_iter().map(|(key, value)| ([&path[..], &[key]].concat(), value)));
        fields.insert(path, if value.is_string() { value.clone() } else { Value::Null });
    }
    fields
}

fn remove_field(lease: &mut Value, path: &[String]) {
    let names: Vec<_> = path.iter().map(|key| key.get(2..).unwrap_or_default()).collect();
    let Some((last, parents)) = names.split_last() else { return };
    match parents.iter().try_fold(lease, |value, name| value.get_mut(name)) {
        Some(Value::Object(members)) => _ = members.remove(*last),
        Some(Value::Array(items)) => items.retain(|item| Some(&item_key(names[1], item)) != path.last()),
        _ => {}
    }
}

fn paths_in(tree: &Value, path: &mut Path, found: &mut BTreeSet<Path>) {
    let Some(members) = tree.as_object() else { return };
    if members.is_empty() || members.contains_key(".") {
        found.insert(path.clone());
    }
    for (key, inner) in members.iter().filter(|(key, _)| *key != ".") {
        path.push(key.clone());
        paths_in(inner, path, found);
        path.pop();
    }
}

fn tree_of(paths: &BTreeSet<Path>) -> Value {
    let mut tree = json!({});
    for path in paths {
        let mut node = &mut tree;
        for (depth, key) in path.iter().enumerate() {
            if paths.contains(&path[..depth]) {
                node["."] = Map::new().into();
            }
            node = &mut node[key];
        }
        *node = Map::new().into();
    }
    tree
}

impl Managers {
    /// Reads `managedFields`, and leaves out an entry that it cannot read.
    pub fn from_json(list: &Value) -> Self {
        let manager = |entry: &Value| {
            let mut fields = BTreeSet::new();
            paths_in(&entry["fieldsV1"], &mut Vec::new(), &mut fields);
            let operation = Operation::deserialize(&entry["operation"]).ok()?;
            let time = Time::deserialize(&entry["time"]).unwrap_or_default();
            Some(Manager { operation, time, name: entry["manager"].as_str()?.into(), fields })
        };
        Self(list.as_array().into_iter().flatten().filter_map(manager).collect())
    }

    /// Gives `managedFields`, or `None` if there is no manager.
    pub fn to_json(&self) -> Option<Value> {
        let entry = |Manager { operation, time, name, fields }: &Manager| {
            json!({
                "manager": name,
                "operation": operation,
                "apiVersion": Lease::API_VERSION,
                "time": time,
                "fieldsType": "FieldsV1",
                "fieldsV1": tree_of(fields),
            })
        };
        (!self.0.is_empty()).then(|| self.0.iter().map(entry).collect())
    }

    /// Records any write but an apply. Its writer takes what it changes.
    pub fn update(&mut self, writer: Writer<'_>, old: &Value, new: &Value) {
        let (old, new) = (fields_of(old), fields_of(new));
        let changed = changed(&old, &new);
        let mut own = self.take(Operation::Update, writer);
        if !changed.is_empty() {
            own.time = writer.time;
        }
        let lost = lost(&old, &new);
        own.fields = &(&own.fields | &changed) - &lost;
        self.settle(own, &(&changed | &lost));
    }

    /// Records an apply, or refuses it for its conflicts. `new` is `old` with all that is `wanted`. What the writer
    /// alone had, and wants no more, is taken out of it.
    pub fn apply(
        &mut self,
        writer: Writer<'_>,
        [old, wanted]: [&Value; 2],
        new: &mut Value,
        is_forced: bool,
    ) -> Result<(), Status> {
        let mut wanted = fields_of(wanted);
        wanted.retain(|path, value| !value.is_null() || path[0] == "f:spec");
        let (old, mut own) = (fields_of(old), self.take(Operation::Apply, writer));
        let changed = changed(&old, &wanted);
        if !is_forced {
            self.check_conflicts(&changed)?;
        }
        let is_anyones = |path: &Path| wanted.contains_key(path) || self.0.iter().any(|it| it.fields.contains(path));
        let dropped: Vec<_> = own.fields.iter().filter(|path| !is_anyones(path)).collect();
        dropped.iter().for_each(|path| remove_field(new, path));
        let new = fields_of(new);
        if new != old {
            own.time = writer.time;
        }
        own.fields = wanted.into_keys().collect();
        self.settle(own, &(&changed | &lost(&old, &new)));
        Ok(())
    }

    fn take(&mut self, operation: Operation, Writer { name, time }: Writer<'_>) -> Manager {
        let own = self.0.extract_if(.., |it| it.operation == operation && it.name == name).next();
        own.unwrap_or_else(|| Manager { operation, time, name: name.into(), fields: BTreeSet::new() })
    }

    /// Puts `own` back. Nobody else keeps what it has changed or removed.
    fn settle(&mut self, own: Manager, touched: &BTreeSet<Path>) {
        self.0.iter_mut().for_each(|other| other.fields.retain(|path| !touched.contains(path)));
        self.0.push(own);
        self.0.retain(|manager| !manager.fields.is_empty());
        self.0.sort();
    }

    fn check_conflicts(&self, changed: &BTreeSet<Path>) -> Result<(), Status> {
        let cause = |manager: &Manager, path: &Path| FieldCause {
            reason: "FieldManagerConflict".into(),
            message: match manager.operation {
                Operation::Apply => format!("conflict with {:?}", manager.name),
                Operation::Update => format!("conflict with {:?} using {}", manager.name, Lease::API_VERSION),
            },
            field: path.iter().map(|key| format!(".{}", key.trim_start_matches("f:"))).collect(),
        };
        let causes: Vec<_> = self
            .0
            .iter()
            .flat_map(|it| it.fields.intersection(changed).map(move |path| cause(it, path)))
            .take(MAX_CAUSES)
            .collect();
        if causes.is_empty() {
            return Ok(());
        }
        let texts: Vec<_> = causes.iter().map(|cause| format!("{}: {}", cause.message, cause.field)).collect();
        let message = format!("Apply failed: {}", texts.join(", "));
        Err(Status::new(409, "Conflict", message).with_details(Details { causes, ..Details::default() }))
    }
}

fn changed(old: &Fields, new: &Fields) -> BTreeSet<Path> {
    new.iter().filter(|(path, value)| old.get(*path) != Some(value)).map(|(path, _)| path.clone()).collect()
}

fn lost(old: &Fields, new: &Fields) -> BTreeSet<Path> {
    old.keys().filter(|path| !new.contains_key(*path)).cloned().collect()
}
