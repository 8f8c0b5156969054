//! Starts `holdfast-edge host`: prepares a device that has just booted, and then serves the agent until SIGTERM.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use holdfast_common::process::{self, one_line};
use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::images::ImageCollector;
use super::network::Network;
use super::runtime::Containerd;
use super::server::Server;
use super::system::{self, blocking};
use super::{clock, joined, pod_network, resolvers};

/// The kubelet waits for this helper, and is of no use without containerd.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(30);
const RUNTIME_POLL: Duration = Duration::from_millis(100);
/// For what costs no more than a system call while nothing has changed.
const OFTEN: Duration = Duration::from_secs(1);
const SELDOM: Duration = Duration::from_secs(15);

pub async fn run(data_dir: PathBuf, containerd: Containerd) -> anyhow::Result<()> {
    ensure!(system::is_root(), "run it as root");
    let terminated = process::termination()?;
    let (needs, needed) = watch::channel(None);
    let (addresses, polled) = watch::channel(None);
    let server = Server::new(data_dir, containerd.clone(), needs, polled);
    let mut network = Network::open(addresses)?;
    let mut collector = ImageCollector::new(containerd.clone());
    let current = || needed.borrow().clone();

    let keep_network = every(OFTEN, "keep the node's address and routes", async || network.keep(current()).await);
    let keep_rest = async {
        prepare(&containerd).await;
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        tokio::join!(
            every(SELDOM, "keep what `join` has set up", async || joined::keep(&containerd, current()).await),
            every(SELDOM, "give pods the name servers", async || resolvers::keep(&containerd, current()).await),
            every(SELDOM, "remove unused images", async || collector.collect(current()).await),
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
            report("check the clock", clock::advance(containerd).await);
            report("check the pod network's records", blocking(pod_network::remove_empty_results).await);
        }
    }
}

/// Repeats a step for ever. A failure is logged when it is new.
async fn every(period: Duration, what: &str, mut step: impl AsyncFnMut() -> anyhow::Result<()>) {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last_failure = None;
    loop {
        ticks.tick().await;
        let failure = step().await.err().map(|error| one_line(&format!("{error:#}")));
        if let Some(error) = failure.as_ref().filter(|_| failure != last_failure) {
            tracing::warn!(error, "cannot {what}");
        }
        last_failure = failure;
    }
}
