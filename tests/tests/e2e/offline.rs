//! What the edge serves with and without its link.

use holdfast_tests::api::{name, version};
use holdfast_tests::at_most;
use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, configmap, crontab_crd, custom, labels, rule};
use holdfast_tests::{World, until};
use serde_json::json;

#[tokio::test]
async fn what_was_read_online_is_served_after_a_kill() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    world.cluster.create_crd(&crontab_crd()).await;
    world.create(&["one", "two"]).await;
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    assert!(edge.api.get(CONFIGMAPS).await.is_fresh());
    edge.api.watch(&format!("{CRONTABS}?watch=1")).await.next_line().await;

    edge.restart_offline().await;
    for path in [CONFIGMAPS, CRONTABS] {
        let items = world.admin.items(path).await;
        assert_eq!(edge.api.items(path).await, items);
        edge.api.watch(&format!("{path}?watch=1")).await.reach(&items).await;
        for (name, code) in [("one", 200), ("absent", 404)] {
            let path = format!("{path}/{name}");
            assert_eq!(edge.api.get(&path).await.expect(code), world.admin.get(&path).await.expect(code));
        }
        assert!(edge.api.get(path).await.header("warning").unwrap().contains("s old"));
        assert_eq!(edge.api.get(&format!("{path}?resourceVersion=0")).await.header("warning"), None);
    }
}

#[tokio::test]
async fn a_part_is_never_served_as_the_whole() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    world.admin.post(CONFIGMAPS, &configmap("inside", json!({ "a": "1" }))).await.ok();
    world.create(&["outside"]).await;
    let followed = format!("{CONFIGMAPS}?labelSelector=a=1");
    assert_eq!(edge.api.items(&followed).await.len(), 1);

    edge.restart_offline().await;
    assert_eq!(edge.api.items(&followed).await, world.admin.items(&followed).await);
    assert_eq!(edge.api.items(&format!("{followed},b")).await.len(), 0);
    edge.api.get(&format!("{CONFIGMAPS}/inside")).await.ok();
    for rest in ["", "?watch=1", "?labelSelector=a", "/outside", "/absent"] {
        let refusal = edge.api.get(&format!("{CONFIGMAPS}{rest}")).await;
        assert!(refusal.expect(503).contains("configmaps -n default"), "{refusal:?}");
    }
    edge.api.get("/api/v1/configmaps?labelSelector=a=1").await.expect(503);

    edge.process.kill();
    std::fs::remove_dir_all(&edge.setup.data).unwrap();
    edge.restart().await;
    for path in [&followed, "/api/v1/widgets", "/apis", "/apis/apps/v1"] {
        edge.api.get(path).await.expect(503);
    }
}

#[tokio::test]
async fn the_store_and_its_watchers_converge_after_an_outage() {
    let mut world = World::start().await;
    let mut edge = world.edge("a").await;
    world.create(&["changed", "deleted", "kept", "recreated"]).await;
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1&allowWatchBookmarks=1")).await;
    watch.reach(&world.admin.items(CONFIGMAPS).await).await;
    let old = version(&watch.next().await.unwrap()["object"]);

    edge.cut().await;
    world.create(&["created", "fleeting"]).await;
    for name in ["deleted", "fleeting", "recreated"] {
        world.admin.delete(&format!("{CONFIGMAPS}/{name}")).await.ok();
    }
    world.create(&["recreated"]).await;
    world.admin.patch(&format!("{CONFIGMAPS}/changed"), &labels(json!({ "a": "1" }))).await.ok();
    world.cloud.restart().await;
    edge.reconnect().await;

    let mut events = Vec::new();
    for _ in 0..6 {
        events.push(watch.next().await.unwrap());
    }
    let lines: Vec<_> =
        events.iter().map(|it| format!("{} {}", it["type"].as_str().unwrap(), name(&it["object"]))).collect();
    assert_eq!(
        lines,
        ["DELETED deleted", "DELETED recreated", "ADDED created", "ADDED recreated", "MODIFIED changed", "BOOKMARK "]
    );
    assert_eq!([version(&events[0]["object"]), version(&events[1]["object"])], [old, old]);
    let items = world.admin.items(CONFIGMAPS).await;
    watch.reach(&items).await;

    edge.restart_offline().await;
    assert_eq!(edge.api.items(CONFIGMAPS).await, items);
    let resume = async |from| {
        edge.api.watch(&format!("{CONFIGMAPS}?watch=1&timeoutSeconds=1&resourceVersion={from}")).await.rest().await
    };
    assert_eq!(resume(old).await, events[..5]);
    assert_eq!(resume(version(&events[2]["object"])).await[0]["object"]["code"], 410);
}

