//! What a person on the device sees of Events during an outage.

use holdfast_tests::api::name;
use holdfast_tests::objects::rule;
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use serde_json::{Value, json};

use super::{CORE, V1, drained, event, event_v1, repeat, writer_rules};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

async fn world() -> World {
    let readers = [rule("", "events", "get list watch"), rule("events.k8s.io", "events", "get list watch")];
    World::with(&access(&[&writer_rules(), &readers[..]].concat()), &[]).await
}

#[tokio::test]
async fn kubectl_shows_the_events_that_wait_and_never_says_that_there_are_none() {
    let world = world().await;
    world.create(&["prices", "quiet"]).await;
    let mut edge = world.connect(world.setup("a").await.with_flags(&["--pin", "configmaps"])).await;
    let till = edge.api.with_token(&world.cluster.account("till", &writer_rules()).await);
    till.post(CORE, &event("online", "it is in the cluster", 0)).await.expect(201);
    till.post(V1, &event_v1("online-v1", "so is this", 0)).await.expect(201);
    let uid = edge.api.get("/api/v1/namespaces/default/configmaps/prices").await.ok()["metadata"]["uid"].take();
    edge.wait_for_permit("list").await;

    edge.restart_offline().await;
    for command in ["describe cm prices", "events", "get events -A"] {
        let output = edge.kubectl(command).await;
        assert!(output.stderr.contains("the cluster's Events are not known"), "{output:?}");
        assert!(output.success().contains("EventsUnknown"));
    }
    // A script would take the notice for what it has asked for.
    for command in ["get events -o name", "get events --field-selector involvedObject.uid=1", "get events -l a"] {
        let output = edge.kubectl(command).await;
        assert!(output.code == Some(1) && output.stderr.contains("Events are not known"), "{output:?}");
    }
    let of_one = format!("{CORE}?fieldSelector=involvedObject.name=prices");
    assert!(edge.api.get(&of_one).await.expect(503).contains("link"));
    let (mut core, mut v1) = (event("core", "paper jam", 1), event_v1("v1", "one sold", 2));
    (core["involvedObject"]["uid"], v1["regarding"]["uid"]) = (uid.clone(), uid);
    till.post(CORE, &core).await.expect(202);
    till.post(V1, &v1).await.expect(202);
    for command in ["describe cm prices", "events", "events --for configmap/prices", "get events.events.k8s.io -A"] {
        let output = edge.kubectl(command).await;
        assert!(output.stderr.contains("the cluster's Events are not known"), "{output:?}");
        let text = output.success();
        assert!(text.contains("paper jam") && text.contains("one sold") && !text.contains("EventsUnknown"), "{text}");
    }
    assert!(edge.kubectl("describe cm quiet").await.success().contains("none waits on this device"));
    assert_eq!(
        edge.api.items(&format!("{V1}?fieldSelector=regarding.name=prices,type=Normal")).await[0]["note"],
        "one sold"
    );
    assert_eq!(edge.api.get(&format!("{CORE}/v1")).await.ok()["message"], "one sold");
    // An informer would take them for all there is, and their writer may not list Events.
    for query in ["?limit=500", "?resourceVersion=0", "?watch=1"] {
        edge.api.get(&format!("{CORE}{query}")).await.expect(503);
    }
    till.get(&of_one).await.expect(503);

    let cells = |table: Value| -> Vec<Value> {
        table["rows"].as_array().unwrap().iter().map(|it| it["cells"].clone()).collect()
    };
    let columns = |table: &Value| -> Vec<Value> {
        table["columnDefinitions"].as_array().unwrap().iter().map(|it| json!([it["name"], it["priority"]])).collect()
    };
    let waiting = edge.api.get_as(CORE, TABLE).await.ok();
    edge.reconnect().await;
    drained(&edge).await;
    let arrived = world.admin.get_as(&format!("{CORE}?fieldSelector=involvedObject.uid!="), TABLE).await.ok();
    assert_eq!(columns(&waiting), columns(&arrived));
    assert_eq!(cells(waiting), cells(arrived));
}

#[tokio::test]
async fn pinned_events_are_shown_beside_those_that_wait() {
    let world = world().await;
    let edge = world.connect(world.setup("a").await.with_flags(&["--pin", "events -A"])).await;
    for name in ["kept", "repeated"] {
        edge.api.post(CORE, &event(name, name, 0)).await.expect(201);
    }
    until("the pin is held", async || edge.status().await["pins"][0]["held"] == true).await;
    world.converged(&edge, CORE).await;

    edge.cut().await;
    edge.api.post(CORE, &event("new", "new", 1)).await.expect(202);
    repeat(&edge.api, &format!("{CORE}/repeated"), json!({ "count": 2 })).await.expect(202);
    let counts =
        |items: &[Value]| -> Vec<_> { items.iter().map(|it| format!("{} {}", name(it), it["count"])).collect() };
    let shown: Value = serde_json::from_str(&edge.kubectl("get events -o json").await.success()).unwrap();
    assert_eq!(counts(shown["items"].as_array().unwrap()), ["new 1", "repeated 2", "kept 1"]);
    assert_eq!(counts(&edge.api.items(CORE).await), ["kept 1", "repeated 1"]);
    let paged = edge.kubectl("get events --chunk-size=1 -o name").await;
    assert!(paged.stderr.contains("this is stored data") && !paged.stderr.contains("not known"), "{paged:?}");
    assert_eq!(paged.success(), "event/new\nevent/repeated\nevent/kept\n");
}
