//! Holds: no pod is swapped while one lasts. Root sets one with a file, and a pod through the API.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use holdfast_proto::api::labels::is_subdomain;
use holdfast_proto::api::object::key;
use holdfast_proto::api::scope::Resource;
use holdfast_proto::api::status::Status;
use holdfast_replica::handle::unix_time;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::api::{ApiRequest, Handled, respond};
use crate::authz::{Asker, Attributes, Authorizer};
use crate::data_dir::DataDir;
use crate::ledger::{Entry, LedgerState, Persisted, Unwritten};
use crate::serve::server::Server;
use crate::status;

/// Root's hold, in the data directory.
const FILE: &str = "hold.json";
const ROOT: &str = "root";
const LONGEST: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_FOR_PODS: &str = "15m";
const MAX_HOLDS: usize = 64;
/// In seconds. A clock that is set back by more ends each hold, which might otherwise last for years.
const CLOCK_SLACK: u64 = 600;
/// The plural of what RBAC knows a pod's hold as.
pub const PLURAL: &str = "holds";
const VERBS: &[&str] = &["update", "delete"];

/// When a hold has begun and when it ends, in Unix time. This is a file format.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Hold {
    since: u64,
    until: u64,
}

impl Hold {
    fn new(length: Duration) -> Self {
        let since = unix_time();
        Self { since, until: since + length.as_secs() }
    }

    fn lasts(&self, now: u64) -> bool {
        (self.since.saturating_sub(CLOCK_SLACK)..self.until).contains(&now)
    }
}

/// Reads how long a hold is to last.
pub fn parse_length(text: &str) -> anyhow::Result<Duration> {
    let length = humantime::parse_duration(text)?;
    ensure!((Duration::from_secs(1)..=LONGEST).contains(&length), "a hold lasts from 1s to 24h");
    Ok(length)
}

/// Sets root's hold, and gives when it ends. The agent need not run.
pub fn hold(data_dir: &Path, length: Duration) -> anyhow::Result<String> {
    let hold = Hold::new(length);
    // The agent runs as another user. Only that one can enter the directory.
    DataDir::open(data_dir)?.write_with(FILE, &serde_json::to_vec(&hold)?, Permissions::from_mode(0o644))?;
    Ok(status::timestamp(hold.until))
}

/// Ends root's hold. False if there was none.
pub fn release(data_dir: &Path) -> anyhow::Result<bool> {
    let data = DataDir::open(data_dir)?;
    let Some(file) = data.read(FILE)? else { return Ok(false) };
    data.remove(FILE).context("run it as root")?;
    Ok(serde_json::from_slice(&file).is_ok_and(|hold: Hold| hold.lasts(unix_time())))
}

/// The holds of pods, by `NAMESPACE/NAME`.
#[derive(Default)]
pub struct SavedHolds(BTreeMap<String, Hold>);

impl LedgerState for SavedHolds {
    const FILE: &str = "holds.db";
    const ROOM: usize = 64 << 10;

    fn enter(&mut self, Entry { key, value }: Entry) {
        match value.and_then(|json| serde_json::from_slice(&json).ok()) {
            Some(hold) => self.0.insert(key, hold),
            None => self.0.remove(&key),
        };
    }
}

/// All holds on this device.
#[derive(Clone)]
pub struct Holds {
    data: DataDir,
    pub of_pods: Arc<Persisted<SavedHolds>>,
    pub authorizer: Authorizer,
}

fn resource() -> Resource {
    Resource::new("holdfast.io", "v1alpha1", PLURAL)
}

impl Holds {
    /// Opens the ledger of pods' holds.
    pub fn open(data: &DataDir, authorizer: Authorizer) -> anyhow::Result<Self> {
        Ok(Self { data: data.clone(), of_pods: Persisted::open(data)?, authorizer })
    }

    /// Gives the holds that last. It waits for the disk.
    pub fn lasting(&self) -> Vec<status::Hold> {
        let of_root = self.data.read(FILE).ok().flatten().and_then(|file| serde_json::from_slice(&file).ok());
        let all = of_root.map(|hold| (ROOT.to_owned(), hold)).into_iter().chain(self.of_pods.read().0.clone());
        let lasting = all.filter(|(_, hold): &(_, Hold)| hold.lasts(unix_time()));
        lasting.map(|(name, hold)| status::Hold { name, until: status::timestamp(hold.until) }).collect()
    }

    /// Answers a request that sets or ends a pod's hold.
    pub async fn answer(&self, server: &Arc<Server>, ApiRequest { info, wire, .. }: &ApiRequest<'_>) -> Handled {
        let Some(path) = info.objects().filter(|path| path.resource == resource()) else { return Ok(None) };
        let named = path.namespace.as_ref().zip(path.name.as_ref());
        let named = named.filter(|(namespace, name)| is_subdomain(namespace) && is_subdomain(name));
        let (verb, (namespace, name)) = match (wire.method.as_str(), named) {
            ("PUT", Some(named)) => ("update", named),
            ("DELETE", Some(named)) => ("delete", named),
            _ => {
                return Err(Status::bad_request(
                    "a hold is set with PUT and ended with DELETE, at namespaces/NAMESPACE/holds/NAME",
                )
                .into());
            }
        };
        let length = parse_length(info.query.get("for").unwrap_or(DEFAULT_FOR_PODS));
        let length = length.map_err(|why| Status::bad_request(format!("the parameter `for` is not valid: {why}")))?;

        let credential = wire.acts_as().clone();
        let asker = Asker { caller: server.identify_promptly(&credential).await?, credential };
        self.authorizer.authorize(&asker, &Attributes::new(verb, &resource(), namespace, name), VERBS).await?;
        let hold = (verb == "update").then(|| Hold::new(length));
        if !info.is_dry_run {
            self.set(key(namespace, name), hold).await?;
        }
        let metadata = json!({ "namespace": namespace, "name": name });
        let until = hold.map(|hold| status::timestamp(hold.until));
        let answer =
            json!({ "kind": "Hold", "apiVersion": "holdfast.io/v1alpha1", "metadata": metadata, "until": until });
        Ok(Some(respond::json(format!("{answer}\n").into())))
    }

    /// Sets or ends a hold, and forgets those that are over. On a full disk it holds until the agent stops.
    async fn set(&self, key: String, hold: Option<Hold>) -> Result<(), Status> {
        let decide = move |SavedHolds(all): &SavedHolds| {
            let (lasting, over): (Vec<_>, Vec<_>) =
                all.iter().partition(|(it, hold)| **it != key && hold.lasts(unix_time()));
            if hold.is_some() && lasting.len() >= MAX_HOLDS {
                return Err(Status::too_many(format!("this edge has {MAX_HOLDS} holds, its limit")));
            }
            let new = hold.map(|hold| Entry::set(&key, json!(hold).to_string()));
            Ok((over.into_iter().map(|(key, _)| Entry::remove(key)).chain(new).collect(), ()))
        };
        self.of_pods.change(Unwritten::Holds, decide).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_ends_in_time_or_with_a_clock_that_goes_far_back() {
        let hold = Hold { since: 100_000, until: 100_060 };
        assert_eq!([0, 99_990, 100_059, 100_060].map(|now| hold.lasts(now)), [false, true, true, false]);
        assert_eq!(["0s", "2h", "25h", "soon"].map(|text| parse_length(text).is_ok()), [false, true, false, false]);
    }
}
