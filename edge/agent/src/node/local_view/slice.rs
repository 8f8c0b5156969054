//! One EndpointSlice, to be edited and written with its `kubectl get` row.

use holdfast_proto::api::endpoint_slice::{self, items, text};
use holdfast_proto::api::object::{self, Metadata};
use holdfast_proto::sync::digest::uid_from;
use holdfast_replica::view::{Derived, Object};
use serde::Deserialize;
use serde_json::{Value, json};

use super::service::Shape;

/// An EndpointSlice that is being edited.
pub struct Slice {
    key: String,
    pub shape: Shape,
    pub endpoints: Vec<Value>,
    /// The cluster's object. For a slice that only the view has, its `endpoints` are null.
    object: Value,
}

impl Slice {
    /// Reads one of the cluster's slices. What it cannot read is empty.
    pub fn parse(Object { key, json }: &Object<'_>) -> Self {
        let object: Value = serde_json::from_slice(json).unwrap_or_default();
        let ports = items(&object["ports"]).filter(|port| port.is_object()).cloned().collect();
        let shape = Shape { address_type: text(&object["addressType"]), ports };
        Self { key: (*key).into(), shape, endpoints: items(&object["endpoints"]).cloned().collect(), object }
    }

    /// Whether Kubernetes' own controller makes it.
    pub fn is_managed(&self) -> bool {
        Metadata::deserialize(&self.object["metadata"]).is_ok_and(|it| endpoint_slice::is_managed(&it))
    }

    /// Whether it has no ports and no endpoints. The controller keeps one of these for a Service that has no endpoints.
    pub fn is_placeholder(&self) -> bool {
        self.shape.ports.is_empty() && self.endpoints.is_empty()
    }

    /// Makes an empty slice for the same Service. Its name and UID are the same each time, and no other node's.
    pub fn sibling(&self, service: &str, shape: &Shape, node_name: &str) -> Self {
        let metadata = &self.object["metadata"];
        let namespace = text(&metadata["namespace"]);
        let uid = uid_from(&json!([namespace, service, node_name, shape.address_type, shape.ports]).to_string());
        let name = format!("{service}-local-{uid:.8}");
        let mut own = json!({ "namespace": namespace, "name": name, "uid": uid, "resourceVersion": "0" });
        for shared in ["creationTimestamp", "labels", "ownerReferences"] {
            own[shared] = metadata[shared].clone();
        }
        let object = json!({ "metadata": own, "addressType": shape.address_type });
        Self { key: object::key(&namespace, &name), shape: shape.clone(), endpoints: Vec::new(), object }
    }

    /// Writes the slice and its row. The result has no record if the slice is unchanged.
    pub fn finish(self) -> Derived {
        let Self { key, shape, endpoints, mut object } = self;
        let is_unchanged =
            endpoints.iter().eq(items(&object["endpoints"])) && shape.ports.iter().eq(items(&object["ports"]));
        if is_unchanged || !object.is_object() {
            return Derived { key, record: None };
        }
        object["ports"] = endpoint_slice::list(shape.ports);
        Derived { key, record: endpoint_slice::record(object, endpoints) }
    }
}
