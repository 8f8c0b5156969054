//! The agent's side of the root helper: tells it what the pods need, and follows the device's address.

mod restarts;
mod stock;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use self::restarts::{KubeletRestarts, PodRestarts};
use self::stock::Stock;
use super::context::NodeContext;
use super::pods::Pods;
use super::stored;
use crate::controller::{Action, Controller, Trigger};
use crate::host_api::{Needs, Polled, Request};
use crate::serve::replay::{EventType, Replay};

const TICK: Duration = Duration::from_secs(1);
/// No pod is restarted for an address that lasts less, as during a short failover. The kubelet has it by then too.
const SETTLE: Duration = Duration::from_secs(10);

/// The controller that keeps the root helper up to date, and has it restart pods and the kubelet.
pub struct HostSync {
    pub node: Arc<NodeContext>,
    pub state: State,
}

/// The fingerprint of the catalog, and the pods.
type Sources = (u64, Option<Arc<Pods>>);

/// What is remembered from one step to the next.
#[derive(Default)]
pub struct State {
    /// With what it was read from.
    stock: Option<(Sources, Stock)>,
    /// What the helper has.
    told: Option<Needs>,
    /// The Node's addresses as the kubelet has been sent them.
    shown: Vec<IpAddr>,
    shown_since: Option<Instant>,
    pods: PodRestarts,
    kubelet: KubeletRestarts,
}

impl Controller for HostSync {
    const NAME: &str = "keep the root helper up to date";

    /// The helper only answers, so it is polled.
    fn triggers(&self) -> Vec<Trigger> {
        Vec::new()
    }

    /// A failure is no error here: a device may have no helper, and the verdict on a reboot says so.
    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        if let Err(error) = self.step().await {
            tracing::debug!(%error, "the root helper is not up to date");
        }
        Ok(Action::Requeue(TICK))
    }
}

impl HostSync {
    async fn step(&mut self) -> anyhow::Result<()> {
        let Self { node, state } = self;
        let Polled { has_needs, addresses } = node.host.call(&Request::Poll).await?;
        let device = node.addresses.device.borrow().clone();
        let device = addresses.map_or(device.clone(), |addresses| device.updated(addresses));
        node.addresses.device.send_if_modified(|old| std::mem::replace(old, device.clone()) != device);

        let pods = node.pods.latest();
        let seen = (stored::fingerprint(&node.upstream.replica.catalog(), Stock::RESOURCES), pods.clone());
        let stock = match &mut state.stock {
            Some((at, stock)) if *at == seen => stock,
            other => &other.insert((seen, Stock::read(&node.upstream.replica, &node.name, pods.as_deref()).await)).1,
        };
        let current: Vec<_> = stock.needs.node_addresses.iter().map(|&ip| device.current(ip)).collect();
        let needs = Needs { node_addresses: current.clone(), ..stock.needs.clone() };
        if !has_needs || state.told.as_ref() != Some(&needs) {
            node.host.call::<()>(&Request::SetNeeds(needs.clone())).await?;
            state.told = Some(needs);
        }

        // A watch that is between two connections misses a replay, so it is repeated while the stored Node is out of
        // date.
        if current != state.shown || current != stock.needs.node_addresses {
            let object = stored::node(&node.name);
            let _ = node.replays.send(Replay { event: EventType::Modified, object, uid: stock.node_uid.clone() });
        }
        if std::mem::replace(&mut state.shown, current.clone()) != current {
            state.shown_since = Some(Instant::now());
        }
        if state.shown_since.is_some_and(|since| since.elapsed() >= SETTLE) {
            let due = {
                let reported = node.reported.as_ref().map(watch::Receiver::borrow);
                state.pods.due(&stock.address_users, reported.as_deref(), &current, &device, Instant::now())
            };
            for uid in due {
                tracing::info!(uid, "a pod is restarted, since it has an address that the device has lost");
                node.host.call::<()>(&Request::RestartPod(uid)).await?;
            }
        }

        let is_node_gone = stock.is_node_gone && node.upstream.link.why_unusable().is_none();
        if state.kubelet.is_due(is_node_gone, Instant::now()) {
            tracing::warn!("the Node is gone, so the kubelet is restarted to register it again");
            node.host.call::<()>(&Request::RestartKubelet).await?;
        }
        Ok(())
    }
}
