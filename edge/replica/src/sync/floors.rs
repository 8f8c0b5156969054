//! Floors keep a read from going backwards when it moves from one subscription to another.

use holdfast_proto::Version;
use holdfast_proto::api::scope::Scope;

use crate::catalog::Subscription;
use crate::store::rows::Head;

/// Gives the floor that a new subscription of `scope` starts with. It takes over gets that subscriptions with selectors
/// have answered so far.
pub fn inherited<'a>(scope: &Scope, others: impl Iterator<Item = &'a Subscription>) -> Version {
    if scope.has_selectors() && scope.single().is_none() {
        return 0;
    }
    let has_answered = |other: &Scope| {
        let meets = other.resource == scope.resource && !differ(other.namespace.as_deref(), scope.namespace.as_deref());
        meets && other.has_selectors() && other.single().is_none()
    };
    others.filter(|other| has_answered(&other.scope)).map(Subscription::floor).max().unwrap_or_default()
}

/// Whether reads that `subscription` can answer would be refused offline for the floor that `cleared` leaves behind.
pub fn is_held_back(subscription: &Subscription, cleared: &Subscription) -> bool {
    let (ours, theirs) = (&*subscription.scope, &*cleared.scope);
    let are_apart = ours.resource != theirs.resource
        || differ(ours.namespace.as_deref(), theirs.namespace.as_deref())
        || differ(ours.name(), theirs.name());
    let answers_some = subscription.head.count > 0 || ours.covers(theirs) || theirs.covers(ours);
    !are_apart && answers_some && subscription.head.version < cleared.floor()
}

/// Gives the head that remains once the objects are gone. It lies past every cursor.
pub fn cleared_head(subscription: &Subscription) -> Head {
    let seq = subscription.head.seq + 1;
    let (floor, caught_up_at) = (subscription.floor(), subscription.head.caught_up_at);
    Head { floor, lost_at: floor, caught_up_at, seq, tail: seq, ..Head::default() }
}

/// `None` stands for all.
fn differ(a: Option<&str>, b: Option<&str>) -> bool {
    a.zip(b).is_some_and(|(a, b)| a != b)
}
