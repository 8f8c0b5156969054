//! Tells the admin what edges do: in the log, in an `EdgeNode`'s status and in its Events. Each at a bounded rate.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_common::process::one_line;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{EdgeReport, Failure, Refusal};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use super::edge_reports;
use super::members::{Members, Stored};
use crate::apiserver::TIMEOUT;
use crate::identity::edge_node::{Condition, DUPLICATE, EdgeNode, Link, PodRollout, SEEN_NOW, Status, time_ago};
use crate::identity::recovery::RECOVERY_REQUESTED;
use crate::identity::upgrade::UpgradeStatus;

/// The pause after each write, which allows at most 40 a second.
pub const WRITE_PAUSE: Duration = Duration::from_millis(25);
/// A replica that shuts down reports so many disconnections. The rest of its edges will be back before their turn.
const FAREWELLS: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const MAX_QUEUED_EVENTS: usize = 64;
/// In each period, an edge gets this many different Events, and no repeats.
const EVENTS_PER_EDGE: usize = 5;
const EVENT_PERIOD: Duration = Duration::from_secs(600);
const MAX_EDGES_PER_PERIOD: usize = 1024;
/// However often an edge changes its mind.
const SHOW_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_CHECK: Duration = Duration::from_secs(600);

/// Keeps what one connection has `told` in its `EdgeNode`. `show` reports only what that lacks, so a reconnect costs the
/// apiserver nothing.
pub async fn keep_shown<T>(mut told: watch::Receiver<T>, show: impl Fn(&T)) -> Infallible {
    let mut check = SHOW_PAUSE;
    loop {
        show(&told.borrow_and_update());
        tokio::time::sleep(SHOW_PAUSE).await;
        // The write may fail, or be undone by an older replica.
        check = if timeout(check, told.changed()).await.is_ok() { SHOW_PAUSE } else { (2 * check).min(LONGEST_CHECK) };
    }
}

struct Note {
    edge: String,
    reason: &'static str,
    text: String,
}

#[derive(Default)]
struct Pending {
    /// A newer status takes the place of one that still waits.
    statuses: HashMap<String, Status>,
    order: VecDeque<String>,
    /// By edge and type. They come before the statuses.
    urgent: BTreeMap<(String, String), Condition>,
    /// They wait for all else.
    readiness: BTreeMap<String, Vec<Condition>>,
    /// What edges have told, as members of their statuses. They come last. An edge keeps its place while they change, so
    /// that none is passed over.
    told: HashMap<String, Map<String, Value>>,
    told_order: VecDeque<String>,
    notes: VecDeque<Note>,
    noted: HashMap<String, Vec<String>>,
    period_start: Option<Instant>,
}

impl Pending {
    fn next_condition(&mut self) -> Option<(String, Condition)> {
        let urgent = self.urgent.pop_first().map(|((edge, _), condition)| (edge, condition));
        urgent.or_else(|| self.order.is_empty().then(|| self.next_of_readiness())?)
    }

    fn next_told(&mut self) -> Option<(String, Map<String, Value>)> {
        let edge = self.told_order.pop_front_if(|_| self.order.is_empty())?;
        self.told.remove_entry(&edge)
    }

    fn next_of_readiness(&mut self) -> Option<(String, Condition)> {
        let (edge, mut conditions) = self.readiness.pop_first()?;
        let next = conditions.pop()?;
        if !conditions.is_empty() {
            self.readiness.insert(edge.clone(), conditions);
        }
        Some((edge, next))
    }
}

/// A queue of statuses, conditions and Events for `EdgeNode`s, and their writer.
pub struct Reporter {
    nodes: Api<EdgeNode>,
    members: Arc<Members>,
    recorder: Recorder,
    replica: String,
    pending: Mutex<Pending>,
    work: Notify,
}

impl Reporter {
    /// Makes a reporter whose statuses name `replica`.
    pub fn new(client: Client, members: Arc<Members>, replica: String) -> Self {
        let recorder = Recorder::new(client.clone(), "holdfast-cloud".into());
        Self { nodes: Api::all(client), members, recorder, replica, pending: Mutex::default(), work: Notify::new() }
    }

