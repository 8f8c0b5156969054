//! The edges that have joined as nodes.

use std::collections::{BTreeSet, HashSet};

use futures::{Stream, StreamExt, stream};
use tokio::sync::{SetOnce, watch};

use crate::identity::edge_node::EdgeNode;
use crate::identity::watch::Observer;

/// The names of the edges that have joined as nodes.
#[derive(Default)]
pub struct JoinedNodes {
    names: watch::Sender<BTreeSet<String>>,
    is_listed: SetOnce<()>,
}

impl JoinedNodes {
    /// Gives each name that comes or goes. It first waits until the names are whole, since a node would otherwise be
    /// taken for one that has left.
    pub async fn changes(&self) -> impl Stream<Item = String> + use<> {
        self.is_listed.wait().await;
        let mut names = self.names.subscribe();
        let seen = names.borrow_and_update().clone();
        let differences = stream::unfold((names, seen), async |(mut names, seen)| {
            names.changed().await.ok()?;
            let current = names.borrow_and_update().clone();
            Some((stream::iter(&seen ^ &current), (names, current)))
        });
        differences.flatten()
    }

    /// Resolves once there is at least one.
    pub async fn any(&self) {
        let _ = self.names.subscribe().wait_for(|names| !names.is_empty()).await;
    }

    /// Whether that edge has joined as a node.
    pub fn contains(&self, name: &str) -> bool {
        self.names.borrow().contains(name)
    }

    /// Gives a copy of the names.
    pub fn names(&self) -> BTreeSet<String> {
        self.names.borrow().clone()
    }
}

impl Observer for JoinedNodes {
    fn note(&self, name: &str, edge: Option<&EdgeNode>) {
        let is_node = edge.is_some_and(EdgeNode::is_node);
        self.names.send_if_modified(|names| if is_node { names.insert(name.into()) } else { names.remove(name) });
    }

    fn listed(&self, names: &HashSet<String>) {
        for gone in self.names().iter().filter(|name| !names.contains(*name)) {
            self.note(gone, None);
        }
        let _ = self.is_listed.set(());
    }
}
