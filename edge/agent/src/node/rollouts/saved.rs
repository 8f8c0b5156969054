//! The updates on disk, with copies of the old pods and of what those need. The cluster cannot send any of it again.

use std::collections::BTreeMap;

use bytes::Bytes;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Rollout, UpdateWindow};
use prost::Message;

use super::rules::State;
use crate::ledger::{Entry, LedgerState};
use crate::node::needs;

/// The ledger's entries. These are their keys and values:
///
/// | Key | Value |
/// |---|---|
/// | `update/UID` | An `Update`, as JSON |
/// | `pod/UID` | Its old pod |
/// | `object/PLURAL/NAMESPACE/NAME` | What that pod needs |
/// | `rollout/WORKLOAD` | The hub's last `Rollout` |
/// | `window` | The hub's last `UpdateWindow` |
#[derive(Default)]
pub struct SavedUpdates(BTreeMap<String, Bytes>);

impl LedgerState for SavedUpdates {
    const FILE: &str = "updates.db";
    const ROOM: usize = 256 << 10;

    fn enter(&mut self, Entry { key, value }: Entry) {
        match value {
            Some(value) => self.0.insert(key, value),
            None => self.0.remove(&key),
        };
    }
}

/// All that must outlast a restart.
#[derive(Default)]
pub struct Memory {
    pub state: State,
    /// The JSON of each old pod, by its UID.
    pub pods: BTreeMap<String, Bytes>,
    /// The JSON of what the old pods need.
    pub objects: BTreeMap<Scope, Bytes>,
    pub window: Option<UpdateWindow>,
}

impl SavedUpdates {
    /// Reads the entries. An update whose pod is damaged is left out, since that pod cannot be shown.
    pub fn read(&self) -> Memory {
        let mut memory = Memory::default();
        for (key, value) in &self.0 {
            memory.enter(key, value.clone());
        }
        let Memory { state, pods, .. } = &mut memory;
        state.updates.retain(|uid, update| pods.contains_key(uid) || !update.is_kept());
        memory
    }

    /// Gives the entries after which exactly `wanted` is saved.
    pub fn changes_to(&self, wanted: &BTreeMap<String, Bytes>) -> Vec<Entry> {
        let gone = self.0.keys().filter(|key| !wanted.contains_key(*key)).map(Entry::remove);
        let changed = wanted.iter().filter(|(key, value)| self.0.get(*key) != Some(value));
        gone.chain(changed.map(|(key, value)| Entry::set(key, value.clone()))).collect()
    }
}

impl Memory {
    fn enter(&mut self, key: &str, value: Bytes) -> Option<()> {
        match key.split_once('/').unwrap_or((key, "")) {
            ("update", uid) => _ = self.state.updates.insert(uid.into(), serde_json::from_slice(&value).ok()?),
            ("pod", uid) => _ = self.pods.insert(uid.into(), value),
            ("object", path) => {
                let (plural, rest) = path.split_once('/')?;
                let (namespace, name) = rest.split_once('/')?;
                self.objects.insert(needs::scope(plural, Some(namespace).filter(|it| !it.is_empty()), name)?, value);
            }
            ("rollout", workload) => {
                _ = self.state.rollouts.insert(workload.parse().ok()?, Rollout::decode(value).ok()?)
            }
            ("window", _) => self.window = UpdateWindow::decode(value).ok(),
            _ => {}
        }
        Some(())
    }

    /// Gives the keys and values that it is saved as.
    pub fn entries(&self) -> BTreeMap<String, Bytes> {
        let mut entries = BTreeMap::new();
        for (uid, update) in &self.state.updates {
            entries.insert(format!("update/{uid}"), serde_json::to_vec(update).unwrap_or_default().into());
        }
        entries.extend(self.pods.iter().map(|(uid, json)| (format!("pod/{uid}"), json.clone())));
        for (scope, json) in &self.objects {
            let (namespace, name) = (scope.namespace.as_deref().unwrap_or_default(), scope.name().unwrap_or_default());
            entries.insert(format!("object/{}/{namespace}/{name}", scope.resource.plural), json.clone());
        }
        for (workload, rollout) in &self.state.rollouts {
            entries.insert(format!("rollout/{workload}"), rollout.encode_to_vec().into());
        }
        entries.extend(self.window.as_ref().map(|window| ("window".into(), window.encode_to_vec().into())));
        entries
    }
}
