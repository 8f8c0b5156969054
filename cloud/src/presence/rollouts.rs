//! Shows the updates that a node reports, in its `EdgeNode` and in a metric.

use std::collections::{HashMap, HashSet};

use holdfast_common::metrics::Labelled;
use holdfast_common::process::one_line;
use holdfast_proto::wire::RolloutReport;
use holdfast_proto::wire::rollouts::{MAX_MESSAGE, Step};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

use crate::identity::edge_node::{EdgeNode, PodRollout};
use crate::identity::watch::Observer;

/// Gives what an `EdgeNode` is to show of a report. Every deletion waits for its verdict for a moment, which is no news.
pub fn shown(report: &RolloutReport) -> Vec<PodRollout> {
    let text = |text: &str| one_line(&format!("{text:.MAX_MESSAGE$}"));
    let pods = report.pods.iter().filter(|pod| pod.step() != Step::Verdict).map(|pod| PodRollout {
        workload: text(&pod.workload),
        pod: text(&pod.name),
        state: pod.step().state().into(),
        reason: pod.step().reason().into(),
        message: text(&pod.message),
    });
    pods.collect()
}

/// Counts the pods in each state, at whichever replica their nodes are.
pub struct RolloutCount {
    /// The state of each pod, for the nodes that have any.
    states: Mutex<HashMap<String, Vec<&'static str>>>,
    count: Labelled<Gauge>,
}

impl RolloutCount {
    /// Starts each state at zero.
    pub fn new(count: Labelled<Gauge>) -> Self {
        for state in Step::STATES {
            count.get_or_create_owned(&[("state", state)]);
        }
        Self { states: Mutex::default(), count }
    }
}

impl Observer for RolloutCount {
    fn note(&self, name: &str, node: Option<&EdgeNode>) {
        let pods = node.iter().flat_map(|node| &node.status).flat_map(|status| &status.rollouts);
        let now: Vec<_> = pods.filter_map(|pod| Step::STATES.into_iter().find(|it| *it == pod.state)).collect();
        let mut states = self.states.lock();
        for state in states.remove(name).into_iter().flatten() {
            self.count.get_or_create(&[("state", state)]).dec();
        }
        for &state in &now {
            self.count.get_or_create(&[("state", state)]).inc();
        }
        if !now.is_empty() {
            states.insert(name.into(), now);
        }
    }

    fn listed(&self, present: &HashSet<String>) {
        let gone: Vec<_> = self.states.lock().keys().filter(|name| !present.contains(*name)).cloned().collect();
        gone.iter().for_each(|name| self.note(name, None));
    }
}
