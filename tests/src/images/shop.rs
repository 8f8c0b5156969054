//! A node behind a real agent, whose pods only name images, and whose containerd is played.

use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::containerd::Containerd;
use super::registry::PULL_SECRET;
use crate::api::Api;
use crate::cloud::{Cloud, join_token};
use crate::cluster::Cluster;
use crate::edge::Edge;
use crate::process::{free_address, program};
use crate::{World, until};

/// Starts a hub that trusts the cluster's CA for registries.
pub async fn start_hub(cluster: &Cluster, flags: &[&str]) -> Cloud {
    let mut command = cluster.command(program("holdfast-cloud"));
    command.env("SSL_CERT_FILE", cluster.path("ca.crt"));
    let mut cloud = Cloud::spawn_as(command, cluster, &cluster.admin.base, flags).await;
    cloud.ready().await;
    cloud
}

/// Starts a cluster that allows nodes, with such a hub.
pub async fn world(hub_flags: &[&str]) -> World {
    let cluster = Cluster::start().await;
    let leases = crate::objects::rule("coordination.k8s.io", "leases", "*");
    let values =
        json!({ "kubelet": { "enabled": true }, "dns": { "enabled": false }, "edgeAccess": { "rules": [leases] } });
    cluster.install(&values).await;
    World { admin: cluster.admin.clone(), cloud: start_hub(&cluster, hub_flags).await, cluster }
}

pub struct Shop {
    pub containerd: Containerd,
    /// Without it the agent has no root helper.
    pub helper: Option<AbortOnDropHandle<()>>,
    pub edge: Edge,
    kubelet: Api,
    admin: Api,
}

impl Shop {
    pub async fn open(world: &World, name: &str, flags: &[&str]) -> Self {
        let (tls, mirror) = (free_address(), free_address());
        let addresses = ["--tls-listen", &tls.to_string(), "--mirror-listen", &mirror.to_string()];
        let mut setup = world.setup(name).await.with_flags(&addresses).with_flags(flags);
        setup.token = Some(join_token(&world.cluster, name, &["--kubelet"]).await);
        let (edge, containerd) = (world.connect(setup).await, Containerd::new(mirror));
        let helper = Some(containerd.play_helper(&edge.setup.data));
        Self { containerd, helper, kubelet: edge.as_kubelet(tls), edge, admin: world.admin.clone() }
    }

    /// Gives the node a pod with this image and the pull Secret, and waits until its kubelet would know.
    pub async fn give(&self, image: &str) -> Value {
        let node = &self.edge.setup.name;
        let containers = json!([{ "name": "main", "image": image }]);
        let spec = json!({ "nodeName": node, "containers": containers, "imagePullSecrets": [{ "name": PULL_SECRET }] });
        let pod = json!({ "metadata": { "generateName": "till-" }, "spec": spec });
        let pod = self.admin.post("/api/v1/namespaces/default/pods", &pod).await.ok();
        let path = format!("/api/v1/pods?fieldSelector=spec.nodeName={node}");
        until("the node has the pod", async || self.kubelet.get(&path).await.text().contains(crate::api::name(&pod)))
            .await;
        pod
    }

    /// Pulls an image, and gives the bytes that this has taken on the link.
    pub async fn cost_of(&self, image: &str, login: &str) -> u64 {
        let before = self.edge.link.bytes();
        self.containerd.pull(image, login).await.unwrap();
        self.edge.link.bytes() - before
    }

    /// The files of its store of images, the largest first.
    pub fn blobs(&self) -> Vec<(u64, std::path::PathBuf)> {
        let files = std::fs::read_dir(self.edge.setup.data.join("images")).into_iter().flatten().flatten();
        let mut blobs: Vec<_> = files.filter_map(|it| Some((it.metadata().ok()?.len(), it.path()))).collect();
        blobs.sort_by(|one, other| other.cmp(one));
        blobs
    }
}
