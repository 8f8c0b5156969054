//! An informer: one list and watch, which is starting, synced, interrupted or failed.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use holdfast_common::backoff::Backoff;
use holdfast_proto::Version;
use holdfast_proto::wire::Failure;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::cache::{Cache, Doubt, Event, Listing};
use super::consistent_read::ConsistentRead;
use super::definition::Definition;
use super::follower::{Fault, Follower, Input, STALL, Step};
use super::rows::lacks_defaults;
use super::source::Source;
use super::watch::{End, Heartbeat, Watch};
use crate::apiserver::within;
use crate::coalescer::{Coalescer, Need};
use crate::metrics::{Counted, Metrics};

/// For all pages of a first list. Each has its own, shorter limit.
const START_TIMEOUT: Duration = Duration::from_secs(300);

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// A watch that lasts this long resets the backoff.
const STABLE: Duration = Duration::from_secs(10);

#[derive(Clone)]
enum State {
    /// Its first list is under way. Applications wait for that.
    Starting,
    /// Also from a break of its watch until a list fails. The cache then says that it is in doubt.
    Synced(Arc<Mutex<Cache>>),
    /// It cannot list again. Its feeds wait for that, and new ones are turned away with the cause.
    Interrupted(Arc<Mutex<Cache>>, Failure),
    /// For good. The next Application starts a new informer.
    Failed(Failure),
}

/// One list and watch at the apiserver, and the cache that they fill.
pub struct Informer {
    pub source: Arc<Source>,
    pub consistent_read: Arc<ConsistentRead>,
    state: watch::Sender<State>,
    cluster_versions: Coalescer<Result<Version, Failure>>,
}

impl Informer {
    /// Sets up an informer, which does nothing until it is run.
    pub fn new(source: Source) -> Self {
        let source = Arc::new(source);
        Self {
            consistent_read: ConsistentRead::new(source.clone()).into(),
            source,
            state: watch::Sender::new(State::Starting),
            cluster_versions: Coalescer::default(),
        }
    }

    /// Gives the cluster's version, from any shared read that meets the need.
    pub async fn cluster_version(&self, need: Need) -> Result<Version, Failure> {
        let namespaced = self.cache().is_some_and(|cache| cache.lock().kinds.namespaced);
        let request = || {
            let source = self.source.clone();
            async move { source.current_version(namespaced).await }
        };
        self.cluster_versions.ask(need, request).await
    }

    /// Gives the cache, unless the informer is still starting or has failed for good.
    pub fn cache(&self) -> Option<Arc<Mutex<Cache>>> {
        match &*self.state.borrow() {
            State::Synced(cache) | State::Interrupted(cache, _) => Some(cache.clone()),
            _ => None,
        }
    }

    /// Waits for the first list, and gives the cache. It fails if the informer is interrupted or has failed.
    pub async fn synced(&self) -> Result<Arc<Mutex<Cache>>, Failure> {
        let mut state = self.state.subscribe();
        loop {
            match &*state.borrow_and_update() {
                State::Starting => {}
                State::Synced(cache) => return Ok(cache.clone()),
                State::Interrupted(_, why) | State::Failed(why) => return Err(why.clone()),
            }
            let _ = state.changed().await;
        }
    }

    /// Waits until the informer has failed for good, and gives the cause.
    pub async fn failed(&self) -> Failure {
        let mut state = self.state.subscribe();
        loop {
            if let State::Failed(why) = &*state.borrow_and_update() {
                return why.clone();
            }
            let _ = state.changed().await;
        }
    }

    /// Marks the informer as failed for good, and gives back its share of the quota.
    pub fn fail(&self, why: Failure) {
        let _ = self.source.charge(0);
        // If callers are refused, no rule is missing for the cloud, and it is no verdict on any other caller.
        let why = if self.source.callers.is_some() { why.into_unavailable() } else { why };
        self.state.send_replace(State::Failed(why));
    }

    /// Lists the scope, and keeps the cache current. Ends only when the informer has failed for good.
    pub async fn run(&self, metrics: &Metrics) -> Failure {
        let count = |state| Counted::new(metrics.informers.get_or_create_owned(&[("state", state)]));
        let starting = count("starting");
        let start = self.source.api.confirmed(|| list_and_watch(&self.source));
        let (listing, definition, watch) = match within(START_TIMEOUT, start).await {
            Ok(started) => started,
            Err(why) => return why,
        };
        drop(starting);
        let _synced = count("synced");
        let cache = Arc::new(Mutex::new(Cache::new(listing)));
        self.state.send_replace(State::Synced(cache.clone()));
        tracing::info!(scope = %self.source.scope, "an informer has synced");
        let driver = Driver {
            informer: self,
            cache,
            definition,
            watch,
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY).with_jitter(),
            listed_at: Some(Instant::now()),
        };
        driver.run().await
    }
}

