//! Keeps the names of the nodes that the hub may impersonate in a ClusterRole, since RBAC has no wildcard for names.
//!
//! The chart's admission policies allow nothing else in that role, and no Node that is not an edge's. They are what
//! binds a stolen hub; this only keeps an honest one within them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use holdfast_proto::api::node::EDGE_LABEL;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::rbac::v1::{ClusterRole, PolicyRule};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::watch;

use super::joined::JoinedNodes;
use super::runner::Reconciler;
use crate::apiserver::{ApiServer, NODE_USER_PREFIX};
use crate::identity::edge_node::EdgeNode;
use crate::transport::follow_object;

const ROLE: &str = "holdfast-cloud-nodes";
/// How long a node that has just joined waits for its name to count.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const REVIEW_PAUSE: Duration = Duration::from_millis(50);

enum Role {
    Unknown,
    /// The chart lets no edge be a node, or names the nodes itself.
    Absent,
    Has(BTreeSet<String>),
}

/// The controller of the ClusterRole that lets the hub act as edges' nodes.
pub struct NodeNames {
    api: ApiServer,
    joined: Arc<JoinedNodes>,
    role: watch::Sender<Role>,
}

fn names_in(role: &ClusterRole) -> BTreeSet<String> {
    let users = role.rules.iter().flatten().flat_map(|rule| rule.resource_names.iter().flatten());
    users.filter_map(|user| user.strip_prefix(NODE_USER_PREFIX)).map(String::from).collect()
}

/// No rule if there is no name: a rule without names would be one for all users.
fn rules_for(names: &BTreeSet<String>) -> Vec<PolicyRule> {
    let rule = PolicyRule {
        api_groups: Some(vec![String::new()]),
        resources: Some(vec!["users".into()]),
        resource_names: Some(names.iter().map(|name| format!("{NODE_USER_PREFIX}{name}")).collect()),
        verbs: vec!["impersonate".into()],
        ..PolicyRule::default()
    };
    if names.is_empty() { Vec::new() } else { vec![rule] }
}

impl NodeNames {
    /// Makes a controller that has not read the role yet.
    pub fn new(api: ApiServer, joined: Arc<JoinedNodes>) -> Self {
        Self { api, joined, role: watch::Sender::new(Role::Unknown) }
    }

    /// Whether the hub adds the name of a node that joins.
    pub fn adds_names(&self) -> bool {
        !matches!(*self.role.borrow(), Role::Absent)
    }

    /// Waits a moment until the hub may act as that node, if that is about to be so.
    pub async fn settle(&self, name: &str) {
        let is_settled = |role: &Role| match role {
            Role::Unknown => false,
            Role::Absent => true,
            Role::Has(names) => names.contains(name),
        };
        let settle = async {
            let mut role = self.role.subscribe();
            let _ = role.wait_for(|role| !matches!(role, Role::Unknown)).await;
            if is_settled(&role.borrow()) {
                return;
            }
            let _ = role.wait_for(is_settled).await;
            // The authorizer hears of the role by a watch of its own.
            while self.api.may_impersonate("users", &format!("{NODE_USER_PREFIX}{name}")).await == Ok(false) {
                tokio::time::sleep(REVIEW_PAUSE).await;
            }
        };
        let _ = tokio::time::timeout(LONGEST_WAIT, Box::pin(settle)).await;
    }

    /// Those of `names` that a Node has which is not an edge's.
    async fn foreign_nodes(&self, names: &BTreeSet<String>) -> anyhow::Result<BTreeSet<String>> {
        if names.is_empty() {
            return Ok(BTreeSet::new());
        }
        let others = ListParams::default().labels(&format!("{EDGE_LABEL}!=true"));
        let others = Api::<Node>::all(self.api.client()).list_metadata(&others).await?;
        Ok(others.iter().map(ResourceExt::name_any).filter(|name| names.contains(name)).collect())
    }
}

impl Reconciler for NodeNames {
    const TASK: &str = "keep the hub's right to act as nodes";

    async fn triggers(self: Arc<Self>) -> BoxStream<'static, String> {
        let joins = self.joined.changes().await.map(drop);
        let roles = follow_object(Api::<ClusterRole>::all(self.api.client()), ROLE).map(move |role| {
            self.role.send_replace(role.as_ref().map_or(Role::Absent, |role| Role::Has(names_in(role))));
        });
        stream::select(joins, roles).map(|()| ROLE.into()).boxed()
    }

    async fn reconcile(&self, _: &str) -> anyhow::Result<()> {
        let joined = self.joined.names();
        if !matches!(&*self.role.borrow(), Role::Has(names) if *names != joined) {
            return Ok(());
        }
        let roles = Api::<ClusterRole>::all(self.api.client());
        let Some(role) = roles.get_opt(ROLE).await? else { return Ok(()) };
        let present = names_in(&role);
        let refused = self.foreign_nodes(&(&joined - &present)).await?;
        let mut wanted = &joined - &refused;
        for name in present.difference(&joined) {
            // Another replica may have heard of a join sooner.
            let edge = Api::<EdgeNode>::all(self.api.client()).get_opt(name).await?;
            wanted.extend(edge.filter(EdgeNode::is_node).map(|_| name.clone()));
        }
        if wanted != present {
            let patch =
                json!({ "metadata": { "resourceVersion": role.resource_version() }, "rules": rules_for(&wanted) });
            match roles.patch_metadata(ROLE, &PatchParams::default(), &Patch::Merge(patch)).await {
                // Another replica was first, and the watch will tell.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                patched => _ = patched?,
            }
        }
        ensure!(refused.is_empty(), "the Nodes {refused:?} lack the label {EDGE_LABEL}=true, so they are no edges'");
        Ok(())
    }
}
