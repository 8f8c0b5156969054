//! Tells a device what would come of its join, so that it can check everything before it changes anything.

use std::time::SystemTime;

use holdfast_proto::api::json::scalar;
use holdfast_proto::wire::{Failure, Inquiry, Prospect, Refusal};
use serde_json::json;

use super::Hub;
use crate::apiserver::Actor;

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

impl Hub {
    /// Nothing is told without a valid token or key.
    pub(super) async fn answer(&self, inquiry: &Inquiry, key_hash: &str) -> Result<Prospect, Refusal> {
        let mut prospect = self.members.inquire(inquiry, key_hash).await?;
        let later = |why: Failure| Refusal::try_later(why.message());
        if prospect.kubelet {
            prospect.hindrance = self.hindrance(&inquiry.node_name).await.map_err(later)?;
        }
        let version = self.api.get(&Actor::Cloud, "/version", "application/json").await.map_err(later)?;
        Ok(Prospect {
            kubernetes_version: scalar(&version, "gitVersion").unwrap_or_default(),
            unix_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            dns_domain: self.dns_domain.clone().unwrap_or_default(),
            ..prospect
        })
    }

    async fn hindrance(&self, name: &str) -> Result<String, Failure> {
        Ok(if !self.may_impersonate("groups", "system:nodes").await? {
            "the chart does not let edges be nodes: upgrade it with --set kubelet.enabled=true".into()
        } else if !self.may_impersonate("users", &format!("system:node:{name}")).await? {
            format!("the chart does not let {name} be a node: add it to kubelet.nodeNames")
        } else {
            String::new()
        })
    }

    async fn may_impersonate(&self, resource: &str, name: &str) -> Result<bool, Failure> {
        let attributes = json!({ "verb": "impersonate", "resource": resource, "name": name });
        let review = json!({ "spec": { "resourceAttributes": attributes } }).to_string();
        let reply = self.api.post(&Actor::Cloud, REVIEWS, review.into()).await?;
        Ok(scalar(&reply, "status.allowed").as_deref() == Some("true"))
    }
}
