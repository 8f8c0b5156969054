//! The frames of rollouts.

pub use super::pod_rollout::{Stage, Step};
pub use super::pod_verdict::{Handover, Turn, Verdict};
pub use super::rollout::{Others, Strategy};
use super::{PodVerdict, Rollout};

/// How many pods one report may name. A kubelet runs 110 by default.
pub const MAX_REPORTED_PODS: usize = 512;
/// The largest report, with room for the longest names and messages.
pub const MAX_REPORT: usize = MAX_REPORTED_PODS * 1280;
/// The most characters in the message about one pod.
pub const MAX_MESSAGE: usize = 400;

impl Rollout {
    /// Gives the verdict on the pod with this UID, if there is one.
    pub fn verdict_on(&self, uid: &str) -> Option<&PodVerdict> {
        self.pods.iter().find(|pod| pod.uid == uid)
    }
}

impl Step {
    /// All values of [`Step::state`].
    pub const STATES: [&str; 4] = ["Downloading", "Waiting", "Swapping", "FallenBack"];

    /// Gives the state that people are shown.
    pub fn state(self) -> &'static str {
        let [downloading, waiting, swapping, fallen_back] = Self::STATES;
        match self {
            Self::Download => downloading,
            Self::Swap => swapping,
            Self::FallenBack => fallen_back,
            _ => waiting,
        }
    }

    /// Gives what is waited for, in one word. It is empty in the other states.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Download | Self::Swap | Self::FallenBack => "",
            Self::Verdict => "Hub",
            Self::PullFailed => "Image",
            Self::RootHelper => "RootHelper",
            Self::Dependency => "Dependency",
            Self::Window => "Window",
            Self::Hold => "Hold",
            Self::Turn => "Turn",
            Self::Controller => "Controller",
            Self::Link => "Link",
        }
    }
}
