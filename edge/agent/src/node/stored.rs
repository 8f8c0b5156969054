//! What the replica holds for the kubelet, read without the cloud.

use std::sync::Arc;

use holdfast_proto::api::fields::Term;
use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::wire::Verb;
use holdfast_replica::auth::Caller;
use holdfast_replica::reading::cursor::Cursor;
use holdfast_replica::reading::read::Read;
use holdfast_replica::{Catalog, Replica, store};
use serde::de::DeserializeOwned;

use super::kinds::pod::Pod;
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
    let marks = subscriptions.map(|it| it.head.digest ^ (it.id << 1 | u64::from(it.is_current())));
    marks.fold((grants.count() as u64) << 32, u64::wrapping_add)
}

/// Fires when the [`fingerprint`] of these core resources changes.
pub fn on_change_of(replica: &Replica, plurals: &'static [&str]) -> Trigger {
    on_catalog(replica, |catalog| fingerprint(catalog, plurals))
}

/// A node's pods. They are kept as JSON, which takes a fraction of the memory.
#[derive(Default)]
pub struct Pods(Vec<Vec<u8>>);

impl Pods {
    /// Parses the pods one at a time.
    pub fn parsed(&self) -> impl Iterator<Item = Pod> {
        self.0.iter().filter_map(|json| serde_json::from_slice(json).ok())
    }
}

/// Gives the node's pods. `None` unless all are stored and can be read.
pub async fn own_pods(replica: &Replica, node_name: &str) -> Option<Pods> {
    let (scope, for_reader) = (pods_of(node_name), replica.clone());
    let copy = |json: &[u8]| serde_json::from_slice::<Pod>(json).map(|_| json.to_vec());
    let copy_all = move || collect(&open(&for_reader, Verb::List, scope.into())?, copy).ok();
    replica.read(copy_all).await.map(Pods)
}

/// Gives a pod by its name. `None` unless it is stored as one of this node's.
pub async fn pod(replica: &Replica, node_name: &str, namespace: &str, name: &str) -> Option<Pod> {
    let (scope, for_reader) =
        (Scope { namespace: Some(namespace.into()), ..pods_of(node_name).named(name) }, replica.clone());
    let pod = replica.read(move || object(&open(&for_reader, Verb::List, scope.into())?)).await;
    // A wider subscription has the pods of other nodes too.
    pod.filter(|pod: &Pod| pod.spec.node_name == node_name)
}
