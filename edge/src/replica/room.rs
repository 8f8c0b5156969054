//! How many scopes an edge follows, and which of them gives way to a new one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::catalog::{Caller, Catalog, GrantKey};

/// Each has an Application open while the link is up, so this stays below the cloud's limit for those.
pub const MAX_GRANTS: usize = 1536;
/// So that one caller cannot take them all.
pub const MAX_GRANTS_PER_CALLER: usize = 1024;
/// How many more Applications may wait for their answer. Only an approval makes another scope go.
pub const SLACK: usize = 256;

pub enum Room {
    Free,
    /// There is room once this grant has gone.
    Instead(GrantKey),
    Full,
}

/// For one more grant of `caller`.
pub fn find(catalog: &Catalog, caller: &Caller) -> Room {
    let is_at_own_limit = catalog.grants.keys().filter(|(holder, _)| holder == caller).count() >= MAX_GRANTS_PER_CALLER;
    if !is_at_own_limit && catalog.grants.len() < MAX_GRANTS {
        return Room::Free;
    }
    let subscriptions: BTreeMap<_, _> = catalog.subscriptions.values().map(|it| (&it.scope, it)).collect();
    let may_go = |(holder, _): &GrantKey| *holder != Caller::Kubelet && (holder == caller || !is_at_own_limit);
    let mut by_worth: Vec<_> = catalog.grants.iter().filter(|(key, _)| may_go(key)).collect();
    by_worth.sort_by_cached_key(|((_, scope), grant)| {
        let subscription = subscriptions.get(scope);
        // Such as a get of a name that does not exist.
        let is_miss = scope.has_selectors() && subscription.is_some_and(|it| it.is_complete() && it.head.count == 0);
        let last_read = grant.read.last().max(subscription.map_or(0, |it| it.read.last()));
        (!is_miss, last_read, Reverse(grant.idle_hours))
    });
    // Whoever holds a scope may be served from another caller's subscription.
    let unheld = by_worth.into_iter().find(|((_, scope), _)| !catalog.holds.any_within(scope, |_| true));
    unheld.map_or(Room::Full, |(key, _)| Room::Instead(key.clone()))
}
