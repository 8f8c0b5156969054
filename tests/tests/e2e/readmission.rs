//! Pods that the kubelet fails while the cluster cannot replace them. The test is the kubelet; the test `vm` runs a real one.

use holdfast_tests::{World, until};
use http::Method;
use serde_json::json;

const PODS: &str = "/api/v1/namespaces/default/pods";
const WATCH: &str = "/api/v1/pods?fieldSelector=spec.nodeName=a&watch=1&allowWatchBookmarks=true";

#[tokio::test]
async fn a_pod_that_is_evicted_offline_is_offered_again_to_the_kubelet_alone() {
    let mut values = holdfast_tests::world::access(&[holdfast_tests::objects::rule("", "pods", "list watch")]);
    values["kubelet"] = json!({ "enabled": true });
    let world = World::with(&values, &[]).await;
    world.admin.post("/api/v1/namespaces/default/serviceaccounts", &json!({ "metadata": { "name": "default" } })).await;
    let owner =
        json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "till", "uid": "1", "controller": true });
    for (name, owners) in [("bare", json!([])), ("owned", json!([owner]))] {
        let spec = json!({ "nodeName": "a", "containers": [{ "name": "main", "image": "till:1" }] });
        world
            .admin
            .post(PODS, &json!({ "metadata": { "name": name, "ownerReferences": owners }, "spec": spec }))
            .await
            .ok();
    }
    let (mut edge, address) = world.node_edge("a", &["--kubelet"]).await;
    let kubelet = edge.as_kubelet(address);
    let version = edge.api.get("/api/v1/pods").await.ok()["metadata"]["resourceVersion"].take();
    let watch = format!("{WATCH}&resourceVersion={}", version.as_str().unwrap());
    let listed = kubelet.get("/api/v1/pods?fieldSelector=spec.nodeName=a").await.ok();
    let own_watch = format!("{WATCH}&resourceVersion={}", listed["metadata"]["resourceVersion"].as_str().unwrap());
    kubelet.watch(&own_watch).await;
    edge.api.watch(&watch).await;
    until("the view has started", async || edge.status().await["localView"] == true).await;
    for name in ["bare", "owned"] {
        kubelet.get(&format!("{PODS}/{name}")).await.ok();
    }

    edge.cut().await;
    for name in ["bare", "owned"] {
        let patch = json!({ "status": { "phase": "Failed", "reason": "Evicted" } }).to_string();
        let path = format!("{PODS}/{name}/status");
        kubelet.send(Method::PATCH, &path, "application/strategic-merge-patch+json", patch).await.expect(503);
    }
    edge.restart().await;
    let (mut of_kubelet, mut of_other) = (kubelet.watch(&own_watch).await, edge.api.watch(&watch).await);
    for expected in ["DELETED owned", "BOOKMARK", "ADDED owned", "BOOKMARK"] {
        assert_eq!(of_kubelet.next_line().await, expected);
    }

    edge.reconnect().await;
    world.admin.patch(&format!("{PODS}/bare"), &json!({ "metadata": { "labels": { "a": "b" } } })).await.ok();
    let mut first = of_other.next_line().await;
    while first == "BOOKMARK" {
        first = of_other.next_line().await;
    }
    assert_eq!(first, "MODIFIED bare");
}
