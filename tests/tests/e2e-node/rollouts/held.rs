//! A pod that waits for its successor keeps all that it had.

use holdfast_tests::api::Api;
use holdfast_tests::objects::{CONFIGMAPS, configmap, rule};
use holdfast_tests::played::{Chain, PlayedShop, request_token};
use holdfast_tests::shim::Shim;
use holdfast_tests::until;
use holdfast_tests::workloads::Shape;
use serde_json::{Value, json};

use super::{DEFAULT, deploy, ship, until_no_update, until_scheduled, until_settled, with_image};

const SECRET: &str = "c2VzYW1lLW9mLXZlcnNpb24tb25l";

async fn create_service(chain: &Chain, shape: Shape) {
    let spec = json!({ "selector": { "app": shape.name() }, "ports": [{ "port": 80 }] });
    chain
        .world
        .admin
        .post(&format!("{DEFAULT}/services"), &json!({ "metadata": { "name": "till" }, "spec": spec }))
        .await
        .ok();
}

/// The UIDs of the Service's ready pods.
async fn endpoints(api: &Api) -> Vec<Value> {
    let path = "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=kubernetes.io/service-name=till";
    let slices = api.items(path).await;
    let all = slices.iter().flat_map(|slice| slice["endpoints"].as_array()).flatten();
    all.filter(|it| it["conditions"]["ready"] == true).map(|it| it["targetRef"]["uid"].clone()).collect()
}

/// Gives the pod once it has its endpoint, and a client with its token.
async fn old_pod(chain: &Chain, shape: Shape, shop: &PlayedShop) -> (Value, Api) {
    let pod = shape.pods(&chain.world.admin).await.remove(0);
    until("it has its endpoint", async || endpoints(&shop.edge.api).await == [pod["metadata"]["uid"].clone()]).await;
    let token = request_token(&shop.as_kubelet(), &pod).await.ok()["status"]["token"].take();
    (pod, Api::new(format!("https://{}", shop.tls)).with_token(token.as_str().unwrap()))
}

fn has_secret_on_disk(shop: &PlayedShop) -> bool {
    let files = std::fs::read_dir(&shop.edge.setup.data).unwrap().flatten();
    let mut ledgers = files.filter(|it| it.file_name().to_string_lossy().starts_with("updates.db"));
    ledgers.any(|it| String::from_utf8_lossy(&std::fs::read(it.path()).unwrap_or_default()).contains(SECRET))
}

#[tokio::test]
async fn a_pod_that_the_cluster_no_longer_has_keeps_its_endpoint_its_secret_and_its_reads() {
    let (chain, shape) = (Chain::start().await, Shape::Recreate);
    let (admin, mut shop) = (&chain.world.admin, chain.shop("a").await);
    chain.world.cluster.account("till", &[rule("", "configmaps", "list watch create")]).await;
    admin
        .post(&format!("{DEFAULT}/secrets"), &json!({ "metadata": { "name": "one" }, "data": { "word": SECRET } }))
        .await
        .ok();
    let mut spec = with_image("till:1");
    spec["serviceAccountName"] = "till".into();
    spec["volumes"] = json!([{ "name": "a", "secret": { "secretName": "one" } }]);
    create_service(&chain, shape).await;
    deploy(&chain, shape, &shape.manifest(spec)).await;
    let (pod, till) = old_pod(&chain, shape, &shop).await;
    till.get(CONFIGMAPS).await.ok();

    // The release removes the old Secret, and reaches the shop after an outage.
    *shop.is_pull_stuck.lock() = true;
    let by_name = format!("{DEFAULT}/secrets?fieldSelector=metadata.name=one&watch=1");
    let mut open_watch = shop.as_kubelet().watch(&by_name).await;
    shop.edge.cut().await;
    admin.delete(&format!("{DEFAULT}/secrets/one")).await.ok();
    shape.ship(admin, &json!({ "containers": with_image("till:2")["containers"], "volumes": null })).await;
    shop.edge.reconnect().await;
    until_scheduled(&chain, shape, "till:2").await;
    open_watch.rest().await;
    assert_eq!(shop.as_kubelet().watch(&by_name).await.next_line().await, "ADDED one");
    until("the cluster has no endpoint", async || endpoints(admin).await.is_empty()).await;
    let token = request_token(&shop.as_kubelet(), &pod).await.ok()["status"]["token"].take();
    until("it refuses the token", async || admin.with_token(token.as_str().unwrap()).get(CONFIGMAPS).await.code == 401)
        .await;
    // The hub checks all rights again.
    shop.edge.cut().await;
    shop.edge.reconnect().await;
    until("it writes with its successor's token", async || {
        till.post(CONFIGMAPS, &configmap("sale", json!({}))).await.code == 201
    })
    .await;
    assert!(till.get(CONFIGMAPS).await.text().contains("sale"));
    till.get(&format!("{DEFAULT}/secrets")).await.expect(403);

    shop.edge.cut().await;
    shop.reboot().await;
    shop.until_selling(&["till:1"]).await;
    assert_eq!(shop.as_kubelet().get(&format!("{DEFAULT}/secrets/one")).await.ok()["data"]["word"], SECRET);
    assert!(till.get(CONFIGMAPS).await.text().contains("sale"));
    until("it has its endpoint", async || endpoints(&shop.edge.api).await == [pod["metadata"]["uid"].clone()]).await;
    assert!(has_secret_on_disk(&shop));

    *shop.is_pull_stuck.lock() = false;
    shop.edge.reconnect().await;
    until_settled(&chain, shape, "till:2", 1).await;
    until_no_update(&shop).await;
    until("its token has ended", async || till.get(CONFIGMAPS).await.code == 401).await;
    until("the copy of its Secret is gone", async || !has_secret_on_disk(&shop)).await;
}

