//! Has the hub check the permits, so that nothing crosses the link while they hold.
//!
//! Each caller has one stream, which the hub ends when it finds a permit denied. Only then does the edge ask itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_common::backoff::Backoff;
use holdfast_proto::wire::{self, Credential};
use holdfast_replica::auth::Caller;
use tokio_util::task::AbortOnDropHandle;

use super::authorizer::Authorizer;
use super::review::Attributes;
use crate::controller::{Action, Controller, FIRST_RETRY, Trigger, on_catalog, on_change, on_link};

/// A new caller gets its permits one by one, and its token should not cross the link for each.
const PACE: Duration = Duration::from_secs(1);
/// After the end of a stream that has changed nothing, as when the link was silent.
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// What the hub is to check for one caller.
#[derive(Clone, PartialEq)]
struct Check {
    credential: Credential,
    permits: BTreeSet<Attributes>,
    /// The number of the connection.
    connection: u64,
}

/// Keeps one stream open for each caller that has permits and a credential.
pub struct HubChecks {
    authorizer: Authorizer,
    open: BTreeMap<Caller, (Check, AbortOnDropHandle<()>)>,
}

impl HubChecks {
    /// Starts without any stream.
    pub fn new(authorizer: Authorizer) -> Self {
        Self { authorizer, open: BTreeMap::new() }
    }
}

impl Controller for HubChecks {
    const NAME: &str = "have the hub check permits";

    fn triggers(&self) -> Vec<Trigger> {
        let Authorizer { upstream, permits, watch_permits, .. } = &self.authorizer;
        let tokens = on_catalog(&upstream.replica, |catalog| catalog.tokens.clone());
        vec![on_link(&upstream.link), on_change(permits.changes()), on_change(watch_permits.subscribe()), tokens]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let upstream = &self.authorizer.upstream;
        let mut earlier = std::mem::take(&mut self.open);
        let Some(terms) = upstream.link.current_terms().filter(|terms| terms.checks_permits) else {
            return Ok(Action::AwaitChange);
        };
        // A task ends only by a panic.
        earlier.retain(|_, (_, task)| !task.is_finished());
        for (caller, permits) in self.authorizer.by_caller() {
            let Some(credential) = upstream.replica.catalog().credential(&caller) else { continue };
            let check = Check { credential, permits, connection: upstream.link.connection_count() };
            let open = earlier.remove(&caller).filter(|(open, _)| *open == check).unwrap_or_else(|| {
                let task = tokio::spawn(keep_checked(self.authorizer.clone(), caller.clone(), check.clone()));
                (check, AbortOnDropHandle::new(task))
            });
            self.open.insert(caller, open);
        }
        drop(earlier);
        tokio::time::sleep(PACE).await;
        Ok(Action::Requeue(terms.recheck_interval))
    }
}

/// Runs until the controller has another check for the caller, as it does after a withdrawal.
async fn keep_checked(authorizer: Authorizer, caller: Caller, Check { credential, permits, .. }: Check) {
    let lines = permits.iter().filter_map(|attributes| serde_json::to_string(attributes).ok());
    let request = wire::Permits { credential: Some(credential), attributes: lines.collect::<Vec<_>>().join("\n") };
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    loop {
        // If the hub has no room for them, the edge checks them itself too.
        if authorizer.upstream.link.check_permits(request.clone()).await.is_err_and(|why| !why.is_unavailable()) {
            authorizer.recheck(&caller, &permits).await;
        }
        tokio::time::sleep(backoff.pause()).await;
    }
}
