//! The `EdgeNode` object, and the rules for joining.

use std::time::Duration;

use anyhow::Context;
use holdfast_common::tls::Authority;
use holdfast_proto::sync::digest::sha256_hex;
use holdfast_proto::token::JoinToken;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const API_VERSION: &str = "holdfast.io/v1alpha1";

#[derive(Debug, Clone, Deserialize)]
pub struct EdgeNode {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Spec,
    pub status: Option<Status>,
}

/// The latest connection.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// RFC 3339 in UTC, so these compare as text.
    pub connected_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disconnected_at: Option<String>,
    /// When the edge was last heard, once the connection has ended. It is stored with the link's state.
    #[serde(skip)]
    pub silent_since: Option<String>,
    /// For people. It is worked out when the status is written.
    #[serde(skip_serializing)]
    pub link: Option<Link>,
    pub replica: String,
    pub agent_version: String,
    pub connection: String,
    /// When this connection was found alive beside a later one, which must then go.
    pub claimed_at: Option<String>,
    /// The connection that a claim is against. It is not stored.
    #[serde(skip)]
    pub rival: String,
    /// Written apart from the rest.
    #[serde(skip_serializing)]
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Link {
    Up,
    Down,
    /// Its replica died with the link up, and it has not come back to another.
    #[serde(other)]
    Unknown,
}

pub const DUPLICATE: &str = "Duplicate";
pub const LOW_DISK_SPACE: &str = "LowDiskSpace";
pub const OFFLINE_READY: &str = "OfflineReady";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_update_time: String,
}

/// `None` if the time does not parse. One in the future has no age.
fn age(time: &str, now: Timestamp) -> Option<Duration> {
    Some(now.duration_since(time.parse().ok()?).try_into().unwrap_or_default())
}

impl Status {
    pub fn is_connected(&self) -> bool {
        !self.connected_at.is_empty() && self.disconnected_at.as_ref().is_none_or(|it| *it <= self.connected_at)
    }

    /// The fields `link` and `lastSeen`, as the replica that has or had the connection writes them.
    pub(crate) fn link_and_last_seen(&self) -> (Link, &str) {
        self.silent_since.as_ref().map_or((Link::Up, "now"), |time| (Link::Down, time))
    }

    pub fn claim_age(&self, now: Timestamp) -> Option<Duration> {
        age(self.claimed_at.as_ref()?, now)
    }

    /// Since the condition `Duplicate` was last written, if it is true.
    pub fn duplicate_age(&self, now: Timestamp) -> Option<Duration> {
        age(&self.conditions.iter().find(|it| it.r#type == DUPLICATE && it.status == "True")?.last_update_time, now)
    }
}

/// The key is here and not in the status, which backups leave out.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Spec {
    pub token: Option<Token>,
    pub key: Option<Key>,
    /// For its Node, each as `KEY=VALUE`.
    #[serde(default, rename = "nodeLabels")]
    pub node_labels: Vec<String>,
}

/// The newest join token.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Token {
    pub sha256: String,
    pub expires: String,
    pub kubelet: bool,
    /// The Node is to register without the taint of edges.
    pub untainted: bool,
}

/// The key that has joined.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Key {
    pub sha256: String,
    /// Of the token that it joined with.
    pub token_sha256: String,
    pub kubelet: bool,
    pub untainted: bool,
}

impl k8s_openapi::Resource for EdgeNode {
    const API_VERSION: &str = API_VERSION;
    const GROUP: &str = "holdfast.io";
    const KIND: &str = "EdgeNode";
    const VERSION: &str = "v1alpha1";
    const URL_PATH_SEGMENT: &str = "edgenodes";
    type Scope = k8s_openapi::ClusterResourceScope;
}

impl k8s_openapi::Metadata for EdgeNode {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl EdgeNode {
    /// One that waits for a finalizer is as good as gone.
    pub fn live_spec(self) -> Spec {
        if self.metadata.deletion_timestamp.is_some() { Spec::default() } else { self.spec }
    }

