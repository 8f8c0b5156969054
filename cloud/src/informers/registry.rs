//! The running informers. Each is shared by all Applications that it covers, and stops once it has none.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::api::endpoint_slice;
use holdfast_proto::api::fields::FieldSelector;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Failure, Verb};
use parking_lot::Mutex;

use super::cache::Cache;
use super::callers::{self, Callers};
use super::informer::Informer;
use super::narrowing::{self, Sizes};
use super::quota::Quota;
use super::siblings::Siblings;
use super::source::Source;
use super::splitting;
use crate::apiserver::{Actor, ApiServer};
use crate::authz::review::{self, Attributes, Verdict};
use crate::coalescer::{Coalescer, Need, Urgency};
use crate::metrics::Metrics;
use crate::sites::watches::Sites;

/// An informer stops once it has been without subscribers at two checks in a row.
const IDLE_CHECK: Duration = Duration::from_secs(15);
/// How many informers may run, and how many of them one edge may have caused.
struct Limits {
    all: usize,
    per_edge: usize,
}

const AS_CLOUD: Limits = Limits { all: 16_384, per_edge: 256 };
/// No wide informer can take the place of these, so there is one for each Secret that a node uses.
const AS_CALLERS: Limits = Limits { all: 65_536, per_edge: 2048 };
/// An apiserver takes 100 streams on a connection, and a watch is opened before the one that it follows has gone.
const WATCHES_PER_CONNECTION: usize = 40;

type Question = Arc<Coalescer<Result<bool, Failure>>>;
type Running = HashMap<Scope, Entry>;

/// A lease that keeps an informer running.
pub struct InformerRef {
    pub informer: Arc<Informer>,
    _count: Arc<()>,
    /// The informer may act as this caller meanwhile.
    _caller: Option<Arc<Actor>>,
}

impl InformerRef {
    fn for_caller(self, actor: &Actor) -> Self {
        Self { _caller: self.informer.source.callers.as_ref().map(|callers| callers.add(actor)), ..self }
    }
}

struct Entry {
    informer: Arc<Informer>,
    leases: Arc<()>,
    used: bool,
    started_by: String,
}

impl Entry {
    fn lease(&mut self) -> InformerRef {
        self.used = true;
        InformerRef { informer: self.informer.clone(), _count: self.leases.clone(), _caller: None }
    }
}

impl Limits {
    fn check(&self, running: &Running, edge: &str) -> Result<(), Failure> {
        if running.len() >= self.all {
            return Err(Failure::limit(format!("the cloud runs {} informers, its limit", self.all)));
        }
        if running.values().filter(|entry| entry.started_by == edge).count() >= self.per_edge {
            return Err(Failure::limit(format!("this edge has started {} informers, its limit", self.per_edge)));
        }
        Ok(())
    }
}

/// The widest one that is running.
fn covering(running: &mut Running, wide: &Scope, narrow: Option<&Scope>) -> Option<InformerRef> {
    if let Some(entry) = running.get_mut(&Scope { namespace: None, ..wide.clone() })
        && entry.informer.cache().is_some_and(|cache| cache.lock().kinds.namespaced)
    {
        return Some(entry.lease());
    }
    let scope = [Some(wide), narrow].into_iter().flatten().find(|scope| running.contains_key(scope))?;
    running.get_mut(scope).map(Entry::lease)
}

/// All informers of this replica.
pub struct Informers {
    api: ApiServer,
    metrics: Arc<Metrics>,
    as_cloud: Mutex<Running>,
    as_callers: Mutex<Running>,
    /// The newest connection for the watches of `as_callers`, and how many more it has room for.
    shared_watches: Mutex<(ApiServer, usize)>,
    siblings: Arc<Siblings>,
    /// By scope, whether the cloud has a right of its own to Secrets there.
    own_rights: Mutex<HashMap<Scope, Question>>,
    sizes: Sizes,
    sites: Arc<Sites>,
}

impl Informers {
    /// Sets up a registry in which no informer runs yet.
    pub fn new(api: ApiServer, sites: Arc<Sites>, metrics: Arc<Metrics>) -> Self {
        Self {
            shared_watches: Mutex::new((api.clone(), 0)),
            api,
            metrics,
            as_cloud: Mutex::default(),
            as_callers: Mutex::default(),
            siblings: Arc::default(),
            own_rights: Mutex::default(),
            sizes: Sizes::default(),
            sites,
        }
    }

    /// Has the cache of all EndpointSlices split them by site, once the sites are known.
    pub async fn split(&self, cache: &Mutex<Cache>) -> Result<(), Failure> {
        self.sites.known().await?;
        if let Some(mut cache) = Some(cache.lock()).filter(|cache| !cache.is_split()) {
            splitting::split(&mut cache, &self.sites);
        }
        Ok(())
    }

    /// Leases the informer that covers `scope`, and starts one if there is none. It may still be starting, and acts as
    /// `caller` if it must.
    pub async fn lease(
        self: &Arc<Self>,
        scope: &Scope,
        edge: &str,
        caller: Option<&Actor>,
    ) -> Result<InformerRef, Failure> {
        if let Some(actor) = caller.filter(|_| callers::is_for_callers(scope)) {
            let scope = callers::informer_scope(scope);
            let is_running = self.as_callers.lock().contains_key(&scope);
            if is_running || !self.may_follow(&scope).await? {
                return self.lease_as_callers(scope, edge, actor);
            }
        }
        self.lease_as_cloud(scope, edge).await
    }

