//! What is forwarded, and how discovery follows the cluster.

use holdfast_proto::wire::{AGGREGATED_DISCOVERY, Body, MAX_DATA, REPLY_WINDOW, Request};
use holdfast_tests::api::{Answer, Watch};
use holdfast_tests::cloud::join_token;
use holdfast_tests::objects::{CONFIGMAPS, CRDS, GROUP, configmap, crontab_crd, deployment, rule};
use holdfast_tests::raw::{Identity, streams};
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use http::Method;
use serde_json::json;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";

async fn permissive_world() -> World {
    World::with(&access(&["", "apps", "coordination.k8s.io"].map(|group| rule(group, "*", "*"))), &[]).await
}

#[tokio::test]
async fn writes_of_every_kind_pass_through() {
    const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
    let world = permissive_world().await;
    let edge = world.edge("a").await;
    let web = format!("{DEPLOYMENTS}/web");
    let patch = async |path: &str, kind: &str, body: String| {
        edge.api.send(Method::PATCH, path, &format!("application/{kind}"), body).await.ok()
    };
    let applied = patch(&format!("{web}?fieldManager=me"), "apply-patch+yaml", deployment("web").to_string()).await;
    assert_eq!(applied["metadata"]["managedFields"][0]["operation"], "Apply");
    patch(&web, "json-patch+json", json!([{ "op": "add", "path": "/spec/minReadySeconds", "value": 1 }]).to_string())
        .await;
    patch(&web, "strategic-merge-patch+json", json!({ "spec": { "paused": true } }).to_string()).await;
    patch(&format!("{web}/scale"), "merge-patch+json", json!({ "spec": { "replicas": 3 } }).to_string()).await;
    patch(&format!("{web}/status"), "merge-patch+json", json!({ "status": { "replicas": 2 } }).to_string()).await;
    patch(&format!("{web}?dryRun=All"), "merge-patch+json", json!({ "spec": { "replicas": 9 } }).to_string()).await;
    let stored = world.admin.get(&web).await.ok();
    assert_eq!(
        json!([
            stored["spec"]["minReadySeconds"],
            stored["spec"]["paused"],
            stored["spec"]["replicas"],
            stored["status"]["replicas"]
        ]),
        json!([1, true, 3, 2])
    );

    let protobuf = "application/vnd.kubernetes.protobuf";
    let original = world.admin.get_as(&web, protobuf).await.body;
    let replaced = Answer::of(
        edge.api.request(Method::PUT, &web).header("content-type", protobuf).header("accept", protobuf).body(original),
    )
    .await;
    assert_eq!((replaced.code, replaced.header("content-type")), (200, Some(protobuf)));
    assert_eq!(replaced.body, world.admin.get_as(&web, protobuf).await.body);

    let mut unknown_field = configmap("one", json!({}));
    unknown_field["spam"] = json!(1);
    assert!(edge.api.post(CONFIGMAPS, &unknown_field).await.header("warning").unwrap().contains("spam"));
    edge.api.post(CONFIGMAPS, &unknown_field).await.expect(409);
    edge.api.delete(CONFIGMAPS).await.ok();
    assert!(world.admin.items(CONFIGMAPS).await.is_empty());
}

#[tokio::test]
async fn streams_pass_through() {
    let world = permissive_world().await;
    let edge = world.edge("a").await;
    // A watch of leases is forwarded, so like `logs -f` it is a reply that never ends.
    let mut stream = Watch::open(edge.api.request(Method::GET, &format!("{LEASES}?watch=1&resourceVersion=0"))).await;
    for number in 0..40 {
        let lease =
            json!({ "metadata": { "name": format!("n{number}"), "annotations": { "large": "x".repeat(30_000) } } });
        world.admin.post(LEASES, &lease).await.ok();
        assert_eq!(stream.next_line().await, format!("ADDED n{number}"));
    }
    let watches = world.cluster.watches("leases").await;
    drop(stream);
    until("the apiserver's watch has ended", async || world.cluster.watches("leases").await < watches).await;

    let exec = edge
        .api
        .request(Method::POST, "/api/v1/namespaces/default/pods/one/exec")
        .header("connection", "Upgrade")
        .header("upgrade", "SPDY/3.1");
    assert!(Answer::of(exec).await.expect(404).contains(r#"pods \"one\" not found"#), "the apiserver's own answer");
}

#[tokio::test]
async fn watches_that_an_edge_does_not_read_cost_the_hub_no_more_than_their_credit() {
    const WATCHES: usize = 200;
    let world = World::with(&access(&[rule("coordination.k8s.io", "leases", "watch")]), &[]).await;
    for number in 0..6 {
        let metadata = json!({ "name": format!("n{number}"), "annotations": { "large": "x".repeat(200_000) } });
        world.admin.post(LEASES, &json!({ "metadata": metadata })).await.ok();
    }
    let identity = Identity::joining("a", &join_token(&world.cluster, "a", &[]).await);
    let mut edge = identity.welcomed(world.cloud.address).await;
    let memory = || world.cloud.process.figure("status", "RssAnon") as usize;
    let before = memory();

    // It gives no credit back.
    for stream in streams().take(WATCHES) {
        let target = format!("{LEASES}?watch=1&resourceVersion=0");
        edge.sender.post(stream, Body::Request(Request { method: "GET".into(), target, ..Request::default() }));
        let mut received = 0;
        while received <= REPLY_WINDOW - MAX_DATA {
            match edge.next().await.unwrap() {
                (number, Body::Data(data)) if number == stream => received += data.bytes.len(),
                (_, Body::Rejected(why)) => panic!("{why:?}"),
                _ => {}
            }
        }
    }
    let growth = memory().saturating_sub(before);
    assert!(growth < WATCHES * REPLY_WINDOW, "{growth} bytes");
}

#[tokio::test]
async fn discovery_follows_the_cluster_and_a_group_that_is_down_is_not_absent() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    let agrees = async |api: &holdfast_tests::api::Api, part: &str, present: bool| {
        for accept in ["application/json", AGGREGATED_DISCOVERY] {
            until("discovery agrees", async || {
                let text = api.get_as("/apis", accept).await.text();
                text.contains(part) == present && text == world.admin.get_as("/apis", accept).await.text()
            })
            .await;
        }
    };
    world.cluster.create_crd(&crontab_crd()).await;
    agrees(&edge.api, GROUP, true).await;

    // Its Service does not exist.
    let spec = json!({ "group": "down.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100, "service": { "namespace": "default", "name": "none" } });
    let service = json!({ "metadata": { "name": "v1.down.example.com" }, "spec": spec });
    world.admin.post("/apis/apiregistration.k8s.io/v1/apiservices", &service).await.ok();
    world.admin.delete(&format!("{CRDS}/crontabs.{GROUP}")).await.ok();
    agrees(&edge.api, "down.example.com", true).await;
    agrees(&edge.api, GROUP, false).await;

    edge.restart_offline().await;
    for (path, code) in [
        ("/apis/down.example.com/v1", 503),
        ("/apis/down.example.com/v1/things", 503),
        ("/apis/apps/v1", 200),
        ("/apis/stable.example.com/v1/crontabs", 404),
    ] {
        edge.api.get(path).await.expect(code);
    }
    edge.api.get("/openapi/v2").await.expect(503);
}
