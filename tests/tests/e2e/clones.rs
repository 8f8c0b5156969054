//! Two devices with the same key, as a golden image makes them.

use std::net::SocketAddr;

use holdfast_tests::at_most;
use holdfast_tests::cloud::Cloud;
use holdfast_tests::edge::{Edge, Setup};
use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, configmap};
use holdfast_tests::relay::Relay;
use holdfast_tests::world::usual_access;
use holdfast_tests::{World, until};
use serde_json::{Value, json};

const CAUSE: &str = "two devices connect as a with the same key";

async fn edge_node(world: &World) -> Value {
    world.admin.get("/apis/holdfast.io/v1alpha1/edgenodes/a").await.ok()["status"].take()
}

async fn copy(world: &World, original: &Edge, hub: SocketAddr) -> Edge {
    // The hub can write the status before the edge has saved its membership.
    original.online().await;
    let setup = Setup { token: None, ..Setup::new("a", "", world.cluster.path("copy")) };
    std::fs::create_dir(&setup.data).unwrap();
    for name in ["edge.key", "ca.crt", "joined.json"] {
        std::fs::copy(original.setup.data.join(name), setup.data.join(name)).unwrap();
    }
    setup.start(Relay::to(hub).await).await
}

async fn the_first_keeps_the_link(world: &World, first: &Edge, second: &Edge) {
    until("the second knows why", async || second.status().await["link"]["reason"].to_string().contains(CAUSE)).await;
    let (attempts, welcomes) =
        (second.link.connections(), async || second.api.metric("holdfast_edge_connections_total", &[]).await);
    let before = welcomes().await;
    until("it has tried again and again", async || {
        first.api.post(&format!("{CONFIGMAPS}?dryRun=All"), &configmap("a", json!({}))).await.ok();
        second.link.connections() >= attempts + 4
    })
    .await;
    assert_eq!((first.link.connections(), welcomes().await), (1, before));
    until("the cluster shows it", async || {
        let described = world.cluster.run("kubectl", &["describe", "edgenode", "a"]).await.success();
        described.matches(CAUSE).count() >= 2 && described.contains("Warning  Duplicate")
    })
    .await;
    assert_eq!(edge_node(world).await["conditions"][0]["status"], "True");
}

#[tokio::test]
async fn of_two_devices_with_one_key_the_first_keeps_the_link() {
    let world = World::with(&usual_access(), &["--recheck-interval", "1s"]).await;
    let mut first = world.edge("a").await;
    let second = copy(&world, &first, world.cloud.address).await;
    the_first_keeps_the_link(&world, &first, &second).await;

    first.process.kill();
    second.online().await;
    until("the condition is taken back", async || edge_node(&world).await["conditions"][0]["status"] == "False").await;
}

#[tokio::test]
async fn so_it_does_when_they_reach_different_replicas() {
    let world = World::start().await;
    let other = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
    let mut first = world.edge("a").await;
    until("the status is written", async || edge_node(&world).await.is_object()).await;
    let before = edge_node(&world).await;
    let second = copy(&world, &first, other.address).await;
    the_first_keeps_the_link(&world, &first, &second).await;
    let after = edge_node(&world).await;
    assert_eq!((&after["replica"], &after["connectedAt"]), (&before["replica"], &before["connectedAt"]));

    first.process.kill();
    second.online().await;
}

#[tokio::test]
async fn a_copy_that_is_gone_before_its_status_is_written_does_not_leave_the_first_down() {
    let (world, gate) = World::gated(&[]).await;
    let other = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
    let setup = world.setup("a").await;
    let first = setup.start(Relay::to(other.address).await).await;
    until("the status is written", async || edge_node(&world).await.is_object()).await;
    let before = edge_node(&world).await["connection"].take();
    gate.set(|head| if head.uri.path().ends_with("/status") { Action::Throttle } else { Action::Pass });
    let second = copy(&world, &first, world.cloud.address).await;
    until("a write has failed", async || gate.count("a/status") > 0).await;
    drop(second);
    until("the copy is gone", async || world.cloud.connections().await == 0.0).await;
    gate.set(|_| Action::Pass);
    until("the first has claimed the link", async || edge_node(&world).await["claimedAt"].is_string()).await;
    let after = edge_node(&world).await;
    assert_eq!((&after["link"], &after["connection"]), (&json!("Up"), &before));
}

#[tokio::test]
async fn a_device_that_comes_back_is_not_held_up_by_its_dead_connection() {
    let world = World::start().await;
    let other = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
    let mut edge = world.edge("a").await;
    for (hub, expected) in [(world.cloud.address, (1.0, 0.0)), (other.address, (0.0, 1.0))] {
        edge.link.strand();
        edge.link.retarget(hub);
        edge.restart().await;
        at_most(3, edge.online()).await;
        let connections = async || (world.cloud.connections().await, other.connections().await);
        until("the dead one is gone", async || connections().await == expected).await;
    }
    assert!(edge.link.connections() == 3 && edge_node(&world).await["conditions"].is_null());
}

#[tokio::test]
async fn a_claim_that_is_written_late_does_not_throw_out_a_later_connection() {
    let (world, gate) = World::gated(&[]).await;
    let other = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
    let first = world.edge("a").await;
    until("the status is written", async || edge_node(&world).await.is_object()).await;
    gate.set(|head| if head.uri.path().ends_with("/status") { Action::Throttle } else { Action::Pass });
    let second = copy(&world, &first, other.address).await;
    until("a claim waits", async || gate.count("a/status") > 1).await;

    // Now there is one device only, and it has moved.
    let before = edge_node(&world).await["connection"].take();
    drop(second);
    first.link.strand();
    first.link.retarget(other.address);
    let mut first = first;
    first.restart().await;
    until("its status is written", async || edge_node(&world).await["connection"] != before).await;
    gate.set(|_| Action::Pass);
    until("the dead connection is gone", async || world.cloud.connections().await == 0.0).await;
    assert!(first.is_online().await && !first.process.log().contains(CAUSE));
    assert_eq!(edge_node(&world).await["claimedAt"], Value::Null);
}
