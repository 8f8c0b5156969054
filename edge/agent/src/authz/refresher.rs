//! Asks for permits before they are needed, and tidies them up from time to time.

use std::sync::Arc;
use std::time::Instant;

use futures::future::{BoxFuture, join_all};
use futures::{StreamExt, stream};
use holdfast_common::tasks::Tasks;
use holdfast_proto::wire::{Credential, Failure};
use holdfast_replica::auth::Caller;

use super::authorizer::{Asker, Authorizer};
use super::hub_checks::HubChecks;
use crate::controller::{self, Action, Controller, Trigger, on_link};

const CALLERS_AT_ONCE: usize = 4;
static EDGE: Asker = Asker { caller: Caller::Edge, credential: Credential::EDGE };

/// A feature that a caller may first use in an outage, when the apiserver cannot be asked.
pub trait PermitUser: Send + Sync {
    /// Finds out what a caller may do in a namespace. The empty one stands for what holds in all.
    fn prefetch<'a>(&'a self, _asker: &'a Asker, _namespace: &'a str) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async { Ok(()) })
    }

    /// Gets ready for an outage, on each connection and at each recheck. True if the edge's own permits are to be asked
    /// for now, without waiting for a request.
    fn prepare(&self) -> BoxFuture<'_, bool> {
        Box::pin(async { false })
    }
}

/// Keeps the permits of all features up to date. A clone is a handle to the same one.
#[derive(Clone)]
pub struct PermitRefresher {
    authorizer: Authorizer,
    users: Arc<[Arc<dyn PermitUser>]>,
}

impl PermitRefresher {
    /// Starts the checks.
    pub fn start(authorizer: Authorizer, users: Arc<[Arc<dyn PermitUser>]>, tasks: &mut Tasks) -> Self {
        let refresher = Self { authorizer: authorizer.clone(), users };
        controller::spawn(tasks, &authorizer.upstream.link, refresher.clone());
        controller::spawn(tasks, &authorizer.upstream.link, HubChecks::new(authorizer.clone()));
        refresher
    }

    /// Asks for a caller's rights in the background, if its request is its first in that namespace.
    pub fn prefetch(&self, asker: Asker, namespace: Option<&str>) {
        if self.authorizer.upstream.link.why_unusable().is_some() {
            return;
        }
        // An Event about something without a namespace goes there.
        let namespace = namespace.unwrap_or("default");
        // A person on the device acts as the edge, and may come to read what this caller writes.
        let mut due = vec![(&asker, ""), (&EDGE, ""), (&EDGE, namespace)];
        if asker.caller != Caller::Kubelet {
            due.extend([namespace].into_iter().chain(asker.caller.home()).map(|namespace| (&asker, namespace)));
        }
        let prefetched = &self.authorizer.prefetched;
        due.retain(|(asker, namespace)| prefetched.lock().start(&asker.caller, namespace, Instant::now()));
        if due.is_empty() {
            return;
        }
        let due: Vec<_> = due.into_iter().map(|(asker, namespace)| (asker.clone(), namespace.to_owned())).collect();
        let refresher = self.clone();
        tokio::spawn(async move {
            for (asker, namespace) in due {
                if refresher.learn_of(&asker, &namespace).await.is_err() {
                    refresher.authorizer.prefetched.lock().put_off(&asker.caller, &namespace, Instant::now());
                }
            }
        });
    }

    async fn learn_of(&self, asker: &Asker, namespace: &str) -> Result<(), Failure> {
        join_all(self.users.iter().map(|user| user.prefetch(asker, namespace))).await.into_iter().collect()
    }
}

/// Does what the hub's checks leave, on each connection and then as often as those are made.
impl Controller for PermitRefresher {
    const NAME: &str = "refresh permits";

    fn triggers(&self) -> Vec<Trigger> {
        vec![on_link(&self.authorizer.upstream.link)]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let authorizer = &self.authorizer;
        let Some(terms) = authorizer.upstream.link.current_terms() else { return Ok(Action::AwaitChange) };
        let has_credential = |caller: &Caller| authorizer.upstream.replica.catalog().has_token(caller);
        // Without a token, a caller loses its permits here. Until now a new pod could have taken them over.
        let mut due = Vec::from_iter(authorizer.by_caller());
        due.retain(|(caller, _)| !terms.checks_permits || !has_credential(caller));
        // In a random order, so that short connections reach all.
        fastrand::shuffle(&mut due);
        let recheck = |(caller, permits)| async move { authorizer.recheck(&caller, &permits).await };
        stream::iter(due).for_each_concurrent(CALLERS_AT_ONCE, recheck).await;
        authorizer.prefetched.lock().retain(has_credential);
        // What could not be written gets another try.
        authorizer.note(Vec::new()).await;
        authorizer.finish_questions().await;
        if join_all(self.users.iter().map(|user| user.prepare())).await.contains(&true) {
            self.prefetch(EDGE.clone(), None);
        }
        Ok(Action::Requeue(terms.recheck_interval))
    }
}
