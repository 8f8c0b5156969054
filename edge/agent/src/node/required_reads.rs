//! Follows a scope that a node needs whichever pods it has. Each has a controller, since its first sync may be long.

use std::sync::Arc;

use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Verb;
use holdfast_replica::Catalog;
use holdfast_replica::auth::Caller;
use holdfast_replica::catalog::Hold;

use crate::controller::{Action, Controller, Trigger, on_catalog};
use crate::serve::upstream::Upstream;

/// A read that must work offline.
#[derive(Clone)]
pub struct RequiredRead {
    pub caller: Caller,
    pub verb: Verb,
    pub scope: Arc<Scope>,
}

impl RequiredRead {
    /// Whether it is still to be asked for. A device without a kubelet has no use for it, and may have no right to ask.
    fn is_due(&self, catalog: &Catalog) -> bool {
        catalog.has_grants(&Caller::Kubelet) && !catalog.follows(&self.caller, self.verb, &self.scope)
    }
}

/// Has the replica follow one [`RequiredRead`].
pub struct RequiredReadController {
    upstream: Upstream,
    read: RequiredRead,
    _hold: Hold,
}

impl RequiredReadController {
    /// Makes the controller, which holds the read's scope for as long as it lives.
    pub fn new(upstream: Upstream, read: RequiredRead) -> Self {
        let _hold = upstream.replica.catalog().holds.add(read.caller.clone(), read.scope.clone());
        Self { upstream, read, _hold }
    }

    fn is_due(&self) -> bool {
        self.read.is_due(&self.upstream.replica.catalog())
    }
}

impl Controller for RequiredReadController {
    const NAME: &str = "follow what a node needs";

    fn triggers(&self) -> Vec<Trigger> {
        let read = self.read.clone();
        vec![on_catalog(&self.upstream.replica, move |catalog| read.is_due(catalog))]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        if self.is_due() {
            self.upstream.link.established().await;
            let RequiredRead { caller, verb, scope } = self.read.clone();
            // `status` shows a rejection.
            let _ = self.upstream.replica.hold(caller, verb, scope).await;
        }
        Ok(if self.is_due() { Action::BackOff } else { Action::Requeue(Self::LONGEST_RETRY) })
    }
}
