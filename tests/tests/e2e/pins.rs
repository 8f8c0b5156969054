//! Pinned scopes.

use holdfast_tests::edge::Edge;
use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, configmap, crontab_crd, custom, rule};
use holdfast_tests::process::{command, program, run};
use holdfast_tests::{World, cloud, until};
use serde_json::json;

#[tokio::test]
async fn pins_are_there_offline_although_nobody_read_them() {
    let world = World::start().await;
    world.admin.post(CONFIGMAPS, &configmap("one", json!({ "a": "1" }))).await.ok();
    let pins = ["--pin", "cm -l 'a in (1, 2)'", "--pin", "CronTab.stable.example.com -A; ns/default"];
    let mut edge = world.connect(world.setup("a").await.with_flags(&pins)).await;
    for reason in ["no such resource yet", "cannot get resource"] {
        until("the refusal is logged", async || {
            edge.process.log().lines().any(|line| line.contains("pin is not followed") && line.contains(reason))
        })
        .await;
    }

    world.cluster.create_crd(&crontab_crd()).await;
    world.cluster.grant("cloud", cloud::ACCOUNT, &[rule("", "namespaces", "list watch")]).await;
    world.cluster.grant("edge", &edge.account(), &[rule("", "namespaces", "get")]).await;
    until("all are followed", async || edge.process.log().matches("a pin is followed").count() == 3).await;
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    until("the change has arrived", async || edge.api.items(&format!("{CRONTABS}?resourceVersion=0")).await.len() == 1)
        .await;

    edge.restart_offline().await;
    for path in [&format!("{CONFIGMAPS}?labelSelector=a=1"), "/apis/stable.example.com/v1/crontabs"] {
        assert_eq!(edge.api.items(path).await, world.admin.items(path).await);
    }
    edge.api.get("/api/v1/namespaces/default").await.ok();
    edge.api.get(CONFIGMAPS).await.expect(503);
}

#[tokio::test]
async fn every_pin_is_in_the_status_working_or_with_its_cause() {
    let world = World::start().await;
    world.create(&["one"]).await;
    let expected = [
        ("cm one", true, ""),
        ("cm svc", true, "no object is called \"svc\"; to follow that resource"),
        ("servics -A", false, "no such resource"),
        ("all -n shop", false, "category"),
        ("leases -A", false, "always forwarded"),
        ("secrets -A", false, "forbidden"),
    ];
    let pins = expected.map(|(pin, ..)| pin).join(";");
    let mut edge = world.connect(world.setup("a").await.with_flags(&["--pin", &pins])).await;
    let shows = async |edge: &Edge, expected: &[(&str, bool, &str)]| {
        let status = edge.status().await;
        expected.iter().zip(0..).all(|((pin, held, reason), index)| {
            let shown = &status["pins"][index];
            let has_reason =
                shown["reason"].as_str().map_or(reason.is_empty(), |it| !reason.is_empty() && it.contains(reason));
            shown["pin"] == *pin && shown["held"] == *held && has_reason
        })
    };
    until("each has its state", async || shows(&edge, &expected).await).await;
    let mut status = command(program("holdfast-edge"), &edge.setup.home);
    status.args(["status", "--listen", &edge.setup.listen.to_string()]);
    assert!(run(status).await.success().contains("not held servics -A: the cluster has no such resource"));
    edge.restart_offline().await;
    assert!(shows(&edge, &expected[..5]).await);
}
