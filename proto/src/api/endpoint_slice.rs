//! What the hub and the agent both know of EndpointSlices, which each of them rewrites for a node.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::object::{Metadata, Record};
use crate::api::scope::{Resource, Scope};

/// The label with the name of a slice's Service.
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
/// The annotation of each slice that differs from the cluster's.
pub const LOCAL_VIEW: &str = "holdfast.io/local-view";
/// The annotation of the empty slice that stands for a Service's endpoints in other sites.
pub const OTHER_SITES: &str = "holdfast.io/other-sites";
/// How many ports or addresses a row shows.
const SHOWN: usize = 3;

/// An endpoint, of which only the node is read.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Placed {
    pub node_name: Option<String>,
}

/// Gives the scope of all EndpointSlices.
pub fn all() -> Scope {
    Scope::all(Resource::new("discovery.k8s.io", "v1", "endpointslices"), None)
}

/// Whether Kubernetes' own controller makes the slice, from the pods that its Service selects.
pub fn is_managed(metadata: &Metadata) -> bool {
    let manager = metadata.labels.get("endpointslice.kubernetes.io/managed-by");
    manager.is_some_and(|manager| manager == "endpointslice-controller.k8s.io")
}

/// Gives a JSON string's text, and nothing for any other value.
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Gives a JSON list's items, and none for any other value.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Whether an endpoint takes new connections. One that does not say counts as ready.
pub fn is_ready(endpoint: &Value) -> bool {
    endpoint["conditions"]["ready"] != false
}

/// Gives the record of a slice that has been rewritten to have these endpoints, with its annotation and its row.
/// `None` unless `slice` has metadata.
pub fn record(mut slice: Value, endpoints: Vec<Value>) -> Option<Bytes> {
    let ports = cell(items(&slice["ports"]).map(|port| port["port"].to_string()));
    let addresses = cell(endpoints.iter().flat_map(|it| items(&it["addresses"])).map(text));
    let row = json!({ "cells": [slice["metadata"]["name"], slice["addressType"], ports, addresses, ""] });

    let members = slice.as_object_mut()?;
    let metadata = members.get_mut("metadata")?.as_object_mut()?;
    let mut annotations = metadata.get("annotations").and_then(Value::as_object).cloned().unwrap_or_default();
    annotations.insert(LOCAL_VIEW.into(), "true".into());
    metadata.insert("annotations".into(), annotations.into());
    members.insert("endpoints".into(), list(endpoints));
    members.retain(|name, _| name != "kind" && name != "apiVersion");
    // These two come first, since the items of a list go without them.
    let json = format!(r#"{{"kind":"EndpointSlice","apiVersion":"discovery.k8s.io/v1",{}"#, &slice.to_string()[1..]);
    Some(Record { row: row.to_string().as_bytes(), json: json.as_bytes() }.join())
}

/// Gives a list as the apiserver writes it, which is null for an empty one.
pub fn list(items: Vec<Value>) -> Value {
    if items.is_empty() { Value::Null } else { items.into() }
}

fn cell(values: impl Iterator<Item = String>) -> String {
    let values: Vec<_> = values.collect();
    match values.len() {
        0 => "<unset>".into(),
        1..=SHOWN => values.join(","),
        count => format!("{} + {} more...", values[..SHOWN].join(","), count - SHOWN),
    }
}
