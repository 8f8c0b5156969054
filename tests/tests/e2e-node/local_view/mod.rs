//! The local view, beside the real EndpointSlice controller. The test is the kubelet; `shop` runs a real one.

mod derivation;
mod outages;
mod versions;

use std::collections::BTreeSet;
use std::net::SocketAddr;

use holdfast_tests::api::{Answer, Api, name};
use holdfast_tests::cluster::Cluster;
use holdfast_tests::edge::Edge;
use holdfast_tests::process::Process;
use holdfast_tests::{World, until};
use http::Method;
use serde_json::{Value, json};

const DEFAULT: &str = "/api/v1/namespaces/default";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const STRATEGIC: &str = "application/strategic-merge-patch+json";
const ANNOTATION: &str = "holdfast.io/local-view";

/// A cluster with the nodes `a` and `b`, and the edge of `a`. That is shown all endpoints, as the cluster has them.
struct Bench {
    world: World,
    controller: Process,
    edge: Edge,
    address: SocketAddr,
    kubelet: Api,
}

/// A pod's status, as a kubelet would give it.
fn status(phase: &str, is_ready: bool, addresses: &[String]) -> Value {
    let condition = |kind| match is_ready {
        true => json!({ "type": kind, "status": "True" }),
        false => json!({ "type": kind, "status": "False", "reason": "ContainersNotReady" }),
    };
    let ips: Vec<_> = addresses.iter().map(|ip| json!({ "ip": ip })).collect();
    let conditions = [condition("Ready"), condition("ContainersReady")];
    json!({ "phase": phase, "conditions": conditions, "podIP": addresses.first(), "podIPs": ips })
}

/// The strategic merge patch from `pod` to `wanted`. Like the kubelet's, it leaves out what is the same.
fn difference(pod: &Value, wanted: &Value) -> Value {
    let (old, mut patch) = (&pod["status"], json!({}));
    for member in ["phase", "podIP"].into_iter().filter(|member| old[member] != wanted[member]) {
        patch[member] = wanted[member].clone();
    }
    for (list, key) in [("conditions", "type"), ("podIPs", "ip")] {
        let [before, after] = [old, wanted].map(|status| status[list].as_array().cloned().unwrap_or_default());
        let mut items = Vec::new();
        for item in &after {
            let same = before.iter().find(|it| it[key] == item[key]);
            let mut change = json!({ key: item[key] });
            for member in
                ["status", "reason"].into_iter().filter(|it| same.map_or(&Value::Null, |same| &same[it]) != &item[it])
            {
                change[member] = item[member].clone();
            }
            items.extend((same.is_none() || change != json!({ key: item[key] })).then_some(change));
        }
        let gone = before.iter().filter(|it| !after.iter().any(|kept| kept[key] == it[key]));
        items.extend(gone.map(|it| json!({ key: it[key], "$patch": "delete" })));
        if after.is_empty() && !before.is_empty() {
            patch[list] = Value::Null;
        } else if !items.is_empty() {
            patch[format!("$setElementOrder/{list}")] = after.iter().map(|it| json!({ key: it[key] })).collect();
            patch[list] = items.into();
        }
    }
    json!({ "metadata": { "uid": pod["metadata"]["uid"] }, "status": patch })
}

/// Gets a pod and patches its status.
async fn report(api: &Api, pod: &str, wanted: &Value) -> Answer {
    let path = format!("{DEFAULT}/pods/{pod}");
    let patch = difference(&api.get(&path).await.ok(), wanted);
    api.send(Method::PATCH, &format!("{path}/status"), STRATEGIC, patch.to_string()).await
}

/// Each endpoint with its Service, its family and its ports, whichever slice it is in.
fn endpoints(slices: &[Value]) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for slice in slices {
        let ports: BTreeSet<_> = slice["ports"].as_array().into_iter().flatten().map(Value::to_string).collect();
        let service = &slice["metadata"]["labels"]["kubernetes.io/service-name"];
        let each = slice["endpoints"].as_array().into_iter().flatten();
        all.extend(each.map(|endpoint| format!("{service} {} {ports:?} {endpoint}", slice["addressType"])));
    }
    all
}

fn is_local(slice: &Value) -> bool {
    slice["metadata"]["annotations"][ANNOTATION] == "true"
}

impl Bench {
    async fn start() -> Self {
        let flags =
            ["--disable-admission-plugins=ServiceAccount", "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112"];
        let world = World::on(
            Cluster::with_flags(&flags).await,
            &json!({ "kubelet": { "enabled": true } }),
            &["--endpoints=all"],
        )
        .await;
        let flags = ["--controllers=endpointslice", "--kube-api-qps=1000", "--max-endpoints-per-slice=3"];
        let controller = world.cluster.start_controller("kube-controller-manager", &flags).await;
        for node in ["a", "b"] {
            let labels = json!({ "topology.kubernetes.io/zone": format!("zone-{node}"), "holdfast.io/edge": "true" });
            let metadata = json!({ "name": node, "labels": labels });
            world.admin.post("/api/v1/nodes", &json!({ "metadata": metadata })).await.ok();
        }
        let (edge, address) = world.node_edge("a", &["--kubelet"]).await;
        let kubelet = edge.as_kubelet(address);
        kubelet.get("/api/v1/pods?fieldSelector=spec.nodeName=a").await.ok();
        until("the view is there", async || edge.status().await["localView"] == true).await;
        Self { world, controller, edge, address, kubelet }
    }

    async fn create(&self, plural: &str, name: &str, labels: Value, spec: Value) {
        let object = json!({ "metadata": { "name": name, "labels": labels }, "spec": spec });
        self.world.admin.post(&format!("{DEFAULT}/{plural}"), &object).await.ok();
    }

    /// Waits until the edge holds each of its pods for the kubelet's get, unasked.
    async fn pods_are_kept(&self) {
        let pods = self.world.admin.items(&format!("{DEFAULT}/pods?fieldSelector=spec.nodeName=a")).await;
        until("the pods are kept", async || {
            let subscriptions = self.edge.status().await["subscriptions"].take();
            let is_live = |scope: String| {
                subscriptions.as_array().unwrap().iter().any(|it| it["scope"] == scope && it["state"] == "live")
            };
            pods.iter().all(|pod| is_live(format!("pods -n default --field-selector 'metadata.name={}'", name(pod))))
        })
        .await;
    }

    /// Waits until the edge gives the cluster's slices, byte for byte, and they have `expected` endpoints.
    async fn agrees(&self, expected: impl Fn(&[Value]) -> bool) {
        let items = async |api: &Api| {
            let body = api.get(&format!("{SLICES}?labelSelector=kubernetes.io/service-name!=kubernetes")).await.body;
            holdfast_proto::api::json::find(&body, "items").unwrap().to_vec()
        };
        until("the edge gives the cluster's slices", async || {
            let clusters = items(&self.world.admin).await;
            expected(&serde_json::from_slice::<Vec<Value>>(&clusters).unwrap())
                && items(&self.edge.api).await == clusters
        })
        .await;
    }
}
