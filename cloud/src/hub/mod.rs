//! The hub: accepts edges, decides who they are, and hands each to a session.

mod backlog;
mod preflight;
mod recovery;
mod router;
mod session;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_common::connection::{self, websocket_config};
use holdfast_common::{process, tls};
use holdfast_proto::PROTOCOLS;
use holdfast_proto::sync::transfer::Peer;
use holdfast_proto::wire::{Body, Capability, Reason, Refusal};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::backlog::Backlog;
use self::session::{Receiver, Session};
use crate::apiserver::ApiServer;
use crate::controllers::{NodeNames, Rollouts};
use crate::discovery::Discovery;
use crate::feeds::Backend;
use crate::identity::ca::follower::Trust;
use crate::images::Images;
use crate::metrics::Metrics;
use crate::presence::{Arrivals, Members, Reporter};
use crate::sites::watches::Sites;
use crate::streams::exports::Exports;
use crate::streams::messages::Messages;
use crate::upgrades::Upgrades;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// Past this the oldest is dropped, so that those who never finish cannot keep others out.
const MAX_HANDSHAKES: usize = 1024;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// An edge tries again at most this long after its last attempt began.
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// How long a refused edge gets to read why.
const FAREWELL: Duration = Duration::from_secs(3);

/// What all connections of edges to this replica share.
pub(crate) struct Hub {
    pub trust: watch::Receiver<Arc<Trust>>,
    pub edges_namespace: String,
    pub api: ApiServer,
    pub members: Arc<Members>,
    pub node_names: Arc<NodeNames>,
    pub rollouts: Arc<Rollouts>,
    pub upgrades: Arc<Upgrades>,
    pub sites: Arc<Sites>,
    pub exports: Exports,
    pub messages: Messages,
    pub images: Images,
    pub reporter: Arc<Reporter>,
    pub arrivals: Arc<Arrivals>,
    pub backlog: Backlog,
    pub backend: Arc<Backend>,
    pub discovery: Discovery,
    pub recheck_interval: Duration,
    /// What edges' Nodes are to name.
    pub tunnel_address: Option<SocketAddr>,
    /// What the chart's CoreDNS serves.
    pub dns_domain: Option<String>,
    pub metrics: Arc<Metrics>,
    pub draining: CancellationToken,
}

/// A place among the connections that have not been admitted yet.
struct Handshake {
    number: u64,
    all: Arc<Mutex<BTreeMap<u64, CancellationToken>>>,
    evicted: CancellationToken,
}

impl Handshake {
    /// Gives up after `limit`, or to make room.
    async fn run<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        self.evicted.run_until_cancelled(tokio::time::timeout(limit, work)).await?.ok()
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        self.all.lock().remove(&self.number);
    }
}

/// What comes of a connection's first frame, if it is not refused.
enum Opening {
    Session(Box<Session>),
    /// The connection ends with it.
    Answer(Box<Body>),
}

