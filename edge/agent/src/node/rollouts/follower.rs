//! Takes a step whenever there is news, saves its result, and only then lets it have its effects.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_proto::wire::rollouts::MAX_REPORTED_PODS;
use holdfast_proto::wire::{Body, PodRollout, RolloutReport, Rollouts};
use holdfast_replica::input::Command;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, broadcast, watch};

use super::facts::Progress;
use super::planner::{Inputs, Outputs, Planner};
use super::pulls::{Findings, Wanted};
use super::requests::{Purpose, Wish};
use super::saved::{Memory, SavedUpdates};
use crate::controller::{Action, Controller, Trigger};
use crate::ledger::{Persisted, Unwritten};
use crate::node::pods::PodView;
use crate::node::progress::Reported;
use crate::serve::replay::{EventType, Replay};
use crate::serve::upstream::Upstream;

/// For the window, root's hold and the limits of time.
const TICK: Duration = Duration::from_secs(1);
/// By then the node controller counts the node as unavailable.
const LONG_OFFLINE: Duration = Duration::from_secs(40);
/// How often the hub is told how far a download is.
const PROGRESS_PAUSE: Duration = Duration::from_secs(15);

/// The planner and its ledger, which a revocation erases together.
pub struct Stores {
    pub planner: Mutex<Planner>,
    pub saved: Arc<Persisted<SavedUpdates>>,
    /// Held during a step.
    pub turn: Semaphore,
}

impl Stores {
    /// Forgets all updates.
    pub async fn erase(&self) {
        let _turn = self.turn.acquire().await;
        self.planner.lock().memory = Memory::default();
        self.saved.erase().await;
    }
}

/// What the hub was last told.
pub struct Told {
    report: RolloutReport,
    connection: u64,
    at: Instant,
}

/// The controller of updates.
pub struct Follower {
    pub upstream: Upstream,
    pub stores: Arc<Stores>,
    pub view: PodView,
    pub replays: broadcast::Sender<Replay>,
    /// `None` without the local view. No pod is held then, since it would have no endpoints.
    pub reported: Option<watch::Receiver<Reported>>,
    pub findings: watch::Receiver<Findings>,
    pub wanted: watch::Sender<Wanted>,
    pub wishes: watch::Sender<BTreeMap<Purpose, Wish>>,
    pub progress: watch::Sender<Vec<(PodRollout, Progress)>>,
    pub triggers: Box<dyn Fn() -> Vec<Trigger> + Send + Sync>,
    pub started: Instant,
    pub is_saved: bool,
    /// Whether the ledger has had a copy of a Secret or a ConfigMap.
    pub has_had_objects: bool,
    pub told: Option<Told>,
}

fn send_if_new<T: PartialEq>(sender: &watch::Sender<T>, new: T) {
    if *sender.borrow() != new {
        sender.send_replace(new);
    }
}

impl Controller for Follower {
    const NAME: &str = "update the pods";

    fn triggers(&self) -> Vec<Trigger> {
        (self.triggers)()
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let stores = self.stores.clone();
        let _turn = stores.turn.acquire().await?;
        let (inputs, for_reader) = (self.inputs(), stores.clone());
        let outputs = self.upstream.replica.read(move || for_reader.planner.lock().step(&inputs)).await;
        let Outputs { pods, mark, entries, held, lost_tokens, wanted, mut wishes, report } = outputs;
        let has_updates = !entries.is_empty();
        self.save(entries).await;

        let replica = &self.upstream.replica;
        let is_holding = !held.is_empty();
        if *replica.catalog().held_pods != held {
            replica.carry_out(Command::HoldPods(held)).await;
        }
        for token in lost_tokens {
            replica.carry_out(Command::Token(token)).await;
        }
        let has_pods = pods.is_some();
        let kept_before = self.view.latest().unwrap_or_default();
        let newly_kept = pods.iter().flat_map(|it| it.kept.keys()).filter(|it| !kept_before.kept.contains_key(it));
        let newly_kept: Vec<_> = newly_kept.cloned().collect();
        self.view.publish(pods, mark, is_holding);
        // The kubelet's open watch has told it that the object is gone.
        for object in newly_kept {
            let _ = self.replays.send(Replay { event: EventType::Expired, object, uid: String::new() });
        }
        wishes.retain(|purpose, _| self.is_saved || !matches!(purpose, Purpose::Deletion { .. }));
        send_if_new(&self.wishes, wishes);
        send_if_new(&self.wanted, wanted);
        let is_told = !has_pods || self.tell_hub(&report);
        send_if_new(&self.progress, report);
        Ok(if has_updates || !is_told || !self.is_saved { Action::Requeue(TICK) } else { Action::AwaitChange })
    }
}

impl Follower {
    fn inputs(&self) -> Inputs {
        let link = &self.upstream.link;
        let unaware = || Arc::new(Rollouts { is_off: true, ..Rollouts::default() });
        let hub = match link.current_terms() {
            _ if self.reported.is_none() => Some(unaware()),
            Some(terms) if !terms.has_rollouts => Some(unaware()),
            Some(_) if !link.is_silent() => Some(link.rollouts().borrow().clone()),
            _ => None,
        };
        Inputs {
            is_long_offline: hub.is_none() && link.silent_for() >= LONG_OFFLINE,
            hub,
            reported: self.reported.as_ref().map(|reported| reported.borrow().clone()).unwrap_or_default(),
            findings: self.findings.borrow().clone(),
            is_saved: self.is_saved,
            now: self.started.elapsed(),
        }
    }

    async fn save(&mut self, entries: BTreeMap<String, bytes::Bytes>) {
        let saved = &self.stores.saved;
        self.has_had_objects |= !self.stores.planner.lock().memory.objects.is_empty();
        // A ledger does not overwrite what is removed from it.
        if entries.is_empty() && std::mem::take(&mut self.has_had_objects) {
            saved.erase().await;
        }
        let changes = saved.read().changes_to(&entries);
        self.is_saved = changes.is_empty() || saved.change(Unwritten::Fails, |_| Ok((changes, ()))).await.is_ok();
    }

    /// False if the hub is still to be told something on this connection.
    fn tell_hub(&mut self, report: &[(PodRollout, Progress)]) -> bool {
        let link = &self.upstream.link;
        if self.reported.is_none() || link.current_terms().is_none_or(|terms| !terms.has_rollouts) {
            return true;
        }
        let report =
            RolloutReport { pods: report.iter().take(MAX_REPORTED_PODS).map(|(pod, _)| pod.clone()).collect() };
        let without_messages = |it: &RolloutReport| -> Vec<_> {
            it.pods.iter().map(|pod| PodRollout { message: String::new(), ..pod.clone() }).collect()
        };
        let connection = link.connection_count();
        match self.told.as_ref().filter(|told| told.connection == connection) {
            Some(told) if told.report == report => return true,
            Some(told)
                if told.at.elapsed() < PROGRESS_PAUSE
                    && without_messages(&told.report) == without_messages(&report) =>
            {
                return false;
            }
            _ => {}
        }
        let is_told = link.tell(Body::RolloutReport(report.clone()));
        self.told = is_told.then(|| Told { report, connection, at: Instant::now() });
        is_told
    }
}
