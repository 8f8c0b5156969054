//! Corrects the link in the statuses that a dead replica has left behind, which would say `Up` for ever.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::members::Members;
use super::report::{Reporter, WRITE_PAUSE};
use crate::apiserver::TIMEOUT;
use crate::identity::edge_node::{EdgeNode, Link, Status};
use crate::replicas::{Replicas, Whereabouts};

const INTERVAL: Duration = Duration::from_secs(15);

pub struct Orphans {
    pub nodes: Api<EdgeNode>,
    pub members: Arc<Members>,
    pub replicas: Arc<Replicas>,
    pub reporter: Reporter,
}

/// The link and `lastSeen` that a status should have, if it has others.
fn correction(status: &Status, is_here: bool, replica: Whereabouts) -> Option<(Link, String)> {
    match (status.link, replica) {
        // Another replica has taken this one for dead.
        (Some(Link::Unknown), _) if is_here => Some((Link::Up, "now".into())),
        _ if is_here => None,
        // A hub from before these fields has written it.
        (None, _) if !status.is_connected() => Some((Link::Down, status.disconnected_at.clone()?)),
        (None | Some(Link::Up), Whereabouts::Gone(since)) => {
            let since = since.map(|time: Timestamp| format!("{time:.0}")).unwrap_or_default();
            Some((Link::Unknown, since.max(status.connected_at.clone())))
        }
        _ => None,
    }
}

impl Orphans {
    pub async fn run(self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut due = Vec::new();
            self.members.statuses(|name, status, is_here| {
                let corrected = correction(status, is_here, self.replicas.whereabouts(&status.replica));
                due.extend(corrected.map(|it| (name.to_owned(), (status.connection.clone(), status.link), it)));
            });
            // Most edges of a dead replica come back, and their new statuses go first.
            for (name, seen, corrected) in due.into_iter().take_while(|_| self.reporter.is_idle()) {
                let _ = tokio::time::timeout(TIMEOUT, self.correct(&name, seen, corrected)).await;
                tokio::time::sleep(WRITE_PAUSE).await;
            }
        }
    }

    /// Only if the status still shows the connection and the link that were `seen`.
    async fn correct(
        &self,
        name: &str,
        seen: (String, Option<Link>),
        (link, last_seen): (Link, String),
    ) -> kube::Result<()> {
        let stored = self.nodes.get(name).await?;
        if stored.status.as_ref().is_some_and(|it| (it.connection.clone(), it.link) == seen) {
            let status = json!({ "link": link, "lastSeen": last_seen });
            let patch = json!({ "metadata": { "resourceVersion": stored.resource_version() }, "status": status });
            self.nodes.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        Ok(())
    }
}
