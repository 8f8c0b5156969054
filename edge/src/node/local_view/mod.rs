//! The local view: EndpointSlices that follow what the kubelet says of this node's pods.
//!
//! The kubelet's patches give local status (`statuses`). With the stored pods and Services (`inputs`) that gives this
//! node's endpoints (`service`), and so a `plan`, by which the replica derives its view. `follower` drives it.

mod follower;
mod inputs;
mod plan;
mod pod;
mod service;
mod services;
mod slice;
mod status;
mod statuses;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Request, Verb};
use tokio::sync::{mpsc, oneshot, watch};

use self::follower::{FILE, Follower, News};
use self::pod::Pod;
use self::statuses::Patch;
use super::certificates::ServerCertificate;
use super::progress::Reported;
use super::stored;
use crate::auth::Caller;
use crate::data_dir::DataDir;
use crate::serve::extension::View;
use crate::serve::upstream::Upstream;

const QUEUE: usize = 64;
/// A slow disk holds up the kubelet's patch for no longer.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct LocalView {
    news: mpsc::Sender<News>,
    pub reported: watch::Receiver<Reported>,
}

impl LocalView {
    /// Resolves once the engine has its first plan, which must be before the link is up. The future follows on.
    pub async fn start(
        upstream: Upstream,
        data: DataDir,
        node_name: &str,
        certificate: Arc<ServerCertificate>,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let (mut follower, (news, inbox)) =
            (Follower::new(upstream, data, node_name, certificate), mpsc::channel(QUEUE));
        follower.refresh(None).await;
        (Self { news, reported: follower.reported.subscribe() }, follower.run(inbox))
    }

    /// While the view is off, what the kubelet has said goes out of date unseen.
    pub fn forget(data: &DataDir) {
        data.erase(FILE);
    }

    /// For an edge that is revoked. Resolves once local status is gone, from the disk too.
    pub async fn erase(&self) {
        let (done, is_done) = oneshot::channel();
        let _ = self.news.send(News::Revoked(done)).await;
        let _ = is_done.await;
    }

    /// What must be followed for it, besides the Node and its pods. A kubelet may not list EndpointSlices.
    pub fn needs() -> [(Caller, Verb, Scope); 2] {
        [(Caller::Edge, Verb::List, plan::all_slices()), (Caller::Kubelet, Verb::List, stored::core("services"))]
    }

    /// For a patch of a pod's status: resolves once readers see what follows from it.
    pub fn take_in(&self, request: &Request) -> Option<BoxFuture<'static, ()>> {
        let (patch, news) = (Patch::recognize(request)?, self.news.clone());
        let (done, is_done) = oneshot::channel();
        let tell = async move {
            let _ = news.send(News::Patched(patch.into(), done)).await;
            let _ = is_done.await;
        };
        Some(tokio::time::timeout(PATIENCE, tell).map(drop).boxed())
    }
}

/// For the kubelet's get of a pod, which it shows as it is.
impl View for LocalView {
    fn rewrite(&self, _: &str, json: &[u8]) -> Option<Vec<u8>> {
        let _ = self.news.try_send(News::Shown(Pod::parse(json).ok()?.into()));
        None
    }
}
