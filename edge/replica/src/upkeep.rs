//! Takes off the disk what is damaged, or has no grant left.

use std::collections::BTreeSet;

use super::applications::Applications;
use super::catalog::Subscription;
use super::holdings::Holdings;
use crate::store::Result;
use crate::store::rows::State;

/// Subscriptions without a grant, which are kept for their floor.
const MAX_CLEARED: usize = 256;

/// Clears the subscriptions that no grant or Application needs, and while the link is up those that are to be fetched
/// again.
pub fn clear_unsupported(applications: &mut Applications, holdings: &mut Holdings) -> Result<()> {
    if !holdings.disk.is_writable() {
        return Ok(());
    }
    let granted = holdings.grants.all().keys().map(|(_, scope)| scope);
    let asked_for = applications.values().filter(|it| it.follows() && !it.is_approved()).map(|it| &it.scope);
    let supported: BTreeSet<_> = granted.chain(asked_for).cloned().collect();

    let mut unsupported = Vec::new();
    for subscription in holdings.subscriptions.all().clone().into_values() {
        let is_supported = supported.contains(&subscription.scope);
        // While the link is down, the intact part of a damaged one is all that there is.
        let is_due = applications.is_connected() && holdings.subscriptions.is_to_refetch(subscription.id);
        if is_due || (!is_supported && holds_objects(&subscription, holdings)?) {
            clear(&subscription, applications, holdings)?;
        }
        if !is_supported {
            unsupported.push(subscription.id);
        }
    }
    for &oldest in unsupported.iter().rev().skip(MAX_CLEARED) {
        holdings.subscriptions.remove(oldest);
    }
    Ok(())
}

/// One that is closed has only its last events, which its watchers may still read.
fn holds_objects(subscription: &Subscription, holdings: &Holdings) -> Result<bool> {
    match subscription.head.state() {
        State::Complete => Ok(true),
        State::Empty => holdings.disk.store().has_staged(subscription.id),
        State::Closed => Ok(false),
    }
}

fn clear(subscription: &Subscription, applications: &mut Applications, holdings: &mut Holdings) -> Result<()> {
    // Renewing the others raises their versions to this one's floor.
    let behind = holdings.subscriptions.held_back_by(subscription);
    applications.cancel_where(|it| it.is_approved() && it.subscription.is_some_and(|id| behind.contains(&id)));
    applications.cancel_where(|it| it.subscription == Some(subscription.id));
    holdings.subscriptions.clear(subscription.id, holdings.disk.store())
}
