//! No kind, list kind or plural is guessed.

use holdfast_tests::api::version;
use holdfast_tests::objects::{CRONTABS, GROUP, crd, crontab_crd, custom};
use holdfast_tests::{World, until};
use serde_json::json;

#[tokio::test]
async fn an_empty_custom_resource_is_an_empty_list_offline() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    world.cluster.create_crd(&crontab_crd()).await;
    let online = edge.api.get(CRONTABS).await.ok();
    until("discovery has the CRD", async || edge.api.get("/apis").await.text().contains(GROUP)).await;

    edge.restart_offline().await;
    let list = edge.api.get(CRONTABS).await.ok();
    assert_eq!(
        (&list["apiVersion"], &list["kind"], &list["items"]),
        (&json!("stable.example.com/v1"), &json!("CronTabList"), &json!([]))
    );
    assert_eq!(list, online);
    assert!((1..=version(&world.admin.get(CRONTABS).await.ok())).contains(&version(&list)));
    for path in ["/apis/stable.example.com/v1/widgets", "/apis/other.example.com/v1/crontabs", "/api/v1/widgets"] {
        assert_eq!(edge.api.get(path).await.expect(404), world.admin.get(path).await.expect(404));
    }
}

#[tokio::test]
async fn irregular_names_are_served_as_declared() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    let names = [("apiproxies", "APIProxy", "ApiProxyList"), ("flock", "Sheep", "Meadow")];
    let path = |plural| format!("/apis/{GROUP}/v1/namespaces/default/{plural}");
    for (plural, kind, list_kind) in names {
        world.cluster.create_crd(&crd(plural, kind, list_kind)).await;
        world.admin.post(&path(plural), &custom(kind, "one")).await.ok();
    }
    for offline in [false, true] {
        if offline {
            edge.restart_offline().await;
        }
        for (plural, kind, list_kind) in names {
            let list = edge.api.get(&path(plural)).await.ok();
            assert_eq!((&list["kind"], &list["items"][0]["kind"]), (&json!(list_kind), &json!(kind)));
            assert_eq!(list["items"], world.admin.get(&path(plural)).await.ok()["items"]);
            assert_eq!(edge.api.get(&format!("{}/one", path(plural))).await.ok()["kind"], kind);
            let mut watch =
                edge.api.watch(&format!("{}?watch=1&allowWatchBookmarks=1&timeoutSeconds=1", path(plural))).await;
            let events = watch.rest().await;
            assert!(events.len() > 1 && events.iter().all(|event| event["object"]["kind"] == kind), "{events:?}");
        }
    }
}
