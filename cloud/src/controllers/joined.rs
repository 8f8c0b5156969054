//! The edges that have joined as nodes.

use std::collections::{BTreeSet, HashSet};

use tokio::sync::{SetOnce, watch};

use crate::identity::edge_node::EdgeNode;
use crate::identity::watch::Observer;

type Listener = Box<dyn Fn(&str) + Send + Sync>;

#[derive(Default)]
pub struct JoinedNodes {
    names: watch::Sender<BTreeSet<String>>,
    is_listed: SetOnce<()>,
    listeners: parking_lot::Mutex<Vec<Listener>>,
}

impl JoinedNodes {
    /// Calls `listener` with each name that comes or goes after the first list.
    pub fn on_change(&self, listener: impl Fn(&str) + Send + Sync + 'static) {
        self.listeners.lock().push(Box::new(listener));
    }

    /// Resolves once the names are whole. Before that, a node would be taken for one that has left.
    pub async fn known(&self) {
        self.is_listed.wait().await;
    }

    /// Resolves once there is at least one.
    pub async fn any(&self) {
        let _ = self.names.subscribe().wait_for(|names| !names.is_empty()).await;
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names.borrow().contains(name)
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.names.borrow().clone()
    }
}

impl Observer for JoinedNodes {
    fn note(&self, name: &str, edge: Option<&EdgeNode>) {
        let is_node = edge.is_some_and(EdgeNode::is_node);
        let has_changed =
            self.names.send_if_modified(|names| if is_node { names.insert(name.into()) } else { names.remove(name) });
        if has_changed && self.is_listed.initialized() {
            self.listeners.lock().iter().for_each(|listener| listener(name));
        }
    }

    fn listed(&self, names: &HashSet<String>) {
        for gone in self.names().iter().filter(|name| !names.contains(*name)) {
            self.note(gone, None);
        }
        let _ = self.is_listed.set(());
    }
}
