//! The cluster's pods on this node: from the replica, or from the apiserver while the store cannot be written.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use holdfast_proto::api::json;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{MAX_FRAME_TO_EDGE, Verb};
use holdfast_replica::auth::Caller;
use holdfast_replica::{Catalog, Replica};
use serde_json::Value;
use tokio::sync::watch;

use crate::controller::{Action, Controller, Trigger, on_catalog, on_link};
use crate::link::Forwarded;
use crate::node::{as_node, stored};
use crate::serve::upstream::Upstream;

/// The digest of the subscription that has the pods, and whether it is current. `None` if there is none.
pub type Mark = Option<(u64, bool)>;
/// The JSON of each pod, by its UID.
pub type ByUid = Arc<BTreeMap<String, Bytes>>;

/// Gives the mark of the pods in the replica now.
pub fn mark(replica: &Replica, scope: &Arc<Scope>) -> Mark {
    let subscription = stored::open(replica, Verb::List, scope.clone())?.subscription;
    Some((subscription.head.digest, subscription.is_current()))
}

fn uid_of(pod: &[u8]) -> String {
    json::scalar(pod, "metadata.uid").unwrap_or_default()
}

/// The reader of the cluster's pods.
pub struct Source {
    replica: Replica,
    scope: Arc<Scope>,
    /// Newer than the replica's, if it has any.
    pub forwarded: watch::Receiver<Option<ByUid>>,
    /// The last that could be read, with the digest of their subscription.
    stored: Option<(u64, ByUid)>,
}

impl Source {
    /// Makes the reader, and the controller that stands in for the replica.
    pub fn new(upstream: &Upstream, node_name: &str) -> (Self, Forwarder) {
        let (scope, pods) = (Arc::new(stored::pods_of(node_name)), watch::Sender::new(None));
        let source =
            Self { replica: upstream.replica.clone(), scope: scope.clone(), forwarded: pods.subscribe(), stored: None };
        (source, Forwarder { upstream: upstream.clone(), scope, pods })
    }

    /// Gives the pods, with the replica's mark from before. What is damaged stays as it was last read, until it has been
    /// fetched again. It waits for the disk.
    pub fn read(&mut self) -> (Option<ByUid>, Mark) {
        let cursor = stored::open(&self.replica, Verb::List, self.scope.clone());
        let mark = cursor.as_ref().map(|it| (it.subscription.head.digest, it.subscription.is_current()));
        if !self.replica.catalog().allows(&Caller::Kubelet, Verb::List, &self.scope) {
            self.stored = None;
            return (None, mark);
        }
        let digest_before = self.stored.as_ref().map(|(digest, _)| *digest);
        if let Some(cursor) = cursor.filter(|it| Some(it.subscription.head.digest) != digest_before) {
            let before = self.stored.as_ref().map(|(_, pods)| pods.clone()).unwrap_or_default();
            // A pod that has not changed shares its bytes with all earlier states.
            let copy = |json: &[u8]| {
                let uid = uid_of(json);
                let same = before.get(&uid).filter(|old| **old == json).cloned();
                Ok((uid, same.unwrap_or_else(|| Bytes::copy_from_slice(json))))
            };
            match stored::collect(&cursor, copy) {
                Ok(pods) => self.stored = Some((cursor.subscription.head.digest, Arc::new(pods.into_iter().collect()))),
                Err(error) => self.replica.report(cursor.subscription.id, &error),
            }
        }
        let stored = self.stored.as_ref().map(|(_, pods)| pods.clone());
        (self.forwarded.borrow().clone().or(stored), mark)
    }
}

/// Lists and watches the pods at the apiserver while the store cannot be written. If the kubelet's own watch were
/// forwarded, it would see every deletion.
pub struct Forwarder {
    upstream: Upstream,
    scope: Arc<Scope>,
    pods: watch::Sender<Option<ByUid>>,
}

fn is_replica_back(catalog: &Catalog, scope: &Scope) -> bool {
    catalog.fault.is_none() && catalog.covering(scope).any(|it| it.is_complete() && it.is_current())
}

impl Controller for Forwarder {
    const NAME: &str = "follow the pods at the apiserver";
    const LONGEST_RETRY: std::time::Duration = std::time::Duration::from_secs(30);

    fn triggers(&self) -> Vec<Trigger> {
        let scope = self.scope.clone();
        let state = move |catalog: &Arc<Catalog>| (catalog.fault.is_some(), is_replica_back(catalog, &scope));
        vec![on_catalog(&self.upstream.replica, state), on_link(&self.upstream.link)]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let Upstream { replica, link } = &self.upstream;
        let is_needed = |catalog: &Catalog| catalog.fault.is_some() && catalog.has_grants(&Caller::Kubelet);
        if is_needed(&replica.catalog()) && link.current_terms().is_some() {
            let mut catalogs = replica.changes();
            tokio::select! {
                ended = self.follow() => return ended.map(|()| Action::BackOff),
                _ = catalogs.wait_for(|catalog| is_replica_back(catalog, &self.scope)) => {}
            }
        }
        let catalog = replica.catalog();
        if is_replica_back(&catalog, &self.scope) || !catalog.has_grants(&Caller::Kubelet) {
            self.pods.send_if_modified(|pods| pods.take().is_some());
        }
        Ok(Action::AwaitChange)
    }
}

impl Forwarder {
    async fn get(&self, options: &[(&str, &str)]) -> anyhow::Result<Forwarded> {
        let request = as_node::request("GET", self.scope.list_target(options), &Value::Null);
        let reply = self.upstream.forward(request).await.map_err(|why| anyhow!(why.message()))?;
        ensure!(reply.code == 200, "the apiserver answers with {}", reply.code);
        Ok(reply)
    }

    /// Lists, and then watches until the apiserver ends that.
    async fn follow(&self) -> anyhow::Result<()> {
        let listed = self.get(&[]).await?.collect(&self.upstream.link, MAX_FRAME_TO_EDGE).await;
        let list = listed.map_err(|why| anyhow!(why.message()))?.body;
        let items = json::find(&list, "items").and_then(json::items).context("the list has no items")?;
        let whole = |item: &[u8]| [br#"{"kind":"Pod","apiVersion":"v1","#, item.get(1..).unwrap_or_default()].concat();
        self.pods.send_replace(Some(Arc::new(items.into_iter().map(|it| (uid_of(it), whole(it).into())).collect())));

        let version = json::scalar(&list, "metadata.resourceVersion").unwrap_or_default();
        let mut watch = self.get(&[("watch", "1"), ("resourceVersion", &version)]).await?;
        let mut unread = Vec::new();
        while let Some(piece) = watch.next().await.map_err(|why| anyhow!(why.message()))? {
            unread.extend_from_slice(&piece);
            ensure!(unread.len() <= MAX_FRAME_TO_EDGE, "an event is too large");
            while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                self.take_in(unread.drain(..=end).as_slice())?;
            }
        }
        Ok(())
    }

    fn take_in(&self, event: &[u8]) -> anyhow::Result<()> {
        let (kind, pod) =
            json::scalar(event, "type").zip(json::find(event, "object")).context("an event is garbled")?;
        ensure!(kind != "ERROR", "the watch has expired");
        self.pods.send_modify(|pods| {
            let pods = Arc::make_mut(pods.get_or_insert_default());
            _ = if kind == "DELETED" {
                pods.remove(&uid_of(pod))
            } else {
                pods.insert(uid_of(pod), pod.to_vec().into())
            };
        });
        Ok(())
    }
}
