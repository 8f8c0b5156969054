//! The cluster's copy of a Node names the hub's tunnel first. On the device, every reader sees the Node's own
//! addresses, and for this Node those that the device has now.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};

use holdfast_proto::api::json::{quote, replace, scalar};
use holdfast_proto::api::labels::Labels;
use holdfast_proto::api::object::Record;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::node::kinds::node::{Address, Node, NodeStatus};
use crate::node::node_ip::DeviceIps;
use crate::serve::extension::Rewriter;

/// What a Node names for the tunnel, and the port that this has taken the place of: `IP:PORT,PORT`.
const ANNOTATION: &str = "holdfast.io/tunnel";
/// The Node's own addresses as JSON, if one of them is the hub's too, as it can be in two private networks.
const OWN_ADDRESSES: &str = "holdfast.io/own-addresses";
const METRICS_PATH: &str = "metrics.k8s.io/resource-metrics-path";
/// An apiserver takes the first address of the type that it prefers, which is nearly always one of these.
const TYPES: [&str; 2] = ["InternalIP", "Hostname"];

/// How a Node says that its kubelet is reached.
#[derive(Debug, Clone, PartialEq)]
struct Reach {
    addresses: Vec<Address>,
    port: u16,
}

fn entry(kind: &str, hub: SocketAddr) -> Address {
    Address { r#type: kind.into(), address: hub.ip().to_string() }
}

fn is_entry_of(hub: SocketAddr, address: &Address) -> bool {
    TYPES.iter().any(|kind| *address == entry(kind, hub))
}

/// What a Node's annotations say of the way back to its own [`Reach`].
struct Note {
    hub: SocketAddr,
    own_port: u16,
    /// Only if the hub's is among them.
    own_addresses: Option<Vec<Address>>,
}

impl Note {
    fn of(annotations: &Labels) -> Option<Self> {
        let (hub, port) = annotations.get(ANNOTATION)?.split_once(',')?;
        let own_addresses = annotations.get(OWN_ADDRESSES).and_then(|json| serde_json::from_str(json).ok());
        Some(Self { hub: hub.parse().ok()?, own_port: port.parse().ok()?, own_addresses })
    }
}

/// The addresses with the hub's as the first of each of [`TYPES`]. A Node may have no entry twice.
fn behind(own: &[Address], hub: SocketAddr) -> Vec<Address> {
    let [first, second] = TYPES;
    let mut addresses = vec![entry(first, hub)];
    for address in own {
        if address.r#type == second && !addresses.contains(&entry(second, hub)) {
            addresses.push(entry(second, hub));
        }
        if !is_entry_of(hub, address) {
            addresses.push(address.clone());
        }
    }
    addresses
}

