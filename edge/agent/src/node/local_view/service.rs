//! The endpoints that a Service has for a pod, by the rules of the EndpointSlice controller.

use holdfast_proto::api::json;
use holdfast_proto::api::labels::Labels;
use serde_json::{Value, json};

use super::pod::Pod;
use super::status::PodStatus;
use crate::node::kinds::service::{Service, ServicePort};

/// What the endpoints of one slice have in common.
#[derive(Debug, Clone, PartialEq)]
pub struct Shape {
    pub address_type: String,
    pub ports: Vec<Value>,
}

impl Shape {
    /// Whether both have the same address type and the same ports, in any order.
    pub fn is_like(&self, other: &Self) -> bool {
        self.address_type == other.address_type
            && self.ports.len() == other.ports.len()
            && self.ports.iter().all(|port| other.ports.contains(port))
    }
}

/// One address of a pod, with the shape of the slice that it belongs in.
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

/// `selector` is not empty.
fn matches(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

impl Service {
    /// Reads a Service's JSON. `None` unless the controller makes endpoints for it of one of `pods`.
    pub fn selecting(json: &[u8], pods: &[Pod]) -> Option<Self> {
        // Most Services are of no concern, and are read no further than this.
        let selector: Labels = serde_json::from_slice(json::find(json, "spec.selector")?).ok()?;
        if selector.is_empty() || !pods.iter().any(|pod| matches(&selector, &pod.labels)) {
            return None;
        }
        let service: Self = serde_json::from_slice(json).ok()?;
        (service.spec.r#type != "ExternalName" && pods.iter().any(|pod| service.selects(pod))).then_some(service)
    }

    /// Whether the pod is one of its endpoints.
    pub fn selects(&self, pod: &Pod) -> bool {
        pod.namespace == self.metadata.namespace && matches(&self.spec.selector, &pod.labels)
    }

    /// Whether its hints depend on the whole cluster.
    fn has_automatic_hints(&self) -> bool {
        let modes = ["service.kubernetes.io/topology-aware-hints", "service.kubernetes.io/topology-mode"];
        modes
            .iter()
            .find_map(|name| self.metadata.annotations.get(*name))
            .is_some_and(|it| it == "Auto" || it == "auto")
    }

    /// Gives the pod's endpoints, one for each address family that both have.
    pub fn endpoints(&self, pod: &Pod, status: &PodStatus, around: &Surroundings<'_>) -> Vec<Endpoint> {
        let ports: Vec<_> = self.spec.ports.iter().filter_map(|port| resolve(port, pod, around)).collect();
        let addresses = status.addresses.iter().filter(|_| !status.has_ended);
        let endpoints = addresses.filter_map(|address| {
            let address_type = if address.is_ipv4() { "IPv4" } else { "IPv6" };
            self.spec.ip_families.iter().any(|family| family == address_type).then(|| Endpoint {
                shape: Shape { address_type: address_type.into(), ports: ports.clone() },
                json: self.endpoint(pod, &address.to_string(), status.is_ready, around),
            })
        });
        endpoints.collect()
    }

    fn endpoint(&self, pod: &Pod, address: &str, is_serving: bool, around: &Surroundings<'_>) -> Value {
        let is_ready = self.spec.publish_not_ready_addresses || (is_serving && !pod.is_terminating);
        let mut endpoint = json!({
            "addresses": [address],
            "conditions": { "ready": is_ready, "serving": is_serving, "terminating": pod.is_terminating },
            "targetRef": { "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid },
            "nodeName": around.node_name,
        });
        if !pod.hostname.is_empty() && pod.subdomain == self.metadata.name {
            endpoint["hostname"] = pod.hostname.clone().into();
        }
        if let Some(zone) = around.zone {
            endpoint["zone"] = zone.into();
        }
        if let Some(distribution) =
            self.spec.traffic_distribution.as_ref().filter(|_| is_ready && !self.has_automatic_hints())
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
fn resolve(port: &ServicePort, pod: &Pod, around: &Surroundings<'_>) -> Option<Value> {
    let number = match &port.target_port {
        Value::String(name) => {
            let mut known = pod.ports.iter().filter(|it| !it.is_of_sidecar || around.minor_version >= 33);
            known.find(|it| it.port.name == *name && it.port.protocol == port.protocol)?.port.container_port
        }
        number => number.as_u64()?,
    };
    let mut resolved = json!({ "name": port.name, "protocol": port.protocol, "port": number });
    if let Some(protocol) = &port.app_protocol {
        resolved["appProtocol"] = protocol.clone().into();
    }
    Some(resolved)
}
