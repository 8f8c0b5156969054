//! Whose rights the edge has asked about ahead of need. A program's first Event, or its first turn as leader, may come
//! in an outage, when nobody can be asked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use holdfast_replica::auth::Caller;

/// A right that is given later is found after this long, or when it is first used.
const LASTS: Duration = Duration::from_secs(24 * 3600);
const RETRY: Duration = Duration::from_secs(60);
const MAX_NAMESPACES: usize = 16;
const MAX_PAIRS: usize = 1024;

/// Until when each caller counts as met in each namespace. The empty one stands for what holds in all.
#[derive(Default)]
pub struct Prefetched(BTreeMap<(Caller, String), Instant>);

impl Prefetched {
    /// Notes a caller as met in a namespace, if it is new there and there is room. True if the apiserver is to be asked
    /// now.
    pub fn start(&mut self, caller: &Caller, namespace: &str, now: Instant) -> bool {
        let key = (caller.clone(), namespace.to_owned());
        if namespace.len() > 63 || self.0.get(&key).is_some_and(|&until| now < until) {
            return false;
        }
        self.0.retain(|_, &mut until| now < until);
        let has_room = self.0.len() < MAX_PAIRS && self.0.keys().filter(|it| it.0 == *caller).count() <= MAX_NAMESPACES;
        has_room && self.0.insert(key, now + LASTS).is_none()
    }

    /// Allows another try after a minute, for when the apiserver could not say.
    pub fn put_off(&mut self, caller: &Caller, namespace: &str, now: Instant) {
        self.0.entry((caller.clone(), namespace.into())).and_modify(|until| *until = now + RETRY);
    }

    /// Forgets the callers that are not to be kept.
    pub fn retain(&mut self, is_kept: impl Fn(&Caller) -> bool) {
        self.0.retain(|(caller, _), _| is_kept(caller));
    }
}