    /// Whether it has joined with the right to act as the node of its name.
    pub(crate) fn is_node(&self) -> bool {
        self.live_key().is_some_and(|key| key.kubelet)
    }

    /// The key of [`EdgeNode::live_spec`].
    pub(crate) fn live_key(&self) -> Option<&Key> {
        self.spec.key.as_ref().filter(|_| self.metadata.deletion_timestamp.is_none())
    }
}

impl Token {
    pub(crate) fn check_expiry(&self, now: Timestamp) -> Result<(), String> {
        match self.expires.parse::<Timestamp>() {
            Ok(expires) if now < expires => Ok(()),
            _ => Err(format!("it expired at {}", self.expires)),
        }
    }

    /// The binding of the key with that hash.
    pub(crate) fn bind(&self, key: &str) -> Key {
        Key { sha256: key.into(), token_sha256: self.sha256.clone(), kubelet: self.kubelet, untainted: self.untainted }
    }
}

/// What a new token allows.
pub(crate) struct Terms {
    pub ttl: Duration,
    pub kubelet: bool,
    pub untainted: bool,
    pub node_labels: Vec<String>,
}

impl Terms {
    /// The token, and what the cluster keeps of it.
    pub fn issue(&self, ca: &Authority) -> anyhow::Result<(JoinToken, Token)> {
        let token = JoinToken::generate(&ca.certificate)?;
        let expires = Timestamp::now().checked_add(self.ttl).context("--ttl is too long")?;
        let stored = Token {
            sha256: sha256_hex(&token.secret),
            expires: format!("{expires:.0}"),
            kubelet: self.kubelet,
            untainted: self.untainted,
        };
        Ok((token, stored))
    }
}

impl Spec {
    /// The token, unless the key has joined with it.
    pub(crate) fn unused_token(&self) -> Option<&Token> {
        self.token.as_ref().filter(|token| self.key.as_ref().is_none_or(|key| key.token_sha256 != token.sha256))
    }
    /// The binding that results if `key` joins with `secret`, or why it may not.
    pub fn join(&self, secret: &[u8], key: &str, now: Timestamp) -> Result<Key, String> {
        let hash = sha256_hex(secret);
        match (&self.key, &self.token) {
            (Some(bound), _) if bound.token_sha256 == hash && bound.sha256 == key => Ok(bound.clone()),
            (Some(bound), _) if bound.token_sha256 == hash => Err("it was already used, with another key".into()),
            (_, Some(token)) if token.sha256 == hash => token.check_expiry(now).map(|()| token.bind(key)),
            _ => Err("it was made for another name, or has been replaced or revoked".into()),
        }
    }
}

pub(crate) async fn create(client: &Client, name: &str, spec: &Value) -> kube::Result<EdgeNode> {
    let object = json!({ "apiVersion": API_VERSION, "kind": "EdgeNode", "metadata": { "name": name }, "spec": spec });
    let nodes = kube::core::Request::new(Api::<EdgeNode>::all(client.clone()).resource_url());
    let request = nodes.create(&PostParams::default(), object.to_string().into());
    client.request(request.map_err(kube::Error::BuildRequest)?).await
}

/// Makes a join token for one name. A key that has joined stays valid until the new token is used.
pub(crate) async fn create_token(
    client: &Client,
    ca: &Authority,
    name: &str,
    terms: &Terms,
) -> anyhow::Result<JoinToken> {
    let (token, stored) = terms.issue(ca)?;
    let mut spec = json!({ "token": stored });
    // Without any, a device that replaces another gets that one's.
    if !terms.node_labels.is_empty() {
        spec["nodeLabels"] = json!(terms.node_labels);
    }
    let stored = match create(client, name, &spec).await {
        Err(kube::Error::Api(status)) if status.code == 409 => {
            let patch = Patch::Merge(json!({ "spec": spec }));
            Api::all(client.clone()).patch(name, &PatchParams::default(), &patch).await
        }
        created => created,
    };
    stored.with_context(|| format!("cannot store the EdgeNode {name}"))?;
    Ok(token)
}