#[tokio::test]
async fn a_held_pod_whose_account_has_no_other_token_reads_as_in_an_outage() {
    let (chain, shape) = (Chain::start().await, Shape::DaemonSet);
    let shop = chain.shop("a").await;
    chain.world.cluster.account("till", &[rule("", "configmaps", "list watch")]).await;
    let mut spec = with_image("till:1");
    spec["serviceAccountName"] = "till".into();
    create_service(&chain, shape).await;
    deploy(&chain, shape, &shape.manifest(spec)).await;
    let (_, till) = old_pod(&chain, shape, &shop).await;
    till.get(CONFIGMAPS).await.ok();

    let next = json!({ "containers": with_image("missing:2")["containers"], "serviceAccountName": "default" });
    shape.ship(&chain.world.admin, &next).await;
    until_scheduled(&chain, shape, "missing:2").await;
    shop.edge.cut().await;
    shop.edge.reconnect().await;
    let answer = till.get(CONFIGMAPS).await;
    answer.ok();
    assert!(answer.header("warning").unwrap().contains("deleted this pod for an update"));
    till.get(&format!("{DEFAULT}/services")).await.expect(503);
}

#[tokio::test]
async fn a_release_onto_a_full_disk_leaves_the_shop_open() {
    let (chain, shape) = (Chain::start().await, Shape::DaemonSet);
    let (mut setup, tls) = chain.setup("a").await;
    let shim = Shim::install(&mut setup).await;
    let shop = chain.open((setup, tls), chain.world.cloud.address).await;
    create_service(&chain, shape).await;
    deploy(&chain, shape, &shape.manifest(with_image("till:1"))).await;
    let (pod, _) = old_pod(&chain, shape, &shop).await;

    shim.set_disk_full(true);
    ship(&chain, shape, "till:2").await;
    until("the cluster has no endpoint", async || endpoints(&chain.world.admin).await.is_empty()).await;
    assert_eq!(shop.until_update_is("Waiting/Dependency").await["message"], "this device's disk cannot be written");
    until("it has its endpoint", async || endpoints(&shop.edge.api).await == [pod["metadata"]["uid"].clone()]).await;
    assert_eq!((shop.selling(), chain.record.lock().most_closed), (vec!["till:1".into()], 0));

    shim.set_disk_full(false);
    until_settled(&chain, shape, "till:2", 1).await;
    assert_eq!(shop.starts(), ["till:1", "till:2"]);
}
