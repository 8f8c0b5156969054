//! How readers tell the engine what is in use, without a message and without a write.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use holdfast_proto::api::scope::Scope;
use parking_lot::Mutex;

use crate::auth::Caller;

/// A flag that readers set and the engine looks at, shared by all copies of a catalog.
#[derive(Debug, Clone, Default)]
pub struct Mark(Arc<MarkState>);

#[derive(Debug, Default)]
struct MarkState {
    is_set: AtomicBool,
    last: AtomicU64,
}

/// It is no part of what is stored.
impl PartialEq for Mark {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Mark {
    /// Sets the flag, and notes its place in the order of all marks.
    pub fn set(&self) {
        static SO_FAR: AtomicU64 = AtomicU64::new(1);
        self.0.is_set.store(true, Ordering::Relaxed);
        self.0.last.store(SO_FAR.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
    }

    /// Gives a number that is higher for a mark that was set later, and 0 for one that was not set since the start.
    pub fn last(&self) -> u64 {
        self.0.last.load(Ordering::Relaxed)
    }

    /// Whether the flag is set.
    pub fn is_set(&self) -> bool {
        self.0.is_set.load(Ordering::Relaxed)
    }

    /// Clears the flag, and says whether it was set.
    pub fn take(&self) -> bool {
        self.0.is_set.swap(false, Ordering::Relaxed)
    }
}

type HoldKey = (Caller, Arc<Scope>);

/// The scopes that pins, open watches and reads under way need, which neither lapse nor make room. Shared like a
/// [`Mark`].
#[derive(Clone, Default)]
pub struct Holds(Arc<Mutex<BTreeMap<HoldKey, usize>>>);

/// Holds a scope for as long as it lives.
pub struct Hold(Holds, HoldKey);

impl Holds {
    /// Holds a scope for a caller until the result is dropped.
    pub fn add(&self, caller: Caller, scope: Arc<Scope>) -> Hold {
        let key = (caller, scope);
        *self.0.lock().entry(key.clone()).or_default() += 1;
        Hold(self.clone(), key)
    }

    /// Whether `counts` is true of any scope that is held.
    pub fn any(&self, counts: impl Fn(&Scope) -> bool) -> bool {
        self.0.lock().keys().any(|(_, held)| counts(held))
    }

    /// Whether a grant of `granted` serves what some caller that `counts` holds.
    pub fn any_within(&self, granted: &Scope, counts: impl Fn(&Caller) -> bool) -> bool {
        self.0.lock().keys().any(|(caller, held)| counts(caller) && granted.covers(held))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        match counts.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = counts.remove(&self.1),
        }
    }
}
