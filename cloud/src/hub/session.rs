//! One admitted edge's connection, from Welcome to its end.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use holdfast_common::connection::{self, Event};
use holdfast_common::tls::CaId;
use holdfast_proto::wire::rollouts::MAX_REPORTED_PODS;
use holdfast_proto::wire::{
    Body, Capability, EdgeReport, Frame, Hello, Reason, Refusal, RolloutReport, UpgradeReport, Welcome,
};
use k8s_openapi::jiff::Timestamp;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Hub;
use super::router::Router;
use crate::apiserver::Identity;
use crate::authz::Recheck;
use crate::discovery::{Discovery, Documents};
use crate::feeds::applicant::Applicant;
use crate::feeds::feed::Recipient;
use crate::identity::edge_node::{Condition, Status};
use crate::identity::key_replacement;
use crate::identity::recovery::Recovery;
use crate::metrics::Counted;
use crate::presence::members::Seat;
use crate::presence::seats::News;
use crate::presence::{keep_shown, offline_readiness, rollouts};
use crate::sites::rules::Endpoints;
use crate::upgrades::{self, Agent};

/// The receiving half of an edge's connection.
pub type Receiver = connection::Receiver<Box<tokio_rustls::server::TlsStream<TcpStream>>>;

/// An edge sends something every 45 s at least.
const SILENCE: Duration = Duration::from_secs(75);
/// After a rotation, a replica has its edges connect again at this rate.
const EDGES_PER_SECOND: f64 = 20.0;

/// One admitted edge's connection. Dropping it reports that the edge has disconnected.
pub struct Session {
    hub: Arc<Hub>,
    seat: Seat,
    applicant: Arc<Applicant>,
    protocol: u32,
    discovery_digest: u64,
    agent_version: String,
    is_sealed: bool,
    /// The number of the CA on the edge's disk, unless its agent cannot follow a rotation.
    ca: Option<u32>,
    has_local_view: bool,
    agent: Agent,
    /// As it was reported, once it has been.
    status: OnceLock<Status>,
    /// What a node has last said of itself.
    readiness: watch::Sender<Vec<Condition>>,
    rollouts: watch::Sender<Option<RolloutReport>>,
    report: watch::Sender<Option<Box<EdgeReport>>>,
    next_key: watch::Sender<Option<String>>,
    recovery: watch::Sender<Option<Recovery>>,
    upgrade: watch::Sender<Option<UpgradeReport>>,
    _counted: Counted,
}

impl Session {
    /// Makes the span for all that is logged of it.
    pub fn span(&self) -> tracing::Span {
        tracing::info_span!("edge", name = self.seat.name)
    }

    /// Makes the session of an edge that has a seat, and counts it as a connection.
    pub fn new(hub: Arc<Hub>, seat: Seat, hello: &Hello, protocol: u32) -> Self {
        let identity = Identity::new(&hub.edges_namespace, &seat.name, seat.occupant.key.kubelet);
        seat.occupant.sender.expect_remnants(&hello.remnants);
        let has_local_view = hello.has_local_view && identity.may_be_kubelet;
        let is_filtered = has_local_view && hub.sites.endpoints == Endpoints::Site;
        let recipient = if is_filtered { Recipient::in_site(&seat.name) } else { Recipient::default() };
        let applicant = Applicant::new(hub.backend.clone(), identity, recipient, !hello.remnants.is_empty());
        let _counted = Counted::new(hub.metrics.connections.clone());
        let ca = hub.trust.borrow().cas.number_of(CaId(hello.ca_id));
        Self {
            ca,
            hub,
            seat,
            applicant: Arc::new(applicant),
            protocol,
            discovery_digest: hello.discovery_digest,
            agent_version: hello.agent_version.clone(),
            is_sealed: hello.is_sealed,
            has_local_view,
            agent: if hello.capabilities.contains(&Capability::Upgrades.into()) {
                Agent::Upgradable
            } else {
                Agent::TooOld
            },
            status: OnceLock::new(),
            readiness: watch::Sender::default(),
            rollouts: watch::Sender::default(),
            report: watch::Sender::default(),
            next_key: watch::Sender::default(),
            recovery: watch::Sender::default(),
            upgrade: watch::Sender::default(),
            _counted,
        }
    }

