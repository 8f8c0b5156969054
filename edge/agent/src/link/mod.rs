//! The link: all networking to the cloud. [`Dialer`] keeps a connection up, and [`Link`] is how others use it.

mod dial;
mod dialer;
mod echoes;
mod exchange;
mod forward;
mod keepalive;
mod keys;
mod membership;
mod meter;
mod preflight;
pub mod recovery;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_common::connection::{Sender, Stream, Traffic};
use holdfast_common::mux::Numbers;
use holdfast_proto::wire::{Body, Capability, Failure, LinkBytes, Permits, Rollouts, Site, WantedVersion, Welcome};
use holdfast_replica::handle::unix_time;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::dial::Address;
pub use self::dialer::{Dialer, Tunnels, reconnect_pauses};
use self::echoes::Echoes;
pub use self::forward::Forwarded;
use self::keepalive::{Keepalive, PROBE_INTERVAL};
pub use self::membership::{Enrolment, Membership, TokenSource};
use self::meter::Meter;
pub use self::preflight::{AnotherCluster, PreflightClient, Refused};

/// How long a read waits with nothing received, before the link counts as down.
pub const SILENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
enum Phase {
    Down(Arc<str>),
    Up(Sender),
}

#[derive(Clone)]
struct State {
    phase: Phase,
    /// Unix time.
    since: u64,
}

/// What the hub has said in its Welcome.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Terms {
    /// Where its tunnel is, if it has one.
    pub tunnel: Option<SocketAddr>,
    /// How often what a caller was allowed is to be checked again.
    pub recheck_interval: Duration,
    /// Whether it does that for permits too. A hub of 0.2 leaves it to the edge.
    pub checks_permits: bool,
    /// Whether it tells updates from other deletions. A hub of 0.2 does not.
    pub has_rollouts: bool,
    /// Whether it carries images. A hub of 0.2 does not.
    pub has_images: bool,
    /// Whether it tells a node of its site. A hub of 0.2 does not.
    pub has_sites: bool,
    /// Whether it delivers messages. A hub of 0.2 does not.
    pub has_messages: bool,
    /// Its Unix time, and when it said so. A hub of 0.2 does not.
    clock: Option<(u64, Instant)>,
}

impl Terms {
    fn of(welcome: &Welcome) -> Self {
        let seconds = welcome.recheck_seconds.clamp(1, 600);
        Self {
            tunnel: welcome.tunnel_address.parse().ok(),
            recheck_interval: Duration::from_secs(seconds.into()),
            checks_permits: welcome.capabilities.contains(&Capability::Permits.into()),
            has_rollouts: welcome.capabilities.contains(&Capability::Rollouts.into()),
            has_images: welcome.capabilities.contains(&Capability::Images.into()),
            has_sites: welcome.capabilities.contains(&Capability::Sites.into()),
            has_messages: welcome.capabilities.contains(&Capability::Messages.into()),
            clock: (welcome.unix_time > 0).then(|| (welcome.unix_time, Instant::now())),
        }
    }

    /// Gives the hub's Unix time, which is right when the device's is not.
    pub fn unix_time(&self) -> u64 {
        self.clock.map_or_else(unix_time, |(time, at)| time.saturating_add(at.elapsed().as_secs()))
    }
}

struct Shared {
    /// `None` while there is no connection.
    terms: watch::Sender<Option<Terms>>,
    /// What the hub has said on this connection.
    rollouts: watch::Sender<Arc<Rollouts>>,
    site: watch::Sender<Option<Arc<Site>>>,
    wanted_version: watch::Sender<Option<WantedVersion>>,
    state: watch::Sender<State>,
    keepalive: Mutex<Keepalive>,
    echoes: Mutex<Echoes>,
    meter: Mutex<Meter>,
    numbers: Numbers,
    traffic: Traffic,
    connections: Counter,
}

/// A handle to the link, which outlasts each connection.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

impl Link {
    /// Makes a link that is down. `numbers` are shared with all else that opens streams on it.
    pub fn new(numbers: Numbers, traffic: Traffic, connections: Counter) -> Self {
        let state =
            watch::Sender::new(State { phase: Phase::Down("it is being connected".into()), since: unix_time() });
        let keepalive = Mutex::new(Keepalive::new(Instant::now()));
        Self(Arc::new(Shared {
            terms: watch::Sender::default(),
            rollouts: watch::Sender::default(),
            site: watch::Sender::default(),
            wanted_version: watch::Sender::default(),
            state,
            keepalive,
            echoes: Mutex::default(),
            meter: Mutex::default(),
            numbers,
            traffic,
            connections,
        }))
    }

    fn connection(&self) -> Result<Sender, String> {
        match &self.0.state.borrow().phase {
            Phase::Down(why) => Err(format!("the link to the cloud is down: {why}")),
            Phase::Up(connection) if self.0.keepalive.lock().is_silent => {
                self.probe(connection);
                Err("the link to the cloud has gone silent".into())
            }
            Phase::Up(connection) => Ok(connection.clone()),
        }
    }

