//! What the replica holds for the kubelet, read without the cloud.

use std::sync::Arc;

use bytes::Bytes;
use holdfast_proto::api::fields::Term;
use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::wire::Verb;
use holdfast_replica::auth::Caller;
use holdfast_replica::reading::cursor::{Cursor, Notice};
use holdfast_replica::reading::read::Read;
use holdfast_replica::{Catalog, Replica, store};
use serde::de::DeserializeOwned;

use crate::controller::{Trigger, on_catalog};

/// Gives the scope of all objects of a core resource.
pub fn core(plural: &str) -> Scope {
    Scope::all(Resource::new("", "v1", plural), None)
}

/// Gives the scope of a get of a Node.
pub fn node(name: &str) -> Scope {
    core("nodes").named(name)
}

/// Gives the scope of a node's pods.
pub fn pods_of(node_name: &str) -> Scope {
    let mut pods = core("pods");
    pods.fields.0.insert(Term::is("spec.nodeName", node_name));
    pods
}

/// Opens a cursor on a scope, as the kubelet. `None` unless all of the scope is stored. It may wait for the disk.
pub fn open(replica: &Replica, verb: Verb, scope: Arc<Scope>) -> Option<Cursor> {
    Read::stored(Caller::Kubelet, verb, scope, &replica.catalog(), &replica.reader)
}

/// Gives the one object of a scope that has a name. It waits for the disk.
pub fn object<T: DeserializeOwned>(cursor: &Cursor) -> Option<T> {
    serde_json::from_slice(Record::split(&cursor.find().ok()??).ok()?.json).ok()
}

/// Visits the JSON of each object. It waits for the disk.
pub fn each(cursor: &Cursor, mut visit: impl FnMut(&[u8]) -> serde_json::Result<()>) -> store::Result<()> {
    let mut scan = cursor.scan(None, None)?;
    while !scan.done {
        cursor.list(&mut scan, |record| Ok(visit(record.json).map_err(holdfast_proto::Malformed::from)?))?;
    }
    Ok(())
}

/// Gives what `parse` makes of the JSON of each object. It waits for the disk.
pub fn collect<T>(cursor: &Cursor, parse: impl Fn(&[u8]) -> serde_json::Result<T>) -> store::Result<Vec<T>> {
    let mut all = Vec::new();
    each(cursor, |json| parse(json).map(|it| all.push(it)))?;
    Ok(all)
}

/// Gives a number that changes with anything that the kubelet can read of these core resources.
pub fn fingerprint(catalog: &Catalog, plurals: &[&str]) -> u64 {
    let matters = |scope: &Scope| plurals.iter().any(|plural| scope.resource.is_core(plural));
    let subscriptions = catalog.subscriptions.values().filter(|it| matters(&it.scope) && it.is_complete());
    let grants = catalog.grants.keys().filter(|(caller, scope)| *caller == Caller::Kubelet && matters(scope));
    let mut sum = Digest(grants.count() as u64);
    for it in subscriptions {
        sum.add(&(it.id << 1 | u64::from(it.is_current())).to_le_bytes(), it.head.digest);
    }
    sum.0
}

/// Fires when the [`fingerprint`] of these core resources changes.
pub fn on_change_of(replica: &Replica, plurals: &'static [&str]) -> Trigger {
    on_catalog(replica, |catalog| fingerprint(catalog, plurals))
}

/// What the kubelet would get for an object offline.
#[derive(Clone)]
pub enum Stored<T> {
    Present(T),
    Absent,
    Unknown,
}

impl Stored<Bytes> {
    /// Parses the object. One that cannot be read is as good as not stored.
    pub fn parse<T: DeserializeOwned>(&self) -> Stored<T> {
        match self {
            Self::Present(json) => serde_json::from_slice(json).map_or(Stored::Unknown, Stored::Present),
            Self::Absent => Stored::Absent,
            Self::Unknown => Stored::Unknown,
        }
    }
}

/// Gives the JSON that a deleted object had last, for as long as its subscription's log has that. It waits for the disk.
pub fn look_up_deleted(replica: &Replica, scope: &Scope) -> Option<Bytes> {
    let mut cursor = open(replica, Verb::Get, scope.clone().into())?;
    let (subscription, mut last) = (cursor.subscription.clone(), None);
    cursor.rewind(subscription.head.tail_version).ok()?;
    let mut note = |notice: Notice<'_>| {
        if let Notice::Deleted(record) = notice {
            last = Some(Bytes::copy_from_slice(record.json));
        }
        Ok(())
    };
    while cursor.watch(&subscription, &mut note).ok()? {}
    last
}

/// Gives the JSON of the object that `scope` names. It waits for the disk.
pub fn look_up(replica: &Replica, scope: &Scope) -> Stored<Bytes> {
    match open(replica, Verb::Get, scope.clone().into()).map(|cursor| cursor.get()) {
        Some(Ok(Some(record))) => {
            Record::split(&record).map_or(Stored::Unknown, |it| Stored::Present(Bytes::copy_from_slice(it.json)))
        }
        Some(Ok(None)) => Stored::Absent,
        _ => Stored::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use holdfast_replica::catalog::{FeedState, Subscription};
    use holdfast_replica::store::rows::{Head, State};

    use super::*;

    #[test]
    fn changes_of_several_subscriptions_do_not_cancel_each_other() {
        let of = |digests: [u64; 2], following| {
            let subscription = |(id, digest)| {
                let head = Head { state: State::Complete.into(), digest, ..Head::default() };
                (id, Arc::new(Subscription { following, ..Subscription::new(id, core("pods"), <_>::default(), head) }))
            };
            let subscriptions = (1..).zip(digests).map(subscription).collect();
            fingerprint(&Catalog { subscriptions, ..Catalog::default() }, &["pods"])
        };
        assert_ne!(of([16, 33], FeedState::Live), of([16, 33], FeedState::NotYet), "the link goes down");
        assert_ne!(of([16, 0], FeedState::Live), of([0, 16], FeedState::Live), "an object moves");
    }
}
