//! Shows a node's outlook, which says whether it would survive a reboot offline, as a condition and in a metric.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use holdfast_common::process::one_line;
use holdfast_proto::wire::Outlook;
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::members::Members;
use super::report::Reporter;
use crate::identity::edge_node::{Condition, EdgeNode, OFFLINE_READY, Status};
use crate::identity::watch::Observer;

/// A node that gives its outlook does so within seconds of its Welcome.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// However often an edge changes its mind.
const PAUSE: Duration = Duration::from_secs(5);
const LONGEST_CHECK: Duration = Duration::from_secs(600);

pub fn condition(Outlook { is_ready, lacks }: &Outlook) -> Condition {
    let (status, reason) = if *is_ready { ("True", "NothingMissing") } else { ("False", "PodsWouldNotStart") };
    let message = one_line(&lacks[..lacks.floor_char_boundary(1000)]);
    Condition {
        r#type: OFFLINE_READY.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        ..Condition::default()
    }
}

/// For an edge that has had the condition, and no longer says: it is no node any more, or runs an older release.
pub fn unknown(stored: &Status) -> Option<Condition> {
    let old = stored.conditions.iter().find(|it| it.r#type == OFFLINE_READY)?;
    Some(Condition { status: "Unknown".into(), reason: "NotReported".into(), message: String::new(), ..old.clone() })
}

/// For one connection. It writes only what the `EdgeNode` does not show, so a reconnect costs the apiserver nothing.
pub async fn keep_shown(
    edge: &str,
    mut told: watch::Receiver<Option<Condition>>,
    members: &Members,
    reporter: &Reporter,
) -> Infallible {
    let mut check = PAUSE;
    loop {
        let Some(wanted) = told.borrow_and_update().clone() else {
            let _ = told.changed().await;
            continue;
        };
        let is_it =
            |it: &Condition| (&it.r#type, &it.status, &it.message) == (&wanted.r#type, &wanted.status, &wanted.message);
        let is_shown = members.stored(edge).is_some_and(|stored| stored.status.conditions.iter().any(is_it));
        reporter.outlook(edge, (!is_shown).then_some(wanted));
        sleep(PAUSE).await;
        // The write may fail, or be undone by an older replica.
        check = if timeout(check, told.changed()).await.is_ok() { PAUSE } else { (2 * check).min(LONGEST_CHECK) };
    }
}

/// The nodes whose condition is false, at whichever replica they are.
pub struct Unready {
    names: Mutex<HashSet<String>>,
    count: Gauge,
}

impl Unready {
    pub fn new(count: Gauge) -> Self {
        Self { names: Mutex::default(), count }
    }

    fn change(&self, change: impl FnOnce(&mut HashSet<String>)) {
        let mut names = self.names.lock();
        change(&mut names);
        self.count.set(names.len() as i64);
    }
}

impl Observer for Unready {
    fn note(&self, name: &str, node: Option<&EdgeNode>) {
        let mut conditions = node.iter().flat_map(|node| &node.status).flat_map(|status| &status.conditions);
        let is_unready = conditions.any(|it| it.r#type == OFFLINE_READY && it.status == "False");
        self.change(|names| _ = if is_unready { names.insert(name.into()) } else { names.remove(name) });
    }

    fn listed(&self, present: &HashSet<String>) {
        self.change(|names| names.retain(|name| present.contains(name)));
    }
}
