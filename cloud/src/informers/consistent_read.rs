//! Finds out how the cluster is within a scope, once for all barriers that ask together.
//!
//! The cluster's version costs the same whatever the scope's size, and often says enough. Only if the cluster has moved
//! on, where the informer cannot see whether that concerned it, is the scope's metadata listed.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Failure;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::cache::{Cache, Target};
use super::source::Source;
use crate::coalescer::{Coalescer, Need};

/// The number of objects up to which one read of a scope costs no more than a review and a version do.
pub const SMALL_SCOPE: usize = 200;
/// The apiserver's cache answers only in one piece, which the cloud must hold.
const LARGEST_IN_ONE_PIECE: usize = 25_000;
const MAX_REMEMBERED: usize = 64;
/// Of different scopes.
const CONCURRENT: usize = 16;

type Shared = Arc<Coalescer<Result<Target, Failure>>>;

/// The consistent reads within one informer's scope, shared by all who ask together.
pub struct ConsistentRead {
    source: Arc<Source>,
    turns: Semaphore,
    asked_for: Mutex<HashMap<Scope, Shared>>,
    /// The latest lists of large scopes, each with how often the cache had been replaced before it.
    remembered: Mutex<VecDeque<(u64, Target)>>,
}

/// One barrier's place among those that ask for the same scope.
pub struct Place<'a> {
    consistent_read: &'a Arc<ConsistentRead>,
    scope: &'a Scope,
    coalescer: Option<Shared>,
    /// Another was under way when it came.
    pub has_company: bool,
}

impl ConsistentRead {
    /// Sets up the consistent reads that go through `source`.
    pub fn new(source: Arc<Source>) -> Self {
        Self { source, turns: Semaphore::new(CONCURRENT), asked_for: Mutex::default(), remembered: Mutex::default() }
    }

    /// Takes a place among those that ask for the scope.
    pub fn join<'a>(self: &'a Arc<Self>, scope: &'a Scope) -> Place<'a> {
        let mut asked_for = self.asked_for.lock();
        let has_company = asked_for.contains_key(scope);
        let coalescer = asked_for.entry(scope.clone()).or_default().clone();
        Place { consistent_read: self, scope, coalescer: Some(coalescer), has_company }
    }

    /// Gives the scope as of the cluster's `version` or later, if that is known without a list.
    pub fn known(&self, cache: &Mutex<Cache>, scope: &Scope, version: Version) -> Option<Target> {
        let (snapshot, relists) = {
            let cache = cache.lock();
            (cache.snapshot(), cache.relists)
        };
        // After a break the cluster may be another, with the same versions.
        if snapshot.doubt.is_some() {
            return None;
        }
        if snapshot.version >= version {
            let identities = snapshot.sums(scope).identities;
            return Some(Target { scope: scope.clone(), version: snapshot.version, identities });
        }
        let is_it = |(at, it): &&(u64, Target)| *at == relists && it.version == version && it.scope == *scope;
        self.remembered.lock().iter().find(is_it).map(|(_, target)| target.clone())
    }

    async fn take(&self, cache: &Mutex<Cache>, scope: &Scope) -> Result<Target, Failure> {
        let (source, _turn) = (&self.source, self.turns.acquire().await);
        let (snapshot, relists, namespaced) = {
            let cache = cache.lock();
            (cache.snapshot(), cache.relists, cache.kinds.namespaced)
        };
        let count = snapshot.sums(scope).count;
        drop(snapshot);
        if count <= SMALL_SCOPE {
            return source.identities(scope).await;
        }
        let version = source.current_version(namespaced).await?;
        if let Some(target) = self.known(cache, scope, version) {
            return Ok(target);
        }
        // That read has brought the apiserver's cache up to date. A second consistent one could wait 100 ms for its turn.
        let cached = if count <= LARGEST_IN_ONE_PIECE { Some(source.cached_identities(scope).await?) } else { None };
        let target = match cached.filter(|target| target.version >= version) {
            Some(target) => target,
            None => source.identities(scope).await?,
        };
        let mut remembered = self.remembered.lock();
        remembered.retain(|(_, it)| it.scope != *scope);
        remembered.push_front((relists, target.clone()));
        remembered.truncate(MAX_REMEMBERED);
        Ok(target)
    }
}

impl Place<'_> {
    /// Finds out how the cluster is within the scope, from any shared read that meets the need.
    pub async fn target(&self, need: Need, cache: &Arc<Mutex<Cache>>) -> Result<Target, Failure> {
        let coalescer = self.coalescer.clone().unwrap_or_default();
        let request = || {
            let (consistent_read, cache, scope) = (self.consistent_read.clone(), cache.clone(), self.scope.clone());
            async move { consistent_read.take(&cache, &scope).await }
        };
        coalescer.ask(need, request).await
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut asked_for = self.consistent_read.asked_for.lock();
        // Under the lock, so that the last of them knows that it is.
        if self.coalescer.take().is_some_and(|coalescer| Arc::strong_count(&coalescer) == 2) {
            asked_for.remove(self.scope);
        }
    }
}