    /// Writes what has been reported, for ever.
    pub async fn run(&self) {
        loop {
            self.write_all().await;
            self.work.notified().await;
        }
    }

    /// Logs a new connection and gives its status, which is still to be written.
    pub fn connected(&self, edge: &str, agent_version: &str, connection: &str) -> Status {
        let agent_version: String = one_line(agent_version).chars().take(64).collect();
        tracing::info!(edge, version = agent_version, "an edge has connected");
        let up = Status { connected_at: now(), link: Some(Link::Up), last_seen: SEEN_NOW.into(), ..Status::default() };
        Status { replica: self.replica.clone(), agent_version, connection: connection.into(), ..up }
    }

    /// Reports the end of a `connection` that [`Reporter::connected`] gave, on which the edge was `last_heard` then.
    pub fn disconnected(&self, edge: &str, connection: Status, last_heard: Time) {
        tracing::info!(edge, "an edge has disconnected");
        let last_seen = last_heard.0.to_string();
        self.set(edge, Status { disconnected_at: now(), link: Some(Link::Down), last_seen, ..connection });
    }

    /// Whether so few statuses wait that a replica which shuts down may report another disconnection.
    pub fn has_room_for_farewell(&self) -> bool {
        self.pending.lock().order.len() < FAREWELLS
    }

    /// Reports that the connection is alive although the status shows a later one, `rival`.
    pub fn claim(&self, edge: &str, connection: Status, rival: String) {
        self.set(edge, Status { claimed_at: now(), rival, ..connection });
    }

    /// Reports the condition `Duplicate`. `message` is what the second device is told, or `None` once there is none any
    /// more.
    pub fn duplicate(&self, edge: &str, message: Option<&str>) {
        let state = if message.is_some() { ("True", "SameKeyOnTwoDevices") } else { ("False", "OneDevice") };
        self.set_urgent(edge, DUPLICATE, state, message, time_ago(Duration::ZERO));
    }

    /// Reports the condition `RecoveryRequested`. `cause` is what the device says of its TPM.
    pub fn recovery_requested(&self, edge: &str, cause: &str) {
        let time = time_ago(Duration::ZERO);
        let message = format!(
            "a device with this edge's disk asks for its data key ({cause:.200}); \
             to approve that, set spec.recovery.approvedRequest to {}",
            time.0
        );
        self.set_urgent(edge, RECOVERY_REQUESTED, ("True", "CannotUnseal"), Some(&message), time);
    }

    /// Takes that condition back.
    pub fn no_recovery_requested(&self, edge: &str) {
        self.set_urgent(edge, RECOVERY_REQUESTED, ("False", "Connected"), None, time_ago(Duration::ZERO));
    }

    /// A condition with a message gets an Event too.
    fn set_urgent(&self, edge: &str, kind: &'static str, state: (&str, &str), message: Option<&str>, time: Time) {
        let mut condition = Condition::new(kind, state, message.unwrap_or_default());
        condition.last_update_time = Some(time);
        self.pending.lock().urgent.insert((edge.into(), kind.into()), condition);
        self.work.notify_one();
        if let Some(message) = message {
            self.note(edge, kind, message);
        }
    }

    /// Reports a node's offline readiness. `conditions` are all that the `EdgeNode` does not show yet, and take the
    /// place of those that still wait.
    pub fn readiness(&self, edge: &str, mut conditions: Vec<Condition>) {
        conditions.iter_mut().for_each(|condition| condition.last_update_time = now());
        let readiness = &mut self.pending.lock().readiness;
        if conditions.is_empty() {
            readiness.remove(edge);
        } else {
            readiness.insert(edge.into(), conditions);
        }
        self.work.notify_one();
    }

    /// Reports the updates of a node's pods, unless `stored` shows them and no others wait.
    pub fn rollouts(&self, edge: &str, pods: Vec<PodRollout>, stored: &Status) {
        if pods != stored.rollouts || self.is_waiting(edge, "rollouts") {
            self.set_members(edge, json!({ "rollouts": Some(pods).filter(|pods| !pods.is_empty()) }));
        }
    }

