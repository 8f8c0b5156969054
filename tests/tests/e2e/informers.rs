//! Informers are shared, fail fast, and never hold up anyone else.

use std::time::Duration;

use holdfast_tests::at_most;
use holdfast_tests::cluster::Cluster;
use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, crontab_crd, custom, labels, pod_spec, rule};
use holdfast_tests::world::access;
use holdfast_tests::{World, cloud, until};
use serde_json::json;

#[tokio::test]
async fn a_watch_of_a_missing_crd_fails_fast_and_works_once_it_is_installed() {
    let mut world = World::start().await;
    let edge = world.edge("a").await;
    let watch = format!("{CRONTABS}?watch=1");
    at_most(2, edge.api.get(&watch)).await.expect(404);
    at_most(2, edge.api.get("/apis/no-rule.example.com/v1/things?watch=1")).await.expect(403);

    edge.cut().await;
    edge.reconnect().await;
    at_most(2, edge.api.get(&watch)).await.expect(404);
    assert!(world.cloud.process.is_running());
    world.cloud.restart().await;
    edge.online().await;
    at_most(2, edge.api.get(&watch)).await.expect(404);
    assert_eq!(world.cloud.informers("").await, 0.0);

    world.cluster.create_crd(&crontab_crd()).await;
    let mut watch = edge.api.watch(&watch).await;
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    assert_eq!(watch.next_line().await, "ADDED one");
    assert!(world.cloud.process.is_running());
}

