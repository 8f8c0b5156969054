//! Has the cluster's copy of this Node name the tunnel for as long as the hub offers one, and no longer.
//! It also writes the device's address there, when that has changed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::anyhow;
use holdfast_proto::wire::{Failure, Verb};
use serde_json::Value;

use super::Consent;
use crate::controller::{Action, Controller, Trigger, on_change, on_link};
use crate::node::context::NodeContext;
use crate::node::kinds::node::Node;
use crate::node::{addresses, as_node, stored};
use crate::serve::upstream::Upstream;

const MAX_REPLY: usize = 4 << 20;

/// The controller that writes the Node's addresses.
pub struct NodeStatusController {
    pub node: Arc<NodeContext>,
    pub consent: Consent,
    pub kubelet_port: u16,
    /// The last patch that the apiserver has answered, and the number of that connection.
    pub answered: Option<(Value, u64)>,
}

impl Controller for NodeStatusController {
    const NAME: &str = "write the Node's addresses";

    fn triggers(&self) -> Vec<Trigger> {
        let Upstream { replica, link } = &self.node.upstream;
        vec![
            stored::on_change_of(replica, &["nodes"]),
            on_link(link),
            on_change(self.node.addresses.device.subscribe()),
        ]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let terms = self.node.upstream.link.current_terms();
        let node = self.stored().await.unwrap_or_default();
        let hub = terms.and_then(|terms| terms.tunnel).filter(|_| self.consent == Consent::Given);
        let is_in_use = (hub.is_some() && !node.metadata.name.is_empty()) || addresses::names_hub(&node);
        self.node.addresses.is_in_use.store(is_in_use, Ordering::Relaxed);

        let device = self.node.addresses.device.borrow().clone();
        let patch = terms.and_then(|_| addresses::patch(&node, hub, self.kubelet_port, &device));
        let Some(patch) = patch else { return Ok(Action::AwaitChange) };
        let sent = (patch.clone(), self.node.upstream.link.connection_count());
        // A patch names the Node's version, so the same one again means that the newer Node is still on its way.
        if self.answered.as_ref() == Some(&sent) {
            return Ok(Action::AwaitChange);
        }
        self.send(patch).await.map_err(|why| anyhow!(why.message()))?;
        self.answered = Some(sent);
        // Also after a success, in case someone else writes the Node back each time.
        Ok(Action::BackOff)
    }
}

impl NodeStatusController {
    async fn stored(&self) -> Option<Node> {
        let replica = self.node.upstream.replica.clone();
        let scope = stored::node(&self.node.name).into();
        self.node.upstream.replica.read(move || stored::object(&stored::open(&replica, Verb::Get, scope)?)).await
    }

    async fn send(&self, patch: Value) -> Result<(), Failure> {
        let target = format!("{}/status", stored::node(&self.node.name).object_path(&self.node.name));
        let request = as_node::request("PATCH", target, &patch);
        match self.node.upstream.fetch(request, MAX_REPLY).await? {
            // After a conflict the newer Node is on its way.
            reply if matches!(reply.code, 200 | 409) => Ok(()),
            reply => Err(Failure::answer(reply)),
        }
    }
}
