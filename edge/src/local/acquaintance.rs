//! Whose rights the edge has asked about ahead of need. A program's first Event, or its first turn as leader, may come
//! in an outage, when nobody can be asked.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::auth::Caller;

/// A right that is given later is found after this long, or when it is first used.
const LASTS: Duration = Duration::from_secs(24 * 3600);
const MAX_NAMESPACES: usize = 16;
const MAX_PAIRS: usize = 1024;

/// When each caller was met in each namespace. The empty one stands for what holds in all.
#[derive(Default)]
pub struct Acquaintances(BTreeMap<(Caller, String), Instant>);

impl Acquaintances {
    /// True if the apiserver is to be asked now.
    pub fn meet(&mut self, caller: &Caller, namespace: &str, now: Instant) -> bool {
        let key = (caller.clone(), namespace.to_owned());
        if self.0.get(&key).is_some_and(|&at| now < at + LASTS) {
            return false;
        }
        self.0.retain(|_, &mut at| now < at + LASTS);
        let has_room = self.0.len() < MAX_PAIRS && self.0.keys().filter(|it| it.0 == *caller).count() <= MAX_NAMESPACES;
        has_room && self.0.insert(key, now).is_none()
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Caller, &str) -> bool) {
        self.0.retain(|(caller, namespace), _| is_kept(caller, namespace));
    }
}
