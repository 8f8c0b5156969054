//! The local view as a pure function: the endpoints that this node is to have, put into the cluster's slices.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use holdfast_proto::api::endpoint_slice::{self, Placed, SERVICE_NAME, is_ready, items, text};
use holdfast_proto::api::object::{self, Metadata};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::sync::digest::hash;
use holdfast_replica::view::{Derivation, Derived, Group, Object};
use serde::Deserialize;
use serde_json::{Value, json};

use super::service::{Endpoint, Shape};
use super::slice::Slice;
use crate::node::site::{Port, Site, family};

/// All that the replica needs to derive the view from the cluster's slices.
#[derive(PartialEq)]
pub struct Plan {
    pub node_name: String,
    /// Of the TLS listener.
    pub api: SocketAddr,
    /// For each Service that selects a pod of this node, all of this node's.
    pub endpoints: BTreeMap<Group, Vec<Endpoint>>,
    /// The UIDs of this node's pods that have not ended.
    pub running: BTreeSet<String>,
    pub site: Arc<Site>,
}

fn api_service() -> Group {
    Group { namespace: "default".into(), name: "kubernetes".into() }
}

/// All that says which group a slice is in.
#[derive(Deserialize)]
struct Outline {
    metadata: Metadata,
    endpoints: Option<Vec<Placed>>,
}

impl Derivation for Plan {
    fn scope(&self) -> Arc<Scope> {
        endpoint_slice::all().into()
    }

    fn sought(&self) -> BTreeSet<Group> {
        let exported = self.site.ports().filter_map(|(service, _)| service.split_once('/'));
        let exported = exported.map(|(namespace, name)| Group { namespace: namespace.into(), name: name.into() });
        self.endpoints.keys().cloned().chain(exported).collect()
    }

    fn basis(&self) -> u64 {
        hash(json!(self.site.nodes).to_string().as_bytes())
    }

    fn group_of(&self, json: &[u8]) -> Option<Group> {
        let Outline { mut metadata, endpoints } = serde_json::from_slice(json).ok()?;
        let is_managed = endpoint_slice::is_managed(&metadata);
        let group = Group { namespace: metadata.namespace, name: metadata.labels.remove(SERVICE_NAME)? };
        // A neighbour's endpoint may be in another slice than those of the cloud, which it takes the place of.
        let is_of_site = self.site.nodes.len() > 1
            || endpoints.iter().flatten().flat_map(|it| &it.node_name).any(|node| self.is_in_site(node));
        let is_exported = self.site.ports_of(&object::key(&group.namespace, &group.name)).is_some();
        (group == api_service() || is_exported || (is_managed && (is_of_site || self.endpoints.contains_key(&group))))
            .then_some(group)
    }

    fn derive(&self, group: &Group, objects: &[Object<'_>]) -> Vec<Derived> {
        let (mut slices, mut others): (Vec<_>, Vec<_>) = objects.iter().map(Slice::parse).partition(Slice::is_managed);
        if *group == api_service() {
            return slices.into_iter().chain(others).map(|slice| self.point_at_edge(slice).finish()).collect();
        }
        match self.endpoints.get(group) {
            Some(wanted) => self.place(wanted, &group.name, &mut slices),
            // The Service may only be late, so its pods stay for as long as they run.
            None => {
                let stays = |it: &Value| !self.is_local(it) || self.running.contains(&text(&it["targetRef"]["uid"]));
                slices.iter_mut().for_each(|slice| slice.endpoints.retain(stays));
            }
        }
        slices.append(&mut others);
        self.choose(group, &mut slices);
        slices.into_iter().map(Slice::finish).collect()
    }

    /// A pod that moves is in its new slice before it leaves the old one. After that, a Service gets its new ready
    /// endpoints before it loses the old ones.
    fn rank(&self, before: &[u8], after: &[u8]) -> i8 {
        let slices = [before, after].map(|json| serde_json::from_slice::<Value>(json).unwrap_or_default());
        let losses = |counts: &dyn Fn(&Value) -> bool| {
            let names = |slice: &Value| -> BTreeSet<_> {
                items(&slice["endpoints"]).filter(|it| counts(it)).map(|it| text(&it["targetRef"]["name"])).collect()
            };
            let [before, after] = slices.each_ref().map(names);
            i8::from(!before.is_subset(&after)) - i8::from(!after.is_subset(&before))
        };
        3 * losses(&|it| self.is_local(it)) + losses(&is_ready)
    }
}

impl Plan {
    fn is_local(&self, endpoint: &Value) -> bool {
        endpoint["nodeName"] == self.node_name
    }

