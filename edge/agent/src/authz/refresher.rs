//! Asks for permits before they are needed, and checks them again as often as the hub checks grants.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{BoxFuture, join_all};
use holdfast_common::tasks::Tasks;
use holdfast_proto::wire::{Credential, Failure};
use holdfast_replica::auth::Caller;
use parking_lot::Mutex;

use super::authorizer::{Asker, Authorizer, Recheck};
use super::permits::Permit;
use super::prefetched::Prefetched;
use crate::controller::{self, Action, Controller, Trigger, on_link};
use crate::serve::upstream::Upstream;

const DAY: Duration = Duration::from_secs(24 * 3600);
static EDGE: Asker = Asker { caller: Caller::Edge, credential: Credential::EDGE };

/// A feature that a caller may first use in an outage, when the apiserver cannot be asked.
pub trait PermitUser: Send + Sync {
    /// Finds out what a caller may do in a namespace. The empty one stands for what holds in all.
    fn prefetch<'a>(&'a self, asker: &'a Asker, namespace: &'a str) -> BoxFuture<'a, Result<(), Failure>>;

    /// Gets ready for an outage, after each check of the permits. True if the edge's own permits are to be asked for
    /// now, without waiting for a request.
    fn prepare(&self) -> BoxFuture<'_, bool> {
        Box::pin(async { false })
    }

    /// Says how one of its permits is to be checked again, if not each time.
    fn how_to_recheck(&self, _permit: &Permit) -> Option<Recheck> {
        None
    }
}

/// Keeps the permits of all features up to date.
pub struct PermitRefresher {
    authorizer: Authorizer,
    users: Vec<Arc<dyn PermitUser>>,
    prefetched: Mutex<Prefetched>,
}

impl PermitRefresher {
    /// Starts the periodic checks.
    pub fn start(authorizer: Authorizer, users: Vec<Arc<dyn PermitUser>>, tasks: &mut Tasks) -> Arc<Self> {
        let refresher = Arc::new(Self { authorizer, users, prefetched: Mutex::default() });
        let rechecker = Rechecker { refresher: refresher.clone(), all_checked: Instant::now() };
        controller::spawn(tasks, &refresher.authorizer.upstream.link, rechecker);
        refresher
    }

    /// Erases all permits, for an edge that is revoked.
    pub async fn erase(&self) {
        self.authorizer.permits.erase().await;
        self.prefetched.lock().retain(|_| false);
    }

    /// A caller has made a request. If it is new to that namespace, its rights are asked for in the background.
    pub fn prefetch(self: &Arc<Self>, asker: Asker, namespace: Option<&str>) {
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
        due.retain(|(asker, namespace)| self.prefetched.lock().start(&asker.caller, namespace, Instant::now()));
        if due.is_empty() {
            return;
        }
        let due: Vec<_> = due.into_iter().map(|(asker, namespace)| (asker.clone(), namespace.to_owned())).collect();
        let refresher = self.clone();
        tokio::spawn(async move {
            for (asker, namespace) in due {
                if refresher.learn_of(&asker, &namespace).await.is_err() {
                    refresher.prefetched.lock().put_off(&asker.caller, &namespace, Instant::now());
                }
            }
        });
    }

    async fn learn_of(&self, asker: &Asker, namespace: &str) -> Result<(), Failure> {
        join_all(self.users.iter().map(|user| user.prefetch(asker, namespace))).await.into_iter().collect()
    }

    fn how_to_recheck(&self, permit: &Permit) -> Recheck {
        self.users.iter().find_map(|user| user.how_to_recheck(permit)).unwrap_or(Recheck::Always)
    }
}

/// Checks the permits on each connection, and then as often as the hub checks grants.
struct Rechecker {
    refresher: Arc<PermitRefresher>,
    all_checked: Instant,
}

impl Controller for Rechecker {
    const NAME: &str = "check permits";

    fn triggers(&self) -> Vec<Trigger> {
        vec![on_link(&self.refresher.authorizer.upstream.link)]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let refresher = &self.refresher;
        let Upstream { replica, link } = &refresher.authorizer.upstream;
        let Some(terms) = link.current_terms() else { return Ok(Action::AwaitChange) };
        let connection = link.connection_count();
        let is_all_due = self.all_checked.elapsed() > DAY;
        let how = |permit: &Permit| if is_all_due { Recheck::Always } else { refresher.how_to_recheck(permit) };
        let losers = refresher.authorizer.recheck(how).await;
        if is_all_due && link.why_unusable().is_none() && link.connection_count() == connection {
            self.all_checked = Instant::now();
        }
        // A right may have been narrowed, and not taken away.
        let catalog = replica.catalog();
        refresher.prefetched.lock().retain(|caller| catalog.credential(caller).is_some() && !losers.contains(caller));
        if join_all(refresher.users.iter().map(|user| user.prepare())).await.contains(&true) {
            refresher.prefetch(EDGE.clone(), None);
        }
        Ok(Action::Requeue(terms.recheck_interval))
    }
}
