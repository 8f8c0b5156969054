//! The cloud loses the apiserver while the edges' links are up.

use std::time::{Duration, Instant};

use holdfast_tests::api::version;
use holdfast_tests::at_most;
use holdfast_tests::cloud::Cloud;
use holdfast_tests::edge::Edge;
use holdfast_tests::gate::{Action, Gate};
use holdfast_tests::objects::{CONFIGMAPS, CRDS, CRONTABS, GROUP, crontab_crd, custom, labels};
use holdfast_tests::process::free_address;
use holdfast_tests::relay::{Mode, Relay};
use holdfast_tests::{World, until, within};
use serde_json::json;

async fn age(edge: &Edge) -> f64 {
    edge.api.metric("holdfast_edge_replica_age_seconds", &[]).await
}

async fn warning(edge: &Edge, path: &str) -> String {
    let answer = edge.api.get(path).await;
    answer.expect(200);
    answer.header("warning").unwrap_or_default().into()
}

#[tokio::test]
async fn age_is_the_time_since_the_cluster_last_confirmed() {
    let (world, relay) = World::relayed().await;
    let mut edge = world.edge("a").await;
    for outage in [Mode::Cut, Mode::Silent(None)] {
        until("it is current", async || edge.api.get(CONFIGMAPS).await.is_fresh() && age(&edge).await == 0.0).await;
        relay.set(outage);
        let start = Instant::now();
        within(Duration::from_secs(25), "the age shows", async || age(&edge).await >= 4.0).await;
        assert!(edge.status().await["subscriptions"][0]["reason"].is_string());
        edge.cut().await;
        edge.restart().await;
        let elapsed = start.elapsed().as_secs_f64();
        assert!((elapsed - 2.0..elapsed + 8.0).contains(&age(&edge).await), "{} after {elapsed}", age(&edge).await);
        let warning = warning(&edge, CONFIGMAPS).await;
        let stated: f64 = warning.split("at most ").nth(1).unwrap().split('s').next().unwrap().parse().unwrap();
        assert!(stated >= elapsed - 2.0, "{warning} after {elapsed}");
        relay.set(Mode::Up);
        edge.reconnect().await;
    }
}

