//! The running informers. Each is shared by all Applications that it covers, and stops once it has none.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::api::fields::FieldSelector;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Failure;
use parking_lot::Mutex;

use super::informer::Informer;
use super::narrowing::{self, Sizes};
use super::quota::Quota;
use super::source::Source;
use crate::apiserver::ApiServer;
use crate::metrics::Metrics;

/// An informer stops once it has been without subscribers at two checks in a row.
const IDLE_CHECK: Duration = Duration::from_secs(15);
/// How many running informers one edge may have caused.
const MAX_PER_EDGE: usize = 256;
const MAX_INFORMERS: usize = 16_384;

type Running = HashMap<Scope, Entry>;

/// Keeps an informer running.
pub struct Lease {
    pub informer: Arc<Informer>,
    _count: Arc<()>,
}

struct Entry {
    informer: Arc<Informer>,
    leases: Arc<()>,
    used: bool,
    started_by: String,
}

impl Entry {
    fn lease(&mut self) -> Lease {
        self.used = true;
        Lease { informer: self.informer.clone(), _count: self.leases.clone() }
    }
}

/// The widest one that is running.
fn covering(running: &mut Running, wide: &Scope, narrow: Option<&Scope>) -> Option<Lease> {
    if let Some(entry) = running.get_mut(&Scope { namespace: None, ..wide.clone() })
        && entry.informer.cache().is_some_and(|cache| cache.lock().kinds.namespaced)
    {
        return Some(entry.lease());
    }
    let scope = [Some(wide), narrow].into_iter().flatten().find(|scope| running.contains_key(scope))?;
    running.get_mut(scope).map(Entry::lease)
}

pub struct Informers {
    api: ApiServer,
    metrics: Arc<Metrics>,
    running: Mutex<Running>,
    sizes: Sizes,
}

impl Informers {
    pub fn new(api: ApiServer, metrics: Arc<Metrics>) -> Self {
        Self { api, metrics, running: Mutex::default(), sizes: Sizes::default() }
    }

    /// The informer that covers `scope`, which may still be starting.
    pub async fn lease(self: &Arc<Self>, scope: &Scope, edge: &str) -> Result<Lease, Failure> {
        let fields = FieldSelector(scope.opaque().cloned().collect());
        let wide = Scope { fields, ..Scope::all(scope.resource.clone(), scope.namespace.as_deref()) };
        let narrow = narrowing::narrow(scope, &wide);
        if let Some(lease) = covering(&mut self.running.lock(), &wide, narrow.as_ref()) {
            return Ok(lease);
        }
        let wide_bytes = match narrow {
            Some(_) => {
                self.sizes.bytes(Source { api: self.api.clone(), scope: wide.clone(), quota: None }.into()).await?
            }
            None => 0,
        };
        let mut running = self.running.lock();
        if let Some(lease) = covering(&mut running, &wide, narrow.as_ref()) {
            return Ok(lease);
        }
        // Narrow ones use up half of either limit at most, so that a wide one can always be started.
        let its_own = running.values().filter(|entry| entry.started_by == edge).count();
        let has_room = running.len() < MAX_INFORMERS / 2 && its_own < MAX_PER_EDGE / 2;
        let standing_in = running.keys().filter(|it| it.resource == wide.resource && it.namespace == wide.namespace);
        let is_cheaper = has_room && narrowing::is_one_more_cheaper(standing_in.count(), wide_bytes);
        self.start(&mut running, narrow.filter(|_| is_cheaper).unwrap_or(wide), edge)
    }

    fn start(self: &Arc<Self>, running: &mut Running, own: Scope, edge: &str) -> Result<Lease, Failure> {
        if running.len() >= MAX_INFORMERS {
            return Err(Failure::limit(format!("the cloud runs {MAX_INFORMERS} informers, its limit")));
        }
        if running.values().filter(|entry| entry.started_by == edge).count() >= MAX_PER_EDGE {
            return Err(Failure::limit(format!("this edge has started {MAX_PER_EDGE} informers, its limit")));
        }
        let started = running.values().filter(|entry| entry.started_by == edge);
        let mut quotas = started.filter_map(|entry| entry.informer.source.quota.as_ref());
        let quota = own.opaque().next().map(|_| quotas.next().map(Quota::share).unwrap_or_default());
        let informer = Arc::new(Informer::new(Source { api: self.api.clone(), scope: own.clone(), quota }));
        tokio::spawn(self.clone().supervise(informer.clone()));
        let entry = Entry { informer, leases: Arc::default(), used: true, started_by: edge.into() };
        Ok(running.entry(own).or_insert(entry).lease())
    }

    async fn supervise(self: Arc<Self>, informer: Arc<Informer>) {
        let scope = &informer.source.scope;
        tokio::select! {
            why = informer.run(&self.metrics) => {
                // One that never synced is tried again and again, and the edges' Events tell of it.
                if informer.cache().is_some() {
                    tracing::warn!(%scope, reason = why.message(), "an informer has failed");
                }
                // First, so that whoever learns of the failure and asks again starts afresh.
                self.running.lock().remove(scope);
                informer.fail(why);
            }
            () = self.remove_when_idle(scope) => tracing::info!(%scope, "an informer has no subscribers and stops"),
        }
    }

    async fn remove_when_idle(&self, scope: &Scope) {
        loop {
            tokio::time::sleep(IDLE_CHECK).await;
            let mut running = self.running.lock();
            let Some(entry) = running.get_mut(scope) else { return };
            let leased = Arc::strong_count(&entry.leases) > 1;
            if !std::mem::replace(&mut entry.used, leased) && !leased {
                running.remove(scope);
                return;
            }
        }
    }
}
