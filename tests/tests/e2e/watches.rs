//! Watches and pages: what the differential test cannot reach.

use futures::StreamExt;
use holdfast_tests::api::{Api, name, version};
use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, configmap, crontab_crd, labels, random_hex};
use holdfast_tests::{World, until};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

#[tokio::test]
async fn a_streaming_list_ends_with_its_bookmark() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    world.cluster.create_crd(&crontab_crd()).await;
    world.create(&["one"]).await;
    let options = "watch=1&allowWatchBookmarks=1&resourceVersionMatch=NotOlderThan&sendInitialEvents";
    for _ in ["online", "offline"] {
        for (path, kind, added) in [(CONFIGMAPS, "ConfigMap", 1), (CRONTABS, "CronTab", 0)] {
            let mut watch = edge.api.watch(&format!("{path}?{options}=true")).await;
            for _ in 0..added {
                assert_eq!(watch.next_line().await, "ADDED one");
            }
            let end = watch.next().await.unwrap();
            assert_eq!((&end["type"], &end["object"]["kind"]), (&json!("BOOKMARK"), &json!(kind)));
            assert_eq!(end["object"]["metadata"]["annotations"], json!({ "k8s.io/initial-events-end": "true" }));
            assert_eq!(version(&end["object"]), version(&edge.api.get(path).await.ok()));
        }
        let events = edge.api.watch(&format!("{CONFIGMAPS}?{options}=false&timeoutSeconds=1")).await.rest().await;
        assert!(
            events.len() == 1
                && events[0]["type"] == "BOOKMARK"
                && events[0]["object"]["metadata"]["annotations"].is_null()
        );
        edge.restart_offline().await;
    }
    edge.api.get(&format!("{CONFIGMAPS}?watch=1&resourceVersion=9999999")).await.expect(503);
}

#[tokio::test]
async fn pages_and_watches_go_back_as_far_as_the_log() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    world.create(&["a", "b", "c"]).await;
    let before = world.admin.items(CONFIGMAPS).await;
    let first = edge.api.get(&format!("{CONFIGMAPS}?limit=1")).await.ok();
    let rest = format!("{CONFIGMAPS}?continue={}", first["metadata"]["continue"].as_str().unwrap());
    let theirs = world
        .admin
        .get(&format!("{CONFIGMAPS}?limit=1&resourceVersion=1&resourceVersionMatch=NotOlderThan"))
        .await
        .ok();
    let their_rest = format!("{CONFIGMAPS}?continue={}", theirs["metadata"]["continue"].as_str().unwrap());
    let resume = |from| format!("{CONFIGMAPS}?watch=1&timeoutSeconds=1&resourceVersion={from}");

    world.admin.delete(&format!("{CONFIGMAPS}/b")).await.ok();
    world.admin.patch(&format!("{CONFIGMAPS}/c"), &labels(json!({ "a": "1" }))).await.ok();
    world.create(&["d"]).await;
    edge.api.get(CONFIGMAPS).await.ok();
    edge.restart_offline().await;
    assert_eq!(edge.api.items(&rest).await, before[1..]);
    assert_eq!(edge.api.items(&their_rest).await, before[1..]);
    let resumed = edge.api.watch(&resume(version(&first))).await.rest().await;
    assert_eq!((resumed.len(), &resumed), (3, &world.admin.watch(&resume(version(&first))).await.rest().await));
    let stored = version(&edge.api.get(CONFIGMAPS).await.ok());
    edge.api.get(&format!("{CONFIGMAPS}?resourceVersionMatch=Exact&resourceVersion={stored}")).await.ok();

    edge.reconnect().await;
    edge.api.get(CONFIGMAPS).await.ok();
    let change = async |round: usize| {
        version(
            &world.admin.patch(&format!("{CONFIGMAPS}/a"), &labels(json!({ "round": round.to_string() }))).await.ok(),
        )
    };
    let versions: Vec<_> = futures::stream::iter(0..1200).then(change).collect().await;
    edge.api.get(CONFIGMAPS).await.ok();
    // The token is the apiserver's own kind, and the apiserver still has that version.
    assert_eq!(edge.api.items(&rest).await, before[1..]);
    edge.restart_offline().await;
    edge.api.get(&rest).await.expect(410);
    let expired = edge.api.watch(&resume(version(&first))).await.rest().await;
    assert_eq!(
        (expired.len(), &expired[0]["type"], &expired[0]["object"]["reason"]),
        (1, &json!("ERROR"), &json!("Expired"))
    );
    let recent = edge.api.watch(&resume(versions[199])).await.rest().await;
    assert_eq!(recent.iter().map(|event| version(&event["object"])).collect::<Vec<_>>(), versions[200..]);
}

/// Together they are more than a socket's buffers hold.
async fn create_large(api: &Api) {
    let mut random = fastrand::Rng::with_seed(1);
    for number in 0..12 {
        let mut large = configmap(&format!("large-{number}"), json!({}));
        // JSON's escapes make the first one six times as long.
        large["data"]["of"] = if number == 0 { "<".repeat(1_000_000) } else { random_hex(&mut random, 500_000) }.into();
        assert_eq!(name(&api.post(CONFIGMAPS, &large).await.ok()), name(&large));
    }
}

#[tokio::test]
async fn large_and_deep_objects_survive() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    world.cluster.create_crd(&crontab_crd()).await;
    let deep = format!(
        r#"{{"apiVersion":"stable.example.com/v1","kind":"CronTab","metadata":{{"name":"deep"}},"spec":{}1{}}}"#,
        "[".repeat(5000),
        "]".repeat(5000)
    );
    edge.api.get(CRONTABS).await.ok();
    edge.api.send(http::Method::POST, CRONTABS, "application/json", deep).await.expect(201);
    create_large(&edge.api).await;
    let paths = [format!("{CRONTABS}/deep"), format!("{CONFIGMAPS}/large-0"), format!("{CONFIGMAPS}/large-1")];
    for path in [CONFIGMAPS, CRONTABS] {
        edge.api.get(path).await.expect(200);
    }
    edge.restart_offline().await;
    for path in &paths {
        assert!(edge.api.get(path).await.expect(200) == world.admin.get(path).await.expect(200), "{path}");
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_is_closed() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    create_large(&edge.api).await;
    edge.api.get(CONFIGMAPS).await.expect(200);
    edge.restart_offline().await;
    // Whatever files a first read opens must be open before they are counted.
    edge.api.get(&format!("{CONFIGMAPS}/large-1")).await.expect(200);

    let sockets = || {
        std::fs::read_dir(format!("/proc/{}/fd", edge.process.id()))
            .unwrap()
            .flatten()
            .filter_map(|it| it.path().read_link().ok())
    };
    let before: Vec<_> = sockets().collect();
    let mut stalled = tokio::net::TcpStream::connect(edge.setup.listen).await.unwrap();
    stalled
        .write_all(format!("GET {CONFIGMAPS}?watch=1 HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())
        .await
        .unwrap();
    stalled.read_u8().await.unwrap();
    until("the client is closed", async || sockets().all(|socket| before.contains(&socket))).await;
}
