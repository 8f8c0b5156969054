//! The hub's part in rollouts: it tells each node which of its pods are outdated and what replaces them, whether a
//! deletion is an update, and whose turn it is. `docs/design/rollouts.md` has the whole picture.
//!
//! `watches` fill the `cache`, and `cluster` reads each workload that needs a look. `rules`, `pacing`, `fencing`
//! and `nomination` then decide.

mod cache;
mod cluster;
pub mod fence_leases;
pub mod fencing;
pub mod kinds;
pub mod nomination;
pub mod pacing;
mod rules;
mod session;
pub mod situation;
mod template;
mod watches;
pub mod workload;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, future, stream};
use holdfast_common::tasks::Tasks;
use holdfast_proto::api::workload::WorkloadRef;
use holdfast_proto::wire::rollouts::{Turn, Verdict};
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::cache::Cache;
use self::cluster::Cluster;
use self::pacing::{Pacing, Turns};
pub use self::session::Sessions;
use self::watches::{Readiness, Watches};
use self::workload::Workload;
use super::joined::JoinedNodes;
use super::runner::{self, Reconciler};
use crate::apiserver::ApiServer;
use crate::identity::edge_node::EdgeNode;
use crate::identity::watch::Observer;

/// How often a rollout is looked at while nothing happens. A pod becomes available by waiting, and another replica
/// may have taken a turn back.
const TICK: Duration = Duration::from_secs(3);

/// The controller of rollouts. Each replica decides for the nodes that are connected to it.
pub(crate) struct Rollouts {
    cluster: Cluster,
    pub sessions: Sessions,
    /// The workloads that are looked at with each [`TICK`].
    under_way: Mutex<BTreeMap<WorkloadRef, UnderWay>>,
}

/// Why a workload needs a look from time to time.
#[derive(Clone, Copy, PartialEq)]
enum UnderWay {
    /// A node at this replica keeps a deleted pod.
    Replacing,
    /// A node has a turn, or one at this replica waits for one.
    Paced,
}

impl Rollouts {
    /// Starts the controller. It watches nothing until an edge has joined as a node. `namespace` is the hub's.
    pub fn start(tasks: &mut Tasks, api: &ApiServer, namespace: &str, joined: Arc<JoinedNodes>) -> Arc<Self> {
        let cluster = Cluster { api: api.clone(), leases: kube::Api::namespaced(api.client(), namespace) };
        let sessions = Sessions {
            cache: watch::Sender::new(Cache::default()),
            readiness: watch::Sender::new(Readiness::default()),
            windows: watch::Sender::new(HashMap::new()),
        };
        let rollouts = Arc::new(Self { cluster, sessions, under_way: Mutex::default() });
        tasks.spawn("workloads", (rollouts.clone(), joined), |(rollouts, joined)| rollouts.watch(joined).boxed());
        runner::spawn(tasks, rollouts.clone());
        rollouts
    }

    async fn watch(&self, joined: &JoinedNodes) {
        // The windows are known by then too.
        drop(joined.changes().await);
        joined.any().await;
        let Sessions { cache, readiness, .. } = &self.sessions;
        Watches { api: &self.cluster.api, leases: &self.cluster.leases, cache, readiness }.run().await;
    }

    /// Changes the cache without waking those who wait for due workloads.
    fn edit<T>(&self, change: impl FnOnce(&mut Cache) -> T) -> Option<T> {
        let mut result = None;
        self.sessions.cache.send_if_modified(|cache| {
            result = Some(change(cache));
            false
        });
        result
    }

    /// Gives the workload as it was after all that the cache has of its pods, with the epoch of that.
    async fn read(&self, name: &WorkloadRef) -> anyhow::Result<(u64, Option<Arc<Workload>>)> {
        let (epoch, earlier, may_exist) = {
            let cache = self.sessions.cache.borrow();
            let known = cache.workloads.get(name);
            let epoch = known.map_or(0, |known| known.epoch);
            let earlier = known.and_then(|known| known.read.clone()).filter(|(read_in, _)| *read_in == epoch);
            (epoch, earlier, cache.marks.contains_key(name))
        };
        let mut workload = match earlier {
            Some((_, workload)) => workload,
            None if may_exist => self.cluster.workload(name).await?.map(Arc::new),
            None => None,
        };
        if let Some(workload) = workload.as_mut().filter(|it| it.is_exclusive()) {
            for claim in self.unread_claims(name, workload) {
                let affinity = self.cluster.volume_affinity(&name.namespace, &claim).await?;
                Arc::make_mut(workload).volumes.insert(claim, affinity);
            }
        }
        self.edit(|cache| cache.workloads.get_mut(name).map(|known| known.read = Some((epoch, workload.clone()))));
        Ok((epoch, workload))
    }

