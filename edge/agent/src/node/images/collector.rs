//! Ends the downloads that no pod needs any more, and keeps the store within its bounds.

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;

use super::mirror::Mirror;
use super::store::Store;
use super::uses;
use crate::controller::{Action, Controller, Trigger};

/// Nothing tells the agent that others fill the disk.
const LOOK_AGAIN: Duration = Duration::from_secs(15);

/// The controller.
pub struct Collector {
    pub mirror: Arc<Mirror>,
    /// Shows the size of the store.
    pub bytes: Gauge,
}

impl Controller for Collector {
    const NAME: &str = "remove stored images";
    const DEBOUNCE: Duration = Duration::from_secs(1);

    fn triggers(&self) -> Vec<Trigger> {
        vec![self.mirror.pods.trigger()]
    }

    async fn reconcile(&mut self) -> anyhow::Result<Action> {
        let Mirror { store, downloads, link, pods } = &*self.mirror;
        let pods = pods.latest();
        let named = pods.as_deref().map(uses::named);
        if let Some(named) = &named {
            downloads.retain(|record| record.is_sandbox || named.contains(&record.name));
        }
        let in_use = downloads.layers_in_use();
        // Pods that were stored long ago say nothing of what is needed.
        let is_settled = link.state().0 && pods.is_some_and(|pods| pods.is_current);
        let collect = move |store: &Store| {
            if let Some(named) = named.as_ref().filter(|_| is_settled) {
                store.prune(named);
            }
            store.make_room(0, &named.unwrap_or_default(), &in_use);
            store.bytes()
        };
        self.bytes.set(store.run(collect).await as i64);
        Ok(Action::Requeue(LOOK_AGAIN))
    }
}