    /// Sends a frame that needs no answer. False if the link is down.
    pub fn tell(&self, body: Body) -> bool {
        self.connection().map(|connection| connection.post(0, body)).is_ok()
    }

    /// Has the hub check a caller's permits, now and at each recheck. It resolves only when the hub ends the stream,
    /// which it does with a [`Failure::Answer`] once one of them is denied.
    pub async fn check_permits(&self, permits: Permits) -> Result<(), Failure> {
        Err(self.open(Body::Permits(permits)).await?.broken().await.into())
    }

    /// Opens a stream on the present connection, and sends its first frame.
    pub async fn open(&self, first: Body) -> Result<Stream, Failure> {
        let sender = self.connection().map_err(Failure::unavailable)?;
        let stream = Stream::open(&sender, &self.0.numbers, &first)?;
        stream.send(first).await?;
        Ok(stream)
    }

    /// Says why the link cannot be used, if it is down or silent.
    pub fn why_unusable(&self) -> Option<String> {
        self.connection().err()
    }

    /// Whether nothing has arrived since a request gave up waiting. Unlike [`Link::why_unusable`] it sends no ping.
    pub fn is_silent(&self) -> bool {
        self.0.keepalive.lock().is_silent
    }

    /// Whether there is a connection, and since which Unix time that has been so.
    pub fn state(&self) -> (bool, u64) {
        let state = self.0.state.borrow();
        (matches!(state.phase, Phase::Up(_)), state.since)
    }

    /// Gives a receiver of each connection's terms, with `None` in between.
    pub fn terms(&self) -> watch::Receiver<Option<Terms>> {
        self.0.terms.subscribe()
    }

    /// Gives a receiver of what the hub says of rollouts. That is empty at the start of each connection.
    pub fn rollouts(&self) -> watch::Receiver<Arc<Rollouts>> {
        self.0.rollouts.subscribe()
    }

    /// Gives a receiver of what the hub says of this node's site. That is `None` at the start of each connection.
    pub fn site(&self) -> watch::Receiver<Option<Arc<Site>>> {
        self.0.site.subscribe()
    }

    /// Gives a receiver of the version that the agent is to have. That is `None` at the start of each connection.
    pub fn wanted_version(&self) -> watch::Receiver<Option<WantedVersion>> {
        self.0.wanted_version.subscribe()
    }

    /// Gives the terms of the present connection. `None` while there is none.
    pub fn current_terms(&self) -> Option<Terms> {
        *self.0.terms.borrow()
    }

    /// Gives how many connections there have been. It tells one from the next.
    pub fn connection_count(&self) -> u64 {
        self.0.connections.get()
    }

    /// Gives the bytes that it has carried since the last call.
    pub fn take_bytes(&self) -> LinkBytes {
        self.0.meter.lock().take()
    }

    /// Gives the time since anything last arrived.
    pub fn silent_for(&self) -> Duration {
        self.0.keepalive.lock().heard.elapsed()
    }

    /// Waits until there is a connection.
    pub async fn established(&self) {
        let _ = self.0.state.subscribe().wait_for(|state| matches!(state.phase, Phase::Up(_))).await;
    }

    /// Resolves, with the reason, once nothing has been received for `limit`. Meanwhile it pings, to tell a silent
    /// link from a slow answer.
    pub async fn silence(&self, limit: Duration) -> String {
        let start = Instant::now();
        loop {
            let quiet = self.0.keepalive.lock().heard.max(start).elapsed();
            if quiet >= limit {
                if !std::mem::replace(&mut self.0.keepalive.lock().is_silent, true) {
                    tracing::warn!("the link has gone silent");
                }
                return "the link to the cloud has gone silent".into();
            }
            if quiet >= PROBE_INTERVAL / 2
                && let Ok(connection) = self.connection()
            {
                self.probe(&connection);
            }
            tokio::time::sleep((PROBE_INTERVAL / 2).min(limit - quiet)).await;
        }
    }

    fn probe(&self, connection: &Sender) {
        if self.0.keepalive.lock().probe(Instant::now()) {
            connection.ping();
        }
    }

    fn enter(&self, phase: Phase) {
        if matches!(phase, Phase::Down(_)) {
            self.0.terms.send_if_modified(|terms| terms.take().is_some());
            self.0.rollouts.send_if_modified(|said| *std::mem::take(said) != Rollouts::default());
            self.0.site.send_if_modified(|said| said.take().is_some());
            self.0.wanted_version.send_if_modified(|said| said.take().is_some());
        }
        self.0.state.send_modify(|state| {
            if matches!(phase, Phase::Up(_)) != matches!(state.phase, Phase::Up(_)) {
                state.since = unix_time();
            }
            state.phase = phase;
        });
    }
}
