//! Links that are silent, slow or flapping.

use std::time::Duration;

use holdfast_tests::at_most;
use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, configmap, crontab_crd};
use holdfast_tests::relay::{Direction, Mode};
use holdfast_tests::{World, until};
use serde_json::json;

#[tokio::test]
async fn a_read_falls_back_when_the_link_goes_silent() {
    let world = World::start().await;
    let edge = world.edge("a").await;
    world.create(&["one"]).await;
    for direction in [None, Some(Direction::ToServer), Some(Direction::ToClient)] {
        until("the link works", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;
        edge.link.set(Mode::Silent(direction));
        let answer = at_most(5, edge.api.get(CONFIGMAPS)).await;
        assert!(answer.code == 200 && !answer.is_fresh(), "{answer:?}");
        // From then on nothing waits.
        at_most(1, edge.api.get(CRONTABS)).await.expect(404);
        at_most(1, edge.api.post(CONFIGMAPS, &configmap("two", json!({})))).await.expect(503);
        edge.link.set(Mode::Up);
    }
}

#[tokio::test]
async fn a_dead_link_is_replaced_and_the_new_connection_is_kept() {
    let world = World::start().await;
    let edge = world.edge("a").await;
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await;
    edge.link.strand();
    world.create(&["one"]).await;
    assert_eq!(at_most(60, watch.next_line()).await, "ADDED one");
    // The cloud never saw the first connection end.
    until("the old connection is gone", async || world.cloud.connections().await == 1.0).await;
    world.create(&["two"]).await;
    assert_eq!(watch.next_line().await, "ADDED two");
    assert_eq!(edge.link.connections(), 2);
}

#[tokio::test]
async fn a_first_sync_on_a_slow_link_starves_no_barrier() {
    let world = World::start().await;
    world.cluster.create_crd(&crontab_crd()).await;
    let edge = world.edge("a").await;
    edge.api.get(CRONTABS).await.ok();
    world.create_bulky(60, 2000).await;
    edge.link.set(Mode::Slow { bits_per_second: 64_000, round_trip: Duration::from_millis(600) });
    let api = edge.api.clone();
    let sync = tokio::spawn(async move { api.get(CONFIGMAPS).await });
    let mut barriers = 0;
    while !sync.is_finished() {
        assert!(edge.api.get(CRONTABS).await.is_fresh());
        barriers += 1;
    }
    assert!(barriers >= 4, "{barriers}");
    assert_eq!(sync.await.unwrap().ok()["items"], world.admin.get(CONFIGMAPS).await.ok()["items"]);
    assert_eq!(edge.link.connections(), 1);
}

#[tokio::test]
async fn a_sync_that_is_longer_than_any_connection_finishes() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    world.create_bulky(100, 4000).await;
    edge.link.set(Mode::Flapping(100_000));
    edge.api.get(CONFIGMAPS).await.expect(503);
    // Nor does a crash lose what has arrived.
    edge.restart().await;
    until("the list is there", async || {
        let answer = edge.api.get(&format!("{CONFIGMAPS}?resourceVersion=0")).await;
        assert!(answer.code == 503 || answer.ok()["items"].as_array().unwrap().len() == 100);
        answer.code == 200
    })
    .await;
    assert!(edge.link.connections() > 4);
    world.converged(&edge, CONFIGMAPS).await;
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_never_sent_again() {
    let (world, gate) = World::gated(&[]).await;
    let edge = world.edge("a").await;
    let object = json!({ "metadata": { "generateName": "once-" } });
    let write = async || {
        let answer = edge.api.post(CONFIGMAPS, &object).await;
        assert!(answer.expect(504).contains("outcome is unknown") && answer.header("retry-after").is_none());
    };
    edge.link.set(Mode::Silent(Some(Direction::ToClient)));
    tokio::join!(write(), async {
        until("the write has happened", async || world.admin.items(CONFIGMAPS).await.len() == 1).await;
        edge.link.set(Mode::Cut);
    });
    edge.reconnect().await;

    for loss in [Action::LoseReply, Action::LoseBody] {
        gate.set(move |head| if head.method == "POST" && head.uri == CONFIGMAPS { loss.clone() } else { Action::Pass });
        write().await;
    }
    assert_eq!((edge.api.items(CONFIGMAPS).await.len(), gate.count(&format!("POST {CONFIGMAPS}"))), (3, 3));
}

#[tokio::test]
async fn an_object_that_is_larger_than_any_connection_arrives() {
    let world = World::start().await;
    let edge = world.edge("a").await;
    world.create_bulky(2, 60_000).await;
    world.create(&["a", "z"]).await;
    edge.link.set(Mode::Flapping(30_000));
    let before = edge.link.bytes();
    world.converged(&edge, CONFIGMAPS).await;
    let (bytes, connections) = (edge.link.bytes() - before, edge.link.connections());
    assert!(connections > 4 && bytes < 250_000, "{bytes} bytes in {connections} connections");
}

#[tokio::test]
async fn what_an_edge_writes_crosses_the_link_once() {
    let world = World::start().await;
    let edge = world.edge("a").await;
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await;
    let (mut large, mut random) = (configmap("large", json!({})), fastrand::Rng::with_seed(1));
    for (method, path) in [(http::Method::POST, CONFIGMAPS.into()), (http::Method::PUT, format!("{CONFIGMAPS}/large"))]
    {
        large["data"]["of"] = holdfast_tests::objects::random_hex(&mut random, 150_000).into();
        let before = edge.link.bytes();
        let reply = edge.api.send(method, &path, "application/json", large.to_string()).await;
        let stored = world.admin.get(&format!("{CONFIGMAPS}/large")).await.ok();
        assert!(reply.ok() == stored && watch.next().await.unwrap()["object"] == stored);
        assert_eq!(reply.header("holdfast-echo"), None);
        assert!(edge.link.bytes() - before < 180_000, "{} bytes", edge.link.bytes() - before);
    }
    assert!(edge.api.post(CONFIGMAPS, &large).await.expect(409).contains("already exists"));
}

#[tokio::test]
async fn a_reconnect_with_many_scopes_costs_few_bytes_and_requests_for_each() {
    let (world, gate) = World::gated(&[]).await;
    let edge = world.edge("a").await;
    world.create(&["one"]).await;
    for number in 0..300 {
        edge.api.get(&format!("{CONFIGMAPS}?labelSelector=!not-{number}")).await.ok();
    }
    edge.cut().await;
    let (bytes, requests) = (edge.link.bytes(), gate.count(""));
    edge.reconnect().await;
    let is_live = |subscription: &serde_json::Value| subscription["state"] == "live";
    until("all are live", async || edge.status().await["subscriptions"].as_array().unwrap().iter().all(is_live)).await;
    let (bytes, requests) = (edge.link.bytes() - bytes, gate.count("") - requests);
    assert!(bytes < 18_000 && requests < 100, "{bytes} bytes and {requests} requests");
}
