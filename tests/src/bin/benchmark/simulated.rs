//! A simulated edge: the real protocol over real TLS, with its replica in memory.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use holdfast_common::connection::Heard;
use holdfast_proto::api::object::Object;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::delta;
use holdfast_proto::sync::digest::{Buckets, Digest};
use holdfast_proto::wire::change::What;
use holdfast_proto::wire::{
    Application, Barrier, Body, Credential, Frame, Inventory, MAX_FRAME_TO_EDGE, ReplicaState, Request, Verb,
};
use holdfast_tests::raw::{self, Identity, application};
use tokio::sync::{mpsc, watch};

use crate::enrolment::Role;

/// That of a real edge, and of a kubelet with the settings of `join`.
const PING_INTERVAL: Duration = Duration::from_secs(45);
const LEASE_INTERVAL: Duration = Duration::from_secs(20);
/// Barriers and requests have streams from here on.
const FIRST_EXCHANGE: u64 = 101;

/// What the fleet shares with the benchmark.
pub struct Board {
    /// As behind a load balancer, the edges are spread evenly over them.
    pub hubs: watch::Sender<Vec<SocketAddr>>,
    /// Edges whose subscriptions are all live.
    pub in_sync: AtomicUsize,
    /// The version of the latest change to the shared scope that was made behind the edges' backs.
    pub changed_at: AtomicU64,
    /// The moment at which each change was applied, or a barrier passed.
    pub applied: mpsc::UnboundedSender<Instant>,
    /// When this is set, so many edges make a consistent list of their first scope.
    pub listers: watch::Sender<usize>,
    /// Of any node's lease, in microseconds.
    pub slowest_renewal: AtomicU64,
}

impl Board {
    pub fn new(hub: SocketAddr) -> (Arc<Self>, mpsc::UnboundedReceiver<Instant>) {
        let ((applied, receiver), hubs) = (mpsc::unbounded_channel(), watch::Sender::new(vec![hub]));
        let (in_sync, changed_at, listers, slowest_renewal) = Default::default();
        (Self { hubs, in_sync, changed_at, applied, listers, slowest_renewal }.into(), receiver)
    }
}

struct Subscription {
    scope: Scope,
    objects: HashMap<String, Object>,
    version: u64,
    kinds: u64,
    live: bool,
    granted: Vec<i32>,
}

impl Subscription {
    fn held(&self) -> ReplicaState {
        let mut digest = Digest::default();
        self.objects.values().for_each(|object| digest.add(object.key.as_bytes(), object.hash));
        ReplicaState {
            version: self.version,
            digest: digest.0,
            count: self.objects.len() as u64,
            kinds: self.kinds,
            floor: 0,
            ..ReplicaState::default()
        }
    }

    /// Gives the reply, if there is one.
    fn receive(&mut self, body: Body, board: &Board) -> anyhow::Result<Option<Body>> {
        match body {
            Body::Approved(approved) => self.granted = approved.verbs,
            Body::Resync(_) => return Ok(Some(Body::ReplicaState(self.held()))),
            Body::Offer(offer) => {
                let mut ours = Buckets::new(offer.buckets.len());
                self.objects.values().for_each(|object| ours.add(object.key.as_bytes(), object.hash));
                let sums = ours.sums();
                let differs = |index: usize| sums[index] != offer.buckets[index];
                let inside = self.objects.values().filter(|object| differs(ours.index(object.key.as_bytes())));
                return Ok(Some(Body::Inventory(Inventory {
                    reprinted: Vec::new(),
                    buckets: (0..sums.len() as u32).filter(|&index| differs(index as usize)).collect(),
                    hashes: inside.map(|object| object.hash).collect(),
                })));
            }
            Body::Objects(objects) => {
                for record in objects.records {
                    let object = Object::parse(&self.scope.resource, objects.kinds, record)?;
                    self.objects.insert(object.key.clone(), object);
                }
            }
            Body::Commit(commit) => {
                self.objects.retain(|_, object| !commit.dropped.contains(&object.hash));
                self.kinds = commit.kinds.map_or(self.kinds, |kinds| kinds.digest());
                assert_eq!(self.held().digest, commit.digest);
                assert!(self.scope.name().is_some() || commit.version >= board.changed_at.load(Ordering::SeqCst));
                (self.version, self.live) = (commit.version, true);
            }
            Body::Changes(changes) => {
                for change in changes.changes {
                    let base = self.objects.remove(&change.key);
                    if let Some(What::Delta(packed)) = change.what {
                        let record =
                            delta::decode(base.as_ref().map_or(&[], Object::json), &packed, MAX_FRAME_TO_EDGE)?;
                        let object = Object::parse(&self.scope.resource, self.kinds, record)?;
                        self.objects.insert(object.key.clone(), object);
                    }
                    board.applied.send(Instant::now())?;
                }
                self.version = changes.version;
            }
            other => bail!("{other:?}"),
        }
        Ok(None)
    }
}

pub struct Simulated {
    number: usize,
    identity: Identity,
    role: Role,
    subscriptions: Vec<Subscription>,
    board: Arc<Board>,
}

