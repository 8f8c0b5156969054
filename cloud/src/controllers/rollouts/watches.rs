//! Keeps the cache up to date, with one watch each of pods, Nodes, fences and the three kinds of workload.

use std::collections::HashSet;
use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use holdfast_proto::api::workload::{Kind, WorkloadRef};
use holdfast_proto::sync::digest::hash;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::coordination::v1::Lease;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{Config, Error, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::cache::Cache;
use super::fence_leases;
use super::kinds::{NodeObject, PodObject};
use crate::apiserver::ApiServer;
use crate::transport::follow;

/// Short, since a pod's deletion waits for its verdict.
const RELIST_PAUSE: Duration = Duration::from_secs(2);
const WATCHES: usize = 3 + Kind::ALL.len();

/// Whether the hub can give verdicts.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Readiness {
    listed: usize,
    /// It lacks a right, as with a chart that is older than the hub.
    pub is_forbidden: bool,
}

impl Readiness {
    /// Whether all has been listed once.
    pub fn is_ready(&self) -> bool {
        self.listed >= WATCHES
    }
}

/// A kind of object that the cache takes in.
trait Watched: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static {
    type Key: Eq + std::hash::Hash + Send;
    const LABELS: &str = "";

    fn key(&self) -> Self::Key;
    fn keys(cache: &Cache) -> Vec<Self::Key>;
    /// `object` is `None` if it is gone.
    fn set(cache: &mut Cache, key: Self::Key, object: Option<Self>);
}

impl Watched for PodObject {
    /// Its node and its UID.
    type Key = (String, String);

    fn key(&self) -> Self::Key {
        (self.spec.node_name.clone(), self.uid().unwrap_or_default())
    }

    fn keys(cache: &Cache) -> Vec<Self::Key> {
        cache.on_node.iter().flat_map(|(node, pods)| pods.keys().map(|uid| (node.clone(), uid.clone()))).collect()
    }

    fn set(cache: &mut Cache, (node, uid): Self::Key, pod: Option<Self>) {
        // Until now it may have been without a node.
        if !node.is_empty() {
            cache.set_pod("", &uid, None);
        }
        cache.set_pod(&node, &uid, pod.and_then(Self::summary));
    }
}

impl Watched for Lease {
    type Key = Option<fence_leases::Key>;
    const LABELS: &str = fence_leases::LABEL;

    fn key(&self) -> Self::Key {
        fence_leases::key(self)
    }

    fn keys(cache: &Cache) -> Vec<Self::Key> {
        cache.fences.iter().flat_map(|(name, all)| all.keys().map(|pod| Some((name.clone(), pod.clone())))).collect()
    }

    fn set(cache: &mut Cache, key: Self::Key, lease: Option<Self>) {
        if let Some((name, pod)) = key {
            cache.set_fence(name, pod, lease.as_ref().map(fence_leases::read));
        }
    }
}

impl Watched for NodeObject {
    type Key = String;

    fn key(&self) -> String {
        self.name_any()
    }

    fn keys(cache: &Cache) -> Vec<String> {
        cache.nodes.keys().cloned().collect()
    }

    fn set(cache: &mut Cache, name: String, node: Option<Self>) {
        cache.set_node(&name, node.map(Self::summary));
    }
}

macro_rules! watched_workload {
    ($($kind:ident),*) => {$(
        impl Watched for PartialObjectMeta<$kind> {
            type Key = WorkloadRef;

            fn key(&self) -> WorkloadRef {
                WorkloadRef { kind: Kind::$kind, namespace: self.namespace().unwrap_or_default(), name: self.name_any() }
            }

            fn keys(cache: &Cache) -> Vec<WorkloadRef> {
                cache.marks.keys().filter(|name| name.kind == Kind::$kind).cloned().collect()
            }

            fn set(cache: &mut Cache, name: WorkloadRef, object: Option<Self>) {
                cache.set_mark(name, object.map(|it| mark(&it)));
            }
        }
    )*};
}

watched_workload!(DaemonSet, StatefulSet, Deployment);

/// Changes with all of a workload but its status.
fn mark(object: &impl Resource) -> u64 {
    let metadata = object.meta();
    hash(format!("{:?}", (&metadata.uid, metadata.generation, &metadata.annotations)).as_bytes())
}

/// The watches, and what they feed.
pub struct Watches<'a> {
    pub api: &'a ApiServer,
    /// In the hub's namespace.
    pub leases: &'a Api<Lease>,
    pub cache: &'a watch::Sender<Cache>,
    pub readiness: &'a watch::Sender<Readiness>,
}

impl Watches<'_> {
    /// Runs them for ever.
    pub async fn run(&self) {
        tokio::join!(
            self.keep::<PodObject>(Api::all(self.api.client())),
            self.keep::<NodeObject>(Api::all(self.api.client())),
            self.keep::<PartialObjectMeta<DaemonSet>>(Api::all(self.api.client())),
            self.keep::<PartialObjectMeta<StatefulSet>>(Api::all(self.api.client())),
            self.keep::<PartialObjectMeta<Deployment>>(Api::all(self.api.client())),
            self.keep(self.leases.clone()),
        );
    }

    async fn keep<K: Watched>(&self, api: Api<K>) {
        let mut events = follow(api, Config::default().labels(K::LABELS), RELIST_PAUSE);
        let mut listed = HashSet::new();
        let mut has_listed = false;
        // One that is starting refuses everything.
        let mut was_apiserver_ready = false;
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => {
                    listed.insert(object.key());
                    self.set(object.key(), Some(object));
                }
                Ok(Event::InitDone) => {
                    let listed = std::mem::take(&mut listed);
                    let known = K::keys(&self.cache.borrow());
                    known.into_iter().filter(|key| !listed.contains(key)).for_each(|key| self.set::<K>(key, None));
                    if !std::mem::replace(&mut has_listed, true) {
                        self.readiness.send_modify(|it| it.listed += 1);
                    }
                }
                Ok(Event::Apply(object)) => self.set(object.key(), Some(object)),
                Ok(Event::Delete(object)) => self.set::<K>(object.key(), None),
                Err(Error::InitialListFailed(kube::Error::Api(status))) if status.code == 403 && !has_listed => {
                    if was_apiserver_ready && !self.readiness.borrow().is_forbidden {
                        tracing::warn!(error = status.message, "edges get no help with rollouts; upgrade the chart");
                        self.readiness.send_modify(|it| it.is_forbidden = true);
                    }
                    was_apiserver_ready = self.api.ready().await.is_ok();
                }
                Err(error) => {
                    tracing::debug!(%error, "cannot watch {}", K::plural(&()));
                    was_apiserver_ready = false;
                }
            }
        }
    }

    fn set<K: Watched>(&self, key: K::Key, object: Option<K>) {
        self.cache.send_modify(|cache| K::set(cache, key, object));
    }
}
