//! The one watch of `EdgeNode`s, for all who keep something of them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};

use super::edge_node::EdgeNode;
use crate::transport;

/// Short, since a revocation must be seen soon.
const RELIST_PAUSE: Duration = Duration::from_secs(1);

/// Something that is told of each change to the `EdgeNode`s.
pub trait Observer: Send + Sync {
    /// An `EdgeNode` as it is now. `None` if it is gone.
    fn note(&self, name: &str, node: Option<&EdgeNode>);

    /// A list has ended. Each of `names` has been noted, and any other is gone.
    fn listed(&self, names: &HashSet<String>);
}

/// Watches the `EdgeNode`s for ever, and tells each observer.
pub async fn follow(client: &Client, observers: &[Arc<dyn Observer>]) {
    let note = |name: &str, node: Option<&EdgeNode>| observers.iter().for_each(|observer| observer.note(name, node));
    let mut events = transport::follow(Api::<EdgeNode>::all(client.clone()), Config::default(), RELIST_PAUSE);
    let mut listed = HashSet::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(node)) => {
                note(&node.name_any(), Some(&node));
                listed.insert(node.name_any());
            }
            Ok(Event::InitDone) => {
                let names = std::mem::take(&mut listed);
                observers.iter().for_each(|observer| observer.listed(&names));
            }
            Ok(Event::Apply(node)) => note(&node.name_any(), Some(&node)),
            Ok(Event::Delete(node)) => note(&node.name_any(), None),
            Err(error) => tracing::debug!(%error, "cannot watch EdgeNodes"),
        }
    }
}
