//! How many scopes an edge follows, and which of them gives way to a new one.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_proto::api::scope::Scope;

use crate::auth::Caller;
use crate::catalog::{Catalog, GrantKey};

/// The most grants that an edge has. Each has an Application open while the link is up, so this stays below the cloud's
/// limit for those.
pub const MAX_GRANTS: usize = 1536;
/// The most grants that one caller has, so that it cannot take them all.
pub const MAX_GRANTS_PER_CALLER: usize = 1024;
/// How many more Applications may wait for their answer. Only an approval makes another scope go.
pub const SLACK: usize = 256;

/// Whether one more grant fits.
pub enum Room {
    Free,
    /// There is room once this grant has gone.
    Instead(GrantKey),
    Full,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    /// A name or a selector that finds nothing.
    Miss,
    /// One that a wider subscription answers.
    Unknown,
    Objects,
}

/// Finds room for one more grant of `caller`.
pub fn find(catalog: &Catalog, caller: &Caller) -> Room {
    let is_at_own_limit = catalog.grants.keys().filter(|(holder, _)| holder == caller).count() >= MAX_GRANTS_PER_CALLER;
    if !is_at_own_limit && catalog.grants.len() < MAX_GRANTS {
        return Room::Free;
    }
    let subscriptions: BTreeMap<_, _> = catalog.subscriptions.values().map(|it| (&it.scope, it)).collect();
    // A pod may need any of the kubelet's scopes to start offline.
    let may_go = |(holder, _): &GrantKey| *holder != Caller::Kubelet && (holder == caller || !is_at_own_limit);
    let mut by_worth: Vec<_> = catalog.grants.iter().filter(|(key, _)| may_go(key)).collect();
    by_worth.sort_by_cached_key(|((_, scope), grant)| {
        let subscription = subscriptions.get(scope);
        let worth = match subscription {
            Some(it) if scope.has_selectors() && it.is_complete() && it.head.count == 0 => Worth::Miss,
            None if scope.has_selectors() => Worth::Unknown,
            _ => Worth::Objects,
        };
        let last_read = grant.read.last().max(subscription.map_or(0, |it| it.read.last()));
        (worth, last_read, Reverse(grant.idle_hours))
    });
    // A caller may be served from another's subscription.
    let lacks_own = |scope: &Arc<Scope>| subscriptions.get(scope).is_none_or(|it| !it.is_complete());
    let borrowed: Vec<_> =
        catalog.grants.keys().filter(|(holder, scope)| *holder == Caller::Kubelet && lacks_own(scope)).collect();
    let is_needed = |scope: &Scope| {
        catalog.holds.any_within(scope, |_| true) || borrowed.iter().any(|(_, narrow)| scope.covers(narrow))
    };
    let unheld = by_worth.into_iter().find(|((_, scope), _)| !is_needed(scope));
    unheld.map_or(Room::Full, |(key, _)| Room::Instead(key.clone()))
}

#[cfg(test)]
mod tests {
    use holdfast_proto::api::scope::Resource;
    use holdfast_proto::wire::{Kinds, Verb};

    use super::*;
    use crate::catalog::{Grant, Mark, Subscription};
    use crate::store::rows::{Head, State};

    fn all(plural: &str) -> Scope {
        Scope::all(Resource::new("", "v1", plural), Some("shop"))
    }

    /// Read just now. Without `objects` it has no subscription of its own.
    fn follow(catalog: &mut Catalog, caller: Caller, scope: &Scope, objects: Option<u64>) {
        let grant = Grant { verbs: Verb::ALL.into(), idle_hours: 0, read: Mark::default() };
        grant.read.set();
        Arc::make_mut(&mut catalog.grants).insert((caller, scope.clone().into()), grant);
        if let Some(count) = objects {
            let (id, head) =
                (catalog.subscriptions.len() as u64, Head { state: State::Complete.into(), count, ..Head::default() });
            catalog.subscriptions.insert(id, Subscription::new(id, scope.clone(), Kinds::default(), head).into());
        }
    }

    /// The scopes of the edge in the order in which they go, while an essential caller's take their places.
    fn going(mut catalog: Catalog) -> Vec<Scope> {
        let mut gone = Vec::new();
        for number in 0.. {
            let filler = all("roles").named(&number.to_string());
            let room = if catalog.grants.len() < MAX_GRANTS { Room::Free } else { find(&catalog, &Caller::Edge) };
            match room {
                Room::Free => follow(&mut catalog, Caller::Kubelet, &filler, Some(0)),
                Room::Instead(key) => {
                    gone.extend(Arc::make_mut(&mut catalog.grants).remove(&key).map(|_| (*key.1).clone()))
                }
                Room::Full => break,
            }
        }
        gone
    }

    #[test]
    fn the_least_valuable_go_first_and_what_is_needed_stays() {
        let mut catalog = Catalog::default();
        let selected = Scope { labels: "a=1".parse().unwrap(), ..all("configmaps") };
        let (old, new, covered, pinned) =
            (all("jobs"), all("nodes"), all("nodes").named("a"), all("configmaps").named("a"));
        let cases = [(&old, Some(1)), (&new, Some(0)), (&covered, None), (&selected, Some(0)), (&pinned, Some(0))];
        for (scope, objects) in cases {
            follow(&mut catalog, Caller::Edge, scope, objects);
        }
        let _pin = catalog.holds.add(Caller::Edge, pinned.into());
        follow(&mut catalog, Caller::Edge, &all("secrets"), Some(1));
        follow(&mut catalog, Caller::Kubelet, &all("secrets").named("mounted"), None);
        assert_eq!(going(catalog), [selected, covered, old, new]);
    }
}
