//! The cheapest way to what a caller's read would see at the apiserver now.

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::digest::Digest;
use holdfast_proto::wire::{Failure, Verb};
use tokio::sync::Semaphore;

use super::Controller;
use super::access::Asker;
use super::barrier::Barrier;
use super::cache::Target;
use super::census::SMALL_SCOPE;
use super::informer::Informer;
use super::probe::Extent;
use super::rounds::Need;

/// For a barrier. `scan_turn` is that of its edge.
pub async fn for_barrier(
    controller: &Controller,
    asker: &Asker<'_>,
    Barrier { scope, verb, .. }: &Barrier,
    informer: Option<&Informer>,
    scan_turn: &Semaphore,
) -> Result<Option<Target>, Failure> {
    let own_read = async || Box::pin(controller.probes.probe(asker.actor, scope, *verb, Extent::Whole)).await;
    let Some((informer, cache)) = informer.zip(informer.and_then(Informer::cache)).filter(|_| *verb != Verb::Get)
    else {
        return Ok(own_read().await?.map(|seen| seen.target));
    };
    let place = informer.census.join(scope);
    let is_worth_sharing = place.has_company || {
        let _turn = scan_turn.acquire().await;
        let view = cache.lock().view();
        view.sums(scope).count > SMALL_SCOPE
    };
    if is_worth_sharing {
        let permission = controller.access.allows(asker, scope, *verb);
        match tokio::join!(permission, place.target(asker.need, &informer.source, &cache)) {
            (true, Ok(target)) => return Ok(Some(target)),
            (true, Err(why)) if why.is_unavailable() => return Err(why),
            // Only its own read gets the apiserver's verdict on the caller, in the apiserver's words.
            _ => {}
        }
    }
    Ok(own_read().await?.map(|seen| seen.target))
}

/// For an Application, whose own read has stopped after a first page at `version`.
pub async fn for_first_sync(informer: &Informer, scope: &Scope, version: Version, need: Need) -> Target {
    let look = async {
        let cache = informer.synced().await.ok()?;
        match informer.census.known(&cache, scope, version) {
            Some(target) => Some(target),
            None => informer.census.join(scope).target(need, &informer.source, &cache).await.ok(),
        }
    };
    // No objects add up to that, so only a later version gets past it.
    look.await.unwrap_or_else(|| Target { scope: scope.clone(), version, identities: Digest(u64::MAX) })
}
