//! A deletion that is no update stops its pod, whatever else waits.

use holdfast_tests::api::name;
use holdfast_tests::cloud::ACCOUNT;
use holdfast_tests::objects::rule;
use holdfast_tests::played::{Chain, PlayedShop};
use holdfast_tests::process::program;
use holdfast_tests::released::LAST;
use holdfast_tests::until;
use holdfast_tests::workloads::Shape;
use serde_json::json;

use super::{clear, deploy, ship, until_scheduled, until_settled, with_image};

#[tokio::test]
async fn only_an_update_keeps_a_deleted_pod_running() {
    let chain = Chain::start().await;
    let shop = chain.shop("a").await;
    super::choices::run(&shop, &["hold"]).await.success();
    *shop.is_pull_stuck.lock() = true;
    let kubectl =
        async |line: &str| chain.world.cluster.run("kubectl", &Vec::from_iter(line.split(' '))).await.success();
    for (shape, is_outdated, command) in [
        (Shape::DaemonSet, false, "delete pod POD"),
        (Shape::StatefulSet, false, "delete pod POD"),
        (Shape::Rolling, true, "delete pod POD --force"),
        (Shape::Rolling, true, "scale deployment/rolling --replicas=0"),
        (Shape::Recreate, true, "scale deployment/recreate --replicas=0"),
        (Shape::StatefulSet, true, "scale statefulset/statefulset --replicas=0"),
        (
            Shape::DaemonSet,
            true,
            r#"patch daemonset/daemonset -p {"spec":{"template":{"spec":{"nodeSelector":{"a":"b"}}}}}"#,
        ),
        (Shape::DaemonSet, true, "annotate daemonset/daemonset holdfast.io/rollout=stock"),
        (Shape::Rolling, true, "drain a"),
        (Shape::Recreate, true, "drain a"),
    ] {
        deploy(&chain, shape, &shape.manifest(with_image("till:1"))).await;
        let pod = shape.pods(&chain.world.admin).await.remove(0);
        if is_outdated {
            let next = format!("till:{}", fastrand::u32(2..));
            ship(&chain, shape, &next).await;
            until_scheduled(&chain, shape, &next).await;
            shop.until_update_is("Downloading").await;
        }
        kubectl(&command.replace("POD", name(&pod))).await;
        let is_running = || chain.record.lock().running["a"].contains_key(pod["metadata"]["uid"].as_str().unwrap());
        until(&format!("`{command}` has stopped the pod"), async || !is_running()).await;
        clear(&chain, shape, &shop).await;
        kubectl("uncordon a").await;
    }

    // The owner of a pod that only the device still has.
    deploy(&chain, Shape::Recreate, &Shape::Recreate.manifest(with_image("till:1"))).await;
    ship(&chain, Shape::Recreate, "till:2").await;
    until_scheduled(&chain, Shape::Recreate, "till:2").await;
    assert_eq!(shop.selling(), ["till:1"]);
    clear(&chain, Shape::Recreate, &shop).await;
}

#[tokio::test]
async fn a_cordon_or_a_taint_during_the_download_stops_nothing() {
    let chain = Chain::start().await;
    let shop = chain.shop("a").await;
    let kubectl =
        async |line: &str| chain.world.cluster.run("kubectl", &Vec::from_iter(line.split(' '))).await.success();
    for (shape, closes, opens) in [
        (Shape::Recreate, "cordon a", "uncordon a"),
        (Shape::DaemonSet, "taint node a b:NoSchedule", "taint node a b-"),
    ] {
        deploy(&chain, shape, &shape.manifest(with_image("till:1"))).await;
        ship(&chain, shape, "missing:2").await;
        until_scheduled(&chain, shape, "missing:2").await;
        kubectl(closes).await;
        // Once the device complains of this, it has a verdict from after the cordon.
        kubectl(&format!("annotate {} holdfast.io/fall-back-after=soon", shape.reference())).await;
        until("the device has heard of it", async || shop.edge.status_text().await.contains("is not valid")).await;
        assert_eq!((shop.selling(), chain.record.lock().most_closed), (vec!["till:1".into()], 0));
        kubectl(opens).await;
        clear(&chain, shape, &shop).await;
    }
}

