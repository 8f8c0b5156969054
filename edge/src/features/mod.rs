//! What exists on this device alone, and that the cloud cannot send again. Each part has a ledger of its own, so none
//! waits for another, or is lost with the replica.

pub mod events;
pub mod leases;
pub mod rights;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use holdfast_common::tasks::Tasks;
use holdfast_proto::wire::{Credential, Failure};
use parking_lot::Mutex;

use self::events::{Courier, Events};
use self::leases::{Declared, Leases};
use crate::auth::Caller;
use crate::authz::authorizer::{Authorizer, Recheck};
use crate::authz::permits::Permit;
use crate::authz::prefetched::Acquaintances;
use crate::controller::{self, Action, Controller, Trigger, on_link};
use crate::data_dir::DataDir;
use crate::serve::upstream::Upstream;
use crate::store::persisted::Kept;

pub use crate::authz::authorizer::Asker;

const DAY: Duration = Duration::from_secs(24 * 3600);
static EDGE: Asker = Asker { caller: Caller::Edge, credential: Credential::EDGE };

pub struct Local {
    pub leases: Arc<Leases>,
    pub events: Arc<Events>,
    authorizer: Authorizer,
    acquaintances: Mutex<Acquaintances>,
}

impl Local {
    pub fn open(data: &DataDir, upstream: Upstream, declared: Vec<Declared>) -> anyhow::Result<Arc<Self>> {
        let authorizer = Authorizer::new(upstream, Kept::open(data)?);
        let leases = Leases::open(declared, data, authorizer.clone())?.into();
        let events = Events::open(data, authorizer.clone())?.into();
        Ok(Arc::new(Self { leases, events, authorizer, acquaintances: Mutex::default() }))
    }

    /// For an edge that is revoked.
    pub async fn erase(self: Arc<Self>) {
        self.authorizer.permits.erase().await;
        self.leases.shelf.erase().await;
        self.events.erase().await;
        self.acquaintances.lock().retain(|_| false);
    }

    /// A caller has made a request. If it is new to that namespace, its rights are asked for in the background.
    pub fn meet(self: &Arc<Self>, asker: Asker, namespace: Option<&str>) {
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
        due.retain(|(asker, namespace)| self.acquaintances.lock().meet(&asker.caller, namespace, Instant::now()));
        if due.is_empty() {
            return;
        }
        let (local, due): (_, Vec<_>) =
            (self.clone(), due.into_iter().map(|it| (it.0.clone(), it.1.to_owned())).collect());
        tokio::spawn(async move {
            for (asker, namespace) in due {
                if local.learn_of(&asker, &namespace).await.is_err() {
                    local.acquaintances.lock().put_off(&asker.caller, &namespace, Instant::now());
                }
            }
        });
    }

    async fn learn_of(&self, asker: &Asker, namespace: &str) -> Result<(), Failure> {
        let of_leases = async { if namespace.is_empty() { self.leases.learn_of(asker).await } else { Ok(()) } };
        let (of_leases, of_events) = tokio::join!(of_leases, self.events.learn_of(asker, namespace));
        of_leases.and(of_events)
    }

    /// A review crosses the link and is shared with no other edge, so the many permits to write Events are spared: the
    /// cluster judges each Event anyway.
    fn how_to_recheck(&self, permit: &Permit) -> Recheck {
        match permit.caller() {
            _ if !events::is_write(&permit.attributes) => Recheck::Always,
            // The Node authorizer never changes its mind, and most edges write no Event themselves.
            Caller::Kubelet => Recheck::NotNow,
            Caller::Edge if !self.events.has_edge_written() => Recheck::NotNow,
            _ => Recheck::BySample,
        }
    }

    /// Starts the delivery of Events, and the checks of permits.
    pub fn start(self: &Arc<Self>, tasks: &mut Tasks) {
        tasks.spawn("deliver Events", self.events.clone(), |events| Courier::run(events.clone()).boxed());
        let link = &self.authorizer.upstream.link;
        controller::spawn(tasks, link, Rechecker { local: self.clone(), all_checked: Instant::now() });
    }
}

/// Checks the permits on each connection, and then as often as the hub checks grants.
struct Rechecker {
    local: Arc<Local>,
    all_checked: Instant,
}

impl Controller for Rechecker {
    const NAME: &str = "check permits";

    fn triggers(&self) -> Vec<Trigger> {
        vec![on_link(&self.local.authorizer.upstream.link)]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let local = &self.local;
        let Upstream { replica, link } = &local.authorizer.upstream;
        let Some(terms) = link.current_terms() else { return Ok(Action::AwaitChange) };
        let connection = link.connection_count();
        let is_all_due = self.all_checked.elapsed() > DAY;
        let how = |permit: &Permit| if is_all_due { Recheck::Always } else { local.how_to_recheck(permit) };
        let losers = local.authorizer.recheck(how).await;
        if is_all_due && link.why_unusable().is_none() && link.connection_count() == connection {
            self.all_checked = Instant::now();
        }
        // A right may have been narrowed, and not taken away.
        let catalog = replica.catalog();
        local.acquaintances.lock().retain(|caller| catalog.credential(caller).is_some() && !losers.contains(caller));
        if !local.leases.declared.is_empty() {
            local.leases.shelf.prepare().await;
            local.meet(EDGE.clone(), None);
        }
        Ok(Action::Requeue(terms.recheck_interval))
    }
}