impl Hub {
    /// Accepts edges until the replica drains, and then gives their connections a moment to end.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let connections = TaskTracker::new();
        let handshakes = Arc::new(Mutex::new(BTreeMap::new()));
        for number in 0.. {
            let Some(socket) = self.draining.run_until_cancelled(process::accept(&listener)).await else { break };
            let handshake = Handshake { number, all: handshakes.clone(), evicted: CancellationToken::new() };
            let mut all = handshakes.lock();
            all.insert(number, handshake.evicted.clone());
            if all.len() > MAX_HANDSHAKES
                && let Some((_, oldest)) = all.pop_first()
            {
                oldest.cancel();
            }
            drop(all);
            connections.spawn(self.clone().connection(socket, handshake));
        }
        drop(listener);
        connections.close();
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, connections.wait()).await;
        self.reporter.flush().await;
    }

    async fn connection(self: Arc<Self>, socket: TcpStream, handshake: Handshake) -> Option<()> {
        let (tls, shown_ca) = {
            let trust = self.trust.borrow();
            (trust.for_edges.clone(), trust.cas.number())
        };
        let upgrade = async {
            let socket = tls.accept(socket).await.ok()?;
            let key = tls::key_hash(socket.get_ref().1.peer_certificates()?.first()?).ok()?;
            let socket =
                tokio_tungstenite::accept_async_with_config(Box::new(socket), Some(websocket_config())).await.ok()?;
            Some((key, connection::split(socket, Peer::Stranger, self.metrics.traffic.clone())))
        };
        let (key, (sender, mut receiver, writer)) = Box::pin(handshake.run(HANDSHAKE_TIMEOUT, upgrade)).await??;
        let converse = async {
            let admitted = Box::pin(handshake.run(HANDSHAKE_TIMEOUT, self.admit(&mut receiver, key, &sender))).await?;
            let (last, handshake) = match admitted {
                Ok(Opening::Session(session)) => {
                    drop(handshake);
                    receiver.set_peer(Peer::Edge);
                    let span = session.span();
                    (Body::Refusal(session.run(&mut receiver, shown_ca).instrument(span).await?), None)
                }
                Ok(Opening::Answer(answer)) => (*answer, Some(handshake)),
                Err(refusal) => (Body::Refusal(refusal), Some(handshake)),
            };
            if let Body::Refusal(refusal) = &last {
                self.metrics.refusals.get_or_create(&[("reason", refusal.reason().name())]).inc();
            }
            let farewell = tokio::time::timeout(FAREWELL, async {
                let _ = sender.send(0, last).await;
                // Closing with bytes unread would reset the connection, and the refusal with it.
                while receiver.discard().await {}
            });
            match handshake {
                Some(handshake) => Box::pin(handshake.run(FAREWELL, farewell)).await?.ok(),
                None => Box::pin(farewell).await.ok(),
            }
        };
        tokio::select! {
            done = converse => done,
            _ = writer.run() => None,
        }
    }

    fn report_duplicate(&self, name: &str, refusal: &Refusal) {
        if self.members.duplicate_age(name).is_none_or(|age| age > self.recheck_interval) {
            self.reporter.duplicate(name, Some(&refusal.message));
        }
    }

    /// Takes the condition back once the other device has stopped trying.
    fn forget_duplicate(&self, name: &str) {
        if self.members.duplicate_age(name).is_some_and(|age| age > self.recheck_interval + LONGEST_RETRY) {
            self.reporter.duplicate(name, None);
        }
    }

    async fn admit(
        self: &Arc<Self>,
        receiver: &mut Receiver,
        key: String,
        sender: &connection::Sender,
    ) -> Result<Opening, Refusal> {
        let hello = match receiver.frame().await.map_err(Refusal::try_later)?.body {
            Some(Body::Hello(hello)) => hello,
            Some(Body::Preflight(preflight)) => {
                return Ok(Opening::Answer(Body::PreflightResult(self.answer(&preflight, &key).await?).into()));
            }
            Some(Body::RecoveryRequest(request)) => {
                return Ok(Opening::Answer(Body::Recovery(self.recover(&request, &key).await?).into()));
            }
            _ => return Err(Refusal::try_later("the first frame must be Hello")),
        };
        let protocol = hello.max_protocol.min(*PROTOCOLS.end());
        if protocol < hello.min_protocol.max(*PROTOCOLS.start()) {
            let (min, max) = (hello.min_protocol, hello.max_protocol);
            return Err(Refusal::try_later(format!(
                "the edge speaks protocols {min}..={max} and the cloud {PROTOCOLS:?}; upgrade the older"
            )));
        }
        let seat = self.members.admit(&hello, key, sender.clone()).await;
        let seat = seat.inspect_err(|refusal| match refusal.reason() {
            Reason::TryLater => {}
            Reason::Duplicate => self.report_duplicate(&hello.node_name, refusal),
            Reason::BadToken | Reason::Revoked => self.reporter.refused(&hello.node_name, refusal),
        })?;
        // Only now, so that no stranger can have an Event written about an edge.
        if !Capability::include_baseline(&hello.capabilities) {
            let refusal = Refusal::try_later("this holdfast-edge is too old for the hub: upgrade it to 0.2 or later");
            self.reporter.refused(&hello.node_name, &refusal);
            return Err(refusal);
        }
        if seat.occupant.key.kubelet {
            self.node_names.settle(&seat.name).await;
        }
        Ok(Opening::Session(Box::new(Session::new(self.clone(), seat, &hello, protocol))))
    }
}
