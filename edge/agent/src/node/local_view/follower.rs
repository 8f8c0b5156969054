//! Makes a new plan whenever the kubelet or the replica has news, and gives it to the engine.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_proto::wire::Verb;
use holdfast_replica::auth::Caller;
use holdfast_replica::input::Command;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use super::inputs::Inputs;
use super::plan::Plan;
use super::pod::Pod;
use super::saved::SavedStatuses;
use super::service::Surroundings;
use super::statuses::{Gets, Patch, Statuses};
use crate::controller::{Action, Controller, Trigger, on_change};
use crate::ledger::{Persisted, Unwritten};
use crate::node::certificates::ServerCertificate;
use crate::node::pod_addresses::PodAddresses;
use crate::node::pods::PodView;
use crate::node::progress::Reported;
use crate::node::site::{Site, SiteHandle};
use crate::node::stored;
use crate::serve::upstream::Upstream;

const REVIEW_INTERVAL: Duration = Duration::from_secs(10);
const MAX_COMPLAINTS: usize = 256;

/// What the follower is told. Each is answered once it has had its effect.
pub enum News {
    /// The kubelet has patched a pod's status. `shown` is what its last get gave, and when.
    Patched { patch: Box<Patch>, shown: Option<Box<(Pod, Instant)>> },
    /// The edge is revoked, and local status is to be erased.
    Revoked,
}

/// The follower's end of the queue of news.
pub struct Inbox {
    pub news: mpsc::Receiver<(News, oneshot::Sender<()>)>,
    /// Changes after each that is sent.
    pub arrivals: watch::Receiver<()>,
}

/// The controller that keeps the local view.
pub struct Follower {
    upstream: Upstream,
    saved: Arc<Persisted<SavedStatuses>>,
    node_name: String,
    certificate: Arc<ServerCertificate>,
    inbox: Inbox,
    pods: PodView,
    site: watch::Receiver<Arc<Site>>,
    addresses: watch::Sender<PodAddresses>,
    /// The reader's thread updates them while the follower waits.
    inputs: Arc<Mutex<Inputs>>,
    statuses: Statuses,
    pub reported: watch::Sender<Reported>,
    /// What the engine has.
    plan: Option<Arc<Plan>>,
    /// What has been logged. The kubelet repeats a patch for as long as the link is down.
    complaints: BTreeSet<String>,
}

impl Controller for Follower {
    const NAME: &str = "keep the local view";

    fn triggers(&self) -> Vec<Trigger> {
        let stored = stored::on_change_of(&self.upstream.replica, Inputs::RESOURCES);
        vec![stored, self.pods.trigger(), on_change(self.inbox.arrivals.clone()), on_change(self.site.clone())]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let mut is_refreshed = false;
        while let Ok((news, done)) = self.inbox.news.try_recv() {
            match news {
                News::Patched { patch, shown } => {
                    if let Some(shown) = shown {
                        let (pod, at) = *shown;
                        self.statuses.note_shown(pod, at);
                    }
                    self.refresh(Some(&patch)).await;
                    is_refreshed = true;
                }
                News::Revoked => self.erase().await,
            }
            let _ = done.send(());
        }
        if !is_refreshed {
            self.refresh(None).await;
        }
        Ok(if self.statuses.is_waiting() { Action::Requeue(REVIEW_INTERVAL) } else { Action::AwaitChange })
    }
}

impl Follower {
    /// Starts from the saved statuses, without a plan.
    pub fn new(
        upstream: Upstream,
        saved: Arc<Persisted<SavedStatuses>>,
        node_name: &str,
        certificate: Arc<ServerCertificate>,
        inbox: Inbox,
        pods: PodView,
        site: &SiteHandle,
    ) -> Self {
        let statuses = Statuses::new(saved.read().pods.clone());
        Self {
            upstream,
            saved,
            node_name: node_name.into(),
            certificate,
            inbox,
            pods,
            site: site.site.subscribe(),
            addresses: site.pod_addresses.clone(),
            inputs: Arc::default(),
            reported: watch::Sender::new(statuses.reported()),
            statuses,
            plan: None,
            complaints: BTreeSet::new(),
        }
    }

