//! The forms in which one EndpointSlice goes to the sites.
//!
//! Each is a pure function of what its site may see, and so is its version. It therefore stays the same, byte for byte
//! and at any replica of the hub, whatever happens in other sites.

use std::collections::HashMap;
use std::sync::Arc;

use holdfast_proto::api::endpoint_slice::{self, OTHER_SITES, Placed};
use holdfast_proto::api::json;
use holdfast_proto::api::object::Object;
use holdfast_proto::sync::digest::{hash, uid_from};
use holdfast_proto::view_version;
use serde::Deserialize;
use serde_json::{Value, json};

use super::rules::Name;

/// What each site is shown under one key.
#[derive(Debug, Default)]
pub struct Split {
    pub by_site: HashMap<Name, Option<Arc<Object>>>,
    /// For any other site.
    pub rest: Option<Arc<Object>>,
}

impl Split {
    /// Gives what a site is shown. `None` as the site stands for any that it does not name.
    pub fn shown_to(&self, site: Option<&str>) -> Option<&Arc<Object>> {
        site.and_then(|site| self.by_site.get(site)).unwrap_or(&self.rest).as_ref()
    }
}

#[derive(Deserialize)]
struct Outline {
    endpoints: Option<Vec<Placed>>,
}

/// Gives the node of each of a slice's endpoints.
pub fn nodes(slice: &Object) -> Vec<Option<String>> {
    let endpoints = serde_json::from_slice::<Outline>(slice.json()).ok().and_then(|it| it.endpoints);
    endpoints.into_iter().flatten().map(|endpoint| endpoint.node_name).collect()
}

/// Filters a slice for each site that it has an endpoint in, and for the rest. `sites` has the site of each endpoint.
/// What is the same as in `before` is not made again.
pub fn filter(slice: &Object, sites: &[Option<Name>], kinds: u64, before: Option<&Split>) -> Split {
    let endpoints = json::find(slice.json(), "endpoints").and_then(json::items).unwrap_or_default();
    let head = stable_part(slice);
    let head_hash = hash(head.to_string().as_bytes());
    let for_site = |site: Option<&Name>| {
        let own = endpoints.iter().zip(sites).filter(|(_, of)| of.is_none() || of.as_ref() == site);
        let own: Vec<&[u8]> = own.map(|(endpoint, _)| *endpoint).collect();
        if own.is_empty() {
            return None;
        }
        let version = view_version::of_hash(head_hash ^ hash(&own.concat()));
        let same = before.and_then(|it| it.shown_to(site.map(|it| &**it))).filter(|it| it.version == version);
        same.cloned().or_else(|| {
            let own = own.into_iter().filter_map(|endpoint| serde_json::from_slice(endpoint).ok()).collect();
            object(head.clone(), version, own, kinds)
        })
    };
    let mut split = Split { by_site: HashMap::new(), rest: for_site(None) };
    for site in sites.iter().flatten() {
        split.by_site.entry(site.clone()).or_insert_with(|| for_site(Some(site)));
    }
    split
}

/// Gives the slice without its endpoints, and without the metadata that changes with any of them.
fn stable_part(slice: &Object) -> Value {
    let member = |name| json::find(slice.json(), name).and_then(|it| serde_json::from_slice::<Value>(it).ok());
    let mut metadata = member("metadata").unwrap_or_default();
    if let Some(members) = metadata.as_object_mut() {
        members.retain(|name, _| !["generation", "managedFields", "resourceVersion"].contains(&&**name));
    }
    if let Some(annotations) = metadata.get_mut("annotations").and_then(Value::as_object_mut) {
        annotations.remove("endpoints.kubernetes.io/last-change-trigger-time");
    } else {
        metadata["annotations"] = json!({});
    }
    json!({ "metadata": metadata, "addressType": member("addressType"), "ports": member("ports") })
}

/// Gives the name of a Service's placeholder, or its key for that of the Service. No controller makes such a name.
pub fn placeholder_name(service: &str) -> String {
    format!("{service}.other-sites")
}

/// Makes the empty slice that tells a site of endpoints in others. `any` is a slice of the Service.
pub fn placeholder(any: &Object, service: &str, address_type: &str, kinds: u64) -> Option<Arc<Object>> {
    let (namespace, name) = (&any.header.metadata.namespace, placeholder_name(service));
    let owners =
        json::find(any.json(), "metadata.ownerReferences").and_then(|it| serde_json::from_slice::<Value>(it).ok());
    let metadata = json!({
        "namespace": namespace,
        "name": name,
        "uid": uid_from(&format!("{namespace}/{name}")),
        "labels": any.header.metadata.labels,
        "annotations": { OTHER_SITES: "true" },
        "ownerReferences": owners,
    });
    let head = json!({ "metadata": metadata, "addressType": address_type, "ports": null });
    let version = view_version::of_hash(hash(head.to_string().as_bytes()));
    object(head, version, Vec::new(), kinds)
}

fn object(mut head: Value, version: u64, endpoints: Vec<Value>, kinds: u64) -> Option<Arc<Object>> {
    head["metadata"]["resourceVersion"] = version.to_string().into();
    let record = endpoint_slice::record(head, endpoints)?;
    Object::parse(&endpoint_slice::all().resource, kinds, record).ok().map(Arc::new)
}