impl Simulated {
    pub fn new(number: usize, identity: Identity, role: Role, scopes: Vec<Scope>, board: Arc<Board>) -> Self {
        let empty = |scope| Subscription {
            scope,
            objects: HashMap::new(),
            version: 0,
            kinds: 0,
            live: false,
            granted: Vec::new(),
        };
        Self { number, identity, role, subscriptions: scopes.into_iter().map(empty).collect(), board }
    }

    fn credential(&self) -> Option<Credential> {
        Some(if self.role == Role::Node { Credential::KUBELET } else { Credential::EDGE })
    }

    fn renewal(&self) -> Body {
        let name = &self.identity.hello.node_name;
        Body::Request(Request {
            credential: self.credential(),
            method: "PATCH".into(),
            target: format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}"),
            content_type: "application/merge-patch+json".into(),
            body: serde_json::json!({ "spec": { "leaseTransitions": fastrand::u16(..) } }).to_string().into(),
            ..Request::default()
        })
    }

    fn barrier(&self) -> Body {
        let (scope, credential) = (Some((&self.subscriptions[0].scope).into()), self.credential());
        Body::Barrier(Barrier { application: 1, scope, credential, verb: Verb::List.into(), version: 0 })
    }

    fn is_in_sync(&self) -> bool {
        self.subscriptions.iter().all(|subscription| subscription.live)
    }

    /// Reconnects with the real edge's pauses.
    pub async fn run(mut self) {
        let mut pauses = holdfast_agent::reconnect_pauses();
        loop {
            let _ = self.converse().await;
            if self.is_in_sync() {
                self.board.in_sync.fetch_sub(1, Ordering::SeqCst);
                pauses = holdfast_agent::reconnect_pauses();
            }
            self.subscriptions.iter_mut().for_each(|subscription| subscription.live = false);
            tokio::time::sleep(pauses.next().unwrap()).await;
        }
    }

    async fn converse(&mut self) -> anyhow::Result<()> {
        let hubs = self.board.hubs.borrow().clone();
        let hub = hubs[self.number % hubs.len()];
        let mut edge = tokio::time::timeout(Duration::from_secs(20), self.identity.connect(hub)).await??;
        ensure!(matches!(edge.receiver.frame().await?.body, Some(Body::Welcome(_))));
        for (stream, subscription) in raw::streams().zip(&self.subscriptions) {
            let first = application(&subscription.scope, Verb::List);
            let verb = first.verb.filter(|_| subscription.version == 0);
            let (held, credential, granted) =
                (Some(subscription.held()), self.credential(), subscription.granted.clone());
            edge.sender.post(stream, Body::Application(Application { verb, held, credential, granted, ..first }));
        }
        let period = if self.role == Role::Node { LEASE_INTERVAL } else { PING_INTERVAL };
        let mut pulse = tokio::time::interval_at(tokio::time::Instant::now() + period.mul_f32(fastrand::f32()), period);
        let (mut listers, mut streams, mut renewed_at) =
            (self.board.listers.subscribe(), (FIRST_EXCHANGE..).step_by(2), Instant::now());
        loop {
            let heard = tokio::select! {
                heard = edge.receiver.hear() => heard?,
                _ = pulse.tick() => {
                    renewed_at = Instant::now();
                    match self.role {
                        Role::Node => edge.sender.post(streams.next().unwrap(), self.renewal()),
                        Role::Edge => edge.sender.ping(),
                    }
                    continue;
                }
                _ = listers.changed() => {
                    if self.number < *listers.borrow() {
                        edge.sender.post(streams.next().unwrap(), self.barrier());
                    }
                    continue;
                }
            };
            match heard {
                Heard::Frame(Frame { stream: FIRST_EXCHANGE.., body: Some(body) }) => match body {
                    Body::Passed(_) => self.board.applied.send(Instant::now())?,
                    Body::Response(response) if response.code == 200 => {
                        self.board.slowest_renewal.fetch_max(renewed_at.elapsed().as_micros() as u64, Ordering::SeqCst);
                    }
                    Body::Data(_) => {}
                    other => panic!("{other:?}"),
                },
                Heard::Frame(Frame { body: Some(Body::Discovery(it)), .. }) => {
                    self.identity.hello.discovery_digest = it.digest
                }
                Heard::Frame(Frame { body: Some(Body::Site(_)), .. }) => {}
                Heard::Frame(Frame { stream, body: Some(body) }) => {
                    let was_in_sync = self.is_in_sync();
                    edge.sender.feed_written(body.feed_weight());
                    let subscription = self.subscriptions.get_mut(stream as usize / 2).filter(|_| stream != 0);
                    if let Some(reply) = subscription.context("refused")?.receive(body, &self.board)? {
                        edge.sender.post(stream, reply);
                    }
                    self.board.in_sync.fetch_add(usize::from(self.is_in_sync() && !was_in_sync), Ordering::SeqCst);
                }
                _ => {}
            }
        }
    }
}
