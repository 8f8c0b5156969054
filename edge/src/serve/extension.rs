//! The one seam at which the edge departs from what the cluster says. `node/` is all that is behind it; without an
//! extension, a plain replica is left.

use std::sync::Arc;

use futures::future::BoxFuture;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Reply, Request};

pub trait Extension: Send + Sync {
    /// How a caller is to see the objects of a scope, if not as they are. Such a read is never forwarded.
    fn view(&self, credential: &Credential, scope: &Scope) -> Option<Arc<dyn View>>;

    /// The answer to a request that would otherwise be forwarded, if the extension has a hand in it.
    fn intercept(&self, request: &Request) -> Option<BoxFuture<'static, Reply>>;
}

pub trait View: Send + Sync {
    /// The object as it is to be shown, if that differs.
    fn rewrite(&self, kind: &str, json: &[u8]) -> Option<Vec<u8>>;

    /// For a client whose read the replica cannot answer.
    fn why_not_forwarded(&self) -> &'static str;
}
