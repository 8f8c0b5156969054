//! What the replica holds for the kubelet, read without the cloud.

use std::sync::Arc;

use holdfast_proto::api::fields::Term;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::wire::Verb;

use crate::auth::Caller;
use crate::replica::Replica;
use crate::replica::reading::cursor::Cursor;
use crate::replica::reading::read::Read;
use crate::store;

pub fn core(plural: &str) -> Scope {
    Scope::all(Resource::new("", "v1", plural), None)
}

pub fn pods_of(node_name: &str) -> Scope {
    let mut pods = core("pods");
    pods.fields.0.insert(Term::is("spec.nodeName", node_name));
    pods
}

/// `None` unless all of the scope is stored. It may wait for the disk.
pub fn open(replica: &Replica, verb: Verb, scope: Arc<Scope>) -> Option<Cursor> {
    Read::stored(Caller::Kubelet, verb, scope, &replica.catalog(), &replica.reader)
}

/// Visits the JSON of each object. It waits for the disk.
pub fn each(cursor: &Cursor, mut visit: impl FnMut(&[u8]) -> serde_json::Result<()>) -> store::Result<()> {
    let mut scan = cursor.scan(None, None)?;
    while !scan.done {
        cursor.list(&mut scan, |record| Ok(visit(record.json).map_err(holdfast_proto::Malformed::from)?))?;
    }
    Ok(())
}
