//! A cluster with the chart installed and the cloud running.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::api::Api;
use crate::cloud::{Cloud, join_token};
use crate::cluster::Cluster;
use crate::edge::{Edge, Setup};
use crate::gate::Gate;
use crate::objects::{CONFIGMAPS, GROUP, configmap, random_hex, rule};
use crate::process::free_address;
use crate::relay::Relay;

pub struct World {
    pub admin: Api,
    pub cloud: Cloud,
    pub cluster: Cluster,
}

/// Chart values that give edges these rules.
pub fn access(rules: &[Value]) -> Value {
    json!({ "edgeAccess": { "rules": rules } })
}

pub fn usual_access() -> Value {
    access(&[rule("", "configmaps", "*"), rule(GROUP, "*", "*")])
}

impl World {
    /// Edges may do anything with ConfigMaps and with the example group.
    pub async fn start() -> Self {
        Self::with(&usual_access(), &[]).await
    }

    pub async fn with(values: &Value, cloud_flags: &[&str]) -> Self {
        Self::on(Cluster::start().await, values, cloud_flags).await
    }

    pub async fn on(cluster: Cluster, values: &Value, cloud_flags: &[&str]) -> Self {
        cluster.install(values).await;
        Self {
            admin: cluster.admin.clone(),
            cloud: Cloud::start(&cluster, &cluster.admin.base, cloud_flags).await,
            cluster,
        }
    }

    /// As [`World::start`], with a gate between the cloud and the apiserver.
    pub async fn gated(cloud_flags: &[&str]) -> (Self, Gate) {
        Self::gated_on(Cluster::start().await, &usual_access(), cloud_flags).await
    }

    pub async fn gated_on(cluster: Cluster, values: &Value, cloud_flags: &[&str]) -> (Self, Gate) {
        cluster.install(values).await;
        let gate = Gate::to(&cluster.admin.base).await;
        let cloud = Cloud::start(&cluster, &gate.base, cloud_flags).await;
        (Self { admin: cluster.admin.clone(), cloud, cluster }, gate)
    }

    /// As [`World::start`], with a link that can be broken between the cloud and the apiserver.
    pub async fn relayed() -> (Self, Relay) {
        let cluster = Cluster::start().await;
        cluster.install(&usual_access()).await;
        let relay = Relay::to(cluster.address).await;
        let cloud = Cloud::start(&cluster, &format!("https://{}", relay.address), &[]).await;
        (Self { admin: cluster.admin.clone(), cloud, cluster }, relay)
    }

    /// With a new token and an empty data directory.
    pub async fn setup(&self, name: &str) -> Setup {
        Setup::new(
            name,
            &join_token(&self.cluster, name, &[]).await,
            self.cluster.path(&format!("{name}-{}", fastrand::u32(..))),
        )
    }

    pub async fn connect(&self, setup: Setup) -> Edge {
        let edge = setup.start(Relay::to(self.cloud.address).await).await;
        edge.online().await;
        edge
    }

    pub async fn edge(&self, name: &str) -> Edge {
        self.connect(self.setup(name).await).await
    }

    /// With a TLS listener, whose address it gives.
    pub async fn node_edge(&self, name: &str, token_flags: &[&str]) -> (Edge, SocketAddr) {
        let address = free_address();
        let mut setup = self.setup(name).await.with_flags(&["--tls-listen", &address.to_string()]);
        setup.token = Some(join_token(&self.cluster, name, token_flags).await);
        (self.connect(setup).await, address)
    }

    /// Makes ConfigMaps that take `bytes` each on the link.
    pub async fn create_bulky(&self, count: usize, bytes: usize) {
        let mut random = fastrand::Rng::with_seed(1);
        for number in 0..count {
            let mut object = configmap(&format!("bulky-{number}"), json!({}));
            object["data"]["of"] = random_hex(&mut random, bytes).into();
            self.admin.post(CONFIGMAPS, &object).await.ok();
        }
    }

    /// Waits until an edge has what the cluster has, without a barrier to help it.
    pub async fn converged(&self, edge: &Edge, path: &str) {
        let expected = self.admin.items(path).await;
        crate::until("the edge equals the cluster", async || {
            let answer = edge.api.get(&format!("{path}?resourceVersion=0")).await;
            answer.code == 200 && answer.json()["items"].as_array() == Some(&expected)
        })
        .await;
    }

    /// Makes ConfigMaps in the default namespace.
    pub async fn create(&self, names: &[&str]) {
        for name in names {
            self.admin.post(CONFIGMAPS, &configmap(name, json!({}))).await.ok();
        }
    }
}
