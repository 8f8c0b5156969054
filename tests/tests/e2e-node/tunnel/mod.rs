//! The tunnel's door, routes and limits, and the edge's own way to its kubelet.

mod console;
mod door;
mod endings;
mod kubelet;
mod pod_ports;
mod routes;

use std::net::SocketAddr;

use holdfast_tests::api::{Answer, Api};
use holdfast_tests::cloud::{Cloud, join_token};
use holdfast_tests::cluster::Cluster;
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::pod_spec;
use holdfast_tests::process::free_address;
use holdfast_tests::{World, pki, until};
use http::Method;
use reqwest::Upgraded;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use self::kubelet::Kubelet;

const PODS: &str = "/api/v1/namespaces/default/pods";

struct Bench {
    world: World,
    /// That of the first replica's listener, which Nodes name.
    address: SocketAddr,
}

/// An edge with its Node, and one pod of the same name.
struct Node {
    edge: Edge,
    kubelet: Kubelet,
    /// With the kubelet's certificate.
    root: Api,
}

fn own_status() -> Value {
    let addresses =
        json!([{ "type": "InternalIP", "address": "192.0.2.2" }, { "type": "Hostname", "address": "device" }]);
    json!({ "addresses": addresses, "daemonEndpoints": { "kubeletEndpoint": { "Port": 10250 } } })
}

/// The echo of a kubelet, or the refusal.
async fn upgrade(api: &Api, path: &str) -> Result<Upgraded, Answer> {
    let request = api.request(Method::POST, path).header("connection", "Upgrade").header("upgrade", "SPDY/3.1");
    let response = request.send().await.unwrap();
    let (code, headers) = (response.status().as_u16(), response.headers().clone());
    if code != 101 {
        return Err(Answer { code, headers, body: response.bytes().await.unwrap() });
    }
    let mut socket = response.upgrade().await.unwrap();
    socket.write_all(b"!").await.unwrap();
    assert_eq!(socket.read_u8().await.unwrap(), b'!');
    Ok(socket)
}

impl Bench {
    async fn start() -> Self {
        let flags = ["--disable-admission-plugins=ServiceAccount", "--kubelet-preferred-address-types=InternalIP"];
        let cluster = Cluster::with_flags(&[&flags[..], &pki::APISERVER_FLAGS].concat()).await;
        cluster.install(&json!({ "kubelet": { "enabled": true }, "tunnel": { "enabled": true } })).await;
        let address = free_address();
        let cloud = Self::replica(&cluster, address, address).await;
        Self { world: World { admin: cluster.admin.clone(), cloud, cluster }, address }
    }

    async fn replica(cluster: &Cluster, listen: SocketAddr, address: SocketAddr) -> Cloud {
        let flags = [format!("--tunnel-listen={listen}"), format!("--tunnel-address={address}")];
        Cloud::start(cluster, &cluster.admin.base, &[&flags[0], &flags[1], "--recheck-interval=1s"]).await
    }

    /// A client of the tunnel, without credentials.
    fn stranger(&self) -> Api {
        Api::new(format!("https://{}", self.address))
    }

    fn admin(&self) -> Api {
        self.stranger().with_token(&self.world.cluster.token)
    }

    async fn node(&self, name: &'static str) -> Node {
        let (kubelet, address) = (Kubelet::start(name, free_address()).await, free_address());
        let flags = [format!("--tls-listen={address}"), format!("--kubelet-port={}", kubelet.address.port())];
        let mut setup = self.world.setup(name).await.with_flags(&[&flags[0], &flags[1]]);
        setup.token = Some(join_token(&self.world.cluster, name, &["--kubelet"]).await);
        let edge = self.world.connect(setup).await;
        let root = edge.as_kubelet(address);
        kubelet.configure(root.clone());
        root.post("/api/v1/nodes", &json!({ "metadata": { "name": name }, "status": own_status() })).await.ok();
        self.create_pod(name, name).await;
        root.get(&format!("/api/v1/pods?fieldSelector=spec.nodeName={name}")).await.ok();
        until("the Node names the tunnel", async || {
            self.reach(name).await["daemonEndpoints"]["kubeletEndpoint"]["Port"] == self.address.port()
        })
        .await;
        Node { edge, kubelet, root }
    }

    async fn create_pod(&self, name: &str, node: &str) {
        let mut spec = pod_spec();
        spec["nodeName"] = node.into();
        self.world.admin.post(PODS, &json!({ "metadata": { "name": name }, "spec": spec })).await.ok();
    }

    /// As the cluster has it.
    async fn reach(&self, node: &str) -> Value {
        reach(&self.world.admin.get(&format!("/api/v1/nodes/{node}")).await.ok())
    }
}

fn reach(node: &Value) -> Value {
    json!({ "addresses": node["status"]["addresses"], "daemonEndpoints": node["status"]["daemonEndpoints"] })
}