/// The right to list does not imply the right to watch, so a list counts only together with its watch.
async fn list_and_watch(source: &Source) -> Result<(Listing, Definition, Watch), Failure> {
    let (listing, definition) = source.list().await?;
    let watch = source.watch(&listing.kinds, definition, listing.version, Heartbeat::Renewals).await?;
    Ok((listing, definition, watch))
}

/// Carries out a [`Follower`]'s steps at the apiserver.
struct Driver<'a> {
    informer: &'a Informer,
    cache: Arc<Mutex<Cache>>,
    definition: Definition,
    watch: Watch,
    backoff: Backoff,
    /// `None` while it tries to list again.
    listed_at: Option<Instant>,
}

impl From<End> for Input {
    fn from(end: End) -> Self {
        match end {
            End::OnTime => Self::Expired,
            End::Broken(doubt) => Self::Broken(doubt),
        }
    }
}

impl Driver<'_> {
    async fn run(mut self) -> Failure {
        let mut follower = Follower::new(self.cache.clone(), &self.informer.source.scope);
        let mut step = Step::Poll;
        loop {
            let input = match step {
                Step::Poll => self.poll().await,
                Step::Wait => self.wait().await,
                Step::Count(version) => self.count(version).await,
                Step::Renew(version) => self.renew(version).await,
                Step::Abandon(Fault::Late) => Err(self.watch.broken("an event has come late")),
                Step::Abandon(Fault::Lags) => Err(self.watch.abandoned("it lags behind the cluster")),
                Step::ListAgain => Ok(Input::Listed(self.list_again().await)),
                Step::Fail(why) => return why,
            };
            let input = input.unwrap_or_else(Input::from);
            let is_synced_again = matches!(input, Input::Listed(Ok(_)));
            step = follower.step(input, std::time::Instant::now());
            if is_synced_again {
                self.informer.state.send_replace(State::Synced(self.cache.clone()));
            }
        }
    }

    async fn poll(&mut self) -> Result<Input, End> {
        let charged = self.informer.source.charge(self.cache.lock().bytes);
        charged.map_err(|why| self.watch.broken(why.message()))?;
        tokio::task::coop::consume_budget().await;
        match self.watch.next().now_or_never() {
            Some(event) => self.complete(event?).await,
            None => Ok(Input::Drained),
        }
    }

    async fn wait(&mut self) -> Result<Input, End> {
        match tokio::time::timeout(STALL, self.watch.next()).await {
            Ok(event) => self.complete(event?).await,
            Err(_) => Ok(Input::Stalled),
        }
    }

    /// Makes an event's object equal to what a list would show.
    async fn complete(&mut self, event: Event) -> Result<Input, End> {
        let source = &self.informer.source;
        Ok(Input::Event(match event {
            Event::Put(object) if lacks_defaults(&source.scope.resource, &object) => {
                let whole = source.read_again(&object, &self.watch.reader).await;
                Event::Put(whole.map_err(|why| self.watch.abandoned(why.message()))?)
            }
            event => event,
        }))
    }

    async fn count(&mut self, version: Version) -> Result<Input, End> {
        let counted = self.informer.source.count(version).await;
        counted.map(Input::Counted).map_err(|why| self.watch.abandoned(why.message()))
    }

    async fn renew(&mut self, version: Version) -> Result<Input, End> {
        let (confirmed, kinds) = (std::time::Instant::now(), self.cache.lock().kinds.clone());
        let renewed = self.informer.source.watch(&kinds, self.definition, version, self.watch.heartbeat).await;
        self.watch = renewed.map_err(|why| End::Broken(Doubt { confirmed, reason: why.message() }))?;
        Ok(Input::Renewed)
    }

    async fn list_again(&mut self) -> Result<Listing, Failure> {
        if self.listed_at.take().is_some_and(|at| at.elapsed() > STABLE) {
            self.backoff.reset();
        }
        tokio::time::sleep(self.backoff.pause()).await;
        let Informer { source, state, .. } = self.informer;
        match source.api.confirmed(|| list_and_watch(source)).await {
            Ok((listing, definition, watch)) => {
                (self.definition, self.watch, self.listed_at) = (definition, watch, Some(Instant::now()));
                Ok(listing)
            }
            Err(why) if why.is_unavailable() => {
                // Those who wait for a failure need not wake for this.
                state.send_if_modified(|state| {
                    *state = State::Interrupted(self.cache.clone(), why.clone());
                    false
                });
                Err(why)
            }
            Err(why) => Err(why),
        }
    }
}