#[tokio::test]
async fn a_watch_that_the_cloud_may_not_make_is_forwarded_and_names_the_missing_rule() {
    const SECRETS: &str = "/api/v1/namespaces/default/secrets";
    let world = World::start().await;
    let (edge, other) = (world.edge("a").await, world.edge("b").await);
    world.cluster.grant("edge-secrets", &edge.account(), &[rule("", "secrets", "get list watch")]).await;
    world.admin.post(SECRETS, &json!({ "metadata": { "name": "one" } })).await.ok();

    let watch = format!("{SECRETS}?watch=1");
    let (mut forwarded, own, others) =
        at_most(2, futures::future::join3(edge.api.watch(&watch), edge.api.get(CONFIGMAPS), other.api.get(CONFIGMAPS)))
            .await;
    assert_eq!(forwarded.next_line().await, "ADDED one");
    world.admin.patch(&format!("{SECRETS}/one"), &json!({ "stringData": { "a": "1" } })).await.ok();
    assert_eq!(forwarded.next_line().await, "MODIFIED one");
    assert!(own.is_fresh() && others.is_fresh());
    other.api.get(&watch).await.expect(403);

    let message = edge.status().await["rejections"][0]["message"].as_str().unwrap().to_owned();
    assert!(message.contains(r#"{apiGroups: [""], resources: ["secrets"], verbs: [list, watch]}"#), "{message}");
    let brief = edge.api.get(&format!("{watch}&timeoutSeconds=1")).await;
    assert!(brief.header("warning").is_some_and(|it| it.contains("cloudAccess.rules")), "{:?}", brief.headers);

    // So is a list, and nothing of either is kept.
    assert_eq!(edge.api.items(SECRETS).await, world.admin.items(SECRETS).await);
    edge.cut().await;
    assert_eq!(forwarded.next().await, None);
    for path in [SECRETS, &watch] {
        edge.api.get(path).await.expect(503);
    }
    edge.reconnect().await;

    world.cluster.grant("half", cloud::ACCOUNT, &[rule("", "secrets", "list")]).await;
    assert_eq!(at_most(2, edge.api.watch(&watch)).await.next_line().await, "ADDED one");
    assert_eq!((world.cloud.informers("").await, world.cloud.informers("synced").await), (1.0, 1.0));

    world.cluster.grant("whole", cloud::ACCOUNT, &[rule("", "secrets", "watch")]).await;
    assert_eq!(edge.api.watch(&watch).await.next_line().await, "ADDED one");
    edge.cut().await;
    assert_eq!(edge.api.watch(&watch).await.next_line().await, "ADDED one");
}

#[tokio::test]
async fn an_informer_whose_list_hangs_is_given_up_and_holds_up_nobody() {
    let (world, gate) = World::gated(&[]).await;
    let (edge, other) = (world.edge("a").await, world.edge("b").await);
    world.cluster.create_crd(&crontab_crd()).await;
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    let is_informers_list = |target: String| target.contains("crontabs") && target.contains("includeObject=Object");
    gate.set(move |head| if is_informers_list(head.uri.to_string()) { Action::Hang } else { Action::Pass });

    let meanwhile = async {
        until("the informer is starting", async || world.cloud.informers("starting").await == 1.0).await;
        assert!(at_most(2, edge.api.get(CONFIGMAPS)).await.is_fresh());
        assert!(at_most(2, other.api.get(CONFIGMAPS)).await.is_fresh());
        // Whoever joins the wait gets no empty list either.
        other.api.get(&format!("{CRONTABS}?resourceVersion=0")).await.expect(503);
    };
    at_most(30, futures::future::join(edge.api.get(CRONTABS), meanwhile)).await.0.expect(503);
    assert_eq!(world.cloud.informers("starting").await, 0.0);

    gate.set(|_| Action::Pass);
    assert_eq!(edge.api.items(CRONTABS).await.len(), 1);
}

#[tokio::test]
async fn fifty_edges_share_one_watch_which_stops_after_the_last() {
    let world = World::start().await;
    world.cluster.create_crd(&crontab_crd()).await;
    let (mut edges, mut watches) = (Vec::new(), Vec::new());
    for number in 0..50 {
        let edge = world.edge(&format!("edge-{number}")).await;
        watches.push(edge.api.watch(&format!("{CRONTABS}?watch=1&labelSelector=!not-{number}")).await);
        edges.push(edge);
    }
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    for watch in &mut watches {
        assert_eq!(watch.next_line().await, "ADDED one");
    }
    assert_eq!(world.cluster.watches("crontabs").await, 1.0);
    drop(edges);
    until("the watch has stopped", async || world.cluster.watches("crontabs").await == 0.0).await;
    assert_eq!(world.cloud.informers("").await, 0.0);
}

#[tokio::test]
async fn a_few_names_of_a_large_namespace_are_followed_alone_and_many_together() {
    let (world, gate) = World::gated(&[]).await;
    world.create_bulky(24, 100_000).await;
    let edge = world.edge("a").await;
    let wide_watches = || gate.count("configmaps?includeObject=Object&watch");
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1&fieldSelector=metadata.name=late")).await;
    for number in 0..30 {
        edge.api.get(&format!("{CONFIGMAPS}/none-{number}")).await.expect(404);
        assert!(number > 10 || wide_watches() == 0);
    }
    assert!(wide_watches() > 0 && world.cloud.informers("").await < 22.0);

    world.create(&["late"]).await;
    assert!(edge.api.get(&format!("{CONFIGMAPS}/late")).await.is_fresh());
    world.admin.patch(&format!("{CONFIGMAPS}/late"), &labels(json!({ "a": "1" }))).await.ok();
    world.admin.delete(&format!("{CONFIGMAPS}/late")).await.ok();
    for kind in ["ADDED", "MODIFIED", "DELETED"] {
        assert_eq!(watch.next_line().await, format!("{kind} late"));
    }
}

#[tokio::test]
async fn a_pod_that_has_moved_is_found_although_the_informer_follows_only_its_old_node() {
    const PODS: &str = "/api/v1/namespaces/default/pods";
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&[rule("", "pods", "*")]), &[]).await;
    let create = async |name: &str, node: &str, ballast: usize| {
        let metadata = json!({ "name": name, "annotations": { "ballast": "x".repeat(ballast) } });
        let mut pod = json!({ "metadata": metadata, "spec": pod_spec() });
        pod["spec"]["nodeName"] = node.into();
        world.admin.post(PODS, &pod).await.ok()
    };
    for number in 0..24 {
        create(&format!("a-{number}"), "other", 200_000).await;
    }
    create("till", "shop", 0).await;
    let is_watch = |target: String| target.contains("spec.nodeName") && target.contains("watch=true");
    gate.set(
        move |head| if is_watch(head.uri.to_string()) { Action::Drip(Duration::from_secs(1)) } else { Action::Pass },
    );
    let edge = world.edge("a").await;
    assert_eq!(edge.api.items("/api/v1/pods?fieldSelector=spec.nodeName=shop").await.len(), 1);
    assert!(gate.count("spec.nodeName%3Dshop&includeObject=Object&watch") > 0);
    edge.api.get(&format!("{PODS}/till")).await.ok();

    world.admin.delete(&format!("{PODS}/till?gracePeriodSeconds=0")).await.ok();
    let moved = create("till", "other", 0).await;
    let answer = edge.api.get(&format!("{PODS}/till")).await;
    assert!(answer.is_fresh() && answer.ok()["metadata"]["uid"] == moved["metadata"]["uid"], "{answer:?}");
}
