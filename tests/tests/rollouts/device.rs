//! A model of a device: the agent's driver around the real rules, the root helper, and a kubelet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_agent::node::rollouts::facts::{
    ClusterPod, Deletion, Facts, Health, Hub, Identity, Plan, Progress, Shown, Staging, Target,
};
use holdfast_agent::node::rollouts::rules::State;
use holdfast_proto::wire::Rollout;
use holdfast_proto::wire::rollouts::Step;

use crate::cluster::{Cluster, Flaw, Pod, Version};

/// The ticks that a pod takes to start, and to stop.
pub const START: u32 = 2;
pub const STOP: u32 = 2;
pub const GRACE_PERIOD: u32 = 4;
/// The ticks with a link that an image takes.
const DOWNLOAD: u32 = 6;
const EVICTED: &str = "0000";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Life {
    Starting(u32),
    Running,
    Stopping(u32),
    Ended,
}

#[derive(Clone, Default)]
pub struct Device {
    /// The replica: the cluster's pods on this node.
    pub pods: BTreeMap<String, Pod>,
    /// What the hub has said on this connection. `None` while there is none.
    pub said: Option<Vec<Rollout>>,
    pub is_hub_unaware: bool,
    pub is_on_hold: bool,
    /// A pod that was evicted long ago. Its controller leaves it in the cluster, and the hub does not count it.
    pub evicted: Option<Pod>,
    pub is_agent_down: bool,
    pub state: State,
    pub plan: std::rc::Rc<Plan>,
    /// The version of each pod that it has seen.
    versions: BTreeMap<String, Version>,
    /// By version, how many ticks of its image have arrived.
    images: BTreeMap<u32, u32>,
    /// The UIDs of the pods whose tokens and Secrets are stored.
    prepared: BTreeSet<String>,
    /// Local status.
    health: BTreeMap<String, Health>,
    /// What the kubelet's watch has told it: whether each pod is deleted.
    watched: BTreeMap<String, bool>,
    containers: BTreeMap<String, Life>,
}

impl Device {
    /// Gives the versions that run, each with whether it sells.
    pub fn running(&self) -> impl Iterator<Item = (&String, Version, bool)> {
        let running = self.containers.iter().filter(|(_, life)| **life != Life::Ended);
        running.map(|(uid, life)| {
            (uid, self.versions[uid], *life == Life::Running && self.versions[uid].flaw == Flaw::None)
        })
    }

    /// Kills the agent. It keeps what it has saved, and nothing else.
    pub fn kill_agent(&mut self, now: u32) {
        let updates = serde_json::from_value(serde_json::json!(self.state.updates)).unwrap();
        self.state = State {
            updates,
            rollouts: self.state.rollouts.clone(),
            last_ticket: u64::from(now) << 8,
            ..State::default()
        };
        (self.said, self.plan, self.is_agent_down) = (None, Default::default(), true);
    }

    /// Cuts the power. A download that was not complete is lost.
    pub fn cut_power(&mut self, now: u32) {
        self.kill_agent(now);
        self.images.retain(|_, ticks| *ticks >= DOWNLOAD);
        self.containers.clear();
        self.watched.clear();
    }

    fn has_image(&self, number: u32) -> bool {
        self.images.get(&number).is_some_and(|&ticks| ticks >= DOWNLOAD)
    }

    fn download(&mut self, number: u32, cluster: &Cluster) {
        if cluster.history.iter().any(|(it, _)| it.number == number && it.flaw != Flaw::NoImage) {
            *self.images.entry(number).or_default() += 1;
        }
    }

