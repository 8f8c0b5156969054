//! Who may connect, and for how long.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use holdfast_common::connection::Sender;
use holdfast_proto::api::labels::check_subdomain;
use holdfast_proto::wire::{Hello, Preflight, PreflightResult, Reason, Refusal};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use super::seats::{self, News, Occupant, Seats};
use crate::apiserver::TIMEOUT;
use crate::identity::edge_node::{EdgeNode, Key, Status, patch_spec};
use crate::identity::join::Join;
use crate::identity::recovery::Recovery;
use crate::identity::watch::Observer;

const CONCURRENT_LOOKUPS: usize = 32;

/// A fleet that is waiting when the replica starts would otherwise be looked up one by one.
const FIRST_LIST_WAIT: Duration = Duration::from_secs(5);

/// A claim keeps a known duplicate out for this long, in case its replica has died and cannot take it back.
const CLAIM_LASTS: Duration = Duration::from_secs(600);

/// What the cache has of an `EdgeNode`.
struct Member {
    key: Option<Key>,
    recovery: Option<Box<Recovery>>,
    site: Option<Box<str>>,
    stored: Stored,
}

/// A status, with the `resourceVersion` of its `EdgeNode`.
#[derive(Clone)]
pub struct Stored {
    pub status: Status,
    pub version: Option<String>,
}

impl From<&EdgeNode> for Stored {
    fn from(node: &EdgeNode) -> Self {
        Self { status: node.status.clone().unwrap_or_default(), version: node.metadata.resource_version.clone() }
    }
}

/// A cache of the `EdgeNode`s, and the seats of the edges that are connected to this replica.
pub struct Members {
    client: Client,
    nodes: Api<EdgeNode>,
    cached: Mutex<HashMap<String, Member>>,
    is_listed: watch::Sender<bool>,
    seats: Seats,
    lookups: Semaphore,
}

/// An admitted edge's place at this replica.
pub struct Seat {
    members: Arc<Members>,
    pub name: String,
    pub occupant: Arc<Occupant>,
    /// An earlier connection with the same key, which may be alive.
    earlier: Option<Arc<Occupant>>,
}

/// Refuses what cannot be the name of an `EdgeNode`.
pub fn check_name(name: &str) -> Result<(), Refusal> {
    check_subdomain(name).map_err(|why| Refusal::new(Reason::BadToken, format!("the node name is not valid: {why}")))
}

impl Members {
    /// Makes one whose cache is empty until it observes the `EdgeNode`s.
    pub fn new(client: Client) -> Self {
        Self {
            nodes: Api::all(client.clone()),
            client,
            cached: Mutex::default(),
            is_listed: watch::Sender::new(false),
            seats: Seats::default(),
            lookups: Semaphore::new(CONCURRENT_LOOKUPS),
        }
    }

    /// Gives the time since the edge's condition `Duplicate` was last written, if it is true.
    pub fn duplicate_age(&self, name: &str) -> Option<Duration> {
        self.cached.lock().get(name)?.stored.status.duplicate_age()
    }

    /// Gives the edge's cached status. `None` until the cache has seen the edge join.
    pub fn stored(&self, name: &str) -> Option<Stored> {
        self.cached.lock().get(name).filter(|it| it.key.is_some()).map(|it| it.stored.clone())
    }

    /// Gives what the cache has for the recovery of the edge's data key.
    pub fn recovery(&self, name: &str) -> Option<Box<Recovery>> {
        self.cached.lock().get(name)?.recovery.clone()
    }

    /// Visits the cached status of each edge that has joined.
    pub fn each_status(&self, mut visit: impl FnMut(&str, &Status)) {
        self.cached
            .lock()
            .iter()
            .filter(|(_, it)| it.key.is_some())
            .for_each(|(name, it)| visit(name, &it.stored.status));
    }

    /// Gives the edges that have a connection at this replica.
    pub fn connected(&self) -> Vec<String> {
        self.seats.names()
    }

    /// Tells the edge's connections that it connected to another replica at that time, although its status does not say
    /// so.
    pub fn note_rival(&self, name: &str, connected_at: Timestamp) {
        let connected_at = Some(Time(connected_at));
        let Some(Stored { status, .. }) = self.stored(name) else { return };
        for occupant in self.seats.occupants(name) {
            occupant.rival.send_if_modified(|known| {
                let is_news = known.as_ref().is_none_or(|known| known.connected_at < connected_at);
                if is_news {
                    *known = Some(Status { connected_at: connected_at.clone(), ..status.clone() }.into());
                }
                is_news
            });
        }
    }

