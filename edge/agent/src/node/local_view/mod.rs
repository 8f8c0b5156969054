//! The local view: EndpointSlices that follow what the kubelet says of this node's pods.
//!
//! The kubelet's patches give local status (`statuses`). With the stored pods and Services (`inputs`) that gives this
//! node's endpoints (`service`), and so a `plan`, by which the replica derives its view. `follower` drives it.

mod follower;
mod inputs;
mod plan;
mod pod;
mod saved;
mod service;
mod services;
mod slice;
mod status;
mod statuses;

use std::sync::Arc;
use std::time::{Duration, Instant};

use holdfast_common::tasks::Tasks;
use holdfast_proto::api::endpoint_slice;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::Verb;
use holdfast_replica::auth::Caller;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use self::follower::{Follower, Inbox, News};
use self::pod::Pod;
pub use self::saved::SavedStatuses;
use self::statuses::Patch;
use super::certificates::ServerCertificate;
use super::pods::PodView;
use super::progress::Reported;
use super::required_reads::RequiredRead;
use super::site::{Site, SiteHandle};
use super::stored;
use crate::api::ApiRequest;
use crate::controller;
use crate::data_dir::DataDir;
use crate::link::Link;
use crate::serve::extension::Rewriter;
use crate::serve::upstream::Upstream;

const QUEUE: usize = 64;
/// A slow disk holds up the kubelet's patch for no longer.
const PATIENCE: Duration = Duration::from_secs(2);

/// The handle by which the kubelet's requests reach the local view.
pub struct LocalView {
    news: mpsc::Sender<(News, oneshot::Sender<()>)>,
    arrivals: watch::Sender<()>,
    /// What the kubelet's last get of a pod gave, and when. Its next patch is the difference from that.
    shown: Mutex<Option<Box<(Pod, Instant)>>>,
    pub reported: watch::Receiver<Reported>,
    site: watch::Receiver<Arc<Site>>,
}

/// A view's controller, before it runs.
pub struct Starter(Follower);

impl Starter {
    /// Starts the view. It resolves once the engine has its first plan, which must be before the link is up.
    pub async fn start(mut self, tasks: &mut Tasks, link: &Link) {
        self.0.refresh(None).await;
        controller::spawn(tasks, link, self.0);
    }
}

/// For reads that the cluster's slices must not answer.
pub enum NotForwarded {
    HeldPod,
    OtherSites,
}

impl Rewriter for NotForwarded {
    fn rewrite(&self, _: &str, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn why_not_forwarded(&self) -> Option<&'static str> {
        Some(match self {
            Self::HeldPod => "an update holds a pod whose endpoints only this device has",
            Self::OtherSites => "the cluster's slices have endpoints that this site cannot reach",
        })
    }
}

impl LocalView {
    /// Opens the view's saved state. It makes no plan until [`Starter::start`], since the pods go by that state.
    pub async fn open(
        upstream: &Upstream,
        data: &DataDir,
        node_name: &str,
        certificate: Arc<ServerCertificate>,
        pods: PodView,
        site: &SiteHandle,
    ) -> anyhow::Result<(Self, Starter)> {
        let (news, received) = mpsc::channel(QUEUE);
        let arrivals = watch::Sender::new(());
        let inbox = Inbox { news: received, arrivals: arrivals.subscribe() };
        let saved = SavedStatuses::open(data).await?;
        let follower = Follower::new(upstream.clone(), saved, node_name, certificate, inbox, pods, site);
        let reported = follower.reported.subscribe();
        Ok((Self { news, arrivals, shown: Mutex::default(), reported, site: site.site.subscribe() }, Starter(follower)))
    }

    /// Resolves once the follower has acted on the news.
    async fn tell(&self, news: News) {
        let (done, is_done) = oneshot::channel();
        let _ = self.news.send((news, done)).await;
        self.arrivals.send_replace(());
        let _ = is_done.await;
    }

    /// Erases local status, for an edge that is revoked. Resolves once it is gone, from the disk too.
    pub async fn erase(&self) {
        *self.shown.lock() = None;
        self.tell(News::Revoked).await;
    }

    /// Gives what must be followed for it, besides the Node and its pods. A kubelet may not list EndpointSlices.
    pub fn needs() -> [RequiredRead; 2] {
        [
            RequiredRead { caller: Caller::Edge, verb: Verb::List, scope: endpoint_slice::all().into() },
            RequiredRead { caller: Caller::Kubelet, verb: Verb::List, scope: stored::core("services").into() },
        ]
    }

    /// Whether it is a read of slices for which the apiserver's answer would lose this node's traffic.
    pub fn has_no_substitute(&self, scope: &Scope) -> bool {
        self.site.borrow().needs_view() && scope.resource == endpoint_slice::all().resource
    }

    /// Takes in the request if it is a patch of a pod's status. Resolves once readers see what follows from it.
    pub async fn take_in(&self, request: &ApiRequest<'_>) {
        let Some(patch) = Patch::recognize(&request.wire, request.info) else { return };
        let news = News::Patched { patch: patch.into(), shown: self.shown.lock().take() };
        let _ = tokio::time::timeout(PATIENCE, self.tell(news)).await;
    }
}

/// For the kubelet's get of a pod, which it shows as it is.
impl Rewriter for LocalView {
    fn rewrite(&self, _: &str, json: &[u8]) -> Option<Vec<u8>> {
        *self.shown.lock() = Some(Box::new((Pod::parse(json).ok()?, Instant::now())));
        None
    }
}
