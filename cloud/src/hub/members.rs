//! Who may connect, and who is connected.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use holdfast_proto::labels::check_subdomain;
use holdfast_proto::wire::{Hello, Reason, Refusal};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Semaphore, watch};

use super::edge_node::{EdgeNode, Key};
use crate::apiserver::TIMEOUT;

const CONCURRENT_LOOKUPS: usize = 32;
/// Short, since a revocation must be seen soon.
const RELIST_PAUSE: Duration = Duration::from_secs(1);

/// What a session must know of its membership.
#[derive(Clone, Copy, PartialEq)]
enum News {
    None,
    /// The cache no longer shows its key.
    Doubted,
    Replaced,
}

#[derive(Default)]
struct State {
    keys: HashMap<String, Key>,
    seated: HashMap<String, (Key, watch::Sender<News>)>,
}

pub struct Members {
    nodes: Api<EdgeNode>,
    state: Mutex<State>,
    lookups: Semaphore,
}

/// An admitted edge's place at this replica.
pub struct Seat {
    members: Arc<Members>,
    pub name: String,
    pub key: Key,
    news: watch::Receiver<News>,
}

impl Members {
    pub fn new(client: Client) -> Self {
        Self { nodes: Api::all(client), state: Mutex::default(), lookups: Semaphore::new(CONCURRENT_LOOKUPS) }
    }

    /// Keeps a cache of the keys, so that a fleet can reconnect without a read for each edge.
    pub async fn follow(self: Arc<Self>) {
        let mut events = crate::transport::follow(self.nodes.clone(), Config::default(), RELIST_PAUSE);
        let mut listed = HashSet::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(node)) => {
                    listed.insert(node.name_any());
                    self.note(node.name_any(), node.live_spec().key);
                }
                Ok(Event::InitDone) => {
                    let state = self.state.lock();
                    let gone: Vec<_> = state
                        .keys
                        .keys()
                        .chain(state.seated.keys())
                        .filter(|name| !listed.contains(*name))
                        .cloned()
                        .collect();
                    drop(state);
                    gone.into_iter().for_each(|name| self.note(name, None));
                    listed = HashSet::new();
                }
                Ok(Event::Apply(node)) => self.note(node.name_any(), node.live_spec().key),
                Ok(Event::Delete(node)) => self.note(node.name_any(), None),
                Err(error) => tracing::debug!(%error, "cannot watch EdgeNodes"),
            }
        }
    }

    fn note(&self, name: String, key: Option<Key>) {
        let mut state = self.state.lock();
        if let Some((seated, news)) = state.seated.get(&name)
            && key.as_ref() != Some(seated)
        {
            news.send_replace(News::Doubted);
        }
        match key {
            Some(key) => state.keys.insert(name, key),
            None => state.keys.remove(&name),
        };
    }

    /// A consistent read.
    async fn look_up(&self, name: &str) -> Result<Option<EdgeNode>, Refusal> {
        let _turn = self.lookups.acquire().await;
        match tokio::time::timeout(TIMEOUT, self.nodes.get(name)).await {
            Ok(Ok(node)) => Ok(Some(node)),
            // A 404 for the resource as a whole is a broken installation, and must not revoke the fleet.
            Ok(Err(kube::Error::Api(status)))
                if status.code == 404 && status.details.as_ref().is_some_and(|it| it.name == name) =>
            {
                Ok(None)
            }
            _ => Err(Refusal::try_later("the cloud cannot read the EdgeNode from its apiserver")),
        }
    }

    pub async fn admit(self: &Arc<Self>, hello: &Hello, key_hash: String) -> Result<Seat, Refusal> {
        let name = &hello.node_name;
        check_subdomain(name)
            .map_err(|why| Refusal::new(Reason::BadToken, format!("the node name is not valid: {why}")))?;
        let cached = self.state.lock().keys.get(name).filter(|key| key.sha256 == key_hash).cloned();
        let key = match cached {
            _ if !hello.join_secret.is_empty() => self.join(name, &hello.join_secret, &key_hash).await?,
            Some(key) => key,
            None => self.verify(name, &key_hash).await?,
        };
        let mut state = self.state.lock();
        // The cache may be behind, or a deletion may have come in between.
        let (tell, news) = watch::channel(if state.keys.get(name) == Some(&key) { News::None } else { News::Doubted });
        if let Some((_, earlier)) = state.seated.insert(name.clone(), (key.clone(), tell)) {
            earlier.send_replace(News::Replaced);
        }
        Ok(Seat { members: self.clone(), name: name.clone(), key, news })
    }

    async fn verify(&self, name: &str, key_hash: &str) -> Result<Key, Refusal> {
        let revoked = |why| Refusal::new(Reason::Revoked, format!("the EdgeNode {name} {why}"));
        let node = self.look_up(name).await?.ok_or_else(|| revoked("was deleted"))?;
        node.live_spec()
            .key
            .filter(|key| key.sha256 == key_hash)
            .ok_or_else(|| revoked("no longer has this device's key"))
    }

    async fn join(&self, name: &str, secret: &[u8], key_hash: &str) -> Result<Key, Refusal> {
        let refuse = |why| Refusal::new(Reason::BadToken, format!("the token is not valid for {name}: {why}"));
        let node = self.look_up(name).await?;
        let version = node.as_ref().and_then(ResourceExt::resource_version);
        let spec = node.map(EdgeNode::live_spec).unwrap_or_default();
        let key = spec.join(secret, key_hash, Timestamp::now()).map_err(refuse)?;
        if spec.key.as_ref() != Some(&key) {
            let _turn = self.lookups.acquire().await;
            // With the version, only one of two keys can win. The other is refused when it tries again.
            let patch = Patch::Merge(json!({ "metadata": { "resourceVersion": version }, "spec": { "key": key } }));
            let bound = self.nodes.patch(name, &PatchParams::default(), &patch).await;
            bound.map_err(|error| Refusal::try_later(format!("the cloud cannot store the key: {error}")))?;
            tracing::info!(edge = name, "an edge has joined");
        }
        Ok(key)
    }
}

impl Seat {
    /// Resolves when the edge must go.
    pub async fn lost(&self) -> Refusal {
        let mut news = self.news.clone();
        loop {
            let latest = *news.borrow_and_update();
            let verdict = match latest {
                News::None => Ok(self.key.clone()),
                _ => Box::pin(self.members.verify(&self.name, &self.key.sha256)).await,
            };
            match verdict {
                Err(refusal) if refusal.reason() == Reason::Revoked => return refusal,
                _ if latest == News::Replaced => {
                    return Refusal::try_later("a newer connection of this edge has replaced this one");
                }
                Ok(key) if key != self.key => return Refusal::try_later("the EdgeNode has changed"),
                Ok(_) => _ = news.changed().await,
                Err(_) => Box::pin(tokio::time::sleep(Duration::from_secs(1))).await,
            }
        }
    }

    pub fn is_replaced(&self) -> bool {
        *self.news.borrow() == News::Replaced
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut state = self.members.state.lock();
        if !self.is_replaced() {
            state.seated.remove(&self.name);
        }
    }
}
