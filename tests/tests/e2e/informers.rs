//! Informers are shared, fail fast, and never hold up anyone else.

use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, crontab_crd, custom, rule};
use holdfast_tests::{World, cloud, until};
use serde_json::json;

use crate::at_most;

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