#[tokio::test]
async fn no_pod_of_recreate_stops_until_all_have_a_successor() {
    let (chain, shape) = (Chain::start().await, Shape::Recreate);
    let (admin, shop) = (&chain.world.admin, chain.shop("a").await);
    let mut manifest = shape.manifest(with_image("till:1"));
    manifest["spec"]["replicas"] = 2.into();
    deploy(&chain, shape, &manifest).await;
    // Only one pod can have the port.
    let container = json!({ "name": "main", "image": "till:2", "ports": [{ "containerPort": 80, "hostPort": 80 }] });
    shape.ship(admin, &json!({ "containers": [container] })).await;
    until_scheduled(&chain, shape, "till:2").await;
    until("both wait", async || {
        let updates = shop.edge.status().await["rollouts"].take();
        [&updates[0], &updates[1]].iter().all(|it| it["message"] == "not all old pods have a successor yet")
    })
    .await;
    assert_eq!(shop.selling(), ["till:1"; 2]);

    admin.patch(&shape.path(), &json!({ "spec": { "replicas": 1 } })).await.ok();
    shop.until_selling(&["till:2"]).await;
}

#[tokio::test]
async fn a_scale_down_during_an_update_keeps_only_as_many_as_are_left() {
    let (chain, shape) = (Chain::start().await, Shape::Recreate);
    let shop = chain.shop("a").await;
    let mut manifest = shape.manifest(with_image("till:1"));
    manifest["spec"]["replicas"] = 3.into();
    // The cluster then removes each pod at once.
    manifest["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = 0.into();
    deploy(&chain, shape, &manifest).await;
    *shop.is_pull_stuck.lock() = true;
    ship(&chain, shape, "till:2").await;
    until_scheduled(&chain, shape, "till:2").await;
    shop.until_update_is("Downloading").await;
    assert_eq!(shop.selling(), ["till:1"; 3]);

    chain.world.admin.patch(&shape.path(), &json!({ "spec": { "replicas": 2 } })).await.ok();
    shop.until_selling(&["till:1"; 2]).await;
    *shop.is_pull_stuck.lock() = false;
    until_settled(&chain, shape, "till:2", 2).await;
    shop.until_selling(&["till:2"; 2]).await;
    assert_eq!(shop.starts(), ["till:1", "till:1", "till:1", "till:2", "till:2"]);
}

#[tokio::test]
async fn the_last_releases_agent_is_updated_as_kubernetes_does_it() {
    let chain = Chain::start().await;
    let (mut setup, tls) = chain.setup("a").await;
    setup.program = LAST.program("holdfast-edge");
    update_without_waiting(&chain, chain.open((setup, tls), chain.world.cloud.address).await).await;
}

#[tokio::test]
async fn no_pod_waits_for_the_last_releases_hub() {
    let chain = Chain::with(&LAST.chart(), &LAST.program("holdfast-cloud")).await;
    update_without_waiting(&chain, chain.shop("a").await).await;
}

#[tokio::test]
async fn no_pod_waits_for_a_hub_that_may_not_read_workloads() {
    let chain = Chain::with(&LAST.chart(), &program("holdfast-cloud")).await;
    let cluster = &chain.world.cluster;
    cluster.grant("groups", ACCOUNT, &[rule("", "groups", "impersonate")]).await;
    update_without_waiting(&chain, chain.shop("a").await).await;
    assert!(chain.world.cloud.process.log().contains("upgrade the chart"));
}

async fn update_without_waiting(chain: &Chain, shop: PlayedShop) {
    let shape = Shape::DaemonSet;
    *shop.is_pull_stuck.lock() = true;
    deploy(chain, shape, &shape.manifest(with_image("till:1"))).await;
    ship(chain, shape, "till:2").await;
    until_settled(chain, shape, "till:2", 1).await;
    assert_eq!(shop.selling(), ["till:2"]);
}