    /// Reads the replica, applies the patch if there is one, and gives the engine the new plan. Resolves once readers
    /// see the result.
    pub async fn refresh(&mut self, patch: Option<&Patch>) {
        let (replica, inputs) = (self.upstream.replica.clone(), self.inputs.clone());
        let node_name = self.node_name.clone();
        let pods = self.pods.current().await;
        let update = move || inputs.lock().update(&replica, &node_name, &*pods?);
        let is_stored = self.upstream.replica.read(update).await.is_some();
        if let Some(patch) = patch {
            self.apply(patch);
        }
        let plan = is_stored.then(|| Arc::new(self.make_plan()));
        if let Some(said) = self.statuses.take_changed() {
            self.reported.send_replace(self.statuses.reported());
            if self.saved.change(Unwritten::Fails, move |saved| Ok((saved.changes_to(&said), ()))).await.is_err() {
                self.statuses.note_unsaved();
            }
        }
        // What is damaged is fetched again. Until then the last word on this node's pods is better than the cluster's.
        let is_awaited = !is_stored && self.may_list_pods();
        if !is_awaited && (plan.is_none() || plan != self.plan) {
            self.plan = plan.clone();
            self.upstream.replica.carry_out(Command::Derive(plan.map(|plan| plan as _))).await;
        }
    }

    /// Whether the kubelet may read its pods, whatever is stored of them.
    fn may_list_pods(&self) -> bool {
        self.upstream.replica.catalog().allows(&Caller::Kubelet, Verb::List, &stored::pods_of(&self.node_name))
    }

    fn apply(&mut self, patch: &Patch) {
        let Upstream { replica, link } = &self.upstream;
        let gets = if replica.catalog().fault.is_some() && link.why_unusable().is_none() {
            Gets::Forwarded
        } else {
            Gets::Stored
        };
        let applied = self.statuses.apply(patch, &self.inputs.lock().pods, gets, Instant::now());
        if let Err(why) = applied {
            let Patch { namespace, name, .. } = patch;
            self.complain(format!(
                "the kubelet's patch of the pod {namespace}/{name} is left out of the local view: {why}"
            ));
        }
    }

    fn make_plan(&mut self) -> Plan {
        let inputs = self.inputs.lock();
        let is_current = inputs.are_pods_current && self.upstream.link.why_unusable().is_none();
        self.statuses.review(&inputs.pods, is_current, Instant::now());
        // Before any slice leads there.
        self.certificate.cover(&inputs.cluster_ips);

        let minor_version = self.upstream.replica.catalog().discovery.minor_version.unwrap_or(u32::MAX);
        let around = Surroundings { node_name: &self.node_name, zone: inputs.zone.as_deref(), minor_version };
        let pods: Vec<_> = inputs.pods.iter().map(|pod| (pod, self.statuses.of(pod))).collect();
        let endpoints = inputs.services.selecting.iter().map(|(group, service)| {
            let selected = pods.iter().filter(|(pod, _)| service.selects(pod));
            (group.clone(), selected.flat_map(|(pod, status)| service.endpoints(pod, status, &around)).collect())
        });
        let running = pods.iter().filter(|(_, status)| !status.has_ended);
        let by_uid = running.clone().map(|(pod, status)| (pod.uid.clone(), status.addresses.clone())).collect();
        self.addresses.send_replace(PodAddresses { cidrs: inputs.pod_cidrs.clone(), by_uid });
        Plan {
            node_name: self.node_name.clone(),
            api: self.certificate.address,
            endpoints: endpoints.collect(),
            running: running.map(|(pod, _)| pod.uid.clone()).collect(),
            site: self.site.borrow().clone(),
        }
    }

    async fn erase(&mut self) {
        *self.inputs.lock() = Inputs::default();
        self.statuses = Statuses::default();
        self.reported.send_replace(self.statuses.reported());
        self.saved.erase().await;
    }

    fn complain(&mut self, text: String) {
        if self.complaints.len() >= MAX_COMPLAINTS {
            self.complaints.clear();
        }
        let text = holdfast_common::process::one_line(&format!("{text:.600}"));
        if self.complaints.insert(text.clone()) {
            tracing::warn!("{text}");
        }
    }
}