    /// Welcomes the edge, and serves it until the connection must end. It gives what the edge is to be told, if it can
    /// still be told anything. `shown_ca` is the number of the CA that was current at its handshake.
    pub async fn run(self: Box<Self>, receiver: &mut Receiver, shown_ca: u32) -> Option<Refusal> {
        let welcome = Welcome {
            protocol: self.protocol,
            capabilities: Capability::ours(),
            tunnel_address: self.hub.tunnel_address.map(|it| it.to_string()).unwrap_or_default(),
            recheck_seconds: self.hub.recheck_interval.as_secs() as u32,
            unix_time: Timestamp::now().as_second().unsigned_abs(),
            wants_next_key: self.seat.occupant.key.is_to_be_replaced(),
        };
        self.seat.occupant.sender.post(0, Body::Welcome(welcome));
        self.seat.occupant.note_welcome();
        let (fresh, is_fresh) = watch::channel(false);
        let mut router = Router::new(self.hub.clone(), self.applicant.clone(), is_fresh);
        let end = tokio::select! {
            end = self.converse(receiver, &mut router) => end,
            refusal = self.seat.lost() => Ok(refusal),
            refusal = self.keep_link() => Ok(refusal),
            refusal = Box::pin(self.await_rotation(shown_ca)), if self.ca.is_some() => Ok(refusal),
            never = self.replace_key() => match never {},
            never = self.keep_recovery() => match never {},
            never = self.keep_readiness_shown() => match never {},
            never = self.keep_report_shown() => match never {},
            never = self.serve_rollouts() => match never {},
            never = self.serve_upgrade() => match never {},
            error = self.send_site(), if self.has_local_view => Err(error),
            error = self.send_discovery(self.hub.discovery.clone(), fresh) => Err(error),
        };
        self.seat.occupant.sender.abandon_streams();
        if let Some(refusal) = end.as_ref().ok().filter(|refusal| refusal.reason() == Reason::Duplicate) {
            self.hub.report_duplicate(&self.seat.name, refusal);
        }
        end.or_else(|error| match error {
            connection::Error::Malformed(why) => Ok(Refusal::try_later(why)),
            other => Err(other),
        })
        .ok()
    }

    /// Reports the connection, and stands up for it against later ones at other replicas.
    async fn keep_link(&self) -> Refusal {
        let mut rivals = self.seat.occupant.rival.subscribe();
        if let Err(refusal) = self.seat.settle().await {
            return refusal;
        }
        let (Seat { name, occupant, .. }, reporter) = (&self.seat, &self.hub.reporter);
        let status = self.status.get_or_init(|| Status {
            ca: self.ca,
            sealed: self.is_sealed,
            ..reporter.connected(name, &self.agent_version, &occupant.connection)
        });
        self.hub.arrivals.add(name, status.clone());
        self.hub.forget_recovery_request(name);
        self.readiness.send_modify(|_| {});
        self.rollouts.send_modify(|_| {});
        self.report.send_modify(|_| {});
        self.next_key.send_modify(|_| {});
        self.recovery.send_modify(|_| {});
        self.upgrade.send_modify(|_| {});
        loop {
            let _ = rivals.changed().await;
            // An earlier one is this device's own, written late.
            let rival = rivals.borrow_and_update().clone().filter(|rival| rival.connected_at >= status.connected_at);
            let Some(rival) = rival else { continue };
            if Box::pin(occupant.answers()).await {
                reporter.claim(name, status.clone(), rival.connection);
            } else {
                occupant.tell(News::Replaced);
            }
        }
    }

    /// An edge learns of a new CA in a handshake.
    async fn await_rotation(&self, shown_ca: u32) -> Refusal {
        let _ = self.hub.trust.clone().wait_for(|trust| trust.cas.number() != shown_ca).await;
        let all_take = self.hub.metrics.connections.get() as f64 / EDGES_PER_SECOND;
        tokio::time::sleep(Duration::from_secs_f64(all_take * fastrand::f64())).await;
        Refusal::try_later("it has a new CA")
    }

