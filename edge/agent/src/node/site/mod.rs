//! This node's site: the nodes whose endpoints it can reach, and the Services that it reaches through the link. The
//! local view goes by it.

mod exports;
mod saved;
mod status;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use holdfast_common::tasks::{Tasks, blocking};
use tokio::sync::watch;

use self::exports::{Carrier, Failures, Listeners};
pub use self::saved::{Port, Site, family};
use super::pod_addresses::PodAddresses;
use crate::api::Feature;
use crate::controller::{self, Action, Controller, Trigger, on_change, on_link};
use crate::data_dir::DataDir;
use crate::serve::upstream::Upstream;

const RETRY: Duration = Duration::from_secs(30);

/// The feature that shows the site in the status.
pub struct SiteHandle {
    pub site: watch::Sender<Arc<Site>>,
    /// The local view fills these in. Only they may connect to an exported Service.
    pub pod_addresses: watch::Sender<PodAddresses>,
    failures: Failures,
    upstream: Upstream,
    data: DataDir,
}

/// The controller that follows what the hub says.
struct Follower {
    handle: Arc<SiteHandle>,
    saved: Arc<Site>,
    listeners: Listeners,
}

/// Reads the saved site, and starts to follow the hub. `address` is where pods reach the agent.
pub fn start(upstream: &Upstream, address: IpAddr, data: &DataDir, tasks: &mut Tasks) -> Arc<SiteHandle> {
    let saved = Arc::new(Site::load(data));
    let (site, (pod_addresses, sources)) = (watch::Sender::new(saved.clone()), watch::channel(PodAddresses::default()));
    let carrier = Carrier { link: upstream.link.clone(), sources, failures: Failures::default() };
    let failures = carrier.failures.clone();
    let handle = Arc::new(SiteHandle { site, pod_addresses, failures, upstream: upstream.clone(), data: data.clone() });
    let listeners = Listeners::new(address, carrier);
    controller::spawn(tasks, &upstream.link, Follower { handle: handle.clone(), saved, listeners });
    handle
}

impl Controller for Follower {
    const NAME: &str = "follow this node's site";

    fn triggers(&self) -> Vec<Trigger> {
        let link = &self.handle.upstream.link;
        vec![on_link(link), on_change(link.site()), on_change(self.handle.site.subscribe())]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let link = &self.handle.upstream.link;
        let (last, told) = (self.handle.site.borrow().clone(), link.site().borrow().clone());
        let site = match (link.current_terms(), told) {
            (Some(terms), _) if !terms.has_sites => Site::default(),
            (_, Some(told)) => last.updated(&told, self.listeners.address, &self.listeners.busy),
            (_, None) => (*last).clone(),
        };
        let (site, busy) = (Arc::new(site), self.listeners.busy.len());
        // Before the view leads there.
        let is_listening = match link.current_terms() {
            Some(_) => self.listeners.open(&site),
            None => {
                self.listeners.close();
                true
            }
        };
        if site != last {
            self.handle.site.send_replace(site.clone());
        }
        let is_saved = self.save(site).await;
        Ok(match is_saved && is_listening {
            true => Action::AwaitChange,
            // Another port is chosen at once.
            false if self.listeners.busy.len() > busy => Action::Requeue(Duration::ZERO),
            false => Action::Requeue(RETRY),
        })
    }
}

impl Follower {
    /// False if the disk refuses. The site counts all the same.
    async fn save(&mut self, site: Arc<Site>) -> bool {
        let (data, copy) = (self.handle.data.clone(), site.clone());
        let is_saved = site == self.saved || blocking(move || copy.save(&data)).await.is_ok();
        if is_saved {
            self.saved = site;
        }
        is_saved
    }
}

impl Feature for SiteHandle {
    fn add_status<'a>(&'a self, status: &'a mut crate::status::Status) -> BoxFuture<'a, ()> {
        async {
            let site = self.site.borrow().clone();
            status.site = status::of(&site, &self.failures, &self.upstream.replica).await;
        }
        .boxed()
    }

    fn erase(&self) -> BoxFuture<'_, ()> {
        self.site.send_replace(Arc::default());
        async { Site::erase(&self.data) }.boxed()
    }
}
