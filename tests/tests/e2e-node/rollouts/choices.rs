//! The window, holds and falling back, and what people are shown.

use holdfast_tests::api::{Api, sum_metric};
use holdfast_tests::objects::rule;
use holdfast_tests::played::{Chain, PlayedShop};
use holdfast_tests::process::{Output, command};
use holdfast_tests::workloads::Shape;
use holdfast_tests::{until, within, yaml_in};
use http::Method;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{deploy, ship, undo, until_complaint, until_no_update, until_scheduled, until_settled, with_image};

const EDGE_NODE: &str = "/apis/holdfast.io/v1alpha1/edgenodes/a";
const GUIDE: &str = "guides/release.md";

/// Runs a command of `holdfast-edge` that finds the agent by its data directory.
pub async fn run(shop: &PlayedShop, arguments: &[&str]) -> Output {
    let setup = &shop.edge.setup;
    let mut command = command(&setup.program, &setup.home);
    command.args(arguments).arg("--data-dir").arg(&setup.data);
    holdfast_tests::process::run(command).await
}

/// Waits until the successor with this image has its verdict and all that it needs, and only a hold is left.
pub async fn until_stored(chain: &Chain, shape: Shape, image: &str, shop: &PlayedShop) {
    let successor = until_scheduled(chain, shape, image).await;
    let uid = successor["metadata"]["uid"].as_str().unwrap();
    until("all of it is stored", async || {
        let has_verdict = shop.edge.ledger("updates.db").is_some_and(|entries| entries.contains(uid));
        has_verdict && shop.edge.status().await["rollouts"][0]["reason"] == "Hold"
    })
    .await;
}

async fn until_edge_node_shows(admin: &Api, part: &str, value: Value) {
    until(&format!("the EdgeNode shows {value}"), async || {
        admin.get(EDGE_NODE).await.ok()["status"]["rollouts"][0][part] == value
    })
    .await;
}

fn from_guide(part: &str) -> Value {
    serde_saphyr::from_str(&yaml_in(GUIDE).into_iter().find(|block| block.contains(part)).unwrap()).unwrap()
}

#[tokio::test]
async fn a_swap_waits_for_the_window_and_happens_in_it_offline() {
    let (chain, shape) = (Chain::start().await, Shape::DaemonSet);
    let (admin, mut shop) = (&chain.world.admin, chain.shop("a").await);
    deploy(&chain, shape, &shape.manifest(with_image("till:1"))).await;
    admin.patch(EDGE_NODE, &from_guide("updateWindow")).await.ok();
    let set_window = async |start: &str, end: &str, zone: &str| {
        admin
            .patch(EDGE_NODE, &json!({ "spec": { "updateWindow": { "start": start, "end": end, "timeZone": zone } } }))
            .await
    };
    set_window("2:00", "25:00", "UTC").await.expect(422);
    set_window("00:00", "00:00", "Asia/Calcuta").await.ok();
    ship(&chain, shape, "till:2").await;
    until_complaint(&chain, shape, "Asia/Calcuta is no time zone").await;
    until_scheduled(&chain, shape, "till:2").await;

    // India's clocks are five and a half hours ahead.
    let opens = Timestamp::from_second((Timestamp::now().as_second() + 90) / 60 * 60).unwrap();
    let [start, end] =
        [330, 345].map(|minutes| (opens + SignedDuration::from_mins(minutes)).strftime("%H:%M").to_string());
    set_window(&start, &end, "Asia/Kolkata").await.ok();
    until("it has the window", async || {
        shop.until_update_is("Waiting/Window").await["message"].as_str().unwrap().contains(&start)
    })
    .await;
    until_edge_node_shows(admin, "reason", "Window".into()).await;
    shop.edge.cut().await;
    shop.reboot().await;
    within(std::time::Duration::from_secs(180), "version 2 sells", async || shop.selling() == ["till:2"]).await;
    assert!(Timestamp::now() >= opens);
    assert_eq!(shop.starts(), ["till:1", "till:1", "till:2"]);
}

