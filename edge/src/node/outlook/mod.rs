//! The outlook: whether this node's pods would all start again if it rebooted now, without its link.

mod images;
mod lacks;

use std::sync::Arc;
use std::time::Duration;

use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{self, Body, Capability, Credential, Request, Verb};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::sleep;

use self::images::Images;
use self::lacks::{Held, Stock, lacks};
use super::needs::{self, CLAIMS, VOLUMES};
use super::progress::{Progress, Reported};
use super::stored;
use crate::auth::Caller;
use crate::replica::handle::unix_time;
use crate::replica::{Catalog, Replica};
use crate::serve::upstream::Upstream;
use crate::status::{self, Lack};

/// What a new pod needs arrives within moments, and is not worth two writes in the cluster.
const SETTLE: Duration = Duration::from_secs(3);
/// An image that the kubelet's list lacks counts as missing only after a while.
const LOOK_AGAIN: Duration = Duration::from_secs(30);

pub struct Outlook {
    upstream: Upstream,
    node_name: String,
    /// `None` without the local view, which keeps that.
    reported: Option<watch::Receiver<Reported>>,
    /// Those of the kubelet's last patch of its Node, unless that left them as the replica has them.
    images: watch::Sender<Option<Images>>,
}

/// Changes with anything in the replica that the outlook goes by.
fn fingerprint(catalog: &Catalog) -> (u64, usize, usize) {
    let plurals = ["pods", "nodes", "secrets", "configmaps", CLAIMS, VOLUMES];
    let matters = |scope: &Scope| plurals.iter().any(|plural| scope.resource.is_core(plural));
    let digests = catalog.subscriptions.values().filter(|it| matters(&it.scope)).map(|it| it.head.digest);
    let complete = catalog.subscriptions.values().filter(|it| it.is_complete()).count();
    (digests.fold(complete as u64, u64::wrapping_add), catalog.grants.len(), catalog.issued.len())
}

impl Outlook {
    pub fn new(upstream: Upstream, node_name: &str, reported: Option<watch::Receiver<Reported>>) -> Self {
        Self { upstream, node_name: node_name.into(), reported, images: watch::Sender::new(None) }
    }

    /// Offline, only the kubelet's vain patches tell of an image that has come or gone.
    pub fn overhear(&self, request: &Request) {
        let node = request.split_target().0.strip_prefix("/api/v1/nodes/").and_then(|it| it.strip_suffix("/status"));
        if node == Some(&self.node_name) && request.method == "PATCH" && request.credential == Some(Credential::KUBELET)
        {
            let patch: Value = serde_json::from_slice(&request.body).unwrap_or_default();
            self.images.send_replace(patch["status"].get("images").map(|_| Images::of(&patch)));
        }
    }

    /// `None` on a device that has had no kubelet.
    pub async fn status(&self) -> Option<status::Node> {
        let (replica, node_name, images) =
            (self.upstream.replica.clone(), self.node_name.clone(), self.images.borrow().clone());
        let reported = self.reported.as_ref().map(|reported| reported.borrow().clone());
        let has_grants = replica.catalog().grants.keys().any(|(caller, _)| *caller == Caller::Kubelet);
        if !has_grants && reported.as_ref().is_none_or(Reported::is_empty) {
            return None;
        }
        Some(self.upstream.replica.read(move || survey(&replica, &node_name, reported, images)).await)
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
        let (mut catalogs, mut images, mut told) = (self.upstream.replica.changes(), self.images.subscribe(), None);
        let mut reported = self.reported.clone();
        loop {
            sleep(SETTLE).await;
            let seen = fingerprint(&self.upstream.replica.catalog());
            let outlook = self.status().await.map(|node| to_wire(&node));
            if let Some(news) = outlook.clone().filter(|_| outlook != told)
                && self.upstream.link.tell(Capability::Outlook, Body::Outlook(news))
            {
                told = outlook;
            }
            let is_reported = async { reported.as_mut()?.changed().await.ok() };
            let changed = async { catalogs.wait_for(|catalog| fingerprint(catalog) != seen).await.is_ok() };
            tokio::select! {
                is_alive = changed => if !is_alive { return },
                Some(()) = is_reported => {}
                _ = images.changed() => {}
                () = sleep(LOOK_AGAIN) => {}
            }
        }
    }
}

