//! The outlook: whether this node's pods would all start again if it rebooted now, without its link.

mod affinity;
mod health;
mod lacks;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::wire::{self, Body};
use tokio::sync::watch;
use tokio::time::sleep;

use self::survey::Survey;
use super::needs::{CLAIMS, VOLUMES};
use super::progress::Reported;
use super::stored;
use crate::auth::Caller;
use crate::host_api::{Host, Request};
use crate::replica::Catalog;
use crate::serve::upstream::Upstream;
use crate::status;

/// What a new pod needs arrives within moments, and is not worth two writes in the cluster.
const SETTLE: Duration = Duration::from_secs(3);
/// Nothing tells the agent of a change to the images or the disk.
const LOOK_AGAIN: Duration = Duration::from_secs(30);

pub struct Outlook {
    pub upstream: Upstream,
    pub host: Host,
    pub node_name: String,
    /// `None` without the local view, which keeps that.
    pub reported: Option<watch::Receiver<Reported>>,
}

/// Changes with anything in the replica that the outlook goes by.
fn fingerprint(catalog: &Catalog) -> (u64, usize) {
    let plurals = ["pods", "nodes", "services", "secrets", "configmaps", CLAIMS, VOLUMES];
    (stored::fingerprint(catalog, &plurals), catalog.issued.len())
}

impl Outlook {
    /// `None` on a device that has had no kubelet.
    pub async fn status(&self) -> Option<status::Node> {
        let replica = &self.upstream.replica;
        let reported = self.reported.as_ref().map(|reported| reported.borrow().clone());
        let has_grants = replica.catalog().grants.keys().any(|(caller, _)| *caller == Caller::Kubelet);
        if !has_grants && reported.as_ref().is_none_or(Reported::is_empty) {
            return None;
        }
        let pods = stored::own_pods(replica, &self.node_name).await;
        let findings = self.host.call(&Request::Inspect(survey::inspection(pods.as_ref()))).await;
        let survey = Survey { replica: replica.clone(), node_name: self.node_name.clone(), pods, reported, findings };
        Some(replica.read(move || survey.verdict()).await)
    }

    /// Tells the hub on each connection, and whenever it changes.
    pub async fn report(self: Arc<Self>) {
        let mut terms = self.upstream.link.terms();
        loop {
            let is_connected = terms.borrow_and_update().is_some();
            tokio::select! {
                () = self.report_changes(), if is_connected => return,
                changed = terms.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn report_changes(&self) {
        let mut catalogs = self.upstream.replica.changes();
        let mut told = None;
        let mut reported = self.reported.clone();
        loop {
            sleep(SETTLE).await;
            let seen = fingerprint(&self.upstream.replica.catalog());
            let outlook = self.status().await.map(|node| to_wire(&node));
            if let Some(news) = outlook.clone().filter(|_| outlook != told)
                && self.upstream.link.tell(Body::Outlook(news))
            {
                told = outlook;
            }
            let is_reported = async { reported.as_mut()?.changed().await.ok() };
            let changed = async { catalogs.wait_for(|catalog| fingerprint(catalog) != seen).await.is_ok() };
            tokio::select! {
                is_alive = changed => if !is_alive { return },
                Some(()) = is_reported => {}
                () = sleep(LOOK_AGAIN) => {}
            }
        }
    }
}

fn to_wire(node: &status::Node) -> wire::Outlook {
    const NAMED: usize = 5;
    let mut texts: Vec<_> = node.lacks.iter().take(NAMED).map(|lack| format!("{:.180}", lack.to_string())).collect();
    texts.extend((node.lacks.len() > NAMED).then(|| format!("and {} more", node.lacks.len() - NAMED)));
    // It has no figures, so that a disk which fills costs one write in the cluster.
    let low_disk = node.disk.as_ref().map(|disk| if disk.is_low { disk.path.clone() } else { String::new() });
    wire::Outlook { is_ready: node.offline_ready, lacks: texts.join("; "), low_disk }
}
