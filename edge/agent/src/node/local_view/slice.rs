//! One EndpointSlice, to be edited and written with its `kubectl get` row.

use holdfast_proto::api::object::{self, Record};
use holdfast_proto::sync::digest::sha256_hex;
use holdfast_replica::view::{Derived, Object};
use serde_json::{Value, json};

use super::service::Shape;

/// On each slice that differs from the cluster's.
const ANNOTATION: &str = "holdfast.io/local-view";
/// How many ports or addresses a row shows.
const SHOWN: usize = 3;

/// An EndpointSlice that is being edited.
pub struct Slice {
    key: String,
    pub shape: Shape,
    pub endpoints: Vec<Value>,
    /// The cluster's object. For a slice that only the view has, its `endpoints` are null.
    object: Value,
}

/// Gives a JSON string's text, and nothing for any other value.
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Gives a JSON list's items, and none for any other value.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Slice {
    /// Reads one of the cluster's slices. What it cannot read is empty.
    pub fn parse(Object { key, json }: &Object<'_>) -> Self {
        let object: Value = serde_json::from_slice(json).unwrap_or_default();
        let ports = items(&object["ports"]).filter(|port| port.is_object()).cloned().collect();
        let shape = Shape { address_type: text(&object["addressType"]), ports };
        Self { key: (*key).into(), shape, endpoints: items(&object["endpoints"]).cloned().collect(), object }
    }

    /// Whether it has no ports and no endpoints. The controller keeps one of these for a Service that has no endpoints.
    pub fn is_placeholder(&self) -> bool {
        self.shape.ports.is_empty() && self.endpoints.is_empty()
    }

    /// Makes an empty slice for the same Service. Its name and UID are the same each time, and no other node's.
    pub fn sibling(&self, service: &str, shape: &Shape, node_name: &str) -> Self {
        let metadata = &self.object["metadata"];
        let namespace = text(&metadata["namespace"]);
        let hash =
            sha256_hex(json!([namespace, service, node_name, shape.address_type, shape.ports]).to_string().as_bytes());
        let name = format!("{service}-local-{}", &hash[..8]);
        let uid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hash[part]).join("-");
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
        if is_unchanged || !object["metadata"].is_object() {
            return Derived { key, record: None };
        }
        let ports = cell(shape.ports.iter().map(|port| port["port"].to_string()));
        let addresses = cell(endpoints.iter().flat_map(|it| items(&it["addresses"])).map(text));
        let row = json!({ "cells": [object["metadata"]["name"], shape.address_type, ports, addresses, ""] });

        let mut annotations = object["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
        annotations.insert(ANNOTATION.into(), "true".into());
        object["metadata"]["annotations"] = annotations.into();
        // The apiserver writes an empty list as null.
        let list = |items: Vec<Value>| if items.is_empty() { Value::Null } else { items.into() };
        (object["endpoints"], object["ports"]) = (list(endpoints), list(shape.ports));
        if let Some(members) = object.as_object_mut() {
            members.retain(|name, _| name != "kind" && name != "apiVersion");
        }
        // These two come first, since the items of a list go without them.
        let json =
            format!(r#"{{"kind":"EndpointSlice","apiVersion":"discovery.k8s.io/v1",{}"#, &object.to_string()[1..]);
        Derived { key, record: Some(Record { row: row.to_string().as_bytes(), json: json.as_bytes() }.join()) }
    }
}

fn cell(values: impl Iterator<Item = String>) -> String {
    let values: Vec<_> = values.collect();
    match values.len() {
        0 => "<unset>".into(),
        1..=SHOWN => values.join(","),
        count => format!("{} + {} more...", values[..SHOWN].join(","), count - SHOWN),
    }
}