    /// Gives the version of a target's image, and its pod if it has one.
    fn resolve<'a>(&self, target: &'a Target) -> (u32, Option<&'a String>) {
        match target {
            Target::Template { rollout, .. } => (rollout.images.first().map_or(0, |it| it.name.parse().unwrap()), None),
            Target::Pod { uid } => (self.versions[uid].number, Some(uid)),
        }
    }

    /// Takes one step of the real rules. `uptime` is the agent's.
    pub fn step_agent(&mut self, cluster: &Cluster, uptime: u32) {
        self.pods.extend(self.evicted.clone().map(|pod| (EVICTED.into(), pod)));
        self.health.extend(self.evicted.as_ref().map(|_| (EVICTED.into(), Health::Ended)));
        self.versions.extend(self.pods.iter().map(|(uid, pod)| (uid.clone(), pod.version)));
        let of_pod = |pod: &Pod| {
            let identity = Identity {
                workload: cluster.name(),
                name: pod.name.clone(),
                owner_uid: "owner".into(),
                revision: pod.version.number.to_string(),
                grace_period_seconds: GRACE_PERIOD,
            };
            ClusterPod {
                identity: Some(identity),
                deletion: pod.deleted_at.map_or(Deletion::None, |_| Deletion::Graceful),
            }
        };
        let in_cluster =
            self.pods.iter().filter(|(_, pod)| pod.has_started).map(|(uid, _)| (uid.clone(), Health::Unready));
        let staging = |target: &Target| {
            let (number, uid) = self.resolve(target);
            let is_complete = self.has_image(number) && uid.is_none_or(|uid| self.prepared.contains(uid));
            Staging {
                has_images: self.has_image(number),
                obstacle: (!is_complete).then(|| Progress::new(Step::Download, "")),
            }
        };
        let mut state = self.state.clone();
        let plan = state.step(&Facts {
            pods: &self.pods.iter().map(|(uid, pod)| (uid.clone(), of_pod(pod))).collect(),
            health: &in_cluster.chain(self.health.clone()).collect(),
            running: Some(&self.running().map(|(uid, ..)| uid.clone()).collect()),
            hub: if self.is_hub_unaware {
                Hub::Unaware
            } else {
                self.said.as_deref().map_or(Hub::Offline, Hub::Online)
            },
            staging: &staging,
            wait: self.is_on_hold.then(|| Progress::new(Step::Hold, "")),
            is_offline_with_window: false,
            can_store: true,
            now: Duration::from_secs(uptime.into()),
        });
        self.health.retain(|uid, _| plan.shown.contains_key(uid));
        let is_deleted = |uid: &String, shown| match shown {
            Shown::AsIs => self.pods[uid].deleted_at.is_some(),
            other => other == Shown::Stopping,
        };
        self.watched = plan.shown.iter().map(|(uid, &shown)| (uid.clone(), is_deleted(uid, shown))).collect();
        self.watched.remove(EVICTED);
        (self.state, self.plan) = (state, plan.into());
    }

    /// Does what the last plan has asked for and what takes the link.
    pub fn use_link(&mut self, cluster: &mut Cluster) {
        let plan = self.plan.clone();
        let wanted: BTreeSet<_> = plan.to_stage.iter().map(|target| self.resolve(target).0).collect();
        wanted.into_iter().for_each(|number| self.download(number, cluster));
        for uid in plan.to_stage.iter().filter_map(|target| self.resolve(target).1).collect::<Vec<_>>() {
            self.prepare(uid, cluster);
        }
        cluster.pods.retain(|uid, _| !plan.to_delete.contains(uid));
    }

    fn prepare(&mut self, uid: &String, cluster: &Cluster) {
        if cluster.pods.get(uid).is_some_and(|pod| pod.version.flaw != Flaw::NoSecret) {
            self.prepared.insert(uid.clone());
        }
    }

    /// Starts and stops containers, and says so. Without a link it gets nothing that is not stored.
    pub fn step_kubelet(&mut self, cluster: &mut Cluster, is_online: bool) {
        for (uid, life) in &mut self.containers {
            let is_wanted = self.watched.get(uid) == Some(&false);
            *life = match *life {
                Life::Starting(_) | Life::Running if !is_wanted => Life::Stopping(STOP),
                Life::Starting(1) => Life::Running,
                Life::Stopping(1) => Life::Ended,
                Life::Starting(ticks) => Life::Starting(ticks - 1),
                Life::Stopping(ticks) => Life::Stopping(ticks - 1),
                other => other,
            };
        }
        self.containers.retain(|uid, life| *life != Life::Ended || self.watched.contains_key(uid));
        if self.is_agent_down {
            return;
        }
        for (uid, is_deleted) in self.watched.clone() {
            let version = self.versions[&uid];
            if !self.containers.contains_key(&uid) && !is_deleted && is_online {
                self.download(version.number, cluster);
                self.prepare(&uid, cluster);
            }
            if is_deleted || (self.has_image(version.number) && self.prepared.contains(&uid)) {
                self.containers.entry(uid.clone()).or_insert(if is_deleted {
                    Life::Ended
                } else {
                    Life::Starting(START)
                });
            }
            let health = match self.containers.get(&uid) {
                None => continue,
                Some(Life::Ended) => Health::Ended,
                Some(Life::Running) if version.flaw == Flaw::None => Health::Ready,
                Some(_) => Health::Unready,
            };
            self.health.insert(uid.clone(), health);
            let is_local = self.plan.shown.get(&uid) == Some(&Shown::Stopping)
                || self.state.updates.get(&uid).is_some_and(|it| it.has_stopped);
            if let Some(pod) = cluster.pods.get_mut(&uid).filter(|_| is_online && !is_local) {
                (pod.has_started, pod.is_ready) = (true, health == Health::Ready);
                if health == Health::Ended {
                    cluster.pods.remove(&uid);
                }
            }
        }
    }
}
