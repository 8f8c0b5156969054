//! This device's Node, as its kubelet reads it through the edge.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use holdfast_agent::node;
use holdfast_agent::node::kinds::node::Node;
use holdfast_common::relay;
use holdfast_proto::api::json::scalar;
use holdfast_proto::api::labels::parse_label;
use http::Method;
use http_body_util::{BodyExt, Limited};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::places::{DATA_DIR, TLS_LISTEN};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_NODE: usize = 4 << 20;

/// A client for this device's Node.
pub struct OwnNode {
    path: String,
    tls: TlsConnector,
}

impl OwnNode {
    /// Makes a client with the kubelet's certificate, for the Node of this name.
    pub fn new(name: &str) -> anyhow::Result<Self> {
        let tls = node::as_kubelet(DATA_DIR.as_ref()).context("cannot read the kubelet's certificate")?;
        Ok(Self { path: format!("/api/v1/nodes/{name}"), tls: Arc::new(tls).into() })
    }

    async fn request(&self, method: Method, body: String) -> anyhow::Result<Node> {
        let request = http::Request::builder().method(method).uri(&self.path).header("host", TLS_LISTEN.to_string());
        let request = request.header("content-type", "application/merge-patch+json").body(body)?;
        let exchange = async {
            let socket = self.tls.connect(TLS_LISTEN.ip().into(), TcpStream::connect(TLS_LISTEN).await?).await?;
            let (head, body) = relay::send(request, socket).await?.into_parts();
            let body = Limited::new(body, MAX_NODE).collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
            ensure!(head.status.is_success(), "{}", scalar(&body, "message").unwrap_or_default());
            Ok(serde_json::from_slice(&body)?)
        };
        tokio::time::timeout(TIMEOUT, exchange).await.context("the edge does not answer")?
    }

    /// Reads the Node.
    pub async fn get(&self) -> anyhow::Result<Node> {
        self.request(Method::GET, String::new()).await
    }

    /// Gives the Node those of the labels that it lacks. A kubelet sets its labels only on a Node that it makes.
    pub async fn label(&self, node: &Node, labels: &[String]) -> anyhow::Result<()> {
        let wanted = labels.iter().filter_map(|label| parse_label(label));
        let missing: Value =
            wanted.filter(|(key, value)| node.metadata.labels.get(*key).is_none_or(|it| it != value)).collect();
        if missing != json!({}) {
            let patch = json!({ "metadata": { "labels": missing } }).to_string();
            self.request(Method::PATCH, patch).await.context("cannot label the Node")?;
        }
        Ok(())
    }

    /// Gives the Node's pod CIDRs, and fails if it has none.
    pub async fn pod_cidrs(&self) -> anyhow::Result<Vec<String>> {
        let cidrs: Vec<_> = self.get().await?.spec.pod_cidrs.iter().map(ToString::to_string).collect();
        Some(cidrs).filter(|it| !it.is_empty()).context("the cluster gives it none; run kube-controller-manager with --allocate-node-cidrs, or add a CNI configuration")
    }

    /// Fails unless the Node is Ready. Only a report from `since` on counts: the Node may still show that of a device
    /// which this one replaces.
    pub async fn check_ready(&self, since: SystemTime) -> anyhow::Result<()> {
        let node = self.get().await?;
        let ready = node.status.conditions.iter().find(|it| it.r#type == "Ready");
        let since = since.duration_since(SystemTime::UNIX_EPOCH)?.as_secs() as i64;
        let ready = ready.filter(|it| it.last_heartbeat_time.and_then(|time| time.seconds) >= Some(since));
        let ready = ready.context("the kubelet has not reported")?;
        ensure!(ready.status == "True", "{}", ready.message);
        Ok(())
    }
}