#[tokio::test]
async fn a_pod_with_the_right_holds_the_device_offline_too_and_each_hold_ends() {
    let (chain, shape) = (Chain::start().await, Shape::Recreate);
    let (cluster, mut shop) = (&chain.world.cluster, chain.shop("a").await);
    deploy(&chain, shape, &shape.manifest(with_image("till:1"))).await;
    let with_token = |token: String| Api::new(format!("https://{}", shop.tls)).with_token(&token);
    let till = with_token(cluster.account("till", from_guide("holds")["rules"].as_array().unwrap()).await);
    let other = with_token(cluster.account("other", &[rule("coordination.k8s.io", "leases", "update")]).await);
    let path = "/apis/holdfast.io/v1alpha1/namespaces/default/holds/sale";
    let hold = async |api: &Api, length: &str| api.send(Method::PUT, &format!("{path}?for={length}"), "", "").await;
    hold(&other, "1m").await.expect(403);
    hold(&shop.edge.api, "1m").await.expect(403);
    assert!(hold(&till, "25h").await.expect(400).contains("24h"));
    assert!(run(&shop, &["hold", "--for", "25h"]).await.stderr.contains("24h"));
    till.delete(path).await.ok();

    run(&shop, &["hold", "--for", "30m"]).await.success();
    ship(&chain, shape, "till:2").await;
    until_stored(&chain, shape, "till:2", &shop).await;
    shop.edge.cut().await;
    hold(&other, "1m").await.expect(503);
    hold(&till, "10m").await.ok();
    assert_eq!(run(&shop, &["release"]).await.success(), "The hold has ended.\n");
    shop.edge.restart().await;
    assert!(shop.until_update_is("Waiting/Hold").await["message"].as_str().unwrap().starts_with("default/sale holds"));
    assert!(shop.edge.status_text().await.contains("Holds:\n  default/sale, until"));

    let until: Timestamp = hold(&till, "3s").await.ok()["until"].as_str().unwrap().parse().unwrap();
    shop.until_selling(&["till:2"]).await;
    assert!(Timestamp::now() >= until);
}

#[tokio::test]
async fn a_version_that_is_not_ready_in_time_gives_way_offline_and_the_cluster_learns_of_it() {
    let (chain, shape) = (Chain::start().await, Shape::StatefulSet);
    let (admin, mut shop) = (&chain.world.admin, chain.shop("a").await);
    let mut manifest = shape.manifest(with_image("till:1"));
    manifest["metadata"]["annotations"] = from_guide("fall-back-after")["metadata"]["annotations"].take();
    deploy(&chain, shape, &manifest).await;
    admin
        .patch(&shape.path(), &json!({ "metadata": { "annotations": { "holdfast.io/fall-back-after": "8s" } } }))
        .await
        .ok();

    *shop.is_pull_stuck.lock() = true;
    ship(&chain, shape, "broken:2").await;
    until_edge_node_shows(admin, "message", "1.0 kB of 4.0 kB of broken:2".into()).await;
    let metrics = shop.edge.api.get("/metrics").await.text();
    let of_pod =
        |name, part| sum_metric(&metrics, &format!("holdfast_edge_rollout_{name}"), &[r#"pod="statefulset-0""#, part]);
    assert_eq!(
        [of_pod("pod", "Downloading"), of_pod("downloaded_bytes", ""), of_pod("image_bytes", "")],
        [1.0, 1000.0, 4000.0]
    );
    let page = std::fs::read_to_string(holdfast_tests::repository().join("docs/reference/rollouts.md")).unwrap();
    assert!(page.split('`').filter(|it| it.starts_with("holdfast_")).all(|name| metrics.contains(name)));
    assert!(shop.edge.status_text().await.contains("Downloading default/statefulset-0: 1.0 kB of 4.0 kB of broken:2"));

    *shop.is_pull_stuck.lock() = false;
    until("version 2 has started", async || shop.starts().len() == 2).await;
    shop.edge.cut().await;
    shop.until_update_is("FallenBack").await;
    shop.until_selling(&["till:1"]).await;
    shop.reboot().await;
    shop.until_selling(&["till:1"]).await;

    shop.edge.reconnect().await;
    until_edge_node_shows(admin, "state", "FallenBack".into()).await;
    until_complaint(&chain, shape, "was not ready within 8s").await;
    let count = async || chain.world.cloud.admin.metric("holdfast_cloud_rollout_pods", &["FallenBack"]).await;
    until("the hub counts it", async || count().await == 1.0).await;
    until("the cluster has no running pod", async || {
        shape.pods(admin).await.iter().any(|it| it["status"]["phase"] == "Pending")
    })
    .await;

    undo(&chain, shape).await;
    until_settled(&chain, shape, "till:1", 1).await;
    until_no_update(&shop).await;
    until_edge_node_shows(admin, "state", Value::Null).await;
    assert_eq!(shop.starts(), ["till:1", "broken:2", "till:1", "till:1", "till:1"]);
    assert_eq!(chain.record.lock().most_running, 1);
}
