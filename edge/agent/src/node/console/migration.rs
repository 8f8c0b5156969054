//! The file in which release 0.2 has kept the console's permits.

use holdfast_replica::auth::Caller;
use serde::Deserialize;

use super::call::Action;
use crate::authz::Permit;
use crate::ledger::Entry;

/// The file's name in the data directory.
pub const OLD_FILE: &str = "permits.json";

#[derive(Deserialize)]
struct File {
    permits: Vec<OldPermit>,
}

#[derive(Deserialize)]
struct OldPermit {
    caller: String,
    action: Action,
    namespace: String,
    /// `None` for all pods of the namespace.
    pod: Option<String>,
}

/// Gives the entries that put the file's permits into the ledger.
pub fn parse(json: &[u8]) -> serde_json::Result<Vec<Entry>> {
    let entry = |OldPermit { caller, action, namespace, pod }| {
        let attributes = action.attributes(&namespace, &pod.unwrap_or_default());
        Permit::new(&Caller::from_stored_name(&caller), attributes).entry(0)
    };
    Ok(serde_json::from_slice::<File>(json)?.permits.into_iter().map(entry).collect())
}
