//! Which pods are made to tolerate a node that is unreachable. The test `node` shows that they then stay.

use holdfast_tests::cloud::Cloud;
use holdfast_tests::objects::pod_spec;
use holdfast_tests::{World, until};
use serde_json::{Value, json};

const PODS: &str = "/api/v1/namespaces/default/pods";

#[tokio::test]
async fn the_pods_of_edge_nodes_lose_their_limits_until_they_opt_out() {
    let world = World::with(&json!({ "kubelet": { "enabled": true } }), &["--autonomy"]).await;
    let create = async |name: &str, node: &str, tolerations: Value| {
        let mut spec = pod_spec();
        (spec["nodeName"], spec["tolerations"]) = (node.into(), tolerations);
        world.admin.post(PODS, &json!({ "metadata": { "name": name }, "spec": spec })).await.ok();
    };
    let expect = async |name: &str, limits: Value| {
        until(&format!("{name} has the limits {limits}"), async || {
            let tolerations = world.admin.get(&format!("{PODS}/{name}")).await.ok()["spec"]["tolerations"].take();
            tolerations.as_array().unwrap().iter().map(|it| it["tolerationSeconds"].clone()).collect::<Value>()
                == limits
        })
        .await;
    };
    let _plain = world.node_edge("plain", &[]).await;
    for (name, node) in [("early", "a"), ("elsewhere", "b"), ("no-node", "plain")] {
        create(name, node, Value::Null).await;
    }
    let _edge = world.node_edge("a", &["--kubelet"]).await;
    let limited = |key: &str, seconds: u32| json!({ "key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds });
    create("own", "a", json!([limited("other", 7), limited("node.kubernetes.io/unreachable", 20)])).await;
    expect("early", json!([null, null])).await;
    expect("own", json!([7, null, null])).await;
    expect("elsewhere", json!([300, 300])).await;
    expect("no-node", json!([300, 300])).await;

    let opt_out = json!({ "metadata": { "annotations": { "holdfast.io/autonomy": "false" } } });
    world.admin.patch(&format!("{PODS}/own"), &opt_out).await.ok();
    expect("own", json!([7, 20, 300])).await;
    world.admin.delete("/apis/holdfast.io/v1alpha1/edgenodes/a").await.ok();
    expect("early", json!([300, 300])).await;

    let _edge = world.node_edge("b", &["--kubelet"]).await;
    expect("elsewhere", json!([null, null])).await;
    assert_eq!(autonomy_in_deployment(&world).await, "true", "it follows kubelet.enabled");
    // As in a rolling update, a replica from before still runs.
    world.cluster.install(&json!({ "kubelet": { "enabled": true }, "autonomy": { "enabled": false } })).await;
    assert_eq!(autonomy_in_deployment(&world).await, "false");
    let _without_autonomy = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
    expect("elsewhere", json!([300, 300])).await;
    until("the older replica may not lift them again", async || {
        world.cloud.process.log().contains("ValidatingAdmissionPolicy")
    })
    .await;
}

async fn autonomy_in_deployment(world: &World) -> Value {
    let deployment = world.admin.get("/apis/apps/v1/namespaces/holdfast/deployments/holdfast-cloud").await.ok();
    let variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
    variables.iter().find(|it| it["name"] == "HOLDFAST_AUTONOMY").unwrap()["value"].clone()
}
