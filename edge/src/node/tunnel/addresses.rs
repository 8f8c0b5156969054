//! The cluster's copy of a Node names the hub's tunnel first. On the device, every reader sees the Node's own addresses.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use holdfast_proto::api::json::{find, quote, replace};
use holdfast_proto::api::object::Record;
use serde_json::{Value, json};

use crate::serve::extension::View;

/// What a Node names for the tunnel, and the port that this has taken the place of: `IP:PORT,PORT`.
const ANNOTATION: &str = "holdfast.io/tunnel";
const METRICS_PATH: &str = "metrics.k8s.io/resource-metrics-path";
/// An apiserver takes the first address of the type that it prefers, which is nearly always one of these.
const TYPES: [&str; 2] = ["InternalIP", "Hostname"];

/// How a Node says that its kubelet is reached.
#[derive(Debug, Clone, PartialEq)]
struct Reach {
    addresses: Vec<Value>,
    port: u16,
}

fn entry(kind: &str, hub: SocketAddr) -> Value {
    json!({ "type": kind, "address": hub.ip() })
}

/// The hub and the kubelet's own port, if the annotations have them.
fn noted(annotations: &Value) -> Option<(SocketAddr, u16)> {
    let (hub, port) = annotations[ANNOTATION].as_str()?.split_once(',')?;
    hub.parse().ok().zip(port.parse().ok())
}

impl Reach {
    fn of(status: &Value) -> Option<Self> {
        let port = status["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64()?.try_into().ok()?;
        Some(Self { addresses: status["addresses"].as_array()?.clone(), port })
    }

    /// The kubelet may have written either part anew, and then that part is its own already.
    fn without(mut self, hub: SocketAddr, own_port: u16) -> Self {
        self.addresses.retain(|address| !TYPES.iter().any(|kind| *address == entry(kind, hub)));
        Self { port: if self.port == hub.port() { own_port } else { self.port }, ..self }
    }

    fn behind(mut self, hub: SocketAddr) -> Self {
        let [first, second] = TYPES;
        if let Some(place) = self.addresses.iter().position(|address| address["type"] == second) {
            self.addresses.insert(place, entry(second, hub));
        }
        self.addresses.insert(0, entry(first, hub));
        Self { port: hub.port(), ..self }
    }
}

pub fn names_hub(node: &Value) -> bool {
    noted(&node["metadata"]["annotations"]).is_some()
}

/// The merge patch of its status after which the Node names `hub`, or none. `None` if it does so already.
pub fn patch(node: &Value, hub: Option<SocketAddr>, kubelet_port: u16) -> Option<Value> {
    let (metadata, stored) = (&node["metadata"], Reach::of(&node["status"])?);
    // If someone has removed the annotation, the hub's entries are still known by their address.
    let (named, own_port) = noted(&metadata["annotations"]).or(hub.map(|hub| (hub, kubelet_port)))?;
    let own = stored.clone().without(named, own_port);
    let note = hub.map(|hub| format!("{hub},{}", own.port));
    let metrics_path = hub.and(metadata["name"].as_str()).map(|name| format!("/nodes/{name}/metrics/resource"));
    let annotations = json!({ ANNOTATION: note, METRICS_PATH: metrics_path });
    let wanted = hub.into_iter().fold(own, |own, hub| own.without(hub, own_port).behind(hub));
    let has_annotations =
        [ANNOTATION, METRICS_PATH].iter().all(|name| metadata["annotations"][name] == annotations[name]);
    (wanted != stored || !has_annotations).then(|| {
        let status = json!({ "addresses": wanted.addresses, "daemonEndpoints": { "kubeletEndpoint": { "Port": wanted.port } } });
        json!({ "metadata": { "resourceVersion": metadata["resourceVersion"], "annotations": annotations }, "status": status })
    })
}

/// For every read of Nodes. So `status.hostIP` stays true, and the kubelet finds nothing to correct.
#[derive(Default)]
pub struct OwnAddresses {
    /// Whether this node is behind the tunnel, or about to be.
    pub(super) is_in_use: AtomicBool,
}

/// The hub that a Node names, and the Node's own reach.
fn own_reach(node: &[u8]) -> Option<(SocketAddr, Reach)> {
    str::from_utf8(node).ok().filter(|text| text.contains(ANNOTATION))?;
    let parse = |path| serde_json::from_slice::<Value>(find(node, path)?).ok();
    let (hub, port) = noted(&parse("metadata.annotations")?)?;
    Some((hub, Reach::of(&parse("status")?)?.without(hub, port)))
}

impl View for OwnAddresses {
    fn rewrite(&self, _: &str, node: &[u8]) -> Option<Vec<u8>> {
        let (_, Reach { addresses, port }) = own_reach(node)?;
        let node = replace(node, "status.addresses", Value::from(addresses).to_string().as_bytes())?;
        replace(&node, "status.daemonEndpoints.kubeletEndpoint.Port", port.to_string().as_bytes())
    }

