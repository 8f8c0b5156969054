//! Pinned scopes.

use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, configmap, crontab_crd, custom, rule};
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
