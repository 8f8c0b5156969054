//! The `FleetToken` object: one join token for many names, and the rules for using it.

use std::collections::BTreeMap;

use anyhow::Context;
use holdfast_common::tls::Authority;
use holdfast_proto::token::JoinToken;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};

use super::edge_node::{self, API_VERSION, Terms, Token};

/// All its names must fit into one object. Kubernetes itself is made for no more nodes.
pub const MAX_USES: u32 = 5000;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetToken {
    #[serde(default)]
    api_version: String,
    #[serde(default)]
    kind: String,
    pub metadata: ObjectMeta,
    pub spec: Spec,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub token: Token,
    pub node_labels: Vec<String>,
    pub prefix: String,
    pub uses: u32,
    /// The CRD refuses more of these than `uses`, so the apiserver does the counting for all replicas.
    pub admitted: BTreeMap<String, Admitted>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Admitted {
    /// The [`id`] of its key, once that is bound.
    pub key: Option<String>,
}

impl k8s_openapi::Resource for FleetToken {
    const API_VERSION: &str = API_VERSION;
    const GROUP: &str = "holdfast.io";
    const KIND: &str = "FleetToken";
    const VERSION: &str = "v1alpha1";
    const URL_PATH_SEGMENT: &str = "fleettokens";
    type Scope = k8s_openapi::ClusterResourceScope;
}

impl k8s_openapi::Metadata for FleetToken {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// The start of a hash. That of its secret is a token's name.
pub fn id(sha256: &str) -> String {
    format!("{sha256:.16}")
}

impl Spec {
    pub fn used_up(&self) -> String {
        format!("it has admitted its {} names; make another with `token create`", self.uses)
    }

    /// Whether the key with that hash may join as `name`, whose `EdgeNode` has `present`.
    pub fn check(&self, name: &str, key: &str, present: &edge_node::Spec, now: Timestamp) -> Result<(), String> {
        self.token.check_expiry(now)?;
        if !name.starts_with(&self.prefix) {
            return Err(format!("it is for names that begin with {}; give --node-name", self.prefix));
        }
        if present.key.is_some() {
            return Err(format!(
                "that name has joined; if this device replaces that one: kubectl delete edgenode {name}"
            ));
        }
        if present.token.as_ref().is_some_and(|token| token.check_expiry(now).is_ok()) {
            return Err(format!("that name has a token of its own; use it, or `token delete {name}`"));
        }
        match self.admitted.get(name) {
            // A device keeps its token in its image, so a restart would otherwise undo its revocation.
            Some(earlier) if earlier.key == Some(id(key)) => {
                Err("this device was revoked; give it a token of its own, or reset it".into())
            }
            None if self.admitted.len() >= self.uses as usize => Err(self.used_up()),
            _ => Ok(()),
        }
    }
}

pub async fn create(
    client: &Client,
    ca: &Authority,
    prefix: String,
    uses: u32,
    terms: &Terms,
) -> anyhow::Result<JoinToken> {
    let (token, stored) = terms.issue(ca)?;
    let object = FleetToken {
        api_version: API_VERSION.into(),
        kind: "FleetToken".into(),
        metadata: ObjectMeta { name: Some(id(&stored.sha256)), ..ObjectMeta::default() },
        spec: Spec { token: stored, node_labels: terms.node_labels.clone(), prefix, uses, admitted: BTreeMap::new() },
    };
    let created = Api::all(client.clone()).create(&PostParams::default(), &object).await;
    created.context("cannot store the FleetToken; is the chart up to date?")?;
    Ok(token)
}