    /// Gives the claims that may tie a successor to one of this replica's nodes.
    fn unread_claims(&self, name: &WorkloadRef, workload: &Workload) -> BTreeSet<String> {
        let cache = self.sessions.cache.borrow();
        let situation = cache.situation(name, Some(workload), now());
        let nodes = situation.reports.keys().filter(|node| situation.rollout_on(node).is_some());
        let pods: Vec<_> = nodes.flat_map(|node| situation.subjects(node)).map(|subject| subject.pod).collect();
        let claims = pods.iter().filter(|pod| workload.would_replace(pod)).flat_map(|pod| workload.claims(pod));
        claims.filter(|claim| !workload.volumes.contains_key(claim)).collect()
    }

    /// Brings the stored turns up to date, and gives them. A workload that is no longer paced loses its Lease.
    async fn take_turns(&self, name: &WorkloadRef, workload: Option<&Workload>) -> anyhow::Result<Turns> {
        let stored = self.cluster.turns(name).await?;
        let turns = {
            let cache = self.sessions.cache.borrow();
            Pacing::of(&cache.situation(name, workload, now())).map(|it| it.next(&stored.turns)).unwrap_or_default()
        };
        if self.cluster.store(name, &stored, &turns).await? {
            return Ok(turns);
        }
        self.sessions.cache.send_modify(|cache| _ = cache.due.insert(name.clone()));
        Ok(stored.turns)
    }

    /// Writes the workload's fences. The watch then brings them into the cache, and the workload is due again.
    async fn fence(&self, name: &WorkloadRef, workload: Option<&Workload>) -> anyhow::Result<()> {
        let (wanted, present) = {
            let cache = self.sessions.cache.borrow();
            let situation = cache.situation(name, workload, now());
            (fencing::fences(&situation), situation.fences)
        };
        for (pod, fence) in wanted {
            let is_to_exist = !fence.holders.is_empty();
            if present.get(&pod) != Some(&fence) || !is_to_exist {
                let lease = fence_leases::write(&(name.clone(), pod), &fence)?;
                self.cluster.write_lease(&lease, is_to_exist).await.context("cannot write a fence")?;
            }
        }
        Ok(())
    }

    /// Nominates nodes for the successors that a fence has refused.
    async fn nominate(&self, name: &WorkloadRef, workload: Option<&Workload>) -> anyhow::Result<()> {
        let wanted: Vec<_> = {
            let cache = self.sessions.cache.borrow();
            let situation = cache.situation(name, workload, now());
            nomination::nominations(&situation).into_iter().map(|(pod, node)| (pod.clone(), node.to_owned())).collect()
        };
        for (pod, node) in wanted {
            self.cluster.nominate(&name.namespace, &pod, &node, now()).await?;
        }
        Ok(())
    }

    /// Tells the nodes, unless the workload may have changed since it was read in `epoch`. It is due again then.
    fn tell(&self, name: &WorkloadRef, epoch: u64, workload: Option<&Workload>, turns: &Turns) -> Option<UnderWay> {
        let tell = |cache: &mut Cache| {
            if cache.workloads.get(name).is_some_and(|known| known.epoch != epoch) {
                return self.under_way.lock().get(name).copied();
            }
            let situation = cache.situation(name, workload, now());
            let pacing = Pacing::of(&situation);
            let mut rollouts = Vec::new();
            for &node in situation.reports.keys() {
                let mut rollout = situation.rollout_on(node);
                if let Some((pacing, rollout)) = pacing.as_ref().zip(rollout.as_mut()) {
                    pacing.fill_in(node, turns, rollout);
                }
                rollouts.push((node.to_owned(), rollout));
            }
            let verdicts = || rollouts.iter().flat_map(|(_, rollout)| rollout).flat_map(|it| &it.pods);
            let under_way = if verdicts().any(|pod| pod.turn() != Turn::NotNeeded) {
                Some(UnderWay::Paced)
            } else {
                verdicts().any(|pod| pod.verdict() == Verdict::Replaced).then_some(UnderWay::Replacing)
            };
            cache.tell(name, rollouts);
            under_way
        };
        let under_way = self.edit(tell).flatten();
        if turns.holders.is_empty() { under_way } else { Some(UnderWay::Paced) }
    }

