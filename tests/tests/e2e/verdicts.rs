//! A verdict on the caller changes its grant, whatever else goes wrong. Nothing else does.

use std::sync::Arc;

use holdfast_tests::edge::Edge;
use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, labels, rule};
use holdfast_tests::relay::Mode;
use holdfast_tests::shim::Shim;
use holdfast_tests::{World, until};
use serde_json::json;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const REVIEWS: &str = "selfsubjectaccessreviews";

async fn says_why(edge: &Edge, reason: &str) {
    until(&format!("status says {reason:?}"), async || {
        let subscription = edge.status().await["subscriptions"][0].take();
        subscription["state"] == "stored" && subscription["reason"].as_str().is_some_and(|it| it.contains(reason))
    })
    .await;
}

async fn still_serves(edge: &mut Edge) {
    assert_eq!(edge.api.items(CONFIGMAPS).await.len(), 1);
    edge.restart_offline().await;
    assert_eq!(edge.api.items(CONFIGMAPS).await.len(), 1);
    edge.link.set(Mode::Up);
}

#[tokio::test]
async fn a_cloud_that_has_lost_its_rights_empties_no_edge() {
    let mut world = World::start().await;
    world.create(&["one"]).await;
    let mut edge = world.edge("a").await;
    edge.api.get(CONFIGMAPS).await.ok();

    // First it may not inform, and then not impersonate either.
    let role = format!("{RBAC}/clusterroles/holdfast-cloud");
    let all = world.admin.get(&role).await.ok()["rules"].take();
    let others: Vec<_> = all.as_array().unwrap().iter().filter(|it| it["resources"][0] != "configmaps").collect();
    for (rules, reason) in [(json!(others), "may not list and watch configmaps"), (json!([]), "cannot impersonate")] {
        world.admin.patch(&role, &json!({ "rules": rules })).await.ok();
        world.cluster.stop_apiserver();
        world.cluster.start_apiserver().await;
        says_why(&edge, reason).await;
        if rules == json!([]) {
            until("it knows that it is stale", async || edge.api.get(CONFIGMAPS).await.header("warning").is_some())
                .await;
        } else {
            world.admin.patch(&format!("{CONFIGMAPS}/one"), &labels(json!({ "changed": "meanwhile" }))).await.ok();
            let newest = world.admin.items(CONFIGMAPS).await;
            until("it forwards what it cannot follow", async || edge.api.items(CONFIGMAPS).await == newest).await;
        }
        still_serves(&mut edge).await;
    }

    world.admin.patch(&role, &json!({ "rules": all })).await.ok();
    world.create(&["two"]).await;
    world.converged(&edge, CONFIGMAPS).await;
    assert_eq!(edge.status().await["subscriptions"][0].get("reason"), None);
}

#[tokio::test]
async fn a_review_that_could_not_be_decided_is_no_denial() {
    let (world, gate) = World::gated(&["--recheck-interval", "1s"]).await;
    world.create(&["one"]).await;
    let mut edge = world.edge("a").await;
    edge.api.get(CONFIGMAPS).await.ok();
    let undecided = Action::Edit(Arc::new(|body| {
        let status = br#"{"allowed":false,"evaluationError":"the webhook is down"}"#;
        holdfast_proto::api::json::replace(&body, "status", status).unwrap().into()
    }));
    gate.set(move |head| if head.uri.path().ends_with(REVIEWS) { undecided.clone() } else { Action::Pass });
    let before = gate.count(REVIEWS);
    until("access was checked again", async || gate.count(REVIEWS) >= before + 6).await;
    still_serves(&mut edge).await;
    says_why(&edge, "the webhook is down").await;
    still_serves(&mut edge).await;
}

