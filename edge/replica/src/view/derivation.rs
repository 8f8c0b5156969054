//! What the view asks of whoever decides how it differs from the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use holdfast_proto::api::scope::Scope;

/// Objects of one namespace that are derived together.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub namespace: String,
    pub name: String,
}

/// One object of a group, as readers are to see it.
#[derive(Debug, PartialEq)]
pub struct Derived {
    pub key: String,
    /// Its row and its JSON, or `None` for the cluster's object. The view sets its `resourceVersion`.
    pub record: Option<Bytes>,
}

/// A pure function of the cluster's objects. Whatever else it goes by is part of its value.
pub trait Derivation: Send + Sync {
    /// All objects of one resource.
    fn scope(&self) -> Arc<Scope>;

    /// An object can be in a group here and in none by the previous derivation only if that group is new in this set.
    /// So the view need look through no other namespace.
    fn sought(&self) -> BTreeSet<Group>;

    /// A hash of whatever else decides on the groups. When it changes, all objects are looked through.
    fn basis(&self) -> u64 {
        0
    }

    /// `None` for an object that is shown as it is.
    fn group_of(&self, json: &[u8]) -> Option<Group>;

    /// Each of the group's objects, and any that are to be added.
    fn derive(&self, group: &Group, objects: &[Object<'_>]) -> Vec<Derived>;

    /// Of the changes in a group, watchers learn of those with a lower rank first. `before` is empty for a new object.
    fn rank(&self, _before: &[u8], _after: &[u8]) -> i8 {
        0
    }
}

/// One of the cluster's objects.
pub struct Object<'a> {
    pub key: &'a str,
    pub json: &'a [u8],
}