    /// Reports what an edge says of its pods, its outbox and its bytes, unless `stored` shows it and nothing else waits.
    pub fn edge_report(&self, edge: &str, report: &EdgeReport, stored: &Status) {
        let now = time_ago(Duration::ZERO);
        let stored = if self.is_waiting(edge, "traffic") { &Status::default() } else { stored };
        if let Some(members) = edge_reports::patch(report, stored, &now) {
            self.set_members(edge, members);
        }
    }

    /// Reports how far an upgrade is, unless `stored` shows that and no other state waits. True if it is shown.
    pub fn upgrade(&self, edge: &str, new: Option<UpgradeStatus>, stored: Option<UpgradeStatus>) -> bool {
        let is_shown = new == stored && !self.is_waiting(edge, "upgrade");
        if !is_shown {
            self.set_members(edge, json!({ "upgrade": new }));
        }
        is_shown
    }

    fn is_waiting(&self, edge: &str, member: &str) -> bool {
        self.pending.lock().told.get(edge).is_some_and(|members| members.contains_key(member))
    }

    fn set_members(&self, edge: &str, members: Value) {
        let Value::Object(members) = members else { return };
        let mut pending = self.pending.lock();
        if !pending.told.contains_key(edge) {
            pending.told_order.push_back(edge.into());
        }
        pending.told.entry(edge.into()).or_default().extend(members);
        self.work.notify_one();
    }

    /// Reports in the log and in an Event that the edge was refused.
    pub fn refused(&self, edge: &str, refusal: &Refusal) {
        self.note(edge, "Refused", &refusal.message);
    }

    /// Reports in the log and in an Event that an Application was rejected.
    pub fn rejected(&self, edge: &str, scope: &Scope, why: &Failure) {
        self.note(edge, "Rejected", &format!("{scope}: {}", why.message()));
    }

    /// Reports in the log and in an Event that the cluster has refused a status which had waited on the edge.
    pub fn refused_status(&self, edge: &str, why: &str) {
        self.note(edge, "StatusRefused", &format!("{why:.1000}"));
    }

    /// Whether a status of that edge waits to be written.
    pub fn has_status_for(&self, edge: &str) -> bool {
        self.pending.lock().statuses.contains_key(edge)
    }

    /// Queues a status, in the place of one of that edge that still waits.
    pub fn set(&self, edge: &str, mut status: Status) {
        let mut pending = self.pending.lock();
        match pending.statuses.remove(edge) {
            Some(older) => status.disconnected_at = status.disconnected_at.or(older.disconnected_at),
            None => pending.order.push_back(edge.into()),
        }
        pending.statuses.insert(edge.into(), status);
        self.work.notify_one();
    }

    fn note(&self, edge: &str, reason: &'static str, text: &str) {
        let text = one_line(text);
        let text = text[..text.floor_char_boundary(1000)].to_owned();
        let mut pending = self.pending.lock();
        if pending.period_start.is_none_or(|start| start.elapsed() > EVENT_PERIOD) {
            (pending.period_start, pending.noted) = (Some(Instant::now()), HashMap::new());
        }
        if pending.noted.len() >= MAX_EDGES_PER_PERIOD || pending.notes.len() >= MAX_QUEUED_EVENTS {
            return;
        }
        let noted = pending.noted.entry(edge.into()).or_default();
        if noted.len() < EVENTS_PER_EDGE && !noted.contains(&text) {
            tracing::warn!(edge, reason = text, "{reason}");
            noted.push(text.clone());
            pending.notes.push_back(Note { edge: edge.into(), reason, text });
            self.work.notify_one();
        }
    }

    /// Whether no status waits to be written.
    pub fn is_idle(&self) -> bool {
        self.pending.lock().order.is_empty()
    }

    /// Writes what there is time for before the process ends.
    pub async fn flush(&self) {
        let _ = timeout(Duration::from_secs(1), self.write_all()).await;
    }

    async fn write_all(&self) {
        while let Some(pause) = self.write_one().await {
            tokio::time::sleep(pause).await;
        }
    }

