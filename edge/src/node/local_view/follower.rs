//! Makes a new plan whenever the kubelet or the replica has news, and gives it to the engine.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use super::inputs::{Inputs, fingerprint};
use super::plan::Plan;
use super::pod::Pod;
use super::service::Surroundings;
use super::statuses::{Gets, Patch, Statuses};
use crate::data_dir::DataDir;
use crate::node::certificates::ServerCertificate;
use crate::node::progress::Reported;
use crate::replica::input::Command;
use crate::serve::upstream::Upstream;

/// It is apart from the replica, since the cloud cannot send it again.
pub const FILE: &str = "pod-status.json";
const REVIEW_INTERVAL: Duration = Duration::from_secs(10);
const MAX_COMPLAINTS: usize = 256;

pub enum News {
    /// The kubelet has got this pod.
    Shown(Box<Pod>),
    /// With whom to tell once readers see what follows from it.
    Patched(Box<Patch>, oneshot::Sender<()>),
    /// With whom to tell once local status is erased.
    Revoked(oneshot::Sender<()>),
}

pub struct Follower {
    upstream: Upstream,
    data: DataDir,
    node_name: String,
    api: SocketAddr,
    certificate: Arc<ServerCertificate>,
    /// The reader's thread updates them while the follower waits.
    inputs: Arc<Mutex<Inputs>>,
    statuses: Statuses,
    pub reported: watch::Sender<Reported>,
    /// What the engine has.
    plan: Option<Arc<Plan>>,
    /// What has been logged. The kubelet repeats a patch for as long as the link is down.
    complaints: BTreeSet<String>,
}

impl Follower {
    pub fn new(upstream: Upstream, data: DataDir, node_name: &str, certificate: Arc<ServerCertificate>) -> Self {
        let inputs = Arc::new(Mutex::new(Inputs::new(node_name)));
        let statuses = data.load_or_default(FILE, Statuses::from_file, "the kubelet will report its pods again");
        let (node_name, api) = (node_name.into(), certificate.address());
        let (reported, complaints) = (watch::Sender::new(statuses.reported()), BTreeSet::new());
        Self { upstream, data, node_name, api, certificate, inputs, statuses, reported, plan: None, complaints }
    }

    pub async fn run(mut self, mut news: mpsc::Receiver<News>) {
        let mut changes = self.upstream.replica.changes();
        let mut seen = None;
        loop {
            let changed = async { changes.wait_for(|catalog| Some(fingerprint(catalog)) != seen).await.is_ok() };
            let patched = tokio::select! {
                news = news.recv() => match news {
                    Some(News::Shown(pod)) => {
                        self.statuses.note_shown(*pod, Instant::now());
                        continue;
                    }
                    Some(News::Patched(patch, done)) => Some((patch, done)),
                    Some(News::Revoked(done)) => {
                        self.erase().await;
                        let _ = done.send(());
                        continue;
                    }
                    None => return,
                },
                is_alive = changed => if is_alive { None } else { return },
                () = tokio::time::sleep(REVIEW_INTERVAL), if self.statuses.is_waiting() => None,
            };
            seen = Some(fingerprint(&self.upstream.replica.catalog()));
            self.refresh(patched.as_ref().map(|(patch, _)| &**patch)).await;
            if let Some((_, done)) = patched {
                let _ = done.send(());
            }
        }
    }

    /// Resolves once readers see the result.
    pub async fn refresh(&mut self, patch: Option<&Patch>) {
        let (replica, inputs) = (self.upstream.replica.clone(), self.inputs.clone());
        let is_stored = self.upstream.replica.read(move || inputs.lock().update(&replica).is_some()).await;
        if let Some(patch) = patch {
            self.apply(patch);
        }
        let plan = is_stored.then(|| Arc::new(self.make_plan()));
        if let Some(file) = self.statuses.take_file() {
            self.reported.send_replace(self.statuses.reported());
            self.save(file).await;
        }
        // What is damaged is fetched again. Until then the last word on this node's pods is better than the cluster's.
        let is_awaited = !is_stored && self.inputs.lock().are_granted(&self.upstream.replica.catalog());
        if !is_awaited && (plan.is_none() || plan != self.plan) {
            self.plan = plan.clone();
            self.upstream.replica.carry_out(Command::Derive(plan.map(|plan| plan as _))).await;
        }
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
        let running = pods.iter().filter(|(_, status)| !status.has_ended).map(|(pod, _)| pod.uid.clone());
        Plan {
            node_name: self.node_name.clone(),
            api: self.api,
            endpoints: endpoints.collect(),
            running: running.collect(),
        }
    }

    async fn save(&mut self, file: Vec<u8>) {
        let data = self.data.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || data.write(FILE, &file)).await {
            self.statuses.note_unsaved();
            self.complain(format!("the pods' local status will not outlast a restart: {}", error.root_cause()));
        }
    }

    async fn erase(&mut self) {
        *self.inputs.lock() = Inputs::new(&self.node_name);
        self.statuses = Statuses::default();
        self.reported.send_replace(self.statuses.reported());
        let data = self.data.clone();
        let _ = tokio::task::spawn_blocking(move || data.erase(FILE)).await;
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
