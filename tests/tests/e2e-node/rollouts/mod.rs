//! Releases, with the real controllers and played kubelets. The test `release` has a real kubelet and a real registry.

mod choices;
mod deletions;
mod exclusive;
mod fleet;
mod held;

use holdfast_tests::played::{Chain, PlayedShop};
use holdfast_tests::until;
use holdfast_tests::workloads::Shape;
use serde_json::{Value, json};

const DEFAULT: &str = "/api/v1/namespaces/default";

fn with_image(image: &str) -> Value {
    json!({ "containers": [{ "name": "main", "image": image }] })
}

async fn ship(chain: &Chain, shape: Shape, image: &str) {
    shape.ship(&chain.world.admin, &with_image(image)).await;
}

async fn undo(chain: &Chain, shape: Shape) {
    // `Recreate` makes the new revision only once the old pods have left the cluster.
    until("the release has a revision", async || {
        let workload = chain.world.admin.get(&shape.path()).await.ok();
        let is_seen = workload["status"]["observedGeneration"] == workload["metadata"]["generation"];
        is_seen && (shape != Shape::Recreate || workload["status"]["updatedReplicas"].as_u64() > Some(0))
    })
    .await;
    chain.world.cluster.run("kubectl", &["rollout", "undo", &shape.reference()]).await.success();
}

/// Waits until the cluster has exactly so many pods of the workload, all ready with this image.
async fn until_settled(chain: &Chain, shape: Shape, image: &str, count: usize) {
    until(&format!("{} has {count} ready with {image}", shape.name()), async || {
        let pods = shape.pods(&chain.world.admin).await;
        let is_settled = |pod: &Value| {
            let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
            let is_ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
            is_ready && pod["spec"]["containers"][0]["image"] == image && pod["metadata"]["deletionTimestamp"].is_null()
        };
        pods.len() == count && pods.iter().all(is_settled)
    })
    .await;
}

async fn deploy(chain: &Chain, shape: Shape, manifest: &Value) {
    shape.create(&chain.world.admin, manifest).await;
    until_settled(chain, shape, "till:1", manifest["spec"]["replicas"].as_u64().unwrap_or(1) as usize).await;
}

/// Deletes the workload, and starts the record afresh.
async fn clear(chain: &Chain, shape: Shape, shop: &PlayedShop) {
    chain.world.admin.delete(&shape.path()).await.ok();
    until("its pods are gone", async || shape.pods(&chain.world.admin).await.is_empty()).await;
    until_no_update(shop).await;
    shop.until_selling(&[]).await;
    *chain.record.lock() = Default::default();
}

async fn until_no_update(shop: &PlayedShop) {
    until("no update is left", async || shop.edge.status().await["rollouts"].is_null()).await;
}

/// Waits until the cluster has a pod with this image on a node.
async fn until_scheduled(chain: &Chain, shape: Shape, image: &str) -> Value {
    let mut found = None;
    until(&format!("a pod with {image} is scheduled"), async || {
        let is_it = |pod: &Value| pod["spec"]["containers"][0]["image"] == image && !pod["spec"]["nodeName"].is_null();
        found = shape.pods(&chain.world.admin).await.into_iter().find(is_it);
        found.is_some()
    })
    .await;
    found.unwrap()
}

async fn until_complaint(chain: &Chain, shape: Shape, part: &str) {
    until(&format!("an Event says {part}"), async || shape.complaints(&chain.world.admin).await.contains(part)).await;
}

#[tokio::test]
async fn version_1_sells_until_version_2_can_start_without_the_link() {
    let chain = Chain::start().await;
    let mut shop = chain.shop("a").await;
    for shape in Shape::ALL {
        deploy(&chain, shape, &shape.manifest(with_image("till:1"))).await;
        let next = format!("{}:2", shape.name());
        *shop.is_pull_stuck.lock() = true;
        ship(&chain, shape, &next).await;
        let successor = until_scheduled(&chain, shape, &next).await;
        let path = format!("{DEFAULT}/pods/{}", successor["metadata"]["name"].as_str().unwrap());
        shop.until_update_is("Downloading").await;
        assert_eq!(chain.world.admin.get(&path).await.ok()["status"]["phase"], "Pending");

        // Only root's hold is left to wait for when the link falls.
        choices::run(&shop, &["hold"]).await.success();
        *shop.is_pull_stuck.lock() = false;
        choices::until_stored(&chain, shape, &next, &shop).await;
        shop.edge.cut().await;
        shop.reboot().await;
        shop.until_selling(&["till:1"]).await;
        choices::run(&shop, &["release"]).await.success();
        // A DaemonSet's pod waits for its turn.
        if shape.kind() != "DaemonSet" {
            until("version 2 sells offline", async || shop.selling().contains(&next)).await;
        }
        shop.edge.reconnect().await;
        until_settled(&chain, shape, &next, 1).await;
        shop.until_selling(&[&next]).await;
        assert_eq!(shop.starts(), ["till:1", "till:1", &next], "{shape:?}");
        let may_overlap = [Shape::Surge, Shape::Rolling].contains(&shape);
        assert_eq!(chain.record.lock().most_running, 1 + usize::from(may_overlap), "{shape:?}");
        clear(&chain, shape, &shop).await;
    }
}

#[tokio::test]
async fn a_release_that_cannot_start_is_named_in_an_event_until_it_is_undone() {
    let chain = Chain::start().await;
    let shop = chain.shop("a").await;
    let mut with_secret = with_image("till:2");
    with_secret["volumes"] = json!([{ "name": "a", "secret": { "secretName": "absent" } }]);
    for shape in Shape::ALL {
        deploy(&chain, shape, &shape.manifest(with_image("till:1"))).await;
        for (spec, cause) in [
            (with_image("missing:2"), "cannot pull missing:2: not found"),
            (with_secret.clone(), "the Secret absent does not exist"),
        ] {
            chain.record.lock().most_closed = 0;
            shape.ship(&chain.world.admin, &spec).await;
            until_complaint(&chain, shape, cause).await;
            assert_eq!((shop.selling(), chain.record.lock().most_closed), (vec!["till:1".into()], 0), "{shape:?}");
            undo(&chain, shape).await;
            until_settled(&chain, shape, "till:1", 1).await;
            until_no_update(&shop).await;
            shop.until_selling(&["till:1"]).await;
        }
        assert!(shop.starts().iter().all(|image| image == "till:1"), "{shape:?}: {:?}", shop.starts());
        clear(&chain, shape, &shop).await;
    }
}

#[tokio::test]
async fn a_successor_that_always_pulls_needs_no_registry_until_it_is_ready_and_online() {
    let (chain, shape) = (Chain::start().await, Shape::StatefulSet);
    let shop = chain.shop("a").await;
    let policy = async || {
        let pods = shop.as_kubelet().items("/api/v1/pods?fieldSelector=spec.nodeName=a").await;
        pods[0]["spec"]["containers"][0]["imagePullPolicy"].clone()
    };
    deploy(&chain, shape, &shape.manifest(with_image("till:1"))).await;
    choices::run(&shop, &["hold"]).await.success();
    ship(&chain, shape, "till:latest").await;
    choices::until_stored(&chain, shape, "till:latest", &shop).await;
    shop.edge.cut().await;
    choices::run(&shop, &["release"]).await.success();
    shop.until_selling(&["till:latest"]).await;
    assert_eq!(policy().await, "IfNotPresent");
    shop.edge.reconnect().await;
    until("the kubelet gets the cluster's pod", async || policy().await == "Always").await;
}
