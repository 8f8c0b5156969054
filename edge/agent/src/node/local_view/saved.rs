//! Local status on disk. It is in a ledger, since the cloud cannot send it again.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::status::PodStatus;
use crate::data_dir::DataDir;
use crate::ledger::{self, Entry, LedgerState, Persisted};

/// Where release 0.2 has kept it.
const OLD_FILE: &str = "pod-status.json";

/// Each pod's status, by its UID. An entry has the UID for its key, and JSON for its value.
#[derive(Default, Deserialize)]
pub struct SavedStatuses {
    pub pods: BTreeMap<String, PodStatus>,
}

impl LedgerState for SavedStatuses {
    const FILE: &str = "pod-status.db";
    const ROOM: usize = 512 << 10;

    fn enter(&mut self, Entry { key, value }: Entry) {
        match value.and_then(|json| serde_json::from_slice(&json).ok()) {
            Some(status) => self.pods.insert(key, status),
            None => self.pods.remove(&key),
        };
    }
}

impl SavedStatuses {
    /// Opens the ledger, and moves the file of release 0.2 into it.
    pub async fn open(data: &DataDir) -> anyhow::Result<Arc<Persisted<Self>>> {
        let saved = Persisted::open(data)?;
        saved.import(data, OLD_FILE, Self::parse_old_file).await;
        Ok(saved)
    }

    /// Removes its files, while it is not open.
    pub fn erase(data: &DataDir) {
        data.erase(OLD_FILE);
        ledger::erase::<Self>(data);
    }

    fn parse_old_file(json: &[u8]) -> serde_json::Result<Vec<Entry>> {
        Ok(Self::default().changes_to(&serde_json::from_slice::<Self>(json)?.pods))
    }

    /// Gives the entries after which exactly `wanted` is saved.
    pub fn changes_to(&self, wanted: &BTreeMap<String, PodStatus>) -> Vec<Entry> {
        let gone = self.pods.keys().filter(|uid| !wanted.contains_key(*uid)).map(Entry::remove);
        let changed = wanted.iter().filter(|(uid, status)| self.pods.get(*uid) != Some(status));
        gone.chain(changed.map(|(uid, status)| Entry::set(uid, serde_json::to_vec(status).unwrap_or_default())))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_file_of_the_last_release_stays_until_the_ledger_has_its_content() {
        let directory = tempfile::tempdir().unwrap();
        let data = DataDir::create(directory.path()).unwrap();
        let file = r#"{"format":1,"pods":{"1":{"isReady":true,"hasEnded":false,"addresses":["10.0.0.1"]}}}"#;
        data.write(OLD_FILE, file.as_bytes()).unwrap();
        // The ledger cannot be made until this directory is there.
        let missing = data.path("missing");
        std::os::unix::fs::symlink(missing.join("a.db"), data.path(SavedStatuses::FILE)).unwrap();
        for is_writable in [false, true, true] {
            if is_writable {
                std::fs::create_dir_all(&missing).unwrap();
            }
            let saved = SavedStatuses::open(&data).await.unwrap();
            assert_eq!(saved.read().pods["1"].addresses[0].to_string(), "10.0.0.1");
            assert_eq!(data.path(OLD_FILE).exists(), !is_writable);
        }
    }
}
