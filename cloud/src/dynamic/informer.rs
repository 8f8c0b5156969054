//! An informer: one list and watch, which is starting, synced or failed.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use holdfast_proto::Version;
use holdfast_proto::wire::{Cause, Rejected};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::cache::Cache;
use super::source::{Events, Interruption, Source};
use crate::apiserver::within;
use crate::metrics::{Counted, Metrics};

/// For all pages of a first list. Each has its own, shorter limit.
const START_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
enum State {
    Starting,
    Synced(Arc<Mutex<Cache>>),
    Failed(Rejected),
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
            State::Synced(cache) => Some(cache.clone()),
            _ => None,
        }
    }

    pub async fn synced(&self) -> Result<Arc<Mutex<Cache>>, Rejected> {
        let _ = self.state.subscribe().wait_for(|state| !matches!(state, State::Starting)).await;
        match self.cache() {
            Some(cache) => Ok(cache),
            None => Err(self.failed().await),
        }
    }

    pub async fn failed(&self) -> Rejected {
        let mut state = self.state.subscribe();
        loop {
            if let State::Failed(why) = &*state.borrow_and_update() {
                return why.clone();
            }
            let _ = state.changed().await;
        }
    }

    pub fn fail(&self, why: Rejected) {
        self.state.send_replace(State::Failed(why));
    }

    /// Whether the cluster was restored from a backup since it was at `version`.
    pub async fn is_restored(&self, cache: &Mutex<Cache>, version: Version) -> Result<bool, Rejected> {
        if version <= cache.lock().version() {
            return Ok(false);
        }
        let current = self.source.current_version().await.map_err(Rejected::into_unavailable)?;
        Ok(current < version)
    }

    /// Ends only when the informer has failed for good.
    pub async fn run(&self, metrics: &Metrics) -> Rejected {
        let count = |state| Counted::new(metrics.informers.get_or_create_owned(&[("state", state)]));
        let starting = count("starting");
        let start = || async {
            let cache = Cache::new(self.source.list().await?);
            // The right to list does not imply the right to watch.
            let events = self.source.watch(&cache.kinds, cache.version()).await?;
            Ok((Arc::new(Mutex::new(cache)), events))
        };
        let (cache, mut events) = match within(START_TIMEOUT, self.source.api.confirmed(start)).await {
            Ok(started) => started,
            Err(why) => return why,
        };
        drop(starting);
        let _synced = count("synced");
        self.state.send_replace(State::Synced(cache.clone()));
        tracing::info!(scope = %self.source.scope, "an informer has synced");
        loop {
            let interruption = self.consume(&cache, events).await;
            events = match self.recover(&cache, interruption).await {
                Ok(events) => events,
                Err(why) => return why,
            };
        }
    }

    async fn consume(&self, cache: &Mutex<Cache>, mut events: Events) -> Interruption {
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => cache.lock().apply(event),
                Err(interruption) => return interruption,
            }
            tokio::task::coop::consume_budget().await;
        }
        Interruption::Broken
    }

    /// Watches again, and lists first if that is needed. Waits out an apiserver that is down.
    async fn recover(&self, cache: &Mutex<Cache>, interruption: Interruption) -> Result<Events, Rejected> {
        let resume = || async {
            let (kinds, version) = {
                let cache = cache.lock();
                (cache.kinds.clone(), cache.version())
            };
            // The CRD may have been replaced, or the cluster restored.
            if matches!(interruption, Interruption::Broken)
                && self.source.kinds().await? == *kinds
                && self.source.current_version().await? >= version
            {
                return self.source.watch(&kinds, version).await;
            }
            let listing = self.source.list().await?;
            let (kinds, version) = (listing.kinds.clone(), listing.version);
            cache.lock().replace(listing);
            self.source.watch(&kinds, version).await
        };
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_delay(Duration::from_secs(2));
        let mut pauses = backoff.with_jitter().without_max_times().build();
        let mut logged = false;
        loop {
            tokio::time::sleep(pauses.next().unwrap_or_default()).await;
            match self.source.api.confirmed(resume).await {
                Err(why) if why.cause() == Cause::Unavailable => {
                    if !std::mem::replace(&mut logged, true) {
                        tracing::warn!(scope = %self.source.scope, reason = why.message(), "an informer waits for the apiserver");
                    }
                }
                outcome => return outcome,
            }
        }
    }
}
