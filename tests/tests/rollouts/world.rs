//! The cluster, the hub's driver around its real rules, and the devices, a tick at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use holdfast_cloud::rollouts::kinds::{Node, Pod, Refusal};
use holdfast_cloud::rollouts::pacing::{Pacing, Turns};
use holdfast_cloud::rollouts::situation::{Report, Situation};
use holdfast_cloud::rollouts::workload::Workload;
use holdfast_cloud::rollouts::{fencing, nomination};
use holdfast_proto::api::node::EDGE_LABEL;
use holdfast_tests::workloads::Shape;
use k8s_openapi::api::core::v1::Taint;

use crate::cluster::{Cluster, Placement, Spec, Version};
use crate::device::Device;

/// The ticks from a kill, or from a power cut, until the agent serves again.
pub const RESTART: u32 = 3;

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Cut { ticks: u32 },
    KillAgent { then_offline: u32 },
    PowerCut { then_offline: u32 },
    KillHub,
}

#[derive(Clone, Default)]
pub struct Shop {
    pub device: Device,
    offline_until: u32,
    agent_starts_at: u32,
    /// What the hub has of this connection.
    report: Option<Report>,
    /// The ticks for which it has sold nothing.
    pub closed: u32,
    /// The versions that have run.
    pub has_run: BTreeSet<u32>,
}

#[derive(Clone)]
pub struct World {
    pub cluster: Cluster,
    pub shops: Vec<Shop>,
    /// The most shops that were closed at once, of those that are up.
    pub most_closed: usize,
    /// Whether two versions have run at once.
    pub was_mixed: bool,
    turns: Turns,
    /// With the number of templates when it was read.
    workload: (usize, Rc<Workload>),
    /// Decides which of a feed and a verdict is late. With `None` nothing is.
    pub random: Option<fastrand::Rng>,
}

impl World {
    /// A world in which version 1 sells.
    pub fn new(spec: Spec) -> Self {
        let cluster = Cluster::new(spec);
        let (workload, shops) = ((1, cluster.workload().into()), vec![Shop::default(); spec.nodes]);
        let mut world =
            Self { cluster, shops, most_closed: 0, was_mixed: false, turns: Turns::default(), workload, random: None };
        world.run(40);
        assert!(world.has_settled());
        world.shops.iter_mut().for_each(|shop| shop.closed = 0);
        Self { most_closed: 0, ..world }
    }

    pub fn ship(&mut self, version: Version) {
        self.cluster.ship(version);
    }

    pub fn strike(&mut self, node: usize, fault: Fault) {
        let (now, shop) = (self.cluster.now, &mut self.shops[node]);
        let offline = match fault {
            Fault::Cut { ticks } => ticks,
            Fault::KillHub => {
                return (0..self.shops.len()).for_each(|it| self.strike(it, Fault::Cut { ticks: RESTART }));
            }
            Fault::KillAgent { then_offline } | Fault::PowerCut { then_offline } => {
                if matches!(fault, Fault::PowerCut { .. }) {
                    shop.device.cut_power(now)
                } else {
                    shop.device.kill_agent(now)
                }
                shop.agent_starts_at = now + RESTART;
                RESTART + then_offline
            }
        };
        shop.offline_until = shop.offline_until.max(now + offline);
        (shop.report, shop.device.said) = (None, None);
    }

    pub fn run(&mut self, ticks: u32) {
        (0..ticks).for_each(|_| self.tick());
    }

    /// Whether the newest version sells wherever it should, and nothing else is left.
    pub fn has_settled(&self) -> bool {
        let Cluster { spec, pods, .. } = &self.cluster;
        let wanted = if spec.shape.kind() == "DaemonSet" { spec.nodes } else { spec.replicas };
        let running: Vec<_> = self.shops.iter().flat_map(|shop| shop.device.running()).collect();
        (running.len(), pods.len()) == (wanted, wanted)
            && running.iter().all(|&(uid, version, _)| {
                version == self.cluster.version() && pods.get(uid).is_some_and(|it| it.is_ready)
            })
            && self.shops.iter().all(|shop| shop.device.state.updates.is_empty())
            && self.turns.holders.is_empty()
            && self.cluster.fences.is_empty()
    }

    fn is_on_time(&mut self) -> bool {
        self.random.as_mut().is_none_or(|random| random.u8(..3) > 0)
    }

    fn tick(&mut self) {
        self.cluster.tick();
        let now = self.cluster.now;
        let mut verdicts = self.decide();
        for node in 0..self.shops.len() {
            let on_time = [(); 3].map(|()| self.is_on_time());
            let (cluster, shop) = (&mut self.cluster, &mut self.shops[node]);
            let (device, is_online) = (&mut shop.device, now >= shop.offline_until);
            device.is_agent_down = now < shop.agent_starts_at;
            if is_online {
                cluster.heard[node] = now;
                device.said.get_or_insert_default();
                if on_time[0] {
                    device.pods = cluster.pods.clone().into_iter().filter(|(_, pod)| pod.node == Some(node)).collect();
                }
                if on_time[1] {
                    device.said = Some(verdicts.remove(&node).into_iter().collect());
                }
                if on_time[2] {
                    device.use_link(cluster);
                }
            }
            if !device.is_agent_down {
                device.step_agent(cluster, now - shop.agent_starts_at);
            }
            device.step_kubelet(cluster, is_online);
            if is_online {
                let report =
                    shop.report.get_or_insert(Report { connected_at: i64::from(now) * 1000, pods: Vec::new() });
                report.pods = device.plan.report.iter().map(|(pod, _)| pod.clone()).collect();
            }
        }
        if std::env::var_os("HOLDFAST_SEED").is_some() {
            self.print();
        }
        self.check();
    }

