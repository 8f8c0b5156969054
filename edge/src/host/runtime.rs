//! The little of containerd's CRI that `join` and `reset` need.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::BufMut;
use prost::Message;
use serde_json::Value;
use tokio::net::UnixStream;

pub const SOCKET: &str = "/run/containerd/containerd.sock";
/// Stopping a pod takes the longest.
const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY: usize = 16 << 20;
/// A gRPC message begins with a flag and its length.
const PREFIX: usize = 5;

#[derive(Message)]
struct StatusRequest {
    #[prost(bool, tag = "1")]
    verbose: bool,
}

#[derive(Message)]
struct StatusResponse {
    #[prost(btree_map = "string, string", tag = "2")]
    info: BTreeMap<String, String>,
}

/// A sandbox in a list, and the request to stop or remove one.
#[derive(Message)]
struct Sandbox {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Message)]
struct Sandboxes {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Sandbox>,
}

/// Those of the containerd that runs, whatever its files say by now.
#[derive(Clone, Default)]
pub struct Settings {
    pub has_systemd_cgroups: bool,
    pub plugin_directories: Vec<PathBuf>,
    pub network_directory: PathBuf,
}

impl Settings {
    fn of(config: &Value) -> Option<Self> {
        let (containerd, cni) = (&config["containerd"], &config["cni"]);
        let runtime = &containerd["runtimes"][containerd["defaultRuntimeName"].as_str()?];
        // From 2.1 on there can be several.
        let directories = cni["binDirs"].as_array().into_iter().flatten().chain([&cni["binDir"]]);
        Some(Self {
            has_systemd_cgroups: runtime["options"]["SystemdCgroup"] == true,
            plugin_directories: directories
                .filter_map(Value::as_str)
                .filter(|it| !it.is_empty())
                .map(Into::into)
                .collect(),
            network_directory: cni["confDir"].as_str()?.into(),
        })
    }
}

async fn call<Reply: Message + Default>(method: &str, request: &impl Message) -> anyhow::Result<Reply> {
    let (client, connection) = h2::client::handshake(UnixStream::connect(SOCKET).await?).await?;
    let exchange = async {
        let head = http::Request::post(format!("http://localhost/runtime.v1.RuntimeService/{method}"));
        let head = head.header("content-type", "application/grpc").header("te", "trailers").body(())?;
        let (response, mut body) = client.ready().await?.send_request(head, false)?;
        let mut message = vec![0];
        message.put_u32(request.encoded_len().try_into()?);
        request.encode(&mut message)?;
        body.send_data(message.into(), true)?;

        let ((head, mut body), mut reply) = (response.await?.into_parts(), Vec::new());
        while let Some(data) = body.data().await.transpose()? {
            body.flow_control().release_capacity(data.len())?;
            reply.extend_from_slice(&data);
            ensure!(reply.len() <= MAX_REPLY, "its reply is too large");
        }
        let outcome = body.trailers().await?.unwrap_or(head.headers);
        let field = |name| outcome.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        ensure!(field("grpc-status") == "0", "{}", field("grpc-message"));
        Ok(Reply::decode(reply.get(PREFIX..).unwrap_or_default())?)
    };
    let _connection = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(connection));
    tokio::time::timeout(TIMEOUT, exchange).await.context("it does not answer")?
}

pub async fn settings() -> anyhow::Result<Settings> {
    let status: StatusResponse = call("Status", &StatusRequest { verbose: true }).await?;
    let config = status.info.get("config").and_then(|json| serde_json::from_str(json).ok());
    config.as_ref().and_then(Settings::of).context("it does not show its settings")
}

pub async fn sandboxes() -> anyhow::Result<BTreeSet<String>> {
    let listed: Sandboxes = call("ListPodSandbox", &()).await.context("cannot list containerd's pods; start it")?;
    Ok(listed.items.into_iter().map(|sandbox| sandbox.id).collect())
}

/// With its containers, and its place in the pod network.
pub async fn remove_sandbox(id: String) -> anyhow::Result<()> {
    let sandbox = Sandbox { id };
    for method in ["StopPodSandbox", "RemovePodSandbox"] {
        call::<()>(method, &sandbox)
            .await
            .with_context(|| format!("containerd cannot remove the pod {}", sandbox.id))?;
    }
    Ok(())
}
