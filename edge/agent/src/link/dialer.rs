//! Keeps a connection to the hub up: joins, reconnects, and carries frames to the replica.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, anyhow};
use backon::{BackoffBuilder, ExponentialBuilder};
use futures::future::BoxFuture;
use holdfast_common::connection::{self, Event, Receiver, Sender};
use holdfast_common::process::{BadSettings, one_line};
use holdfast_common::tasks::blocking;
use holdfast_common::tls;
use holdfast_proto::PROTOCOLS;
use holdfast_proto::sync::transfer::{Peer, Remnants};
use holdfast_proto::wire::{Body, Capability, Failure, Frame, Hello, PodPort, Reason, Refusal};
use holdfast_replica::Replica;
use tokio::time::{Instant, timeout};

use super::dial::{Address, Stream, WrongCa, dial};
use super::keepalive::{Due, Keepalive};
use super::membership::{Membership, Standing};
use super::{Link, Phase, Terms, recovery};
use crate::slots::running_version;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const KEEPALIVE_CHECK: Duration = Duration::from_secs(1);
/// A connection that lasts this long resets the backoff.
const STABLE: Duration = Duration::from_secs(2);
/// A connection that lasts this long has no use for the remnants that it has not resumed.
const REMNANTS_LAST: Duration = Duration::from_secs(120);
/// While the link is down, each reason is logged once, up to this many.
const LOGGED_REASONS: usize = 8;