fn to_wire(node: &status::Node) -> wire::Outlook {
    const NAMED: usize = 5;
    let mut texts: Vec<_> = node.lacks.iter().take(NAMED).map(|lack| format!("{:.180}", lack.to_string())).collect();
    texts.extend((node.lacks.len() > NAMED).then(|| format!("and {} more", node.lacks.len() - NAMED)));
    wire::Outlook { is_ready: node.offline_ready, lacks: texts.join("; ") }
}

/// It waits for the disk.
fn look_up(replica: &Replica, scope: &Scope) -> Held {
    let Some(cursor) = stored::open(replica, Verb::Get, scope.clone().into()) else { return Held::Unknown };
    match cursor.get() {
        Ok(Some(_)) if [CLAIMS, VOLUMES, "nodes"].contains(&&*scope.resource.plural) => {
            stored::object(&cursor).map_or(Held::Unknown, Held::Present)
        }
        Ok(Some(_)) => Held::Present(Value::Null),
        Ok(None) => Held::Absent,
        Err(_) => Held::Unknown,
    }
}

/// They are copied out, since nothing else can be read from the store during a list.
fn stored_pods(replica: &Replica, node_name: &str) -> Option<Vec<Vec<u8>>> {
    let (cursor, mut pods) = (stored::open(replica, Verb::List, stored::pods_of(node_name).into())?, Vec::new());
    let copy = |json: &[u8]| {
        pods.push(json.to_vec());
        Ok(())
    };
    stored::each(&cursor, copy).ok()?;
    Some(pods)
}

/// It waits for the disk.
fn survey(replica: &Replica, node_name: &str, reported: Option<Reported>, images: Option<Images>) -> status::Node {
    let (catalog, mut node) =
        (replica.catalog(), status::Node { is_from_kubelet: reported.is_some(), ..Default::default() });
    let of_device = |what: &str| Lack { pod: None, what: format!("{what} not stored") };
    let object = match look_up(replica, &stored::core("nodes").named(node_name)) {
        Held::Present(object) => object,
        Held::Absent => Value::Null,
        Held::Unknown => {
            node.lacks.push(of_device("its Node is"));
            Value::Null
        }
    };
    let images = &images.unwrap_or_else(|| Images::of(&object));
    let attached = &Vec::<String>::deserialize(&object["status"]["volumesInUse"]).unwrap_or_default();
    // The kubelet starts no container before it has listed them.
    let mut services =
        catalog.grants.keys().filter(|(caller, it)| *caller == Caller::Kubelet && it.resource.is_core("services"));
    if !services.any(|(_, scope)| catalog.covering(scope).any(|it| it.is_complete())) {
        node.lacks.push(of_device("the Services are"));
    }
    let pods = stored_pods(replica, node_name);
    if pods.is_none() {
        node.lacks.push(of_device("its pods are"));
    }
    for pod in pods.into_iter().flatten().filter_map(|json| serde_json::from_slice::<Value>(&json).ok()) {
        let [namespace, name, uid] =
            ["namespace", "name", "uid"].map(|it| pod["metadata"][it].as_str().unwrap_or_default());
        let progress = reported.as_ref().and_then(|reported| reported.get(uid)).cloned();
        let progress = progress.unwrap_or_else(|| Progress::default().patched(&pod["status"]));
        let (name, is_deleted) = (format!("{namespace}/{name}"), pod["metadata"]["deletionTimestamp"].is_string());
        if !is_deleted && !progress.has_ended() {
            let tokens = catalog.issued.values().filter(|issued| issued.pod == uid).count();
            let stock =
                Stock { images, attached, look_up: &|scope| look_up(replica, scope), tokens, now: unix_time() as i64 };
            node.lacks
                .extend(lacks(&pod, &progress, &stock).into_iter().map(|what| Lack { pod: Some(name.clone()), what }));
        }
        node.pods.push(status::Pod {
            name,
            ready: progress.ready(),
            containers: needs::at(&pod, "spec.containers").len(),
            restarts: progress.restarts(),
            reason: if is_deleted { "Terminating".into() } else { progress.summary() },
        });
    }
    status::Node { offline_ready: node.lacks.is_empty(), ..node }
}
