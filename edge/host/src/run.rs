//! Starts `holdfast-edge host`: prepares a device that has just booted, and then serves the agent until SIGTERM.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use holdfast_agent::host_api::Needs;
use holdfast_common::process::{self, one_line};
use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::images::ImageCollector;
use super::inspection::Failures;
use super::network::Network;
use super::runtime::Containerd;
use super::server::Server;
use super::system::{self, blocking};
use super::{clock, joined, pod_network, resolvers};

/// The kubelet waits for this helper, and is of no use without containerd.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(240);
const RUNTIME_POLL: Duration = Duration::from_millis(100);
/// For what costs no more than a system call while nothing has changed.
const OFTEN: Duration = Duration::from_secs(1);
const SELDOM: Duration = Duration::from_secs(15);

/// Runs the root helper until SIGTERM.
pub async fn run(data_dir: PathBuf, containerd: Containerd) -> anyhow::Result<()> {
    ensure!(system::is_root(), "run it as root");
    let terminated = process::termination()?;
    let (needs, needed) = watch::channel(None);
    let (addresses, polled) = watch::channel(None);
    let failures = Failures::default();
    let server = Server::new(data_dir, containerd.clone(), failures.clone(), needs, polled);
    let mut network = Network::open(addresses)?;
    let mut collector = ImageCollector::new(containerd.clone());
    let each = |period, what, failures| Loop { period, what, failures, needed: needed.clone() };

    let of_network = each(OFTEN, "keep the node's address and routes", Some(&failures));
    let keep_network = of_network.run(async |needs| network.keep(needs).await);
    let keep_rest = async {
        prepare(&containerd).await;
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        let of_join = each(SELDOM, "keep what `join` has set up", Some(&failures));
        tokio::join!(
            of_join.run(async |needs| joined::keep(&containerd, needs).await),
            each(SELDOM, "give pods the name servers", None)
                .run(async |needs| resolvers::keep(&containerd, needs).await),
            each(SELDOM, "remove unused images", None).run(async |needs| collector.collect(needs).await),
        )
    };
    tokio::select! {
        _ = async { tokio::join!(server.run(), keep_network, keep_rest) } => {}
        () = terminated => tracing::info!("stopping"),
    }
    Ok(())
}

/// What must be done before the kubelet starts. A failure must not keep it from starting.
async fn prepare(containerd: &Containerd) {
    let report = |what: &str, outcome: anyhow::Result<()>| {
        outcome.unwrap_or_else(|error| tracing::warn!(error = one_line(&format!("{error:#}")), "cannot {what}"));
    };
    report("update the kubelet's settings", blocking(joined::upgrade).await);
    let is_up = async {
        while containerd.sandboxes().await.is_err() {
            sleep(RUNTIME_POLL).await;
        }
    };
    let _ = timeout(RUNTIME_PATIENCE, is_up).await;
    match containerd.sandboxes().await {
        Ok(sandboxes) if sandboxes.iter().any(|it| it.is_ready()) => {}
        // No pod runs, so the device has just booted.
        _ => {
            report("check the clock", clock::reconcile(containerd).await);
            report("check the pod network's records", blocking(pod_network::remove_empty_results).await);
        }
    }
}

/// Repeats a step for ever: after each period, and whenever the needs change.
struct Loop<'a> {
    period: Duration,
    what: &'static str,
    /// A failure is logged when it is new. If it would keep pods from working, it is here too while it lasts.
    failures: Option<&'a Failures>,
    needed: watch::Receiver<Option<Arc<Needs>>>,
}

impl Loop<'_> {
    async fn run(self, mut step: impl AsyncFnMut(Option<Arc<Needs>>) -> anyhow::Result<()>) {
        let Self { period, what, failures, mut needed } = self;
        let mut last_failure = None;
        loop {
            let needs = needed.borrow_and_update().clone();
            let failure = step(needs).await.err().map(|error| one_line(&format!("{error:#}")));
            if let Some(error) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!(error, "cannot {what}");
            }
            match (failures, &failure) {
                (Some(failures), Some(why)) => _ = failures.lock().insert(what, why.clone()),
                (Some(failures), None) => _ = failures.lock().remove(what),
                (None, _) => {}
            }
            last_failure = failure;
            let _ = timeout(period, needed.changed()).await;
        }
    }
}