#[tokio::test]
async fn connections_to_the_apiserver_that_die_without_closing_are_replaced() {
    let (world, with_pings) = World::relayed().await;
    // The gate speaks HTTP/1.1 only.
    let gate = Gate::to(&world.admin.base).await;
    let without_pings = Relay::to(gate.base.trim_start_matches("http://").parse().unwrap()).await;
    let second = Cloud::start(&world.cluster, &format!("http://{}", without_pings.address), &[]).await;
    let (mut edges, mut watches) = (Vec::new(), Vec::new());
    for (number, hub) in [world.cloud.address, second.address].repeat(2).into_iter().enumerate() {
        let edge = world.setup(&format!("edge-{number}")).await.start(Relay::to(hub).await).await;
        edge.online().await;
        watches.push(edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await);
        // These fill the cloud's pool with connections.
        futures::future::join_all((0..20).map(|_| edge.api.get("/readyz/ping"))).await;
        edges.push(edge);
    }
    with_pings.strand();
    without_pings.strand();
    world.create(&["one"]).await;
    for revoked in ["edge-2", "edge-3"] {
        world.admin.delete(&format!("/apis/holdfast.io/v1alpha1/edgenodes/{revoked}")).await.ok();
    }
    let recovery = async {
        for watch in &mut watches[..2] {
            assert_eq!(watch.next_line().await, "ADDED one");
        }
        for edge in &edges[2..] {
            until("it is revoked", async || edge.process.log().contains("revoked")).await;
        }
        for edge in &edges[..2] {
            until("reads are fresh", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;
        }
    };
    at_most(60, recovery).await;
}

#[tokio::test]
async fn a_restore_is_noticed_although_the_cluster_has_passed_its_old_version() {
    let (mut world, relay) = World::relayed().await;
    let (connected, away) = (world.edge("connected").await, world.edge("away").await);
    let late = world.setup("late").await;
    world.create(&["kept"]).await;
    world.cluster.back_up().await;
    world.create(&["lost"]).await;
    let joined_later = world.edge("joined-later").await;
    for edge in [&connected, &away] {
        assert_eq!(edge.api.items(CONFIGMAPS).await.len(), 2);
    }
    let old = version(&world.admin.get(CONFIGMAPS).await.ok());
    let mut watch = connected.api.watch(&format!("{CONFIGMAPS}?watch=1&resourceVersion={old}")).await;
    away.cut().await;
    relay.set(Mode::Cut);
    world.cluster.restore().await;
    world.create(&["new"]).await;
    for round in 0..100 {
        let change = labels(json!({ "round": round.to_string() }));
        assert!(round < 99 || version(&world.admin.get(CONFIGMAPS).await.ok()) > old);
        world.admin.patch("/api/v1/namespaces/default", &change).await.ok();
    }
    relay.set(Mode::Up);

    let expected = world.admin.items(CONFIGMAPS).await;
    away.reconnect().await;
    for edge in [&connected, &away, &world.connect(late).await] {
        until("a read is fresh", async || {
            let answer = edge.api.get(CONFIGMAPS).await;
            assert!(!answer.is_fresh() || answer.json()["items"] == json!(expected), "{answer:?}");
            answer.is_fresh()
        })
        .await;
        edge.api.get(&format!("{CONFIGMAPS}/new?resourceVersion=0")).await.ok();
    }
    assert_eq!(watch.rest().await.last().unwrap()["object"]["code"], 410);
    until("an EdgeNode that is lost counts as deleted", async || joined_later.process.log().contains("revoked")).await;
}

#[tokio::test]
async fn a_warning_names_its_real_cause() {
    let (world, gate) = World::gated(&[]).await;
    let edge = world.edge("a").await;
    let mut crd = crontab_crd();
    let mut second = crd["spec"]["versions"][0].clone();
    (second["name"], second["storage"]) = (json!("v2"), json!(false));
    crd["spec"]["versions"].as_array_mut().unwrap().push(second);
    world.cluster.create_crd(&crd).await;
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    let converted = format!("{}/one", CRONTABS.replace("/v1/", "/v2/"));
    for path in [CONFIGMAPS, &converted] {
        until("it is held", async || edge.api.get(path).await.is_fresh()).await;
    }

    gate.set(|head| if head.uri.path() == CONFIGMAPS { Action::Hang } else { Action::Pass });
    let slow = warning(&edge, CONFIGMAPS).await;
    assert!(slow.contains("too slow to confirm") && !slow.contains("cannot be reached"), "{slow}");

    let nobody = json!({ "url": format!("https://{}/", free_address()) });
    let webhook = json!({ "clientConfig": nobody, "conversionReviewVersions": ["v1"] });
    let conversion = json!({ "spec": { "conversion": { "strategy": "Webhook", "webhook": webhook } } });
    world.admin.patch(&format!("{CRDS}/crontabs.{GROUP}"), &conversion).await.ok();
    until("the webhook is named", async || {
        let warning = warning(&edge, &converted).await;
        assert!(!warning.contains("cannot be reached"), "{warning}");
        warning.contains("conversion webhook")
    })
    .await;
    // kubectl shows only a header whose quotes are in order.
    let shown = edge.kubectl(&format!("get --raw {converted}")).await.stderr;
    assert!(shown.contains("Warning: holdfast: ") && shown.contains("Post \"https://"), "{shown}");
}

#[tokio::test]
async fn an_edge_that_returns_before_the_cloud_has_seen_a_restore_is_told_of_it() {
    let (mut world, gate) = World::gated(&[]).await;
    let (stays, away) = (world.edge("a").await, world.edge("b").await);
    world.cluster.back_up().await;
    world.create_bulky(300, 1).await;
    for edge in [&stays, &away] {
        edge.api.get(CONFIGMAPS).await.ok();
    }
    away.cut().await;
    // The informer's first attempt to list again lasts until the edge is back.
    let release = tokio_util::sync::CancellationToken::new();
    let hold = Action::Hold(release.clone());
    gate.set(move |head| if head.uri.to_string().contains("configmaps?limit=1") { hold.clone() } else { Action::Pass });
    world.cluster.restore().await;
    let approved = async || world.cloud.admin.metric("holdfast_cloud_applications_total", &["approved"]).await;
    away.reconnect().await;
    until("its grant is renewed", async || approved().await > 2.0).await;
    release.cancel();
    world.converged(&away, CONFIGMAPS).await;
}
