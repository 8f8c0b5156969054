//! Gives each grant one Application, and each scope that a grant needs a subscription that is followed.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_proto::api::scope::Scope;

use super::{Applications, Stage, Wants};
use crate::catalog::{FeedState, GrantKey};
use crate::holdings::Holdings;
use crate::store::Result;
use crate::sync::Subscriptions;

/// Opens the Applications that grants lack, cancels needless ones, and marks the orphaned subscriptions.
pub fn renew(applications: &mut Applications, holdings: &mut Holdings) -> Result<()> {
    let asked_for = cancel_duplicates(applications);
    let mut followed: BTreeSet<_> =
        applications.values().filter(|it| it.follows()).map(|it| it.scope.clone()).collect();
    let grants = &holdings.grants;
    let with_credential = |key: &GrantKey| Some((key.clone(), grants.tokens.credential(&key.0)?));
    let usable: Vec<_> = grants.all().keys().filter_map(with_credential).collect();
    let looked_after = usable.iter().map(|((_, scope), _)| scope).chain(&followed).collect();
    mark_orphans(&mut holdings.subscriptions, &looked_after);

    for (key, credential) in usable {
        let scope = &key.1;
        let needs_feed =
            holdings.disk.is_writable() && !followed.contains(scope) && needs_own(&holdings.subscriptions, scope);
        if applications.paused.contains(&key) || (asked_for.contains(&key) && !needs_feed) {
            continue;
        }
        let wants = if needs_feed { Wants::Objects } else { Wants::Access };
        followed.extend(needs_feed.then(|| scope.clone()));
        applications.open(key, credential, Stage::Renewing, wants, holdings)?;
    }
    Ok(())
}

/// One that only checks access is needless beside another for the same grant. Gives the grants that have one.
fn cancel_duplicates(applications: &mut Applications) -> BTreeSet<GrantKey> {
    let mut asked_for: BTreeSet<_> = applications.values().filter(|it| it.follows()).map(|it| it.key()).collect();
    let mut duplicates = Vec::new();
    for (stream, application) in applications.iter().filter(|(_, it)| !it.follows()) {
        if !asked_for.insert(application.key()) && application.is_approved() {
            duplicates.push(stream);
        }
    }
    for stream in duplicates {
        applications.cancel(stream);
    }
    asked_for
}

fn mark_orphans(subscriptions: &mut Subscriptions, looked_after: &BTreeSet<&Arc<Scope>>) {
    for subscription in subscriptions.all().clone().into_values() {
        match (looked_after.contains(&subscription.scope), subscription.following) {
            (false, _) => subscriptions.set_feed_state(subscription.id, FeedState::Orphaned),
            (true, FeedState::Orphaned) => subscriptions.set_feed_state(subscription.id, FeedState::NotYet),
            (true, _) => {}
        }
    }
}

/// A scope that has had a subscription of its own keeps it. Any other makes do with a wider one.
fn needs_own(subscriptions: &Subscriptions, scope: &Scope) -> bool {
    let is_covered = || subscriptions.iter().any(|it| it.covers(scope) && it.following != FeedState::Orphaned);
    subscriptions.exactly(scope).is_some() || !is_covered()
}