    fn rewrite_row(&self, Record { row, json }: Record<'_>) -> Option<Vec<u8>> {
        let (hub, own) = own_reach(json)?;
        let internal = own.addresses.iter().find(|address| address["type"] == TYPES[0]);
        let shown = internal.and_then(|address| address["address"].as_str()).unwrap_or("<none>");
        Some(str::from_utf8(row).ok()?.replacen(&quote(&hub.ip().to_string()), &quote(shown), 1).into())
    }

    fn why_not_forwarded(&self) -> Option<&'static str> {
        self.is_in_use
            .load(Ordering::Relaxed)
            .then_some("the cluster's Nodes name the tunnel, so they come from the replica alone")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// As the apiserver applies a merge patch.
    fn merge(object: &mut Value, patch: &Value) {
        let Some(members) = patch.as_object() else { return *object = patch.clone() };
        for (name, value) in members {
            merge(&mut object[name], value);
        }
        object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    }

    fn own_status() -> impl Strategy<Value = Value> {
        let address = ("InternalIP|ExternalIP|Hostname", "10\\.0\\.0\\.[1-9]")
            .prop_map(|(kind, address)| json!({ "type": kind, "address": address }));
        (prop::collection::vec(address, 1..4), 10250..10252)
            .prop_map(|(addresses, port)| json!({ "addresses": addresses, "daemonEndpoints": { "kubeletEndpoint": { "Port": port } } }))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_device_always_sees_what_the_kubelet_wrote_and_the_cluster_the_hub(
            steps in prop::collection::vec((own_status(), prop::option::of("(10\\.96\\.0\\.[12]|\\[fd00::1\\]):1025[02]"), any::<bool>()), 1..6),
        ) {
            let (mut node, mut own) = (json!({ "metadata": { "name": "a", "resourceVersion": "1" } }), Value::Null);
            let shown = |node: &Value| {
                let rewritten = OwnAddresses::default().rewrite("Node", node.to_string().as_bytes());
                rewritten.map_or(node.clone(), |json| serde_json::from_slice::<Value>(&json).unwrap())["status"].take()
            };
            for (status, hub, kubelet_writes) in steps {
                if own.is_null() {
                    (node["status"], own) = (status.clone(), status);
                } else if kubelet_writes {
                    (node["status"]["addresses"], own["addresses"]) = (status["addresses"].clone(), status["addresses"].clone());
                }
                prop_assert_eq!(&shown(&node), &own);
                let hub: Option<SocketAddr> = hub.map(|it| it.parse().unwrap());
                let port = Reach::of(&own).unwrap().port;
                if let Some(patch) = patch(&node, hub, port) {
                    merge(&mut node, &patch);
                }
                prop_assert_eq!((&shown(&node), patch(&node, hub, port)), (&own, None));
                let in_cluster = Reach::of(&node["status"]).unwrap();
                match hub {
                    Some(hub) => prop_assert_eq!((&in_cluster.addresses[0], in_cluster.port), (&entry("InternalIP", hub), hub.port())),
                    None => prop_assert!(node["status"] == own && !names_hub(&node)),
                }
            }
        }
    }
}