    /// The seat is lost once that is done, and the edge connects with its next key.
    async fn replace_key(&self) -> Infallible {
        let mut told = self.next_key.subscribe();
        let _ = told.wait_for(|told| told.is_some() && self.status.get().is_some()).await;
        let (Seat { name, occupant, .. }, next) = (&self.seat, told.borrow().clone().unwrap_or_default());
        Box::pin(async { key_replacement::replace(&self.hub.api.client(), name, &occupant.key, &next).await }).await;
        std::future::pending().await
    }

    async fn keep_recovery(&self) -> Infallible {
        let mut told = self.recovery.subscribe();
        let _ = told.wait_for(|told| told.is_some() && self.status.get().is_some()).await;
        let told = told.borrow().clone().unwrap_or_default();
        Box::pin(self.hub.keep_recovery(&self.seat, told)).await
    }

    async fn keep_readiness_shown(&self) -> Infallible {
        let mut told = self.readiness.subscribe();
        // Most edges never say, and then hold none of this. A copy of a device must not speak for it.
        let _ = told.wait_for(|told| !told.is_empty() && self.status.get().is_some()).await;
        let show = |told: &Vec<_>| {
            self.hub.reporter.readiness(&self.seat.name, offline_readiness::not_shown(told, &self.stored_status()));
        };
        Box::pin(keep_shown(told, show)).await
    }

    async fn keep_report_shown(&self) -> Infallible {
        let mut told = self.report.subscribe();
        let _ = told.wait_for(|told| told.is_some() && self.status.get().is_some()).await;
        let show = |told: &Option<Box<EdgeReport>>| {
            told.iter()
                .for_each(|report| self.hub.reporter.edge_report(&self.seat.name, report, &self.stored_status()));
        };
        Box::pin(keep_shown(told, show)).await
    }

    async fn serve_rollouts(&self) -> Infallible {
        let mut reports = self.rollouts.subscribe();
        let _ = reports.wait_for(|report| report.is_some() && self.status.get().is_some()).await;
        let Seat { name, occupant, .. } = &self.seat;
        let show = |report: &Option<RolloutReport>| {
            self.hub.reporter.rollouts(
                name,
                report.as_ref().map(rollouts::shown).unwrap_or_default(),
                &self.stored_status(),
            );
        };
        let serve = Box::pin(self.hub.rollouts.sessions.serve(name, reports.clone(), &occupant.sender));
        futures::future::select(serve, Box::pin(keep_shown(reports, show))).await.factor_first().0
    }

    async fn serve_upgrade(&self) -> Infallible {
        let (Hub { upgrades, members, reporter, .. }, Seat { name: edge, occupant, .. }) = (&*self.hub, &self.seat);
        let mut reports = self.upgrade.subscribe();
        let _ = reports.wait_for(|_| self.status.get().is_some()).await;
        if self.stored_status().upgrade.is_none() {
            upgrades.until_wanted(edge).await;
        }
        let (agent, sender) = (self.agent, &occupant.sender);
        Box::pin(upgrades::Session { upgrades, members, reporter, edge, agent, sender, reports }.run()).await
    }

    fn stored_status(&self) -> Status {
        self.hub.members.stored(&self.seat.name).map(|stored| stored.status).unwrap_or_default()
    }

    /// Takes back what the `EdgeNode` shows of an edge that no longer says it.
    fn doubt_status(&self) {
        let stored = self.stored_status();
        if self.readiness.borrow().is_empty() {
            self.readiness.send_replace(offline_readiness::unknown(&stored));
        }
        if self.rollouts.borrow().is_none() {
            self.hub.reporter.rollouts(&self.seat.name, Vec::new(), &stored);
        }
        if self.report.borrow().is_none() {
            self.hub.reporter.edge_report(&self.seat.name, &EdgeReport::default(), &stored);
        }
    }

