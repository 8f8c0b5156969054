//! Exported Services whose servers are on loopback.

use std::net::SocketAddr;

use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::Cluster;
use crate::until;

/// Makes an exported Service in `default`, whose port `main` leads to `server`.
pub async fn export(cluster: &Cluster, name: &str, server: SocketAddr) {
    put_slice(cluster, name, server, "cloud").await;
    let metadata = json!({ "name": name, "labels": { "holdfast.io/export": "true" } });
    let service = json!({ "metadata": metadata, "spec": { "ports": [{ "name": "main", "port": 80 }] } });
    cluster.admin.post("/api/v1/namespaces/default/services", &service).await.ok();
}

/// Writes a Service's slice, which also has a port that the Service lacks. It goes straight into etcd, since the
/// apiserver takes no endpoint on loopback.
pub async fn put_slice(cluster: &Cluster, name: &str, server: SocketAddr, node: &str) {
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": { "namespace": "default", "name": name, "uid": name, "labels": { "kubernetes.io/service-name": name } },
        "addressType": "IPv4",
        "ports": (["main", "unlisted"].map(|name| json!({ "name": name, "protocol": "TCP", "port": server.port() }))),
        "endpoints": [{ "addresses": [server.ip()], "nodeName": node }],
    });
    cluster.put_in_etcd(&format!("endpointslices/default/{name}"), &slice).await;
    let path = format!("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/{name}?resourceVersion=0");
    until("the apiserver has it", async || cluster.admin.get(&path).await.json()["endpoints"][0]["nodeName"] == node)
        .await;
}

/// A server that sends back what it gets.
pub struct Echo {
    pub address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Echo {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let serve = async move {
            let mut connections = JoinSet::new();
            loop {
                let (reader, mut writer) = holdfast_common::process::accept(&listener).await.into_split();
                let mut reader = tokio::io::BufReader::with_capacity(64 << 10, reader);
                connections.spawn(async move { tokio::io::copy_buf(&mut reader, &mut writer).await });
                while connections.try_join_next().is_some() {}
            }
        };
        Self { address, _task: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }
}
