//! What the edge says of itself: its status and its metrics.

use std::collections::BTreeSet;

use holdfast_proto::wire::{Reply, Request};

use super::Metaserver;
use super::respond::{self, Response};
use crate::metrics::Levels;
use crate::replica::Catalog;
use crate::replica::catalog::FeedState;
use crate::replica::handle::unix_time;
use crate::status::{self, Rejection, Status, Subscription, SubscriptionState};

/// Those that some caller has a grant for. `is_up` is whether the link works.
fn subscriptions(catalog: &Catalog, is_up: bool, silent_for: u64) -> Vec<Subscription> {
    let granted: BTreeSet<_> = catalog.grants.keys().map(|(_, scope)| scope).collect();
    let subscriptions = catalog.subscriptions.values().filter(|it| granted.contains(&it.scope)).map(|it| {
        let (state, age_seconds) = match it.following {
            _ if !it.is_complete() => (SubscriptionState::Syncing, None),
            FeedState::Live if is_up && it.is_current() => (SubscriptionState::Live, Some(0)),
            FeedState::Orphaned if is_up => (SubscriptionState::Waiting, unix_time().checked_sub(it.head.confirmed)),
            FeedState::Live if it.is_current() => (SubscriptionState::Stored, Some(silent_for)),
            _ => (SubscriptionState::Stored, unix_time().checked_sub(it.head.confirmed)),
        };
        let (scope, reason) = (it.scope.to_string(), it.trouble.as_deref().map(Into::into));
        Subscription { scope, state, objects: it.head.count, bytes: it.head.bytes, age_seconds, reason }
    });
    subscriptions.collect()
}

impl Metaserver {
    pub(super) fn render_metrics(&self) -> Response {
        let (catalog, link_up) = (self.replica.catalog(), self.link.why_unusable().is_none());
        let mut served = subscriptions(&catalog, link_up, self.link.silent_for().as_secs());
        served.retain(|it| it.state != SubscriptionState::Syncing);
        let text = self.metrics.render(Levels {
            link_up,
            subscriptions: served.len(),
            replica_age: served
                .iter()
                .filter(|it| it.state != SubscriptionState::Waiting)
                .filter_map(|it| it.age_seconds)
                .max()
                .unwrap_or_default(),
            store_writable: catalog.fault.is_none(),
        });
        respond::reply(Reply { content_type: holdfast_common::metrics::CONTENT_TYPE.into(), ..Reply::text(200, text) })
    }

    pub(super) async fn status(&self) -> Response {
        // Only a real request shows a link that has just gone silent, or an apiserver that is down.
        let probe = Request { method: "GET".into(), target: "/readyz/ping".into(), ..Request::default() };
        let failure = self.fetch(probe, 1 << 16).await.err();
        let reason = failure.filter(|why| why.is_unavailable()).map(|why| why.message());
        let (catalog, (is_connected, since)) = (self.replica.catalog(), self.link.state());
        let rejections = catalog.rejections.iter().map(|it| Rejection {
            time: status::timestamp(it.at),
            scope: it.scope.to_string(),
            code: it.code,
            message: it.message.clone(),
        });
        let (pins, replica) = (self.pins.clone(), self.replica.clone());
        let pins = self.replica.read(move || pins.iter().map(|pin| pin.status(&replica)).collect()).await;
        let status = Status {
            version: env!("CARGO_PKG_VERSION").into(),
            subscriptions: subscriptions(&catalog, reason.is_none(), self.link.silent_for().as_secs()),
            link: status::Link {
                up: reason.is_none(),
                since: (is_connected == reason.is_none()).then(|| status::timestamp(since)),
                reason,
            },
            store: status::Store { bytes: self.metrics.store_bytes(), fault: catalog.fault.as_deref().map(Into::into) },
            pins,
            rejections: rejections.collect(),
        };
        respond::json(serde_json::to_vec(&status).unwrap_or_default())
    }
}