    /// Takes in what an edge says of itself.
    fn hear(&self, body: Body) {
        match body {
            Body::RefusedStatus(why) => self.hub.reporter.refused_status(&self.seat.name, &why),
            Body::NextKey(hash) => _ = self.next_key.send_replace(Some(format!("{hash:.100}"))),
            Body::Recovery(told) => _ = self.recovery.send_replace(Recovery::of(&told)),
            Body::UpgradeReport(report) => {
                let (version, message) = (format!("{:.64}", report.version), format!("{:.1000}", report.message));
                self.upgrade.send_replace(Some(UpgradeReport { version, message, ..report }));
            }
            Body::EdgeReport(mut report) => {
                report.pods.take_if(|_| !self.seat.occupant.key.kubelet);
                report.pods.iter_mut().for_each(|pods| pods.message = format!("{:.1000}", pods.message));
                self.report.send_replace(Some(report.into()));
            }
            _ if !self.seat.occupant.key.kubelet => {}
            Body::OfflineReadiness(told) => _ = self.readiness.send_replace(offline_readiness::conditions(&told)),
            Body::RolloutReport(mut report) => {
                report.pods.truncate(MAX_REPORTED_PODS);
                report.pods.shrink_to_fit();
                self.rollouts.send_replace(Some(report));
            }
            _ => {}
        }
    }

    async fn converse(&self, receiver: &mut Receiver, router: &mut Router) -> Result<Refusal, connection::Error> {
        // The first comes early by a random part, so that a fleet that connects together does not recheck together.
        let interval = Recheck(self.hub.recheck_interval).period();
        let mut recheck =
            tokio::time::interval_at(Instant::now() + interval.mul_f32(0.5 + fastrand::f32() / 2.0), interval);
        recheck.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let readiness_due = Instant::now() + offline_readiness::PATIENCE;
        let mut silence = pin!(tokio::time::sleep(SILENCE));
        let mut draining = pin!(self.hub.draining.cancelled());
        loop {
            // A write that is under way gets its reply before the edge is sent to another replica.
            if self.hub.draining.is_cancelled() && !router.has_writes() {
                return Ok(Refusal::try_later("this cloud replica is shutting down"));
            }
            tokio::select! {
                event = receiver.next() => {
                    silence.as_mut().reset(Instant::now() + SILENCE);
                    self.seat.occupant.hear();
                    match event? {
                        Event::Opened(stream, first) => router.route(stream, first),
                        Event::Pong => self.seat.occupant.hear_pong(),
                        Event::Frame(Frame { body: Some(body), .. }) => self.hear(body),
                        Event::Frame(_) | Event::Other => {}
                    }
                }
                () = router.reap() => {}
                _ = recheck.tick() => {
                    self.seat.occupant.sender.gather();
                    self.applicant.recheck.send_replace(());
                    self.hub.forget_duplicate(&self.seat.name);
                    self.hub.forget_recovery_request(&self.seat.name);
                    if Instant::now() > readiness_due {
                        self.doubt_status();
                    }
                }
                () = &mut silence => return Err(connection::Error::Closed),
                () = &mut draining, if !self.hub.draining.is_cancelled() => {}
            }
        }
    }

    async fn send_site(&self) -> connection::Error {
        let (mut changes, mut sent) = (self.hub.sites.changes(), None);
        loop {
            let site = changes.borrow_and_update().as_ref().map(|known| known.told_to(&self.seat.name));
            if let Some(site) = site.filter(|site| sent.as_deref() != Some(site)) {
                sent = Some(Box::new(site.clone()));
                if let Err(error) = Box::pin(self.seat.occupant.sender.send(0, Body::Site(site))).await {
                    return error;
                }
            }
            if changes.changed().await.is_err() {
                return connection::Error::Closed;
            }
        }
    }

    async fn send_discovery(&self, mut discovery: Discovery, fresh: watch::Sender<bool>) -> connection::Error {
        let mut sent: Option<Arc<Documents>> = None;
        loop {
            let current = discovery.borrow_and_update().clone();
            if let Some(current) = current {
                let held = sent.as_ref().map_or(self.discovery_digest, |sent| sent.digest);
                let update = Body::Discovery(current.update(held, sent.as_deref()));
                if let Err(error) = Box::pin(self.seat.occupant.sender.send(0, update)).await {
                    return error;
                }
                sent = Some(current);
                fresh.send_replace(true);
            }
            if discovery.changed().await.is_err() {
                return connection::Error::Closed;
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some(status) = self.status.take() else { return };
        self.hub.arrivals.remove(&self.seat.name, &status);
        if !self.seat.is_replaced() && (!self.hub.draining.is_cancelled() || self.hub.reporter.has_room_for_farewell())
        {
            self.hub.reporter.disconnected(&self.seat.name, status, self.seat.occupant.silent_since());
        }
    }
}