    /// Gives a node's cached status. `None` unless an edge has joined as that node.
    pub fn status_of_node(&self, name: &str) -> Option<Status> {
        let cached = self.cached.lock();
        cached.get(name).filter(|it| it.key.as_ref().is_some_and(|key| key.kubelet)).map(|it| it.stored.status.clone())
    }

    /// Gives the connections at this replica of the edge that has joined as that node.
    pub fn links_of_node(&self, name: &str) -> Vec<Arc<Occupant>> {
        self.seats.occupants(name).into_iter().filter(|it| it.key.kubelet && it.is_welcomed()).collect()
    }

    /// Whether a device with this key is known to be connected, here or at another replica.
    async fn is_taken(&self, name: &str, key: &Key) -> bool {
        match self.seats.occupants(name).into_iter().find(|it| it.key == *key) {
            Some(occupant) => occupant.answers().await,
            None => {
                let claim_age = self.cached.lock().get(name).and_then(|it| it.stored.status.claim_age());
                claim_age.is_some_and(|age| age < CLAIM_LASTS)
            }
        }
    }

    /// A consistent read.
    pub async fn look_up(&self, name: &str) -> Result<Option<EdgeNode>, Refusal> {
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

    /// Gives the edge a seat if its key has joined, or joins now with the token in its Hello.
    pub async fn admit(self: &Arc<Self>, hello: &Hello, key_hash: String, sender: Sender) -> Result<Seat, Refusal> {
        let name = &hello.node_name;
        check_name(name)?;
        let mut is_listed = self.is_listed.subscribe();
        let _ = tokio::time::timeout(FIRST_LIST_WAIT, is_listed.wait_for(|&is_listed| is_listed)).await;
        let cached = self.cached.lock().get(name).and_then(|it| it.key.clone()).filter(|key| key.sha256 == key_hash);
        let key = match cached {
            _ if !hello.join_secret.is_empty() => self.join(name, &hello.join_secret, &key_hash).await?,
            Some(key) => key,
            None => self.verify(name, &key_hash).await?,
        };
        if hello.was_duplicate && self.is_taken(name, &key).await {
            return Err(seats::duplicate(name));
        }
        let cached = self.cached.lock();
        let (occupant, earlier) = self.seats.take(hello, key, sender);
        // The cache may be behind, or a deletion may have come in between.
        if cached.get(name).and_then(|it| it.key.as_ref()) != Some(&occupant.key) {
            occupant.tell(News::Doubted);
        }
        Ok(Seat { members: self.clone(), name: name.clone(), occupant, earlier })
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
        let present = self.look_up(name).await?;
        let join = self.consider(name, present, secret, key_hash).await?;
        self.in_turn(join.carry_out(&self.client)).await?;
        Ok(join.key)
    }

    async fn consider(&self, name: &str, present: Option<EdgeNode>, secret: &[u8], key: &str) -> Result<Join, Refusal> {
        let is_site = || self.cached.lock().values().any(|it| it.site.as_deref() == Some(name));
        self.in_turn(Join::consider(&self.client, name, present, secret, key, is_site)).await
    }

    async fn in_turn<T>(&self, work: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
        let _turn = self.lookups.acquire().await;
        let late = |_| Err(Refusal::try_later("the cloud's apiserver does not answer"));
        tokio::time::timeout(TIMEOUT, work).await.unwrap_or_else(late)
    }

    /// Tells what the token or the key gives. A key that has joined needs no token, and uses one only if it is told to
    /// bind.
    pub async fn preflight(&self, preflight: &Preflight, key_hash: &str) -> Result<PreflightResult, Refusal> {
        let Preflight { node_name: name, join_secret, binds } = preflight;
        check_name(name)?;
        let present = self.look_up(name).await?;
        let spec = present.clone().map(EdgeNode::live_spec).unwrap_or_default();
        let considered = self.consider(name, present, join_secret, key_hash).await;
        let bound = spec.key.filter(|key| key.sha256 == key_hash);
        let token_refusal = considered.as_ref().err().map(|refusal| refusal.message.clone()).unwrap_or_default();
        let (key, node_labels) = match (considered, &bound) {
            (Ok(join), _) => {
                if *binds {
                    self.in_turn(join.carry_out(&self.client)).await?;
                }
                (join.key, join.node_labels)
            }
            (Err(refusal), Some(key)) if refusal.reason() == Reason::BadToken => (key.clone(), spec.node_labels),
            (Err(refusal), _) => return Err(refusal),
        };
        Ok(PreflightResult {
            has_joined: *binds || bound.is_some(),
            kubelet: key.kubelet,
            untainted: key.untainted,
            node_labels,
            token_refusal,
            ..PreflightResult::default()
        })
    }

    /// Gives the edges that have ever connected.
    pub fn names(&self) -> Vec<String> {
        let cached = self.cached.lock();
        cached.iter().filter(|(_, it)| it.stored.status.connected_at.is_some()).map(|(name, _)| name.clone()).collect()
    }

    /// Gives the connections of the edge at this replica, as a status names them.
    pub fn connections_of(&self, name: &str) -> Vec<String> {
        self.seats.occupants(name).iter().map(|it| it.connection.clone()).collect()
    }
}

/// Keeps a cache of the keys, so that a fleet can reconnect without a read for each edge.
impl Observer for Members {
    fn note(&self, name: &str, node: Option<&EdgeNode>) {
        let member = node.map(|it| Member {
            key: it.live_key().cloned(),
            recovery: it.spec.recovery.clone(),
            site: it.spec.site.as_deref().map(Into::into),
            stored: it.into(),
        });
        // Under the lock, so that an edge that is being admitted sees the change or is told of it.
        let mut cached = self.cached.lock();
        let key = node.and_then(EdgeNode::live_key);
        for occupant in self.seats.occupants(name).iter().filter(|it| key != Some(&it.key)) {
            occupant.tell(News::Doubted);
        }
        if let Some((before, now)) = cached.get(name).zip(member.as_ref()) {
            self.seats.note(name, &before.stored.status, &now.stored.status);
        }
        match member {
            Some(member) => cached.insert(name.into(), member),
            None => cached.remove(name),
        };
    }