/// Why a connection has ended, or never begun.
enum End {
    /// It is tried again after a pause.
    Lost(anyhow::Error),
    /// Another device with this one's key has the link.
    Duplicate(String),
    /// The edge erases its replica, and waits for a new token.
    Revoked(String),
    /// A join was refused. Trying again cannot help.
    Fatal(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for End {
    fn from(error: E) -> Self {
        Self::Lost(error.into())
    }
}

fn refused(refusal: Refusal) -> End {
    match refusal.reason() {
        Reason::TryLater => End::Lost(anyhow!("the cloud says: {}", refusal.message)),
        Reason::BadToken => End::Fatal(BadSettings(format!("the cloud refused the join: {}", refusal.message)).into()),
        Reason::Revoked => End::Revoked(refusal.message),
        Reason::Duplicate => End::Duplicate(refusal.message),
    }
}

/// Gives the pauses between tries to connect, without end. The first pause is under 1 s. For the two minutes in which a
/// hub restarts none is over 10 s, and later none over 20 s.
pub fn reconnect_pauses() -> impl Iterator<Item = Duration> {
    // The jitter adds up to as much again.
    let up_to = |longest| ExponentialBuilder::new().with_max_delay(Duration::from_secs(longest)).with_jitter();
    let early = up_to(5).with_min_delay(Duration::from_millis(200)).with_factor(1.5).with_max_times(22);
    early.build().chain(up_to(10).with_min_delay(Duration::from_secs(10)).without_max_times().build())
}

/// Takes each tunnel that the cloud opens, to a pod's port or else to the kubelet. It must not wait.
pub type Tunnels = Box<dyn Fn(connection::Stream, Option<PodPort>) + Send + Sync>;

/// Erases all that the edge has from the cluster.
pub type Eraser = Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

/// The task that keeps the link connected.
pub struct Dialer {
    pub tunnels: Option<Tunnels>,
    pub has_local_view: bool,
    pub is_sealed: bool,
    cloud: Address,
    membership: Membership,
    link: Link,
    replica: Replica,
    eraser: Eraser,
    remnants: Remnants,
    /// Since the last Welcome.
    was_duplicate: bool,
}

impl Dialer {
    /// Makes a dialer for an edge that is no node.
    pub fn new(cloud: Address, membership: Membership, link: Link, replica: Replica, eraser: Eraser) -> Self {
        let remnants = Remnants::default();
        Self {
            tunnels: None,
            has_local_view: false,
            is_sealed: false,
            cloud,
            membership,
            link,
            replica,
            eraser,
            remnants,
            was_duplicate: false,
        }
    }

    /// Connects, and connects again whenever the link is lost. It ends only if a join is refused.
    pub async fn run(mut self) -> anyhow::Error {
        let (mut backoff, mut logged) = (reconnect_pauses(), VecDeque::new());
        loop {
            let mut connected_at = None;
            let Err(end) = self.attempt(&mut connected_at).await;
            let end = self.choose_key_after(end);
            self.link.0.meter.lock().disconnect();
            let why = match &end {
                End::Lost(error) | End::Fatal(error) => one_line(&error.to_string()),
                End::Duplicate(why) => one_line(why),
                End::Revoked(why) => format!("this edge was revoked ({}); give it a new token", one_line(why)),
            };
            self.link.enter(Phase::Down(why.as_str().into()));
            if let Some(connected_at) = connected_at {
                self.replica.disconnected(self.link.silent_for()).await;
                logged.clear();
                if Instant::now() > connected_at + STABLE {
                    backoff = reconnect_pauses();
                }
            }
            match end {
                End::Fatal(error) => return error,
                End::Duplicate(_) => self.was_duplicate = true,
                End::Revoked(_) if self.membership.has_joined() => {
                    if let Err(error) = self.membership.revoke().await {
                        tracing::error!(error = format!("{error:#}"), "cannot record the revocation");
                    }
                    self.remnants = Remnants::default();
                    (self.eraser)().await;
                }
                _ => {}
            }
            if logged.len() < LOGGED_REASONS && !logged.contains(&why) {
                tracing::warn!(reason = why, "the link is down");
                logged.push_back(why.clone());
            }
            while matches!(self.membership.standing(), Standing::Revoked) {
                tokio::time::sleep(Duration::from_secs(1)).await;
                backoff = reconnect_pauses();
            }
            tokio::time::sleep(backoff.next().unwrap_or_default()).await;
        }
    }

    /// An edge is revoked only if the hub refuses each of its keys in a row.
    fn choose_key_after(&mut self, end: End) -> End {
        match end {
            End::Revoked(why) if self.membership.try_another_key() => End::Lost(anyhow!("{why}; trying another key")),
            end => {
                self.membership.try_current_key();
                end
            }
        }
    }

    async fn attempt(&mut self, connected_at: &mut Option<Instant>) -> Result<std::convert::Infallible, End> {
        let (ca_hash, token) = match self.membership.standing() {
            Standing::Member { ca_hash } => (ca_hash, None),
            Standing::Joining(token) => match self.membership.prepare_to_join(&token).await {
                Ok(()) => (token.ca_hash, Some(token)),
                Err(error) if error.is::<BadSettings>() => return Err(End::Fatal(error)),
                Err(error) => return Err(End::Lost(error)),
            },
            Standing::Revoked => return Err(End::Revoked("it has no new token".into())),
        };
        let (tls, meter) = (tls::edge_config(self.membership.key(), ca_hash)?, &self.link.0.meter);
        let dialing = timeout(HANDSHAKE_TIMEOUT, dial(&self.cloud, tls, |socket| meter.lock().connect(socket)));
        let late = |_| Err(anyhow!("{} does not answer; check the network and --cloud", self.cloud));
        let (socket, ca) = dialing.await.unwrap_or_else(late).map_err(|error| {
            let explained = anyhow!("{error}{}", self.cloud.port_advice());
            match token.is_some() && error.is::<WrongCa>() {
                true => End::Fatal(explained.context("the token was not shown")),
                false => End::Lost(explained),
            }
        })?;
        let ca_id = self.membership.follow(&ca).await.0;
        let (sender, mut receiver, writer) = connection::split(socket, Peer::Cloud, self.link.0.traffic.clone());
        meter.lock().count_frames_of(sender.clone());
        let remnants = self.remnants.describe();
        receiver.set_remnants(std::mem::take(&mut self.remnants));
        let converse = async {
            sender.post(
                0,
                Body::Hello(Hello {
                    min_protocol: *PROTOCOLS.start(),
                    max_protocol: *PROTOCOLS.end(),
                    node_name: self.membership.node_name.clone(),
                    agent_version: running_version().to_string(),
                    join_secret: token.iter().flat_map(|token| token.secret).collect(),
                    discovery_digest: self.replica.catalog().discovery.digest,
                    capabilities: Capability::ours(),
                    remnants,
                    was_duplicate: self.was_duplicate,
                    has_local_view: self.has_local_view,
                    ca_id,
                    is_sealed: self.is_sealed,
                }),
            );
            let welcome =
                match timeout(HANDSHAKE_TIMEOUT, receiver.frame()).await.context("the hub does not answer")??.body {
                    Some(Body::Welcome(welcome)) if PROTOCOLS.contains(&welcome.protocol) => welcome,
                    Some(Body::Refusal(refusal)) => return Err(refused(refusal)),
                    _ => return Err(anyhow!("the hub speaks a protocol that this edge does not").into()),
                };
            if !Capability::include_baseline(&welcome.capabilities) {
                return Err(anyhow!("the hub is too old for this edge: upgrade the chart to 0.2 or later").into());
            }
            if let Some(token) = &token {
                self.membership.join(token, &ca).await?;
                tracing::info!(name = self.membership.node_name, "joined");
            }
            self.tell_of_keys(&sender, welcome.wants_next_key).await;
            (*connected_at, self.was_duplicate) = (Some(Instant::now()), false);
            self.replica.connected(sender.clone()).await;
            self.converse(sender, &mut receiver, Terms::of(&welcome)).await
        };
        let end = tokio::select! {
            biased;
            end = converse => end,
            error = writer.run() => Err(error.into()),
        };
        if connected_at.is_some_and(|at| at.elapsed() > REMNANTS_LAST) {
            receiver.set_remnants(Remnants::default());
        }
        self.remnants = receiver.into_remnants();
        end
    }

    async fn tell_of_keys(&mut self, sender: &Sender, wants_next_key: bool) {
        let (data, accepted) = (self.membership.data.clone(), self.membership.in_use);
        if data.cipher().has_key() {
            match blocking(move || recovery::for_cluster(&data, accepted)).await {
                Ok(recovery) => sender.post(0, Body::Recovery(recovery)),
                Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot prepare the data key's recovery"),
            }
        }
        match self.membership.settle_keys(wants_next_key).await {
            Ok(next) => next.into_iter().for_each(|hash| sender.post(0, Body::NextKey(hash))),
            Err(error) => tracing::warn!(error = format!("{error:#}"), "the key is replaced at a later connection"),
        }
    }

    fn take_tunnel(&self, stream: connection::Stream, pod_port: Option<PodPort>) {
        match &self.tunnels {
            Some(take) => take(stream, pod_port),
            None => stream.reject(Failure::unavailable("its edge runs without --tls-listen")),
        }
    }

    async fn converse(
        &self,
        sender: Sender,
        receiver: &mut Receiver<Stream>,
        terms: Terms,
    ) -> Result<std::convert::Infallible, End> {
        let keepalive = &self.link.0.keepalive;
        *keepalive.lock() = Keepalive::new(Instant::now());
        self.link.0.connections.inc();
        self.link.enter(Phase::Up(sender.clone()));
        self.link.0.terms.send_replace(Some(terms));
        tracing::info!(cloud = %self.cloud, "the link is up");
        let mut checks = tokio::time::interval(KEEPALIVE_CHECK);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let heard = tokio::select! {
                biased;
                heard = receiver.next() => Some(heard.map_err(|error| anyhow!("the connection was lost ({error})"))?),
                _ = checks.tick() => None,
            };
            match heard {
                Some(_) => keepalive.lock().hear(Instant::now()),
                None => self.link.0.echoes.lock().forget_old(Instant::now()),
            }
            match heard {
                Some(Event::Frame(Frame { body: Some(Body::Refusal(refusal)), .. })) => return Err(refused(refusal)),
                Some(Event::Frame(Frame { body: Some(Body::Rollouts(said)), .. })) => {
                    self.link.0.rollouts.send_replace(said.into());
                }
                Some(Event::Frame(Frame { body: Some(Body::Site(said)), .. })) => {
                    self.link.0.site.send_replace(Some(said.into()));
                }
                Some(Event::Frame(Frame { body: Some(Body::WantedVersion(said)), .. })) => {
                    self.link.0.wanted_version.send_replace(Some(said));
                }
                Some(Event::Frame(mut frame)) => {
                    self.link.0.echoes.lock().complete(&mut frame);
                    self.replica.receive(frame).await;
                }
                Some(Event::Opened(stream, Body::Tunnel(_))) => self.take_tunnel(stream, None),
                Some(Event::Opened(stream, Body::PodPort(port))) => self.take_tunnel(stream, Some(port)),
                Some(Event::Opened(stream, _)) => {
                    stream.reject(Failure::unavailable("this holdfast-edge serves no such stream: upgrade it"));
                }
                Some(Event::Pong) => keepalive.lock().note_pong(Instant::now()),
                Some(Event::Other) => {}
                None => match keepalive.lock().due(Instant::now()) {
                    Due::Nothing => {}
                    Due::Ping => sender.ping(),
                    Due::GiveUp => return Err(anyhow!("the hub stopped answering; check the network").into()),
                },
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_retry_is_within_a_second_and_none_is_after_twenty() {
        for _ in 0..100 {
            let pauses: Vec<_> = super::reconnect_pauses().take(40).map(|pause| pause.as_secs_f32()).collect();
            assert!(pauses[0] < 1.0 && pauses.iter().all(|&pause| pause <= 20.0) && pauses[39] >= 10.0, "{pauses:?}");
            assert_ne!(pauses[38], pauses[39]);
            let early = pauses.iter().take_while(|&&pause| pause <= 10.0);
            assert!(early.sum::<f32>() > 90.0, "{pauses:?}");
        }
    }
}