#[tokio::test]
async fn verbs_are_narrowed_while_the_informer_cannot_start() {
    let (mut world, gate) = World::gated(&[]).await;
    world.create(&["one"]).await;
    let mut edge = world.edge("a").await;
    edge.api.get(CONFIGMAPS).await.ok();
    edge.cut().await;
    let narrowed = json!({ "rules": [rule("", "configmaps", "list")] });
    world.admin.patch(&format!("{RBAC}/clusterroles/holdfast-edges"), &narrowed).await.ok();
    gate.set(|head| if head.uri.to_string().contains("includeObject") { Action::Throttle } else { Action::Pass });
    world.cloud.restart().await;
    edge.reconnect().await;
    says_why(&edge, "answers 429").await;
    edge.restart_offline().await;
    edge.api.get(CONFIGMAPS).await.ok();
    for rest in ["/one", "?watch=1&timeoutSeconds=1"] {
        edge.api.get(&format!("{CONFIGMAPS}{rest}")).await.expect(503);
    }
}

#[tokio::test]
async fn a_withdrawal_on_a_full_disk_outlasts_a_restart() {
    let world = World::start().await;
    let mut setup = world.setup("a").await;
    let shim = Shim::install(&mut setup).await;
    let mut edge = world.connect(setup).await;
    let reader = edge.api.with_token(&reader_token(&world, "reader").await);
    let other = edge.api.with_token(&reader_token(&world, "other").await);
    for api in [&edge.api, &reader, &other] {
        api.get(CONFIGMAPS).await.ok();
    }
    shim.set_disk_full(true);
    world.admin.delete(&format!("{RBAC}/clusterrolebindings/holdfast-edges")).await.ok();
    world.admin.delete("/api/v1/namespaces/default/serviceaccounts/reader").await.ok();
    for (api, refusal) in [(&edge.api, 403), (&reader, 401)] {
        until("it is refused", async || api.get(CONFIGMAPS).await.code == refusal).await;
    }
    let is_marked =
        |edge: &Edge| std::fs::read(edge.setup.data.join("edge.db-withdrawn")).unwrap().iter().any(|&it| it != 0);
    // The shim would fail the start itself, where a real disk has room in files that exist.
    edge.process.kill();
    shim.set_disk_full(false);
    for _ in ["from the markers", "from the database"] {
        edge.restart_offline().await;
        for (api, code) in [(&edge.api, 503), (&reader, 503), (&other, 200)] {
            api.get(CONFIGMAPS).await.expect(code);
        }
        until("the database has it", async || !is_marked(&edge)).await;
    }
}

#[tokio::test]
async fn a_grant_whose_tokens_were_all_retired_is_checked_before_it_counts_again() {
    let (world, gate) = World::gated(&[]).await;
    let mut edge = world.edge("a").await;
    let first = edge.api.with_token(&reader_token(&world, "reader").await);
    first.get(CONFIGMAPS).await.ok();
    gate.set(|head| if head.uri.path() == "/none" { Action::SpoilToken } else { Action::Pass });
    first.get("/none").await.expect(401);
    edge.cut().await;
    world.cluster.withdraw("reader").await;

    // The link falls after the new token is verified, and before any review.
    gate.set(|head| if head.uri.path().ends_with(REVIEWS) { Action::Hang } else { Action::Pass });
    edge.reconnect().await;
    let second = edge.api.with_token(&world.cluster.token("default", "reader").await);
    second.get("/version").await.ok();
    edge.restart_offline().await;
    second.get(CONFIGMAPS).await.expect(503);

    // With its rule back, it needs no read to be served offline again.
    world.cluster.grant("reader", "system:serviceaccount:default:reader", &[rule("", "configmaps", "list")]).await;
    gate.set(|_| Action::Pass);
    edge.reconnect().await;
    until("it is followed", async || edge.status().await["subscriptions"][0]["state"] == "live").await;
    edge.restart_offline().await;
    second.get(CONFIGMAPS).await.ok();
}

/// Of a new service account that may list ConfigMaps.
async fn reader_token(world: &World, name: &str) -> String {
    world.admin.post("/api/v1/namespaces/default/serviceaccounts", &json!({ "metadata": { "name": name } })).await.ok();
    world
        .cluster
        .grant(name, &format!("system:serviceaccount:default:{name}"), &[rule("", "configmaps", "list")])
        .await;
    world.cluster.token("default", name).await
}
