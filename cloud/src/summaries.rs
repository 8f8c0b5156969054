//! Keeps a little of each object of one kind.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use holdfast_proto::api::object;
use kube::runtime::watcher::{Config, Error, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::transport::follow;

const RELIST_PAUSE: Duration = Duration::from_secs(2);

/// What is kept of the objects.
pub struct Summaries<T> {
    pub by_key: BTreeMap<String, T>,
    /// Until then some may be missing.
    pub is_listed: bool,
}

impl<T> Default for Summaries<T> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), is_listed: false }
    }
}

impl<T: PartialEq> Summaries<T> {
    /// Sets or removes one summary. False if that changes nothing.
    pub fn set(&mut self, key: &str, summary: Option<T>) -> bool {
        let is_news = self.by_key.get(key) != summary.as_ref();
        match summary {
            Some(summary) => self.by_key.insert(key.into(), summary),
            None => self.by_key.remove(key),
        };
        is_news
    }

    /// Forgets the objects that a list has not had.
    pub fn end_list(&mut self, keys: &HashSet<String>) {
        self.by_key.retain(|key, _| keys.contains(key));
        self.is_listed = true;
    }
}

/// Watches the objects for ever, and keeps what `summarize` makes of them. Those that the hub may not list count as none.
pub async fn keep<K, T: PartialEq>(api: Api<K>, summarize: fn(&K) -> Option<T>, kept: &watch::Sender<Summaries<T>>)
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let key = |object: &K| object::key(&object.namespace().unwrap_or_default(), &object.name_any());
    let set = |key: &str, summary| _ = kept.send_if_modified(|kept| kept.set(key, summary));
    let mut events = follow(api, Config::default(), RELIST_PAUSE);
    let mut listed = HashSet::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => {
                set(&key(&object), summarize(&object));
                listed.insert(key(&object));
            }
            Ok(Event::InitDone) => kept.send_modify(|kept| kept.end_list(&std::mem::take(&mut listed))),
            Ok(Event::Apply(object)) => set(&key(&object), summarize(&object)),
            Ok(Event::Delete(object)) => set(&key(&object), None),
            Err(Error::InitialListFailed(kube::Error::Api(status))) if status.code == 403 => {
                kept.send_if_modified(|kept| !std::mem::replace(&mut kept.is_listed, true));
            }
            Err(error) => tracing::debug!(%error, "cannot watch {}", K::plural(&())),
        }
    }
}