    /// Deals with a workload that needs no read: one without a pod at this replica, as most are, or one that does not
    /// exist. The runner remembers each name that it gets, and an edge can invent any number.
    fn settle_at_once(&self, name: &WorkloadRef) -> bool {
        let (is_of_concern, exists, epoch) = {
            let cache = self.sessions.cache.borrow();
            (
                cache.concerns_replica(name),
                cache.marks.contains_key(name),
                cache.workloads.get(name).map_or(0, |it| it.epoch),
            )
        };
        let has_fences = self.sessions.cache.borrow().fences.contains_key(name);
        let needs_read = self.under_way.lock().contains_key(name) || (is_of_concern && exists) || has_fences;
        if !needs_read {
            self.tell(name, epoch, None, &Turns::default());
        }
        !needs_read
    }

    /// Whether a node at this replica asks for a turn.
    fn has_tickets(&self, name: &WorkloadRef) -> bool {
        let cache = self.sessions.cache.borrow();
        cache.situation(name, None, 0).reports.values().flat_map(|report| &report.pods).any(|pod| pod.ticket != 0)
    }
}

fn now() -> i64 {
    Timestamp::now().as_second()
}

impl Reconciler for Rollouts {
    const TASK: &str = "look at a workload's rollout";

    async fn triggers(self: Arc<Self>) -> BoxStream<'static, String> {
        let _ = self.sessions.readiness.subscribe().wait_for(Readiness::is_ready).await;
        let changes = stream::unfold(self.clone(), async |rollouts| {
            let _ = rollouts.sessions.cache.subscribe().wait_for(|cache| !cache.due.is_empty()).await;
            Some((rollouts.edit(|cache| std::mem::take(&mut cache.due))?, rollouts))
        });
        let ticks = stream::unfold(self.clone(), async |rollouts| {
            tokio::time::sleep(TICK).await;
            let under_way = rollouts.under_way.lock().keys().cloned().collect();
            Some((under_way, rollouts))
        });
        let due = stream::select(changes, ticks).flat_map(stream::iter);
        due.filter(move |name| future::ready(!self.settle_at_once(name))).map(|name| name.to_string()).boxed()
    }

    async fn reconcile(&self, name: &str) -> anyhow::Result<()> {
        let name: WorkloadRef = name.parse()?;
        let was_paced = self.under_way.lock().get(&name) == Some(&UnderWay::Paced);
        let (epoch, workload) = self.read(&name).await?;
        let workload = workload.as_deref();
        let has_tickets = workload.is_some_and(|it| it.budget.is_some()) && self.has_tickets(&name);
        // A verdict must not wait for a Lease that cannot be written.
        let turns =
            if was_paced || has_tickets { self.take_turns(&name, workload).await } else { Ok(Turns::default()) };
        let why = self.tell(&name, epoch, workload, turns.as_ref().unwrap_or(&Turns::default()));
        self.fence(&name, workload).await?;
        self.nominate(&name, workload).await?;
        turns?;
        let mut under_way = self.under_way.lock();
        under_way.remove(&name);
        under_way.extend(why.map(|why| (name, why)));
        Ok(())
    }
}

impl Observer for Rollouts {
    fn note(&self, name: &str, edge: Option<&EdgeNode>) {
        let window = edge.and_then(|edge| edge.spec.update_window.clone());
        self.sessions.windows.send_if_modified(|windows| {
            let is_news = windows.get(name) != window.as_ref();
            windows.remove(name);
            windows.extend(window.map(|window| (name.into(), window)));
            is_news
        });
    }

    fn listed(&self, names: &HashSet<String>) {
        self.sessions.windows.send_modify(|windows| windows.retain(|name, _| names.contains(name)));
    }
}
