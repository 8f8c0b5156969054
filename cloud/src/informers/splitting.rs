//! Keeps the informer of EndpointSlices split by the newest rules.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;

use super::cache::{Cache, Event};
use super::informer::Informer;
use crate::sites::watches::Sites;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Splits the cache by what is known now. That is read under the cache's lock, so that older rules never follow newer.
pub fn split(cache: &mut Cache, sites: &Sites) {
    if let Some(known) = &*sites.changes().borrow() {
        cache.split_by(known.rules.clone());
    }
}

/// Gives the informer's cache each change of the rules, from when it is first split.
pub async fn follow(informer: &Informer, sites: &Sites) -> Infallible {
    let (mut changes, mut awaited) = (sites.changes(), None);
    loop {
        let has_changed = tokio::time::timeout(CHECK_INTERVAL, changes.changed()).await.is_ok();
        let Some(cache) = informer.cache().filter(|cache| cache.lock().is_split()) else { continue };
        if has_changed {
            split(&mut cache.lock(), sites);
        }
        let stuck_at = Some(cache.lock()).filter(|it| it.mailboxes.any_waits()).map(|it| it.version());
        if std::mem::replace(&mut awaited, stuck_at) == stuck_at && stuck_at.is_some() {
            advance(informer, &cache).await;
        }
    }
}

/// Takes the cache to the cluster's version, if it lacks nothing. New rules change what a node is shown while no slice
/// changes, and that needs a version of its own.
async fn advance(informer: &Informer, cache: &Mutex<Cache>) -> Option<()> {
    let relists = cache.lock().relists;
    let target = informer.source.identities(&informer.source.scope).await.ok()?;
    let mut cache = cache.lock();
    let is_whole = cache.relists == relists && cache.doubt().is_none() && cache.snapshot().holds_the_same(&target);
    (is_whole && target.version > cache.version()).then(|| cache.apply(Event::Bookmark(target.version)))
}
