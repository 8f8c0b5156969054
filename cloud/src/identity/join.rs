//! A join with either kind of token: what would come of it, and the writes that make it so.

use holdfast_proto::api::node::EDGE_LABEL;
use holdfast_proto::sync::digest::sha256_hex;
use holdfast_proto::wire::{Reason, Refusal};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::edge_node::{self, EdgeNode, Key};
use super::fleet::{self, FleetToken};

/// A join that the rules allow.
pub struct Join {
    name: String,
    pub key: Key,
    pub node_labels: Vec<String>,
    /// The version of the `EdgeNode`, if there is one. With it only one of two keys can win.
    version: Option<String>,
    is_bound: bool,
    /// The name has this key already, perhaps by another token.
    is_same_device: bool,
    fleet: Option<FleetToken>,
}

fn refuse(name: &str, why: String) -> Refusal {
    Refusal::new(Reason::BadToken, format!("the token is not valid for {name}: {why}"))
}

fn unreadable(error: kube::Error) -> Refusal {
    Refusal::try_later(format!("the cloud cannot check the token: {error}"))
}

/// The loser of a race is refused when it tries again.
fn unwritable(error: kube::Error) -> Refusal {
    Refusal::try_later(format!("the cloud cannot store the key: {error}"))
}

async fn fleet_token(client: &Client, secret: &[u8]) -> Result<Option<FleetToken>, Refusal> {
    let hash = sha256_hex(secret);
    match Api::<FleetToken>::all(client.clone()).get(&fleet::id(&hash)).await {
        Ok(found) => {
            Ok(Some(found).filter(|it| it.spec.token.sha256 == hash && it.metadata.deletion_timestamp.is_none()))
        }
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        Err(error) => Err(unreadable(error)),
    }
}

/// Whether a Node has that name and is not an edge's.
pub async fn is_foreign_node(client: &Client, name: &str) -> Result<bool, Refusal> {
    let node = Api::<Node>::all(client.clone()).get_metadata_opt(name).await.map_err(unreadable)?;
    Ok(node.is_some_and(|node| node.labels().get(EDGE_LABEL).is_none_or(|value| value != "true")))
}

impl Join {
    /// Decides whether the key may join as `name` with that secret. `present` is the `EdgeNode` of that name, and
    /// `is_site` says whether a site has it. Nothing is written.
    pub async fn consider(
        client: &Client,
        name: &str,
        present: Option<EdgeNode>,
        secret: &[u8],
        key_hash: &str,
        is_site: impl FnOnce() -> bool,
    ) -> Result<Self, Refusal> {
        let (now, version) = (Timestamp::now(), present.as_ref().and_then(ResourceExt::resource_version));
        let is_going = present.as_ref().is_some_and(|it| it.metadata.deletion_timestamp.is_some());
        let spec = present.map(EdgeNode::live_spec).unwrap_or_default();
        let (key, fleet) = match spec.join(secret, key_hash, now) {
            // An earlier try may have ended before its last write.
            Ok(key) if spec.key.as_ref() == Some(&key) => (key, fleet_token(client, secret).await?),
            Ok(key) => (key, None),
            Err(why) => {
                let fleet = fleet_token(client, secret).await?.ok_or_else(|| refuse(name, why))?;
                fleet.spec.check(name, key_hash, &spec, now).map_err(|why| refuse(name, why))?;
                // The device chooses its name, which would be that of its site.
                if fleet.spec.site.is_none() && spec.site.is_none() && is_site() {
                    return Err(refuse(name, "a site has that name; give --node-name".into()));
                }
                if is_going {
                    return Err(Refusal::try_later(format!("the EdgeNode {name} is still being deleted")));
                }
                if is_foreign_node(client, name).await? {
                    return Err(refuse(name, "a Node that is no edge's has that name; give --node-name".into()));
                }
                (fleet.spec.token.bind(key_hash), Some(fleet))
            }
        };
        let is_bound = spec.key.as_ref() == Some(&key);
        let is_same_device = spec.key.as_ref().is_some_and(|bound| bound.sha256 == key.sha256);
        let node_labels = fleet.as_ref().map_or(spec.node_labels, |it| it.spec.node_labels.clone());
        Ok(Self { name: name.into(), key, node_labels, version, is_bound, is_same_device, fleet })
    }

    /// Binds the key to the name, and notes that in the fleet's token if there is one. It can be repeated after a
    /// failure at any point, and counts a name once.
    pub async fn carry_out(&self, client: &Client) -> Result<(), Refusal> {
        if !self.is_bound {
            self.note_in_fleet(client, json!({})).await?;
            self.bind(client).await?;
        }
        self.note_in_fleet(client, json!({ "key": fleet::id(&self.key.sha256) })).await
    }

    async fn bind(&self, client: &Client) -> Result<(), Refusal> {
        let edges = Api::<EdgeNode>::all(client.clone());
        let spec = edge_node::Spec {
            token: None,
            key: Some(self.key.clone()),
            node_labels: self.node_labels.clone(),
            site: self.fleet.as_ref().and_then(|fleet| fleet.spec.site.clone()),
            ..Default::default()
        };
        let bound = match &self.version {
            None => edges.create(&PostParams::default(), &EdgeNode::new(&self.name, spec)).await,
            Some(version) => {
                // It names the labels even if there are none, since those of an earlier device are to go.
                let mut spec = json!(spec);
                spec["nodeLabels"] = json!(self.node_labels);
                spec["key"]["replace"] = Value::Null;
                if !self.is_same_device {
                    spec["recovery"] = Value::Null;
                }
                edge_node::patch_spec(&edges, &self.name, Some(version), spec).await
            }
        };
        bound.map_err(unwritable)?;
        tracing::info!(edge = self.name, "an edge has joined");
        Ok(())
    }

    async fn note_in_fleet(&self, client: &Client, entry: Value) -> Result<(), Refusal> {
        let Some(fleet) = &self.fleet else { return Ok(()) };
        match fleet::note(client, &fleet.name_any(), &self.name, entry).await {
            Ok(()) => Ok(()),
            Err(kube::Error::Api(status)) if status.code == 422 => Err(refuse(&self.name, fleet.spec.used_up())),
            Err(error) => Err(unwritable(error)),
        }
    }
}