#[tokio::test]
async fn objects_enter_and_leave_a_selector() {
    let world = World::start().await;
    // The cloud filters for the first edge; the second holds everything and filters for itself.
    let (narrow, wide) = (world.edge("a").await, world.edge("b").await);
    world.create(&["one"]).await;
    let from = version(&wide.api.get(CONFIGMAPS).await.ok());
    let path = format!("{CONFIGMAPS}?watch=1&labelSelector=a=1&resourceVersion=");
    let mut direct = world.admin.watch(&format!("{path}{from}")).await;
    let mut watches = [narrow.api.watch(&path).await, wide.api.watch(&path).await];
    for (change, kind) in [
        (json!({ "a": "1" }), "ADDED"),
        (json!({ "b": "1" }), "MODIFIED"),
        (json!({ "a": "2" }), "DELETED"),
        (json!({ "a": "1" }), "ADDED"),
    ] {
        world.admin.patch(&format!("{CONFIGMAPS}/one"), &labels(change)).await.ok();
        let expected = direct.next().await.unwrap();
        assert_eq!(expected["type"], kind);
        for watch in &mut watches {
            assert_eq!(watch.next().await.unwrap(), expected);
        }
    }
}

#[tokio::test]
async fn a_write_is_seen_by_the_next_read() {
    let world = World::start().await;
    let edge = world.edge("a").await;
    let one = format!("{CONFIGMAPS}/one");
    for round in 0..30 {
        edge.api.post(CONFIGMAPS, &configmap("one", json!({}))).await.ok();
        let written = edge.api.patch(&one, &labels(json!({ "round": round.to_string() }))).await.ok();
        assert_eq!(edge.api.get(&one).await.ok(), written);
        assert_eq!(edge.api.items(CONFIGMAPS).await[0]["metadata"], written["metadata"]);
        edge.api.delete(&one).await.ok();
        assert!(edge.api.items(CONFIGMAPS).await.is_empty());
        edge.api.get(&one).await.expect(404);
    }
}

#[tokio::test]
async fn a_write_is_refused_offline() {
    let world = World::start().await;
    let edge = world.edge("a").await;
    edge.cut().await;
    let refusal = at_most(1, edge.api.post(CONFIGMAPS, &configmap("two", json!({})))).await;
    assert_eq!((refusal.code, refusal.header("retry-after")), (503, None));
    edge.reconnect().await;
    assert!(world.admin.items(CONFIGMAPS).await.is_empty());
}

#[tokio::test]
async fn an_edge_reads_what_its_rbac_allows_and_no_more() {
    const SECRETS: &str = "/api/v1/namespaces/default/secrets";
    let world = World::with(&json!({ "cloudAccess": { "rules": [rule("", "secrets", "list watch")] } }), &[]).await;
    let mut edge = world.edge("a").await;
    world.admin.post(SECRETS, &json!({ "metadata": { "name": "one" } })).await.ok();
    let (one, user) = (format!("{SECRETS}/one"), edge.account());
    let others = ["", "?watch=1", "?fieldSelector=metadata.name=one", "?watch=1&fieldSelector=metadata.name=one"]
        .map(|rest| format!("{SECRETS}{rest}"));
    for path in others.iter().chain([&one]) {
        let direct = world.admin.request(http::Method::GET, path).header("impersonate-user", &user);
        assert_eq!(edge.api.get(path).await.expect(403), holdfast_tests::api::Answer::of(direct).await.expect(403));
    }

    world.cluster.grant("get-only", &user, &[rule("", "secrets", "get")]).await;
    until("the get works", async || edge.api.get(&one).await.is_fresh()).await;
    for path in &others {
        edge.api.get(path).await.expect(403);
    }
    // The chart's defaults.
    assert!(edge.api.get("/api/v1/services").await.is_fresh());

    edge.restart_offline().await;
    assert_eq!(edge.api.get(&one).await.ok(), world.admin.get(&one).await.ok());
    for path in &others {
        edge.api.get(path).await.expect(503);
    }
}

#[tokio::test]
async fn a_refusal_names_the_nearest_read_that_works() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    world.cluster.create_namespace("shop").await;
    world.admin.post(CONFIGMAPS, &configmap("inside", json!({ "a": "1" }))).await.ok();
    world.admin.post("/api/v1/namespaces/shop/configmaps", &configmap("prices", json!({}))).await.ok();
    for read in ["get cm -l a=1", "get cm prices -n shop", "get cm -n kube-public"] {
        edge.kubectl(read).await.success();
    }
    let other = edge.api.with_token(&world.cluster.account("other", &[rule("", "configmaps", "list")]).await);
    other.get("/version").await.ok();

    edge.restart_offline().await;
    for (refused, nearest) in [
        ("get cm", "get configmaps -n default -l a=1"),
        ("get cm -A", "get configmaps -n kube-public"),
        ("get cm -A -l a=1", "get configmaps -n default -l a=1"),
        ("get cm prices", "get configmaps -n default -l a=1"),
        ("get cm prices -n elsewhere", "get configmaps prices -n shop"),
        ("get cm -n shop", "get configmaps prices -n shop"),
    ] {
        let refusal = edge.kubectl(refused).await.stderr;
        assert!(refusal.contains(&format!("`kubectl {nearest}`")), "{refused}: {refusal}");
        edge.kubectl(nearest).await.success();
    }
    assert!(!other.get(CONFIGMAPS).await.expect(503).contains("nearest"));
}
