//! Tells the admin what edges do: in the log, in an `EdgeNode`'s status and in its Events. Each at a bounded rate.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_common::process::one_line;
use holdfast_proto::scope::Scope;
use holdfast_proto::wire::{Refusal, Rejected};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Client, Resource};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::edge_node::EdgeNode;
use crate::apiserver::TIMEOUT;

/// At most 20 writes a second.
const WRITE_PAUSE: Duration = Duration::from_millis(50);
const MAX_QUEUED_EVENTS: usize = 64;
/// In each period, an edge gets this many different Events, and no repeats.
const EVENTS_PER_EDGE: usize = 5;
const EVENT_PERIOD: Duration = Duration::from_secs(600);
const MAX_EDGES_PER_PERIOD: usize = 1024;

struct Note {
    edge: String,
    reason: &'static str,
    text: String,
}

#[derive(Default)]
struct Pending {
    /// A newer status is merged into one that still waits.
    statuses: HashMap<String, Value>,
    order: VecDeque<String>,
    notes: VecDeque<Note>,
    noted: HashMap<String, Vec<String>>,
    period_start: Option<Instant>,
}

#[derive(Clone)]
pub struct Reporter(Arc<Shared>);

struct Shared {
    nodes: Api<EdgeNode>,
    recorder: Recorder,
    replica: String,
    pending: Mutex<Pending>,
    work: Notify,
}

impl Reporter {
    pub fn new(client: Client) -> (Self, impl Future<Output = ()>) {
        let replica = std::env::var("HOSTNAME").unwrap_or_else(|_| format!("process-{}", std::process::id()));
        let recorder = Recorder::new(client.clone(), "holdfast-cloud".into());
        let reporter = Self(Arc::new(Shared {
            nodes: Api::all(client),
            recorder,
            replica,
            pending: Mutex::default(),
            work: Notify::new(),
        }));
        let writer = reporter.clone();
        (reporter, async move {
            loop {
                writer.0.work.notified().await;
                writer.write_all().await;
            }
        })
    }

    pub fn connected(&self, edge: &str, agent_version: &str) {
        let version: String = one_line(agent_version).chars().take(64).collect();
        tracing::info!(edge, version, "an edge has connected");
        self.set(edge, [("connectedAt", now()), ("replica", self.0.replica.clone()), ("agentVersion", version)]);
    }

    pub fn disconnected(&self, edge: &str) {
        tracing::info!(edge, "an edge has disconnected");
        self.set(edge, [("disconnectedAt", now())]);
    }

    pub fn refused(&self, edge: &str, refusal: &Refusal) {
        self.note(edge, "Refused", &refusal.message);
    }

    pub fn rejected(&self, edge: &str, scope: &Scope, why: &Rejected) {
        self.note(edge, "Rejected", &format!("{scope}: {}", why.message()));
    }

    fn set<const N: usize>(&self, edge: &str, fields: [(&str, String); N]) {
        let mut pending = self.0.pending.lock();
        if !pending.statuses.contains_key(edge) {
            pending.order.push_back(edge.into());
        }
        let status = pending.statuses.entry(edge.into()).or_default();
        fields.into_iter().for_each(|(name, value)| status[name] = value.into());
        self.0.work.notify_one();
    }

    fn note(&self, edge: &str, reason: &'static str, text: &str) {
        let text = one_line(text);
        let text = text[..text.floor_char_boundary(1000)].to_owned();
        let mut pending = self.0.pending.lock();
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
            self.0.work.notify_one();
        }
    }

    /// Writes what there is time for before the process ends.
    pub async fn flush(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(1), self.write_all()).await;
    }

    async fn write_all(&self) {
        while let Ok(Some(written)) = tokio::time::timeout(TIMEOUT, self.write_one()).await {
            if let Err(error) = written {
                tracing::debug!(%error, "cannot report on an edge");
            }
            tokio::time::sleep(WRITE_PAUSE).await;
        }
    }

    async fn write_one(&self) -> Option<kube::Result<()>> {
        let note = self.0.pending.lock().notes.pop_front();
        if let Some(note) = note {
            return Some(self.write_note(note).await);
        }
        let (edge, status) = {
            let mut pending = self.0.pending.lock();
            let edge = pending.order.pop_front()?;
            pending.statuses.remove_entry(&edge)?
        };
        let patch = Patch::Merge(json!({ "status": status }));
        Some(self.0.nodes.patch_status(&edge, &PatchParams::default(), &patch).await.map(drop))
    }

    async fn write_note(&self, Note { edge, reason, text }: Note) -> kube::Result<()> {
        if !holdfast_proto::labels::is_subdomain(&edge) {
            return Ok(());
        }
        let about = self.0.nodes.get(&edge).await?.object_ref(&());
        // The recorder takes Events with the same action for repeats of one.
        let action = format!("Read-{:x}", holdfast_proto::digest::hash(text.as_bytes()));
        let event =
            Event { type_: EventType::Warning, reason: reason.into(), note: Some(text), action, secondary: None };
        self.0.recorder.publish(&event, &about).await
    }
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}
