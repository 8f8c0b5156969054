//! What the apiserver has last allowed callers to do with local leases and Events. It holds while the link is down.

use std::collections::BTreeSet;
use std::sync::Once;

use holdfast_replica::auth::Caller;
use serde::{Deserialize, Serialize};

use super::review::Attributes;
use crate::ledger::{Entry, LedgerState};

const MAX_PERMITS: usize = 1024;

/// Its JSON is the key of its entry. This is a file format.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Permit {
    /// As [`Caller::stored_name`] gives it.
    caller: String,
    pub attributes: Attributes,
}

impl Permit {
    pub fn new(caller: &Caller, attributes: Attributes) -> Self {
        Self { caller: caller.stored_name(), attributes }
    }

    fn key(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn caller(&self) -> Caller {
        Caller::from_stored_name(&self.caller)
    }
}

#[derive(Default)]
pub struct Permits(BTreeSet<Permit>);

impl LedgerState for Permits {
    const FILE: &str = "local-permits.db";
    const ROOM: usize = 1 << 20;

    fn enter(&mut self, Entry { key, value }: Entry) {
        let Ok(permit) = serde_json::from_str(&key) else { return };
        match value {
            Some(_) => self.0.insert(permit),
            None => self.0.remove(&permit),
        };
    }
}

impl Permits {
    pub fn all(&self) -> &BTreeSet<Permit> {
        &self.0
    }

    /// Whether no further permit can be kept. The first yes is logged.
    pub fn is_full(&self) -> bool {
        static LOGGED: Once = Once::new();
        let is_full = self.0.len() >= MAX_PERMITS;
        if is_full {
            LOGGED.call_once(|| {
                tracing::warn!("{MAX_PERMITS} permits are kept, the limit; further ones work online only")
            });
        }
        is_full
    }

    pub fn of(&self, caller: &Caller) -> impl Iterator<Item = &Permit> {
        let first = Permit::new(caller, Attributes::default());
        self.0.range(first.clone()..).take_while(move |permit| permit.caller == first.caller)
    }

    pub fn allows(&self, caller: &Caller, attributes: &Attributes) -> bool {
        self.of(caller).any(|permit| permit.attributes.covers(attributes))
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.0.iter().map(|permit| Entry::set(permit.key(), "")).collect()
    }

    /// The entries that take in the apiserver's verdicts.
    pub fn note(&self, verdicts: Vec<(Permit, bool)>) -> Vec<Entry> {
        let mut room = 0..MAX_PERMITS.saturating_sub(self.0.len());
        let news = verdicts.into_iter().filter(|(permit, is_allowed)| self.0.contains(permit) != *is_allowed);
        let entry = |(permit, is_allowed): (Permit, bool)| {
            if is_allowed && room.next().is_none() {
                return None;
            }
            Some(if is_allowed { Entry::set(permit.key(), "") } else { Entry::remove(permit.key()) })
        };
        news.filter_map(entry).collect()
    }
}
