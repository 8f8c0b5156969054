//! Has the cluster's copy of this Node name the tunnel for as long as the hub offers one, and no longer.
//! It also writes the device's address there, when that has changed.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Credential, Failure, Request, Verb};
use serde_json::Value;

use super::Consent;
use super::addresses::{self, OwnAddresses};
use crate::node::stored;
use crate::replica::Catalog;
use crate::serve::upstream::Upstream;

const MAX_REPLY: usize = 4 << 20;
const LAST_RETRY: Duration = Duration::from_secs(300);

pub struct Registrar {
    pub upstream: Upstream,
    /// The scope of a get of this Node.
    pub node: Arc<Scope>,
    pub consent: Consent,
    pub kubelet_port: u16,
    pub view: Arc<OwnAddresses>,
}

impl Registrar {
    pub async fn run(self) {
        let (mut changes, mut terms) = (self.upstream.replica.changes(), self.upstream.link.terms());
        let mut devices = self.view.device.subscribe();
        let backoff = ExponentialBuilder::new().with_max_delay(LAST_RETRY).without_max_times();
        let (mut pauses, mut last_failure) = (backoff.build(), None);
        loop {
            let (seen, offer) = (self.fingerprint(&self.upstream.replica.catalog()), *terms.borrow_and_update());
            let node = self.stored().await.unwrap_or_default();
            let hub = offer.and_then(|terms| terms.tunnel).filter(|_| self.consent == Consent::Given);
            self.view
                .is_in_use
                .store((hub.is_some() && !node.is_null()) || addresses::names_hub(&node), Ordering::Relaxed);
            let device = devices.borrow_and_update().clone();
            let patch = offer.and_then(|_| addresses::patch(&node, hub, self.kubelet_port, &device));
            let is_due = patch.is_some();
            if let Some(patch) = patch {
                let failure = self.send(patch).await.err().map(|why| why.message());
                if let Some(reason) = failure.as_ref().filter(|_| failure != last_failure) {
                    tracing::warn!(reason, "cannot write the Node's addresses");
                }
                last_failure = failure;
                // Also after a success, in case someone else writes the Node back each time.
                let mut news = terms.clone();
                let _ = tokio::time::timeout(pauses.next().unwrap_or(LAST_RETRY), news.changed()).await;
            } else {
                pauses = backoff.build();
            }
            let changed = async { changes.wait_for(|catalog| self.fingerprint(catalog) != seen).await.is_ok() };
            tokio::select! {
                is_alive = changed => if !is_alive { return },
                _ = terms.changed() => pauses = backoff.build(),
                _ = devices.changed() => {}
                () = std::future::ready(()), if is_due && last_failure.is_some() => {}
            }
        }
    }

    fn fingerprint(&self, catalog: &Catalog) -> (u64, usize) {
        let digests = catalog.covering(&self.node).filter(|it| it.is_complete()).map(|it| it.head.digest);
        (
            digests.fold(0, u64::wrapping_add),
            catalog.grants.keys().filter(|(_, scope)| scope.covers(&self.node)).count(),
        )
    }

    async fn stored(&self) -> Option<Value> {
        let (replica, node) = (self.upstream.replica.clone(), self.node.clone());
        self.upstream.replica.read(move || stored::object(&stored::open(&replica, Verb::Get, node)?)).await
    }

    async fn send(&self, patch: Value) -> Result<(), Failure> {
        let request = Request {
            credential: Some(Credential::KUBELET),
            method: "PATCH".into(),
            target: format!("{}/status", self.node.object_path(self.node.name().unwrap_or_default())),
            content_type: "application/merge-patch+json".into(),
            user_agent: "holdfast-edge".into(),
            body: patch.to_string().into(),
            ..Request::default()
        };
        match self.upstream.fetch(request, MAX_REPLY).await? {
            // After a conflict the newer Node is on its way.
            reply if matches!(reply.code, 200 | 409) => Ok(()),
            reply => Err(Failure::answer(reply)),
        }
    }
}
