//! Scopes that a node follows whichever pods it has. Each is apart from the keeper, since its first sync may be long.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Verb;

use crate::auth::Caller;
use crate::replica::Catalog;
use crate::serve::upstream::Upstream;

const LAST_RETRY: Duration = Duration::from_secs(300);

pub async fn follow(Upstream { replica, link }: Upstream, (caller, verb, scope): (Caller, Verb, Scope)) {
    let (scope, mut changes) = (Arc::new(scope), replica.changes());
    let _hold = replica.catalog().holds.add(caller.clone(), scope.clone());
    let is_due = |catalog: &Arc<Catalog>| {
        // A device without a kubelet has no use for it, and may have no right to ask.
        let has_kubelet = catalog.grants.keys().any(|(holder, _)| *holder == Caller::Kubelet);
        has_kubelet && !(catalog.allows(&caller, verb, &scope) && catalog.covering(&scope).any(|it| it.is_followed()))
    };
    let backoff = ExponentialBuilder::new().with_max_delay(LAST_RETRY).without_max_times();
    let mut pauses = backoff.build();
    while changes.wait_for(is_due).await.is_ok() {
        link.established().await;
        if replica.hold(caller.clone(), verb, scope.clone()).await.is_ok() && !is_due(&replica.catalog()) {
            pauses = backoff.build();
        } else {
            tokio::time::sleep(pauses.next().unwrap_or(LAST_RETRY)).await;
        }
    }
}