    /// Whether the operator has given the cloud a right of its own to the scope's namespace.
    async fn may_follow(&self, scope: &Scope) -> Result<bool, Failure> {
        let wide = Scope::all(scope.resource.clone(), scope.namespace.as_deref());
        if covering(&mut self.as_cloud.lock(), &wide, Some(scope)).is_some_and(|lease| lease.informer.cache().is_some())
        {
            return Ok(true);
        }
        let question = {
            let mut questions = self.own_rights.lock();
            questions.retain(|_, question| Arc::strong_count(question) > 1);
            questions.entry(wide.clone()).or_default().clone()
        };
        let review = || {
            let (api, attributes) = (self.api.clone(), Attributes::of(&wide, Verb::Watch));
            async move { Ok(matches!(review::ask(&api, &Actor::Cloud, &attributes).await?, Verdict::Allowed)) }
        };
        question.ask(Need::now(Urgency::ReadWaits), review).await
    }

    fn lease_as_callers(self: &Arc<Self>, scope: Scope, edge: &str, actor: &Actor) -> Result<InformerRef, Failure> {
        let mut running = self.as_callers.lock();
        if let Some(entry) = running.get_mut(&scope) {
            return Ok(entry.lease().for_caller(actor));
        }
        AS_CALLERS.check(&running, edge)?;
        let callers = Arc::new(Callers::new(self.connection_for_watch()?));
        // Before the informer makes its first request.
        let _caller = Some(callers.add(actor));
        let siblings = Some(self.siblings.clone());
        let source = Source { callers: Some(callers), siblings, ..Source::new(self.api.clone(), scope) };
        Ok(InformerRef { _caller, ..self.start(&mut running, source, edge) })
    }

    fn connection_for_watch(&self) -> Result<ApiServer, Failure> {
        let (connection, room) = &mut *self.shared_watches.lock();
        if *room == 0 {
            *connection = self.api.for_shared_watches().map_err(Failure::unavailable)?;
            *room = WATCHES_PER_CONNECTION;
        }
        *room -= 1;
        Ok(connection.clone())
    }

    async fn lease_as_cloud(self: &Arc<Self>, scope: &Scope, edge: &str) -> Result<InformerRef, Failure> {
        let fields = FieldSelector(scope.opaque().cloned().collect());
        let wide = Scope { fields, ..Scope::all(scope.resource.clone(), scope.namespace.as_deref()) };
        let narrow = narrowing::narrow(scope, &wide);
        if let Some(lease) = covering(&mut self.as_cloud.lock(), &wide, narrow.as_ref()) {
            return Ok(lease);
        }
        let wide_bytes = match narrow {
            Some(_) => self.sizes.bytes(Source::new(self.api.clone(), wide.clone()).into()).await?,
            None => 0,
        };
        let mut running = self.as_cloud.lock();
        if let Some(lease) = covering(&mut running, &wide, narrow.as_ref()) {
            return Ok(lease);
        }
        // Narrow ones use up half of either limit at most, so that a wide one can always be started.
        let its_own = running.values().filter(|entry| entry.started_by == edge).count();
        let has_room = running.len() < AS_CLOUD.all / 2 && its_own < AS_CLOUD.per_edge / 2;
        let standing_in = running.keys().filter(|it| it.resource == wide.resource && it.namespace == wide.namespace);
        let is_cheaper = has_room && narrowing::is_one_more_cheaper(standing_in.count(), wide_bytes);
        let own = narrow.filter(|_| is_cheaper).unwrap_or(wide);
        AS_CLOUD.check(&running, edge)?;
        let started = running.values().filter(|entry| entry.started_by == edge);
        let mut quotas = started.filter_map(|entry| entry.informer.source.quota.as_ref());
        let quota = own.opaque().next().map(|_| quotas.next().map(Quota::share).unwrap_or_default());
        Ok(self.start(&mut running, Source { quota, ..Source::new(self.api.clone(), own) }, edge))
    }

    fn start(self: &Arc<Self>, running: &mut Running, source: Source, edge: &str) -> InformerRef {
        let scope = source.scope.clone();
        let informer = Arc::new(Informer::new(source));
        tokio::spawn(self.clone().supervise(informer.clone()));
        let entry = Entry { informer, leases: Arc::default(), used: true, started_by: edge.into() };
        running.entry(scope).or_insert(entry).lease()
    }

    async fn supervise(self: Arc<Self>, informer: Arc<Informer>) {
        let scope = &informer.source.scope;
        let running = if informer.source.callers.is_some() { &self.as_callers } else { &self.as_cloud };
        tokio::select! {
            why = informer.run(&self.metrics) => {
                // One that never synced is tried again and again, and the edges' Events tell of it.
                if informer.cache().is_some() {
                    tracing::warn!(%scope, reason = why.message(), "an informer has failed");
                }
                // First, so that whoever learns of the failure and asks again starts afresh.
                running.lock().remove(scope);
                informer.fail(why);
            }
            never = splitting::follow(&informer, &self.sites), if *scope == endpoint_slice::all() => match never {},
            () = Self::remove_when_idle(running, scope) => tracing::info!(%scope, "an informer has no subscribers and stops"),
        }
    }

    async fn remove_when_idle(running: &Mutex<Running>, scope: &Scope) {
        loop {
            tokio::time::sleep(IDLE_CHECK).await;
            let mut running = running.lock();
            let Some(entry) = running.get_mut(scope) else { return };
            let leased = Arc::strong_count(&entry.leases) > 1;
            if !std::mem::replace(&mut entry.used, leased) && !leased {
                running.remove(scope);
                return;
            }
        }
    }
}