    /// Gives how long to wait before the next, unless there was nothing to write.
    async fn write_one(&self) -> Option<Duration> {
        let note = self.pending.lock().notes.pop_front();
        if let Some(note) = note {
            // The log has it too, and a rejection that lasts is noted again.
            let _ = timeout(TIMEOUT, self.write_note(note)).await;
            return Some(WRITE_PAUSE);
        }
        let condition = self.pending.lock().next_condition();
        if let Some((edge, condition)) = condition {
            // If this fails, the cache shows so and it is asked for again.
            let _ = timeout(TIMEOUT, self.write_condition(&edge, condition)).await;
            return Some(WRITE_PAUSE);
        }
        let told = self.pending.lock().next_told();
        if let Some((edge, members)) = told {
            let patch = Patch::Merge(json!({ "status": members }));
            let _ = timeout(TIMEOUT, self.nodes.patch_status(&edge, &PatchParams::default(), &patch)).await;
            return Some(WRITE_PAUSE);
        }
        let (edge, status) = {
            let mut pending = self.pending.lock();
            let edge = pending.order.pop_front()?;
            pending.statuses.remove_entry(&edge)?
        };
        match timeout(TIMEOUT, self.write_status(&edge, &status)).await {
            Ok(Ok(())) => return Some(WRITE_PAUSE),
            Ok(Err(kube::Error::Api(refusal))) if matches!(refusal.code, 404 | 422) => return Some(WRITE_PAUSE),
            failure => tracing::debug!(edge, ?failure, "cannot write a status"),
        }
        if !self.has_status_for(&edge) {
            self.set(&edge, status);
        }
        Some(RETRY_PAUSE)
    }

    /// Each type has a field manager of its own, and so leaves the other as it is.
    async fn write_condition(&self, edge: &str, condition: Condition) -> kube::Result<EdgeNode> {
        let params = PatchParams::apply(&format!("holdfast-cloud-{}", condition.r#type)).force();
        let status = json!({ "conditions": [condition] });
        let node = json!({ "apiVersion": EdgeNode::api_version(&()), "kind": EdgeNode::kind(&()), "status": status });
        self.nodes.patch_status(edge, &params, &Patch::Apply(node)).await
    }

    async fn write_status(&self, edge: &str, status: &Status) -> kube::Result<()> {
        if let Some(cached) = self.members.stored(edge) {
            match self.write_over(cached, edge, status).await {
                Err(kube::Error::Api(refusal)) if refusal.code == 409 => {}
                done => return done,
            }
        }
        let node = self.nodes.get(edge).await?;
        self.write_over(Stored::from(&node), edge, status).await
    }

    /// It fails with 409 unless that is still what is stored.
    async fn write_over(
        &self,
        Stored { status: stored, version }: Stored,
        edge: &str,
        status: &Status,
    ) -> kube::Result<()> {
        let is_overtaken = match status.claimed_at {
            // The rival has claimed first, or yet another connection has come since this one was found alive.
            Some(_) => stored.claimed_at.is_some() || stored.connection != status.rival,
            // The edge has moved on to another replica, long before this one noticed or had its turn to write.
            None => stored.replica != status.replica && stored.connected_at > status.connected_at,
        };
        if is_overtaken {
            return Ok(());
        }
        let mut patch = json!({ "metadata": { "resourceVersion": version }, "status": status });
        let ended_since = stored.disconnected_at > status.connected_at;
        if status.claimed_at.is_some() || (ended_since && status.disconnected_at.is_none()) {
            // That is of another connection.
            patch["status"]["disconnectedAt"] = json!(null);
        }
        self.nodes.patch_status(edge, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    async fn write_note(&self, Note { edge, reason, text }: Note) -> kube::Result<()> {
        if !holdfast_proto::api::labels::is_subdomain(&edge) {
            return Ok(());
        }
        let about = self.nodes.get(&edge).await?.object_ref(&());
        // The recorder takes Events with the same action for repeats of one.
        let action = format!("Read-{:x}", holdfast_proto::sync::digest::hash(text.as_bytes()));
        let event =
            Event { type_: EventType::Warning, reason: reason.into(), note: Some(text), action, secondary: None };
        self.recorder.publish(&event, &about).await
    }
}

fn now() -> Option<Time> {
    Some(time_ago(Duration::ZERO))
}
