//! Tells a device what would come of its join, so that it can check everything before it changes anything.

use std::time::SystemTime;

use holdfast_proto::api::json::scalar;
use holdfast_proto::api::node::EDGE_LABEL;
use holdfast_proto::wire::{Failure, Inquiry, Prospect, Refusal};

use super::Hub;
use crate::apiserver::{Actor, NODE_USER_PREFIX};
use crate::identity::join::is_foreign_node;

impl Hub {
    /// Nothing is told without a valid token or key.
    pub(super) async fn answer(&self, inquiry: &Inquiry, key_hash: &str) -> Result<Prospect, Refusal> {
        let mut prospect = self.members.inquire(inquiry, key_hash).await?;
        if prospect.kubelet {
            prospect.hindrance = self.hindrance(&inquiry.node_name).await?;
        }
        let version = self.api.get(&Actor::Cloud, "/version", "application/json").await.map_err(later)?;
        Ok(Prospect {
            kubernetes_version: scalar(&version, "gitVersion").unwrap_or_default(),
            unix_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            dns_domain: self.dns_domain.clone().unwrap_or_default(),
            ..prospect
        })
    }

    /// Why the hub could not act as that node, with the remedy. Empty if it could.
    async fn hindrance(&self, name: &str) -> Result<String, Refusal> {
        let may_impersonate = async |resource, name| self.api.may_impersonate(resource, name).await.map_err(later);
        Ok(if !may_impersonate("groups", "system:nodes").await? {
            "the chart does not let edges be nodes: upgrade it with --set kubelet.enabled=true".into()
        } else if may_impersonate("users", &format!("{NODE_USER_PREFIX}{name}")).await? {
            String::new()
        } else if !self.node_names.adds_names() {
            format!("the chart does not let {name} be a node: add it to kubelet.nodeNames")
        } else if is_foreign_node(&self.api.client(), name).await? {
            format!(
                "a Node that is no edge's has this name: if it is this device, run kubectl label node {name} {EDGE_LABEL}=true"
            )
        } else {
            String::new()
        })
    }
}

fn later(why: Failure) -> Refusal {
    Refusal::try_later(why.message())
}
