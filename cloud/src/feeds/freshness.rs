//! The cheapest way to what a caller's read would see at the apiserver now.

use std::sync::Arc;

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Failure, Verb};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::Backend;
use super::barrier::Barrier;
use crate::authz::access::Asker;
use crate::coalescer::Need;
use crate::informers::cache::{Cache, Target};
use crate::informers::consistent_read::SMALL_SCOPE;
use crate::informers::informer::Informer;

/// Finds out what a barrier's read would see now. `None` if the caller may watch but not list. `scan_turn` is that of
/// its edge.
pub async fn for_barrier(
    backend: &Backend,
    asker: &Asker<'_>,
    Barrier { scope, verb, .. }: &Barrier,
    informer: Option<&Informer>,
    scan_turn: &Semaphore,
) -> Result<Option<Target>, Failure> {
    let own_read = || backend.probes.whole(asker.actor, scope, *verb);
    let Some((informer, cache)) = informer.zip(informer.and_then(Informer::cache)) else { return own_read().await };
    if *verb == Verb::Get {
        let Some(seen) = own_read().await? else { return Ok(None) };
        return within_reach(informer, &cache, seen).await.map(Some);
    }
    let place = informer.consistent_read.join(scope);
    if place.has_company || count(&cache, scope, scan_turn).await > SMALL_SCOPE {
        let permission = backend.access.allows(asker, scope, *verb);
        match tokio::join!(permission, place.target(asker.need, &cache)) {
            (true, Ok(target)) => return Ok(Some(target)),
            (true, Err(why)) if why.is_unavailable() => return Err(why),
            // Only its own read gets the apiserver's verdict on the caller, in the apiserver's words.
            _ => {}
        }
    }
    own_read().await
}

/// An informer for one node never hears of a pod that was made again on another, and would wait for it in vain.
async fn within_reach(informer: &Informer, cache: &Mutex<Cache>, seen: Target) -> Result<Target, Failure> {
    let followed = &informer.source.scope;
    let snapshot = cache.lock().snapshot();
    if followed.covers(&seen.scope) || snapshot.is_past(&seen) || snapshot.holds_the_same(&seen) {
        return Ok(seen);
    }
    drop(snapshot);
    let mut reachable = seen.scope;
    reachable.fields.0.extend(followed.fields.0.iter().cloned());
    informer.source.identities(&reachable).await.map_err(Failure::into_unavailable)
}

/// Finds out what a first sync must reach, when its Application's own read has stopped after a first page at `version`.
/// `None` if that read must go on after all.
pub async fn for_first_sync(
    (informer, cache): (&Informer, &Arc<Mutex<Cache>>),
    scope: &Scope,
    version: Version,
    need: Need,
    scan_turn: &Semaphore,
) -> Option<Target> {
    count(cache, scope, scan_turn).await;
    match informer.consistent_read.known(cache, scope, version) {
        Some(target) => Some(target),
        None => informer.consistent_read.join(scope).target(need, cache).await.ok(),
    }
}

/// The cache keeps the scope's sums, so the consistent read that follows need not scan it.
async fn count(cache: &Mutex<Cache>, scope: &Scope, scan_turn: &Semaphore) -> usize {
    let _turn = scan_turn.acquire().await;
    let snapshot = cache.lock().snapshot();
    snapshot.sums(scope).count
}
