//! A crowd that moves to another replica writes few statuses, and those that matter are still right.

use std::time::Duration;

use futures::future::join_all;
use holdfast_proto::wire::{Body, Reason};
use holdfast_tests::cloud::{Cloud, join_token};
use holdfast_tests::raw::{Identity, RawEdge};
use holdfast_tests::{World, until, within};
use nix::sys::signal::Signal;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

const EDGE_NODES: &str = "/apis/holdfast.io/v1alpha1/edgenodes";
const SIZE: usize = 40;

/// Reads its connection, and so answers pings. It ends with the reason of a refusal.
fn attend(mut edge: RawEdge) -> AbortOnDropHandle<Option<Reason>> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            match tokio::time::timeout(Duration::from_secs(20), edge.receiver.frame()).await {
                Ok(frame) => {
                    if let Some(Body::Refusal(refusal)) = frame.ok()?.body {
                        return Some(refusal.reason());
                    }
                }
                Err(_) => edge.sender.ping(),
            }
        }
    }))
}

async fn connect(identities: &[Identity], cloud: &Cloud) -> Vec<AbortOnDropHandle<Option<Reason>>> {
    join_all(identities.iter().map(async |identity| attend(identity.welcomed(cloud.address).await))).await
}

async fn count(world: &World, link: &str) -> usize {
    world.admin.items(EDGE_NODES).await.iter().filter(|it| it["status"]["link"] == link).count()
}

/// They have joined, and their statuses say `Up`.
async fn fleet(world: &World) -> (Vec<Identity>, Vec<AbortOnDropHandle<Option<Reason>>>) {
    let mut identities = Vec::new();
    for name in (0..SIZE).map(|number| format!("e{number}")) {
        identities.push(Identity::joining(&name, &join_token(&world.cluster, &name, &[]).await));
    }
    let edges = connect(&identities, &world.cloud).await;
    identities.iter_mut().for_each(|identity| identity.hello.join_secret.clear());
    until("all are up", async || count(world, "Up").await == SIZE).await;
    (identities, edges)
}

async fn rosters(world: &World) -> usize {
    let leases = world.admin.items("/apis/coordination.k8s.io/v1/namespaces/holdfast/leases").await;
    leases.iter().filter(|it| it["metadata"]["annotations"]["holdfast.io/roster"] != Value::Null).count()
}

#[tokio::test]
async fn a_restart_writes_few_statuses_and_those_who_do_not_return_are_marked() {
    let (mut world, gate) = World::gated(&[]).await;
    let _onlooker = Cloud::start(&world.cluster, &gate.base, &[]).await;
    let (identities, _edges) = fleet(&world).await;
    let requests = || gate.count(&format!("{EDGE_NODES}/"));
    let before = requests();
    world.cloud.process.signal(Signal::SIGTERM);
    world.cloud.process.exit().await;
    world.cloud.restart().await;
    let mut edges = connect(&identities[..SIZE - 10], &world.cloud).await;
    let is_settled = async || count(&world, "Up").await == SIZE - 10;
    within(Duration::from_secs(90), "the missing ones are marked", is_settled).await;
    // Those ten, a few farewells that were taken back, and the first of the slow ones.
    assert!(requests() - before < SIZE - 5, "{} requests", requests() - before);
    assert_eq!(rosters(&world).await, 1);

    let (before, down) = (requests(), count(&world, "Down").await);
    edges.clear();
    until("they are down", async || count(&world, "Down").await == down + SIZE - 10).await;
    assert!(requests() - before < SIZE, "{} requests", requests() - before);
}

#[tokio::test]
async fn copied_keys_are_noticed_among_connections_that_no_status_shows() {
    let mut world = World::start().await;
    let other = Cloud::start(&world.cluster, &world.admin.base, &[]).await;
    let (identities, _edges) = fleet(&world).await;
    world.cloud.restart().await;
    let originals = connect(&identities, &world.cloud).await;
    // Statuses tell connections apart by whole seconds.
    let connected = std::time::Instant::now();
    until("they are on a roster", async || rosters(&world).await == 1 && connected.elapsed().as_secs() > 0).await;

    let copies = tokio::time::timeout(Duration::from_secs(60), join_all(connect(&identities[..20], &other).await));
    assert!(copies.await.unwrap().into_iter().all(|end| end.unwrap() == Some(Reason::Duplicate)));
    assert!(originals.iter().all(|original| !original.is_finished()) && rosters(&world).await == 2);
}
