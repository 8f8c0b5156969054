//! An informer: one list and watch, which is starting, synced, interrupted or failed.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::FutureExt;
use holdfast_proto::wire::Failure;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::cache::{Cache, Doubt, Event, Listing};
use super::definition::Definition;
use super::intake::Intake;
use super::rows::lacks_defaults;
use super::source::Source;
use super::watch::{End, Pulse, Watch};
use crate::apiserver::within;
use crate::metrics::{Counted, Metrics};

/// For all pages of a first list. Each has its own, shorter limit.
const START_TIMEOUT: Duration = Duration::from_secs(300);

/// A watch that brings nothing for this long, while something waits for it, gives way to a new list.
const STALL: Duration = Duration::from_secs(10);
/// An edge can cause that wait, so it is heeded only this often.
const STALL_RELIST_INTERVAL: Duration = Duration::from_secs(300);
/// Edges are told of a new reason for the same outage only this often.
const NEWS_INTERVAL: Duration = Duration::from_secs(60);
/// A watch that lasts this long resets the backoff.
const STABLE: Duration = Duration::from_secs(10);

#[derive(Clone)]
enum State {
    Starting,
    Synced(Arc<Mutex<Cache>>),
    /// It cannot list again. Its feeds wait for that, and new ones are turned away with the cause.
    Interrupted(Arc<Mutex<Cache>>, Failure),
    Failed(Failure),
}

pub struct Informer {
    pub source: Source,
    state: watch::Sender<State>,
}

impl Informer {
    pub fn new(source: Source) -> Self {
        Self { source, state: watch::Sender::new(State::Starting) }
    }

    pub fn cache(&self) -> Option<Arc<Mutex<Cache>>> {
        match &*self.state.borrow() {
            State::Synced(cache) | State::Interrupted(cache, _) => Some(cache.clone()),
            _ => None,
        }
    }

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

    pub async fn failed(&self) -> Failure {
        let mut state = self.state.subscribe();
        loop {
            if let State::Failed(why) = &*state.borrow_and_update() {
                return why.clone();
            }
            let _ = state.changed().await;
        }
    }

    pub fn fail(&self, why: Failure) {
        let _ = self.source.charge(0);
        self.state.send_replace(State::Failed(why));
    }

    /// Ends only when the informer has failed for good.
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
        let intake = Intake::new(&self.source.scope.resource);
        Follower {
            source: &self.source,
            state: &self.state,
            cache: &cache,
            definition,
            watch,
            intake,
            last_stall: None,
        }
        .run()
        .await
    }
}

/// The right to list does not imply the right to watch, so a list counts only together with its watch.
async fn list_and_watch(source: &Source) -> Result<(Listing, Definition, Watch), Failure> {
    let (listing, definition) = source.list().await?;
    let watch = source.watch(&listing.kinds, definition, listing.version, Pulse::Renewals).await?;
    Ok((listing, definition, watch))
}

fn pauses() -> ExponentialBackoff {
    let backoff =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_delay(Duration::from_secs(2));
    backoff.with_jitter().without_max_times().build()
}

/// Keeps a cache current.
struct Follower<'a> {
    source: &'a Source,
    state: &'a watch::Sender<State>,
    cache: &'a Arc<Mutex<Cache>>,
    definition: Definition,
    watch: Watch,
    intake: Intake,
    last_stall: Option<Instant>,
}

impl Follower<'_> {
    async fn run(mut self) -> Failure {
        let mut backoff = pauses();
        loop {
            let started = Instant::now();
            let doubt = self.follow().await;
            if started.elapsed() > STABLE {
                backoff = pauses();
            }
            if let Err(why) = self.list_again(doubt, &mut backoff).await {
                return why;
            }
        }
    }

    /// Goes from one watch to the next for as long as there is no break between them.
    async fn follow(&mut self) -> Doubt {
        loop {
            self.intake.restart();
            let Err(end) = self.consume().await;
            if let End::Broken(doubt) = end {
                return doubt;
            }
            let confirmed = std::time::Instant::now();
            let (kinds, version) = {
                let cache = self.cache.lock();
                (cache.kinds.clone(), cache.version())
            };
            match self.source.watch(&kinds, self.definition, version, self.watch.pulse).await {
                Ok(watch) => self.watch = watch,
                Err(why) => return Doubt { confirmed, reason: why.message() },
            }
        }
    }

    async fn consume(&mut self) -> Result<std::convert::Infallible, End> {
        loop {
            let event = match self.watch.next().now_or_never() {
                Some(event) => event?,
                None => self.wait_for_event().await?,
            };
            let event = match event {
                Event::Put(object) if lacks_defaults(&self.source.scope.resource, &object) => {
                    let whole = self.source.read_again(&object, &self.watch.reader).await;
                    Event::Put(whole.map_err(|why| self.watch.abandoned(why.message()))?)
                }
                event => event,
            };
            let taken = self.intake.take(&mut self.cache.lock(), event);
            taken.map_err(|_| self.watch.broken("an event has come late"))?;
            let charged = self.source.charge(self.cache.lock().bytes);
            charged.map_err(|why| self.watch.broken(why.message()))?;
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn wait_for_event(&mut self) -> Result<Event, End> {
        if let Some(version) = self.intake.uncounted() {
            let left = self.source.count(version).await.map_err(|why| self.watch.abandoned(why.message()))?;
            self.intake.counted(&mut self.cache.lock(), left);
        }
        let mut was_awaited = false;
        loop {
            if let Ok(event) = tokio::time::timeout(STALL, self.watch.next()).await {
                return event;
            }
            // Not every resource has bookmarks, so the version that a feed waits for may never come.
            let may_list = self.last_stall.is_none_or(|last| last.elapsed() > STALL_RELIST_INTERVAL);
            let is_awaited = may_list && self.cache.lock().mailboxes.any_waits();
            if (is_awaited && was_awaited) || self.intake.unfinished().is_some() {
                self.last_stall = Some(Instant::now());
                return Err(self.watch.abandoned("it lags behind the cluster"));
            }
            was_awaited = is_awaited;
        }
    }

    /// After a break only a list can tell what the cluster holds. Waits out an apiserver that is down.
    async fn list_again(&mut self, doubt: Doubt, backoff: &mut ExponentialBackoff) -> Result<(), Failure> {
        let (confirmed, mut told) = (doubt.confirmed, None::<(String, Instant)>);
        self.cache.lock().put_in_doubt(doubt);
        loop {
            tokio::time::sleep(backoff.next().unwrap_or_default()).await;
            let why = match self.source.api.confirmed(|| list_and_watch(self.source)).await {
                Ok((listing, definition, watch)) => {
                    self.cache.lock().replace(listing);
                    self.state.send_replace(State::Synced(self.cache.clone()));
                    (self.definition, self.watch) = (definition, watch);
                    return Ok(());
                }
                Err(why) if why.is_unavailable() => why,
                Err(why) => return Err(why),
            };
            let reason = why.message();
            // Those who wait for a failure need not wake for this.
            self.state.send_if_modified(|state| {
                *state = State::Interrupted(self.cache.clone(), why);
                false
            });
            if told.as_ref().is_none_or(|(last, at)| *last != reason && at.elapsed() > NEWS_INTERVAL) {
                tracing::warn!(scope = %self.source.scope, reason, "an informer waits for the apiserver");
                self.cache.lock().put_in_doubt(Doubt { confirmed, reason: reason.clone() });
                told = Some((reason, Instant::now()));
            }
        }
    }
}
