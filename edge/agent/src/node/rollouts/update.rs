//! The update of one pod, as far as it has come.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_proto::wire::rollouts::{Stage, Step};
use serde::{Deserialize, Serialize};

use super::facts::{Facts, Health, Identity, Progress};

/// Which of the two pods the kubelet is shown. This is a file format.
///
/// ```text
///            ┌──────► Surging ──────────────► Released
///            │                                   ▲
/// Serving ───┼───────────────────────────────────┘
///    ▲       └──────► Stopping ──► Stopped ──► Done
///    │                              │ ▲ │        ▲
///    └──────────────────────────────┘ │ └► Trial ┘
///                                     │      │
///                                  Recalling ◄┘
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// The old pod runs, and new ones are hidden.
    Serving,
    /// Both run, until the successor is ready.
    Surging,
    /// The old pod is being stopped for its successor.
    Stopping,
    /// Neither is shown.
    Stopped,
    /// The successor is shown, and the old pod is kept for falling back.
    Trial,
    /// The successor is being stopped again.
    Recalling,
    /// The successor is shown, and the old pod is over.
    Done,
    /// The old pod is shown as deleted, and nothing waits for it.
    Released,
}

/// The update of a pod that the kubelet has been shown. This is a file format, but for its last fields.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Update {
    pub pod: Identity,
    pub phase: Phase,
    /// The UID of the pod that it is swapped for.
    pub successor: Option<String>,
    /// The hub has said that its deletion is an update.
    pub is_replaced: bool,
    /// This node takes it out of the cluster, so its absence there is no forced deletion.
    pub is_handed_over: bool,
    /// It was taken out to stop together with pods on other nodes.
    #[serde(default)]
    pub is_spread: bool,
    /// It has been stopped once, so what the cluster has of its status is over.
    pub has_stopped: bool,
    /// The runtime has been seen to run the pod that is to stop next.
    pub was_running: bool,
    /// The revision that it has fallen back from, which is not tried again.
    pub failed_revision: Option<String>,
    /// The UIDs of the successors that were stopped again, for as long as the cluster has them.
    pub recalled: BTreeSet<String>,
    /// Other than 0 while it asks for a turn or has one.
    #[serde(skip)]
    pub ticket: u64,
    /// While it serves: nothing on this node keeps it from stopping.
    #[serde(skip)]
    pub is_prepared: bool,
    /// When it was last serving.
    #[serde(skip)]
    pub served_at: Duration,
    /// When its phase began, or the agent if that was later.
    #[serde(skip)]
    pub since: Duration,
    /// When the old pod was last shown to the kubelet.
    #[serde(skip)]
    pub shown_at: Duration,
}

impl Update {
    /// Begins the update of a pod.
    pub fn new(pod: Identity, phase: Phase, now: Duration) -> Self {
        Self {
            pod,
            phase,
            successor: None,
            is_replaced: false,
            is_handed_over: false,
            is_spread: false,
            has_stopped: false,
            was_running: false,
            failed_revision: None,
            recalled: BTreeSet::new(),
            ticket: 0,
            is_prepared: false,
            served_at: now,
            since: now,
            shown_at: now,
        }
    }

    /// Whether the kubelet is shown the old pod.
    pub fn is_shown(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::Surging | Phase::Stopping | Phase::Released)
    }

    /// Whether the old pod may have to start again, and so needs all that it has.
    pub fn is_kept(&self) -> bool {
        !matches!(self.phase, Phase::Done | Phase::Released)
    }

    /// Gives the hold or the window that it waits for. The windows of several nodes may never be open together, so a
    /// spread pod waits for its own only until it is taken out.
    pub fn wait<'a>(&self, facts: &'a Facts<'_>) -> Option<&'a Progress> {
        facts.wait.as_ref().filter(|it| !(self.is_spread && it.step == Step::Window))
    }

    /// Says how far it is in a stop that several nodes make together.
    pub fn stage(&self) -> Stage {
        match self.phase {
            _ if !self.is_spread => Stage::Serving,
            Phase::Serving if !self.is_prepared => Stage::Serving,
            _ if self.is_shown() => Stage::Prepared,
            _ => Stage::Stopped,
        }
    }

    /// Whether the pod with this UID is its successor.
    pub fn is_for(&self, uid: &str) -> bool {
        self.successor.as_deref() == Some(uid)
    }

    /// Whether the pod that is to stop has ended. The kubelet says so a while later than the runtime, and not at all
    /// while the agent is down. The runtime's word counts only for a pod that it has run, since the kubelet may be
    /// about to start any other.
    pub fn has_ended(&self, uid: &str, facts: &Facts<'_>) -> bool {
        let has_left_runtime = self.was_running && facts.running.is_some_and(|running| !running.contains(uid));
        facts.health(uid) == Health::Ended || has_left_runtime
    }
}
