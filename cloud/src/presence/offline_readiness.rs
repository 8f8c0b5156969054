//! Shows a node's offline readiness, which says whether it would survive a reboot offline, as conditions and in
//! metrics.

use std::collections::HashSet;
use std::time::Duration;

use holdfast_proto::wire::OfflineReadiness;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

use crate::identity::edge_node::{Condition, EdgeNode, LOW_DISK_SPACE, OFFLINE_READY, Status};
use crate::identity::watch::Observer;

/// How long an edge may say nothing of its readiness before its conditions become unknown. A node that gives its
/// offline readiness does so within seconds of its Welcome.
pub const PATIENCE: Duration = Duration::from_secs(20);
const NOT_REPORTED: (&str, &str) = ("Unknown", "NotReported");

/// Gives the conditions `OfflineReady` and `LowDiskSpace` for what a node has reported.
pub fn conditions(OfflineReadiness { is_ready, lacks, low_disk }: &OfflineReadiness) -> Vec<Condition> {
    let readiness = if *is_ready { ("True", "NothingMissing") } else { ("False", "PodsWouldNotStart") };
    let disk = match low_disk.as_deref() {
        None => Condition::new(LOW_DISK_SPACE, NOT_REPORTED, ""),
        Some("") => Condition::new(LOW_DISK_SPACE, ("False", "EnoughRoom"), ""),
        Some(path) => {
            Condition::new(LOW_DISK_SPACE, ("True", "DiskFillingUp"), &format!("the disk of {path} is low on room"))
        }
    };
    vec![Condition::new(OFFLINE_READY, readiness, lacks), disk]
}

/// Gives those of the two conditions that the status has, as unknown. It is for an edge that no longer says: it is no
/// node any more, or runs an older release.
pub fn unknown(stored: &Status) -> Vec<Condition> {
    let had = stored.conditions.iter().filter(|it| [OFFLINE_READY, LOW_DISK_SPACE].contains(&&*it.r#type));
    had.map(|old| Condition::new(&old.r#type, NOT_REPORTED, "")).collect()
}

/// Most disks never fill, and their `EdgeNode`s are spared that condition.
fn is_shown(wanted: &Condition, shown: &[Condition]) -> bool {
    match shown.iter().find(|it| it.r#type == wanted.r#type) {
        Some(shown) => (&shown.status, &shown.message) == (&wanted.status, &wanted.message),
        None => wanted.r#type == LOW_DISK_SPACE && wanted.status != "True",
    }
}

/// Gives those of the conditions that the status does not show yet.
pub fn not_shown(told: &[Condition], stored: &Status) -> Vec<Condition> {
    told.iter().filter(|it| !is_shown(it, &stored.conditions)).cloned().collect()
}

/// Counts the nodes whose condition has some status, at whichever replica they are.
pub struct ConditionCount {
    kind: &'static str,
    status: &'static str,
    names: Mutex<HashSet<String>>,
    count: Gauge,
}

impl ConditionCount {
    /// Counts the nodes whose `OfflineReady` is false.
    pub fn not_offline_ready(count: Gauge) -> Self {
        Self { kind: OFFLINE_READY, status: "False", names: Mutex::default(), count }
    }

    /// Counts the nodes whose `LowDiskSpace` is true.
    pub fn low_on_disk(count: Gauge) -> Self {
        Self { kind: LOW_DISK_SPACE, status: "True", names: Mutex::default(), count }
    }

    fn change(&self, change: impl FnOnce(&mut HashSet<String>)) {
        let mut names = self.names.lock();
        change(&mut names);
        self.count.set(names.len() as i64);
    }
}

impl Observer for ConditionCount {
    fn note(&self, name: &str, node: Option<&EdgeNode>) {
        let mut conditions = node.iter().flat_map(|node| &node.status).flat_map(|status| &status.conditions);
        let counts = conditions.any(|it| it.r#type == self.kind && it.status == self.status);
        self.change(|names| _ = if counts { names.insert(name.into()) } else { names.remove(name) });
    }

    fn listed(&self, present: &HashSet<String>) {
        self.change(|names| names.retain(|name| present.contains(name)));
    }
}