    fn is_in_site(&self, node: &str) -> bool {
        node == self.node_name || self.site.nodes.contains(node)
    }

    /// Leaves a Service only this site's endpoints if one of those is ready, and else the agent if it is exported.
    fn choose(&self, group: &Group, slices: &mut Vec<Slice>) {
        let service = object::key(&group.namespace, &group.name);
        let is_of_site = |endpoint: &Value| endpoint["nodeName"].as_str().is_some_and(|node| self.is_in_site(node));
        let has_ready = slices.iter().flat_map(|slice| &slice.endpoints).any(|it| is_of_site(it) && is_ready(it));
        let exported = self.site.ports_of(&service).filter(|_| !has_ready);
        if exported.is_some() || (has_ready && self.site.comes_first_for(&service)) {
            slices.iter_mut().for_each(|slice| slice.endpoints.retain(is_of_site));
        }
        let to_agent = exported.zip(slices.first()).map(|(ports, any)| self.slice_of_agent(&group.name, ports, any));
        slices.extend(to_agent);
    }

    /// It names this node, so that it counts with `internalTrafficPolicy: Local` too.
    fn slice_of_agent(&self, service: &str, ports: &[Port], any: &Slice) -> Slice {
        let port = |Port { name, app_protocol, number, .. }: &Port| {
            let mut port = json!({ "name": name, "protocol": "TCP", "port": number });
            if !app_protocol.is_empty() {
                port["appProtocol"] = app_protocol.as_str().into();
            }
            port
        };
        let shape = Shape { address_type: family(self.api.ip()).into(), ports: ports.iter().map(port).collect() };
        let conditions = json!({ "ready": true, "serving": true, "terminating": false });
        let mut slice = any.sibling(service, &shape, &self.node_name);
        slice
            .endpoints
            .push(json!({ "addresses": [self.api.ip()], "conditions": conditions, "nodeName": self.node_name }));
        slice
    }

    fn point_at_edge(&self, mut slice: Slice) -> Slice {
        if slice.shape.address_type == family(self.api.ip()) {
            slice.endpoints = vec![json!({ "addresses": [self.api.ip()], "conditions": { "ready": true } })];
            slice.shape.ports.iter_mut().for_each(|port| port["port"] = self.api.port().into());
        }
        slice
    }

    /// Makes `wanted` this node's endpoints. One that a slice has already stays where it is.
    fn place(&self, wanted: &[Endpoint], service: &str, slices: &mut Vec<Slice>) {
        let mut is_placed = vec![false; wanted.len()];
        for Slice { shape, endpoints, .. } in slices.iter_mut() {
            endpoints.retain_mut(|stored| {
                if !self.is_local(stored) {
                    return true;
                }
                let is_same = |it: &Endpoint| {
                    it.json["targetRef"]["name"] == stored["targetRef"]["name"] && it.shape.is_like(shape)
                };
                let Some(index) = wanted.iter().position(is_same) else { return false };
                is_placed[index] = true;
                bring_up_to_date(stored, &wanted[index].json);
                true
            });
        }
        for (Endpoint { shape, json }, _) in wanted.iter().zip(is_placed).filter(|(_, is_placed)| !is_placed) {
            let can_take = |it: &Slice| it.is_placeholder() && it.shape.address_type == shape.address_type;
            let alike = slices.iter().position(|it| it.shape.is_like(shape));
            let index = match (alike, slices.iter().position(can_take)) {
                (Some(index), _) => index,
                (None, Some(index)) => {
                    slices[index].shape = shape.clone();
                    index
                }
                (None, None) => {
                    let Some(sibling) = slices.first().map(|it| it.sibling(service, shape, &self.node_name)) else {
                        return;
                    };
                    slices.push(sibling);
                    slices.len() - 1
                }
            };
            slices[index].endpoints.push(json.clone());
        }
    }
}

/// Zones and hints are the cluster's business, and alone are no reason to differ from it.
fn bring_up_to_date(stored: &mut Value, wanted: &Value) {
    let agrees = |path: &&str| stored.pointer(path) == wanted.pointer(path);
    if ["/addresses", "/conditions", "/hostname", "/targetRef/uid"].iter().all(agrees) {
        return;
    }
    let hints = stored.get("hints").cloned().filter(|_| wanted["conditions"]["ready"] == true);
    *stored = wanted.clone();
    if let Some(hints) = hints {
        stored["hints"] = hints;
    }
}
