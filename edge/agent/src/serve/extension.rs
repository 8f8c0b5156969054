//! The one seam at which a read of the replica departs from what the cluster says. Only `node/` uses it.

use std::sync::Arc;

use holdfast_proto::api::object::Record;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Credential;

use super::replay::Replays;

/// A part of the agent that changes what some callers read and watch.
pub trait Extension: Send + Sync {
    /// How a caller is to see the objects of a scope, if the extension has a hand in it.
    fn rewriter(&self, credential: &Credential, scope: &Scope) -> Option<Arc<dyn Rewriter>>;

    /// What a caller's watch of a scope is to be told beside the cluster's events.
    fn replays(&self, credential: &Credential, scope: &Scope) -> Option<Replays>;
}

/// A change to how objects are shown in one read.
pub trait Rewriter: Send + Sync {
    /// The object as it is to be shown, if that differs.
    fn rewrite(&self, kind: &str, json: &[u8]) -> Option<Vec<u8>>;

    /// The same for its `kubectl get` row. It is asked only for an object that differs.
    fn rewrite_row(&self, _original: Record<'_>) -> Option<Vec<u8>> {
        None
    }

    /// Why the apiserver's answer will not do where the replica has none.
    fn why_not_forwarded(&self) -> Option<&'static str> {
        None
    }
}
