//! Answers the agent, on a socket in its data directory.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::StreamExt;
use holdfast_agent::host_api::{self, Addresses, Needs, Polled, Reply, Request};
use holdfast_common::process::one_line;
use rustix::fs::Mode;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::inspection::{Failures, Inspector};
use super::places::KUBELET_UNIT;
use super::puller::Puller;
use super::runtime::Containerd;
use super::system::{self, blocking};
use super::unpacker::Unpacker;

const AT_ONCE: usize = 16;
const MAX_STOPPING: usize = 256;
/// For one connection.
const TIMEOUT: Duration = Duration::from_secs(60);
const SOCKET_CHECK: Duration = Duration::from_millis(500);

/// The helper's end of the agent's requests.
pub struct Server {
    socket: PathBuf,
    containerd: Containerd,
    inspector: Inspector,
    puller: Puller,
    unpacker: Arc<Unpacker>,
    stopping: Arc<Semaphore>,
    needs: watch::Sender<Option<Arc<Needs>>>,
    addresses: watch::Receiver<Option<Addresses>>,
}

impl Server {
    /// Makes a server that puts what the agent names in `needs`, and answers polls from `addresses`.
    pub fn new(
        data_dir: PathBuf,
        containerd: Containerd,
        failures: Failures,
        needs: watch::Sender<Option<Arc<Needs>>>,
        addresses: watch::Receiver<Option<Addresses>>,
    ) -> Self {
        let socket = data_dir.join(host_api::SOCKET);
        let inspector = Inspector::new(containerd.clone(), data_dir, failures);
        let puller = Puller::new(containerd.clone());
        let unpacker = Unpacker::new(containerd.clone());
        Self {
            socket,
            inspector,
            puller,
            unpacker,
            stopping: Semaphore::new(MAX_STOPPING).into(),
            containerd,
            needs,
            addresses,
        }
    }

    /// Serves for ever.
    pub async fn run(&self) {
        tokio::join!(self.listen(), self.puller.run());
    }

    /// Binds the socket again whenever it is gone. The data directory may not be there yet, and its owner may empty it
    /// at any time.
    async fn listen(&self) {
        let mut has_warned = false;
        loop {
            match self.bind() {
                Ok(listener) => self.serve_while_bound(listener).await,
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!(%error, socket = %self.socket.display(), "cannot listen yet");
                }
                Err(_) => {}
            }
            sleep(SOCKET_CHECK).await;
        }
    }

    /// The mode comes from the mask, since `chmod` would follow a link that the agent has put in the socket's place.
    fn bind(&self) -> std::io::Result<UnixListener> {
        let _ = std::fs::remove_file(&self.socket);
        let mask = rustix::process::umask(Mode::empty());
        let listener = UnixListener::bind(&self.socket);
        rustix::process::umask(mask);
        listener
    }

    async fn serve_while_bound(&self, listener: UnixListener) {
        tracing::info!(socket = %self.socket.display(), "the root helper listens");
        let connections = futures::stream::unfold(&listener, async |listener| {
            listener.accept().await.ok().map(|(socket, _)| (socket, listener))
        });
        let serve = connections.for_each_concurrent(AT_ONCE, async |socket| {
            let _ = timeout(TIMEOUT, self.answer(socket)).await;
        });
        let is_gone = async {
            while system::exists(&self.socket) {
                sleep(SOCKET_CHECK).await;
            }
        };
        tokio::select! {
            () = serve => {}
            () = is_gone => {}
        }
    }

    async fn answer(&self, mut socket: UnixStream) -> anyhow::Result<()> {
        let outcome = match host_api::receive(&mut socket).await {
            Ok(Request::ReadBlob(digest)) => return self.unpacker.send_blob(digest, &mut socket).await,
            Ok(request) => self.carry_out(request).await,
            Err(error) => Err(error),
        };
        let reply: Reply<Value> = outcome.map_err(|error| one_line(&format!("{error:#}")));
        host_api::send(&mut socket, &reply).await
    }

    async fn carry_out(&self, request: Request) -> anyhow::Result<Value> {
        match request {
            Request::Poll => {
                let has_needs = self.needs.borrow().is_some();
                return Ok(json!(Polled { has_needs, addresses: self.addresses.borrow().clone() }));
            }
            Request::Inspect(inspection) => {
                return Ok(serde_json::to_value(self.inspector.inspect(inspection).await?)?);
            }
            Request::Stage(staging) => return Ok(json!(self.puller.stage(staging).await?)),
            Request::FindImage { id, diff_ids } => return Ok(json!(self.unpacker.find(id, &diff_ids).await?)),
            Request::Unpack { twin, id } => return Ok(json!(self.unpacker.unpack(twin, id)?)),
            Request::ReadBlob(_) => {}
            Request::SetNeeds(needs) => _ = self.needs.send_replace(Some(needs.into())),
            Request::RestartPod(uid) => self.restart_pod(&uid).await?,
            Request::RestartKubelet => blocking(|| system::restart_if_running(KUBELET_UNIT)).await?,
        }
        Ok(Value::Null)
    }

    /// It does not wait for the containers to stop.
    async fn restart_pod(&self, uid: &str) -> anyhow::Result<()> {
        let containers = self.containerd.containers().await?.into_iter();
        for container in containers.filter(|it| it.is_running() && !uid.is_empty() && it.pod_uid() == uid) {
            let place = self.stopping.clone().try_acquire_owned().context("too many containers are being stopped")?;
            let containerd = self.containerd.clone();
            tokio::spawn(async move {
                if let Err(error) = containerd.stop_container(container).await {
                    tracing::warn!(error = one_line(&error.to_string()), "cannot stop a container");
                }
                drop(place);
            });
        }
        Ok(())
    }
}
