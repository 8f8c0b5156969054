//! The endpoints that a Service has for a pod, by the rules of the EndpointSlice controller.

use holdfast_proto::api::json;
use holdfast_proto::api::labels::Labels;
use serde_json::{Value, json};

use super::pod::{self, Pod, items, text};
use super::status::PodStatus;

/// What the endpoints of one slice have in common.
#[derive(Debug, Clone, PartialEq)]
pub struct Shape {
    pub address_type: String,
    pub ports: Vec<Value>,
}

impl Shape {
    pub fn is_like(&self, other: &Self) -> bool {
        self.address_type == other.address_type
            && self.ports.len() == other.ports.len()
            && self.ports.iter().all(|port| other.ports.contains(port))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Endpoint {
    pub shape: Shape,
    /// As a slice has it.
    pub json: Value,
}

/// What else an endpoint depends on.
pub struct Surroundings<'a> {
    pub node_name: &'a str,
    pub zone: Option<&'a str>,
    /// Of the cluster's Kubernetes.
    pub minor_version: u32,
}

/// One that has a selector.
pub struct Service {
    pub namespace: String,
    pub name: String,
    selector: Labels,
    spec: Value,
    /// Its hints depend on the whole cluster.
    has_automatic_hints: bool,
}

/// `selector` is not empty.
fn matches(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

impl Service {
    /// `None` unless the controller makes endpoints for it of one of `pods`.
    pub fn selecting(json: &[u8], pods: &[Pod]) -> Option<Self> {
        // Most Services are of no concern, and are read no further than this.
        let selector = pod::labels(&serde_json::from_slice(json::find(json, "spec.selector")?).ok()?);
        if selector.is_empty() || !pods.iter().any(|pod| matches(&selector, &pod.labels)) {
            return None;
        }
        let mut object: Value = serde_json::from_slice(json).ok()?;
        let (spec, metadata) = (object["spec"].take(), &object["metadata"]);
        let modes = ["topology-aware-hints", "topology-mode"];
        let mode =
            modes.iter().find_map(|name| metadata["annotations"][format!("service.kubernetes.io/{name}")].as_str());
        let has_automatic_hints = matches!(mode, Some("Auto" | "auto"));
        let (namespace, name) = (text(&metadata["namespace"]), text(&metadata["name"]));
        let service = Self { namespace, name, selector, spec, has_automatic_hints };
        (service.spec["type"] != "ExternalName" && pods.iter().any(|pod| service.selects(pod))).then_some(service)
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        pod.namespace == self.namespace && matches(&self.selector, &pod.labels)
    }

    /// One for each address family that both have.
    pub fn endpoints(&self, pod: &Pod, status: &PodStatus, around: &Surroundings<'_>) -> Vec<Endpoint> {
        let ports: Vec<_> = items(&self.spec["ports"]).filter_map(|port| resolve(port, pod, around)).collect();
        let addresses = status.addresses.iter().filter(|_| !status.has_ended);
        let endpoints = addresses.filter_map(|address| {
            let address_type = if address.is_ipv4() { "IPv4" } else { "IPv6" };
            items(&self.spec["ipFamilies"]).any(|family| family == address_type).then(|| Endpoint {
                shape: Shape { address_type: address_type.into(), ports: ports.clone() },
                json: self.endpoint(pod, &address.to_string(), status.is_ready, around),
            })
        });
        endpoints.collect()
    }

    fn endpoint(&self, pod: &Pod, address: &str, is_serving: bool, around: &Surroundings<'_>) -> Value {
        let is_ready = self.spec["publishNotReadyAddresses"] == true || (is_serving && !pod.is_terminating);
        let mut endpoint = json!({
            "addresses": [address],
            "conditions": { "ready": is_ready, "serving": is_serving, "terminating": pod.is_terminating },
            "targetRef": { "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid },
            "nodeName": around.node_name,
        });
        if !pod.hostname.is_empty() && pod.subdomain == self.name {
            endpoint["hostname"] = pod.hostname.clone().into();
        }
        if let Some(zone) = around.zone {
            endpoint["zone"] = zone.into();
        }
        if let Some(distribution) =
            self.spec["trafficDistribution"].as_str().filter(|_| is_ready && !self.has_automatic_hints)
        {
            if let Some(zone) = around.zone {
                endpoint["hints"]["forZones"] = json!([{ "name": zone }]);
            }
            if distribution == "PreferSameNode" {
                endpoint["hints"]["forNodes"] = json!([{ "name": around.node_name }]);
            }
        }
        endpoint
    }
}

/// A Service's port as a slice has it. `None` if the pod has no port of the name that it gives.
fn resolve(port: &Value, pod: &Pod, around: &Surroundings<'_>) -> Option<Value> {
    let number = match &port["targetPort"] {
        Value::String(name) => {
            let mut known = pod.ports.iter().filter(|it| !it.is_of_sidecar || around.minor_version >= 33);
            known.find(|it| it.name == *name && port["protocol"] == it.protocol)?.number
        }
        number => number.as_u64()?,
    };
    let mut resolved = json!({ "name": text(&port["name"]), "protocol": port["protocol"], "port": number });
    if let Some(protocol) = port.get("appProtocol") {
        resolved["appProtocol"] = protocol.clone();
    }
    Some(resolved)
}
