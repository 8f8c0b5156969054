//! All that the hub knows of sites and exported Services, as of one moment.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use holdfast_proto::api::labels::Labels;
use holdfast_proto::api::object::key;
use holdfast_proto::wire::{self, Connect};

use super::exports::Export;
use super::rules::Rules;

/// What follows from the `EdgeNode`s, the Nodes and the Services.
#[derive(PartialEq)]
pub struct Known {
    pub rules: Arc<Rules>,
    /// By key.
    pub exports: BTreeMap<String, Export>,
    /// By the name of each edge that has joined as a node. Only the cluster gives these, and never the device.
    pub labels: HashMap<String, Arc<Labels>>,
}

impl Known {
    /// Gives what a node is told.
    pub fn told_to(&self, edge: &str) -> wire::Site {
        let exports = self.exports.values().filter(|export| self.is_for(export, edge));
        wire::Site { exports: exports.map(|export| export.told.clone()).collect(), ..self.rules.told_to(edge) }
    }

    /// Gives a Service, if it is exported to the edge.
    pub fn export_to(&self, edge: &str, namespace: &str, service: &str) -> Option<&Export> {
        self.exports.get(&key(namespace, service)).filter(|it| self.is_for(it, edge) && !it.told.ports.is_empty())
    }

    /// Gives the export that allows an edge this connection, if there is one.
    pub fn export_for(&self, edge: &str, connect: &Connect) -> Option<&Export> {
        self.export_to(edge, &connect.namespace, &connect.service).filter(|export| export.has_port(&connect.port))
    }

    fn is_for(&self, export: &Export, edge: &str) -> bool {
        self.labels.get(edge).is_some_and(|labels| export.is_for(labels))
    }
}