    /// Takes one step of the hub's real rules, and gives what each node is told.
    fn decide(&mut self) -> BTreeMap<usize, holdfast_proto::wire::Rollout> {
        let cluster = &self.cluster;
        if self.workload.0 != cluster.history.len() {
            self.workload = (cluster.history.len(), cluster.workload().into());
        }
        let names: Vec<_> = (0..self.shops.len()).map(|node| node.to_string()).collect();
        let node = |(number, name): (usize, &String)| {
            let is_ready = cluster.is_node_up(number);
            let taint =
                Taint { key: "node.kubernetes.io/unreachable".into(), effect: "NoSchedule".into(), ..Taint::default() };
            let taints = Vec::from_iter((!is_ready).then_some(taint));
            (
                name.clone(),
                Node {
                    labels: [
                        ("selected".into(), (number == cluster.selected).to_string()),
                        (EDGE_LABEL.into(), "true".into()),
                    ]
                    .into(),
                    taints,
                    is_cordoned: false,
                    is_ready,
                },
            )
        };
        let nodes: HashMap<_, _> = names.iter().enumerate().map(node).collect();
        let pods = cluster.pods.iter().filter_map(|(uid, pod)| {
            Some(Pod {
                uid: uid.clone(),
                name: pod.name.clone(),
                node: pod.node.map(|it| it.to_string()).or(pod.has_met_fence.then(String::new))?,
                owner_uid: "owner".into(),
                revision: pod.version.number.to_string(),
                deleted_at: pod.deleted_at.map(Into::into),
                is_disrupted: false,
                has_started: pod.has_started,
                ready_since: pod.is_ready.then_some(0),
                refusal: pod.node.is_none().then(|| Refusal {
                    resource_version: String::new(),
                    nominated_node: pod.nominated.map(|it| it.to_string()).unwrap_or_default(),
                    nominated_at: pod.nominated_at.map_or(-1, i64::from),
                }),
            })
        });
        let pods: Vec<_> = pods.collect();
        let situation = Situation {
            name: &cluster.name(),
            workload: Some(&self.workload.1),
            pods: names
                .iter()
                .map(String::as_str)
                .chain([""])
                .map(|name| (name, pods.iter().filter(|pod| pod.node == name).collect()))
                .collect(),
            nodes: &nodes,
            fences: cluster.fences.clone(),
            reports: names
                .iter()
                .zip(&self.shops)
                .filter_map(|(name, shop)| Some((&**name, shop.report.clone()?)))
                .collect(),
            now: cluster.now.into(),
        };
        let pacing = Pacing::of(&situation);
        self.turns = pacing.as_ref().map(|pacing| pacing.next(&self.turns)).unwrap_or_default();
        let told = |&name: &&str| {
            let mut rollout = situation.rollout_on(name)?;
            pacing.iter().for_each(|pacing| pacing.fill_in(name, &self.turns, &mut rollout));
            Some((name.parse().unwrap(), rollout))
        };
        let told = situation.reports.keys().filter_map(told).collect();
        self.cluster.fences = fencing::fences(&situation);
        self.cluster.fences.retain(|_, fence| !fence.holders.is_empty());
        for (pod, node) in nomination::nominations(&situation) {
            let pod = self.cluster.pods.get_mut(&pod.uid).unwrap();
            (pod.nominated, pod.nominated_at) = (node.parse().ok(), Some(self.cluster.now));
        }
        told
    }

    fn print(&self) {
        let pods =
            self.cluster.pods.iter().map(|(uid, it)| (uid, it.version.number, it.node, it.deleted_at, it.is_ready));
        println!("{} version {}: {:?}", self.cluster.now, self.cluster.version().number, Vec::from_iter(pods));
        for Shop { device, .. } in &self.shops {
            let said = device
                .said
                .as_ref()
                .map(|it| Vec::from_iter(it.iter().flat_map(|it| &it.pods).map(|it| (&it.uid, it.verdict()))));
            let phases = Vec::from_iter(device.state.updates.iter().map(|(uid, it)| (uid, it.phase, &it.successor)));
            println!("    {said:?} {phases:?} {:?}", device.plan.shown);
        }
    }

    /// Checks what must hold at each moment.
    fn check(&mut self) {
        let cluster = &self.cluster;
        let mut closed = 0;
        for (node, shop) in self.shops.iter_mut().enumerate() {
            let is_closed = !shop.device.running().any(|(.., sells)| sells);
            shop.closed += u32::from(is_closed);
            shop.has_run.extend(shop.device.running().map(|(_, version, _)| version.number));
            closed += usize::from(is_closed && cluster.now >= shop.offline_until);
            let is_claimed = |uid: &String| cluster.pods[uid].node == Some(node) && cluster.pods[uid].has_started;
            let never_ran = cluster
                .pods
                .keys()
                .find(|uid| is_claimed(uid) && !shop.has_run.contains(&cluster.pods[*uid].version.number));
            assert_eq!(never_ran, None, "the cluster was told of a version that has never run");
        }
        self.most_closed = self.most_closed.max(closed);

        let running: Vec<_> = self.shops.iter().flat_map(|shop| shop.device.running()).collect();
        self.was_mixed |= running.iter().any(|it| it.1 != running[0].1);
        match cluster.spec.shape {
            Shape::Recreate if ![Placement::Spreads, Placement::Gathers].contains(&cluster.spec.placement) => {
                assert!(!self.was_mixed, "two versions run: {running:?}");
            }
            Shape::Recreate | Shape::StatefulSet => {
                assert!(running.len() <= cluster.spec.replicas, "a pod runs twice: {running:?}")
            }
            Shape::DaemonSet => {
                assert!(self.shops.iter().all(|it| it.device.running().count() <= 1), "two run: {running:?}")
            }
            Shape::Surge | Shape::Rolling => {}
        }
    }
}
