//! A DaemonSet on many shops, of which some are offline.

use std::time::Duration;

use futures::{StreamExt, stream};
use holdfast_tests::cloud::Cloud;
use holdfast_tests::played::{Chain, PlayedShop};
use holdfast_tests::workloads::Shape;
use holdfast_tests::{until, within};
use serde_json::json;

use super::{ship, undo, until_settled, with_image};

const SHAPE: Shape = Shape::DaemonSet;
const MAX_UNAVAILABLE: usize = 4;

async fn until_all_sell(shops: &[PlayedShop], image: &str) {
    let sells = |shop: &PlayedShop| shop.selling() == [image];
    within(Duration::from_secs(240), &format!("all sell with {image}"), async || shops.iter().all(sells)).await;
}

/// Waits until each shop has started the image, or has it and waits for its turn.
async fn until_stalled(shops: &[PlayedShop], image: &str) -> usize {
    let has_started = |shop: &PlayedShop| shop.starts().iter().any(|it| it == image);
    for shop in shops {
        until(&format!("{} has {image}", shop.name()), async || {
            has_started(shop) || shop.edge.status().await["rollouts"][0]["reason"] == "Turn"
        })
        .await;
    }
    shops.iter().filter(|shop| has_started(shop)).count()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn offline_shops_hold_up_no_other_and_a_broken_version_stops_the_rollout() {
    let chain = Chain::start().await;
    let second = Cloud::start(&chain.world.cluster, &chain.world.admin.base, &["--autonomy"]).await;
    let hubs = [chain.world.cloud.address, second.address];
    let open = async |number: usize| chain.open(chain.setup(&format!("shop-{number}")).await, hubs[number % 2]).await;
    let shops: Vec<_> = stream::iter(0..50).map(open).buffered(10).collect().await;
    let mut manifest = SHAPE.manifest(with_image("till:1"));
    manifest["spec"]["updateStrategy"] = json!({ "rollingUpdate": { "maxUnavailable": MAX_UNAVAILABLE } });
    SHAPE.create(&chain.world.admin, &manifest).await;
    until_settled(&chain, SHAPE, "till:1", 50).await;

    let (offline, online) = shops.split_at(17);
    futures::future::join_all(offline.iter().map(|shop| shop.edge.cut())).await;
    for shop in offline {
        chain.until_node_is(shop, "Unknown").await;
    }
    ship(&chain, SHAPE, "till:2").await;
    until_all_sell(online, "till:2").await;

    ship(&chain, SHAPE, "broken:3").await;
    until("the budget is used up", async || until_stalled(online, "broken:3").await >= MAX_UNAVAILABLE).await;
    // The controller has long deleted their pods, and that is no reason to close them.
    futures::future::join_all(offline.iter().map(|shop| shop.edge.reconnect())).await;
    assert_eq!(until_stalled(&shops, "broken:3").await, MAX_UNAVAILABLE);

    undo(&chain, SHAPE).await;
    until_all_sell(&shops, "till:2").await;
    until_settled(&chain, SHAPE, "till:2", 50).await;
    assert_eq!(chain.record.lock().most_closed, MAX_UNAVAILABLE);
    assert!(offline.iter().all(|shop| shop.starts() == ["till:1", "till:2"]));
    until("no Lease is left", async || {
        !chain
            .world
            .admin
            .get("/apis/coordination.k8s.io/v1/namespaces/holdfast/leases")
            .await
            .text()
            .contains("rollout")
    })
    .await;
}

#[tokio::test]
async fn on_delete_is_paced_only_if_it_asks_for_that() {
    let chain = Chain::start().await;
    let shops = [chain.shop("a").await, chain.shop("b").await];
    let mut manifest = SHAPE.manifest(with_image("till:1"));
    manifest["spec"]["updateStrategy"] = json!({ "type": "OnDelete" });
    SHAPE.create(&chain.world.admin, &manifest).await;
    until_settled(&chain, SHAPE, "till:1", 2).await;
    ship(&chain, SHAPE, "till:2").await;
    for shop in &shops {
        assert_eq!(shop.until_update_is("Waiting/Controller").await["message"], "the old pod has yet to be deleted");
    }

    let paced = json!({ "metadata": { "annotations": { "holdfast.io/rollout": "paced" } } });
    chain.world.admin.patch(&SHAPE.path(), &paced).await.ok();
    until_settled(&chain, SHAPE, "till:2", 2).await;
    assert_eq!(chain.record.lock().most_closed, 1);
}