    fn listed(&self, names: &HashSet<String>) {
        let mut known = self.seats.names();
        known.extend(self.cached.lock().keys().cloned());
        for gone in known.iter().filter(|name| !names.contains(*name)) {
            self.note(gone, None);
        }
        self.is_listed.send_replace(true);
    }
}

impl Seat {
    /// Resolves once no earlier connection at this replica stands in its way.
    pub async fn settle(&self) -> Result<(), Refusal> {
        if let Some(earlier) = &self.earlier {
            if Box::pin(earlier.answers()).await {
                return Err(seats::duplicate(&self.name));
            }
            earlier.tell(News::Replaced);
            self.members.seats.leave(&self.name, earlier);
        }
        Ok(())
    }

    /// Resolves when the edge must go.
    pub async fn lost(&self) -> Refusal {
        let (mut news, key) = (self.occupant.news.subscribe(), &self.occupant.key);
        loop {
            let latest = *news.borrow_and_update();
            let verdict = match latest {
                News::None => Ok(key.clone()),
                _ => Box::pin(self.members.verify(&self.name, &key.sha256)).await,
            };
            match verdict {
                Err(refusal) if refusal.reason() == Reason::Revoked => return refusal,
                _ if latest == News::Outclaimed && Box::pin(self.occupant.answers()).await => {
                    return seats::duplicate(&self.name);
                }
                _ if latest >= News::Outclaimed => {
                    return Refusal::try_later("a newer connection of this edge has replaced this one");
                }
                Ok(stored) if stored != *key => return Refusal::try_later("the EdgeNode has changed"),
                Ok(_) => _ = news.changed().await,
                Err(_) => Box::pin(tokio::time::sleep(Duration::from_secs(1))).await,
            }
        }
    }

    /// Merges `spec` into the `EdgeNode`'s, unless that no longer has this edge's key.
    pub async fn patch_spec(&self, spec: Value) -> Result<(), Refusal> {
        let Self { members, name, occupant, .. } = self;
        let edge = members.look_up(name).await?.filter(|edge| edge.live_key() == Some(&occupant.key));
        let Some(edge) = edge else { return Ok(()) };
        let version = edge.resource_version();
        let write = patch_spec(&members.nodes, name, version.as_deref(), spec).map_err(Refusal::try_later);
        members.in_turn(write).await.map(drop)
    }

    /// Whether the status is another connection's to write.
    pub fn is_replaced(&self) -> bool {
        *self.occupant.news.borrow() >= News::Outclaimed
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.members.seats.leave(&self.name, &self.occupant);
    }
}