/// Undoes [`behind`], unless the kubelet has written the addresses anew since.
fn own_addresses(stored: &[Address], note: &Note) -> Vec<Address> {
    if let Some(own) = note.own_addresses.as_ref().filter(|own| behind(own, note.hub) == stored) {
        return own.clone();
    }
    let others: Vec<_> = stored.iter().filter(|address| !is_entry_of(note.hub, address)).cloned().collect();
    // Had the edge written them, the hub would be a `Hostname` too.
    let has_hostname = stored.iter().any(|address| address.r#type == TYPES[1]);
    let are_the_kubelets = has_hostname && !stored.contains(&entry(TYPES[1], note.hub));
    if are_the_kubelets || others.is_empty() { stored.into() } else { others }
}

impl Reach {
    fn of(status: &NodeStatus) -> Option<Self> {
        let port = status.daemon_endpoints.kubelet_endpoint.port.filter(|_| !status.addresses.is_empty())?;
        Some(Self { addresses: status.addresses.clone(), port })
    }

    /// The kubelet may have written either part anew, and then that part is its own already.
    fn own(&self, note: &Note) -> Self {
        let port = if self.port == note.hub.port() { note.own_port } else { self.port };
        Self { addresses: own_addresses(&self.addresses, note), port }
    }

    /// With the device's address in the place of one that it has lost.
    fn on(mut self, device: &DeviceIps) -> Self {
        for address in &mut self.addresses {
            if let Some(stored) = internal_ip(address).filter(|&ip| device.current(ip) != ip) {
                address.address = device.current(stored).to_string();
            }
        }
        self.addresses.dedup();
        self
    }

    fn behind(&self, hub: SocketAddr) -> Self {
        Self { addresses: behind(&self.addresses, hub), port: hub.port() }
    }
}

fn internal_ip(address: &Address) -> Option<IpAddr> {
    address.address.parse().ok().filter(|_| address.r#type == TYPES[0])
}

/// Gives the internal IPs that the kubelet has written into a Node.
pub fn internal_ips(node: &Node) -> Vec<IpAddr> {
    let stored = &node.status.addresses;
    let own = Note::of(&node.metadata.annotations).map_or(stored.clone(), |note| own_addresses(stored, &note));
    own.iter().filter_map(internal_ip).collect()
}

/// Whether the Node has the tunnel's annotation.
pub fn names_hub(node: &Node) -> bool {
    Note::of(&node.metadata.annotations).is_some()
}

/// Gives the merge patch of its status after which the Node names `hub`, or none, and has the device's address. `None`
/// if it does so already. The kubelet is shown that address, and so would not write it.
pub fn patch(node: &Node, hub: Option<SocketAddr>, kubelet_port: u16, device: &DeviceIps) -> Option<Value> {
    let metadata = &node.metadata;
    let stored = Reach::of(&node.status)?;
    // If someone has removed the annotation, the hub's entries are still known by their address.
    let assumed = hub.map(|hub| Note { hub, own_port: kubelet_port, own_addresses: None });
    let note = Note::of(&metadata.annotations).or(assumed);
    let own = note.as_ref().map_or(stored.clone(), |note| stored.own(note)).on(device);
    if note.is_none() && own == stored {
        return None;
    }
    let is_shared = hub.is_some_and(|hub| own.addresses.iter().any(|address| is_entry_of(hub, address)));
    let annotations = json!({
        ANNOTATION: hub.map(|hub| format!("{hub},{}", own.port)),
        OWN_ADDRESSES: is_shared.then(|| json!(own.addresses).to_string()),
        METRICS_PATH: hub.map(|_| format!("/nodes/{}/metrics/resource", metadata.name)),
    });
    let wanted = hub.map_or(own.clone(), |hub| own.behind(hub));
    let is_in_place = |name: &&str| json!(metadata.annotations.get(*name)) == annotations[name];
    let has_annotations = [ANNOTATION, OWN_ADDRESSES, METRICS_PATH].iter().all(is_in_place);
    (wanted != stored || !has_annotations).then(|| {
        let status = json!({ "addresses": wanted.addresses, "daemonEndpoints": { "kubeletEndpoint": { "Port": wanted.port } } });
        json!({ "metadata": { "resourceVersion": metadata.resource_version, "annotations": annotations }, "status": status })
    })
}

/// The rewriter that shows each Node with its own addresses, in every read. So `status.hostIP` stays true, and the
/// kubelet finds nothing to correct.
#[derive(Default)]
pub struct OwnAddresses {
    /// Whether this node is behind the tunnel, or about to be.
    pub(super) is_in_use: AtomicBool,
    node_name: String,
    pub device: watch::Sender<DeviceIps>,
}

impl OwnAddresses {
    /// Makes the rewriter for the device of this Node.
    pub fn of(node_name: &str) -> Self {
        Self { node_name: node_name.into(), ..Self::default() }
    }

    /// How a Node is stored and how it is shown, if those differ.
    fn stored_and_shown(&self, node: &[u8]) -> Option<(Reach, Reach)> {
        let text = str::from_utf8(node).ok()?;
        let is_own = text.contains(&self.node_name) && scalar(node, "metadata.name")? == self.node_name;
        if !is_own && !text.contains(ANNOTATION) {
            return None;
        }
        let Node { metadata, status, .. } = serde_json::from_slice(node).ok()?;
        let stored = Reach::of(&status)?;
        let own = Note::of(&metadata.annotations).map_or(stored.clone(), |note| stored.own(&note));
        let shown = if is_own { own.on(&self.device.borrow()) } else { own };
        (shown != stored).then_some((stored, shown))
    }
}

impl Rewriter for OwnAddresses {
    fn rewrite(&self, _: &str, node: &[u8]) -> Option<Vec<u8>> {
        let (_, Reach { addresses, port }) = self.stored_and_shown(node)?;
        let node = replace(node, "status.addresses", json!(addresses).to_string().as_bytes())?;
        replace(&node, "status.daemonEndpoints.kubeletEndpoint.Port", port.to_string().as_bytes())
    }

    fn rewrite_row(&self, Record { row, json }: Record<'_>) -> Option<Vec<u8>> {
        let (stored, shown) = self.stored_and_shown(json)?;
        let cell = |reach: &Reach| {
            let internal = reach.addresses.iter().find(|address| address.r#type == TYPES[0]);
            quote(internal.map_or("<none>", |it| &it.address))
        };
        Some(str::from_utf8(row).ok()?.replacen(&cell(&stored), &cell(&shown), 1).into())
    }

    fn why_not_forwarded(&self) -> Option<&'static str> {
        self.is_in_use
            .load(Ordering::Relaxed)
            .then_some("the cluster's Nodes name the tunnel, so they come from the replica alone")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse<T: serde::de::DeserializeOwned>(json: &Value) -> T {
        T::deserialize(json).unwrap()
    }

    fn patch(node: &Value, hub: Option<SocketAddr>, kubelet_port: u16, device: &DeviceIps) -> Option<Value> {
        super::patch(&parse(node), hub, kubelet_port, device)
    }

    /// As the apiserver applies a merge patch.
    fn merge(object: &mut Value, patch: &Value) {
        let Some(members) = patch.as_object() else { return *object = patch.clone() };
        for (name, value) in members {
            merge(&mut object[name], value);
        }
        object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    }

    fn shown(node: &Value) -> Value {
        let rewritten = OwnAddresses::default().rewrite("Node", node.to_string().as_bytes());
        rewritten.map_or(node.clone(), |json| serde_json::from_slice::<Value>(&json).unwrap())["status"].take()
    }

    fn own_status() -> impl Strategy<Value = Value> {
        let ips = prop::collection::btree_set(("InternalIP|ExternalIP", "10\\.(0|96)\\.0\\.[12]"), 1..4);
        (ips, any::<bool>(), 10250..10252).prop_map(|(mut ips, has_hostname, port)| {
            // A kubelet always writes one. Without it, an address that is the hub's cannot be told from the hub's
            // entry.
            if has_hostname || ips.iter().any(|(_, ip)| ip.starts_with("10.96.")) {
                ips.insert(("Hostname".into(), "a".into()));
            }
            let addresses: Vec<_> = ips.iter().rev().map(|(kind, ip)| json!({ "type": kind, "address": ip })).collect();
            json!({ "addresses": addresses, "daemonEndpoints": { "kubeletEndpoint": { "Port": port } } })
        })
    }

    #[test]
    fn a_device_that_has_the_tunnels_address_keeps_it() {
        let addresses =
            json!([{ "type": "InternalIP", "address": "10.0.0.1" }, { "type": "Hostname", "address": "a" }]);
        let own = json!({ "addresses": addresses, "daemonEndpoints": { "kubeletEndpoint": { "Port": 10250 } } });
        let mut node = json!({ "metadata": { "name": "a", "resourceVersion": "1" }, "status": own });
        for hub in [Some("10.0.0.1:10250"), Some("10.0.0.2:10250"), Some("10.0.0.1:10002"), None] {
            let patch = patch(&node, hub.map(|it| it.parse().unwrap()), 10250, &DeviceIps::default()).unwrap();
            merge(&mut node, &patch);
            assert_eq!(shown(&node), own);
        }
    }

    #[test]
    fn a_new_address_is_shown_for_this_node_alone_and_written_into_it() {
        let status = |ip| {
            let addresses = json!([{ "type": "InternalIP", "address": ip }, { "type": "Hostname", "address": "a" }]);
            json!({ "addresses": addresses, "daemonEndpoints": { "kubeletEndpoint": { "Port": 10250 } } })
        };
        let new = "10.0.0.2".parse().unwrap();
        let device = DeviceIps::default().updated(crate::host_api::Addresses { own: [new].into(), primary: vec![new] });
        for hub in [None, Some("10.96.0.9:10250".parse().unwrap())] {
            let mut node = json!({ "metadata": { "name": "a", "resourceVersion": "1" }, "status": status("10.0.0.1") });
            let shown_on = |name: &str| {
                let view = OwnAddresses::of(name);
                view.device.send_replace(device.clone());
                let rewritten = view.rewrite("Node", node.to_string().as_bytes());
                rewritten.map(|json| serde_json::from_slice::<Value>(&json).unwrap()["status"].take())
            };
            assert_eq!([shown_on("a"), shown_on("b")], [Some(status("10.0.0.2")), None]);
            let change = patch(&node, hub, 10250, &device).unwrap();
            merge(&mut node, &change);
            assert_eq!((internal_ips(&parse(&node)), patch(&node, hub, 10250, &device)), (vec![new], None));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_device_always_sees_what_the_kubelet_wrote_and_the_cluster_the_hub(
            steps in prop::collection::vec((own_status(), prop::option::of("(10\\.96\\.0\\.[12]|\\[fd00::1\\]):1025[02]"), any::<bool>()), 1..6),
        ) {
            let (mut node, mut own) = (json!({ "metadata": { "name": "a", "resourceVersion": "1" } }), Value::Null);
            for (status, hub, kubelet_writes) in steps {
                if own.is_null() {
                    (node["status"], own) = (status.clone(), status);
                } else if kubelet_writes {
                    (node["status"]["addresses"], own["addresses"]) = (status["addresses"].clone(), status["addresses"].clone());
                }
                prop_assert_eq!(&shown(&node), &own);
                let hub: Option<SocketAddr> = hub.map(|it| it.parse().unwrap());
                let port = Reach::of(&parse(&own)).unwrap().port;
                if let Some(patch) = patch(&node, hub, port, &DeviceIps::default()) {
                    merge(&mut node, &patch);
                }
                prop_assert_eq!((&shown(&node), patch(&node, hub, port, &DeviceIps::default())), (&own, None));
                let in_cluster = Reach::of(&parse(&node["status"])).unwrap();
                prop_assert_eq!(BTreeSet::from_iter(in_cluster.addresses.iter().map(|it| (&it.r#type, &it.address))).len(), in_cluster.addresses.len());
                match hub {
                    Some(hub) => prop_assert_eq!((&in_cluster.addresses[0], in_cluster.port), (&entry("InternalIP", hub), hub.port())),
                    None => prop_assert!(node["status"] == own && !names_hub(&parse(&node))),
                }
            }
        }
    }
}
