//! Events that are written during an outage: how they wait, and how they arrive.

mod generated;
mod reading;

use std::collections::BTreeMap;

use holdfast_proto::wire::{Body, Failure, Request};
use holdfast_tests::api::{Api, name};
use holdfast_tests::cluster::Cluster;
use holdfast_tests::edge::Edge;
use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, rule};
use holdfast_tests::raw::{Identity, streams};
use holdfast_tests::shim::Shim;
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use http::Method;
use kube::config::Kubeconfig;
use kube::runtime::events::{Event, EventType, Recorder};
use serde_json::{Value, json};

use self::generated::{CUT, EVENT, EVENT_V1, PROTOBUF, protobuf};

const CORE: &str = "/api/v1/namespaces/default/events";
const V1: &str = "/apis/events.k8s.io/v1/namespaces/default/events";

fn event(name: &str, message: &str, minute: u32) -> Value {
    let time = format!("2026-01-02T03:{minute:02}:00Z");
    json!({
        "metadata": { "name": name },
        "involvedObject": { "apiVersion": "v1", "kind": "ConfigMap", "namespace": "default", "name": "prices" },
        "type": "Warning", "reason": "Jammed", "message": message, "source": { "component": "till", "host": "a" },
        "firstTimestamp": time, "lastTimestamp": time, "count": 1,
    })
}

fn event_v1(name: &str, note: &str, minute: u32) -> Value {
    json!({
        "metadata": { "name": name },
        "regarding": { "apiVersion": "v1", "kind": "ConfigMap", "namespace": "default", "name": "prices" },
        "type": "Normal", "reason": "Sold", "note": note, "action": "Sell",
        "reportingController": "example.com/till", "reportingInstance": "one",
        "eventTime": format!("2026-01-02T03:{minute:02}:00.000007Z"),
    })
}

fn writer_rules() -> Vec<Value> {
    vec![
        rule("", "events", "create patch"),
        rule("events.k8s.io", "events", "create patch"),
        rule("", "configmaps", "*"),
    ]
}

async fn repeat(api: &Api, path: &str, patch: Value) -> holdfast_tests::api::Answer {
    api.send(Method::PATCH, path, "application/strategic-merge-patch+json", patch.to_string()).await
}

async fn drained(edge: &Edge) -> Value {
    until("no Event waits", async || edge.status().await["events"]["waiting"] == 0).await;
    edge.status().await["events"].take()
}

/// Those of the tests, by name.
async fn arrived(world: &World) -> BTreeMap<String, Value> {
    let events = world.admin.items(&format!("{CORE}?fieldSelector=involvedObject.kind=ConfigMap")).await;
    events.into_iter().map(|event| (name(&event).to_owned(), event)).collect()
}

/// Waits until the edge has asked, unprompted, whether the caller may write Events.
async fn acquainted(edge: &Edge, api: &Api) {
    api.get(CONFIGMAPS).await;
    let size = |name| edge.setup.data.join(name).metadata().map_or(0, |it| it.len());
    let has_room = async || size("local-events.db") > 5_200_000 && size("local-events.db-wal") < 700_000;
    until("it has made room for Events", has_room).await;
}

/// After this the edge has the caller's permits to create and to patch.
async fn write_in_both_groups(api: &Api) {
    for (path, event) in [(CORE, event("first", "", 0)), (V1, event_v1("first-v1", "", 0))] {
        api.post(path, &event).await.expect(201);
        repeat(api, &format!("{path}/{}", name(&event)), json!({})).await.expect(200);
    }
}

#[tokio::test]
async fn events_wait_and_arrive_once_each_with_their_times_and_writers() {
    let policy = tempfile::NamedTempFile::new().unwrap();
    let audit = json!({ "level": "Metadata", "verbs": ["create"], "omitStages": ["RequestReceived"], "resources": [{ "resources": ["events"] }] });
    std::fs::write(&policy, json!({ "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [audit] }).to_string())
        .unwrap();
    let policy_flag = format!("--audit-policy-file={}", policy.path().display()).leak();
    let cluster = Cluster::with_flags(&[policy_flag, "--audit-log-path=audit.log"]).await;
    let mut values = access(&writer_rules());
    values["kubelet"] = json!({ "enabled": true });
    let (world, gate) = World::gated_on(cluster, &values, &[]).await;
    let (mut edge, address) = world.node_edge("a", &["--kubelet"]).await;
    let (kubelet, till) =
        (edge.as_kubelet(address), edge.api.with_token(&world.cluster.account("till", &writer_rules()).await));
    let stranger = edge.api.with_token(&world.cluster.account("stranger", &[rule("", "configmaps", "*")]).await);
    for (api, name) in [(&edge.api, "online"), (&till, "till-online"), (&kubelet, "kubelet-online")] {
        api.post(CORE, &event(name, name, 0)).await.expect(201);
    }
    till.post(V1, &event_v1("till-online-v1", "online", 0)).await.expect(201);
    stranger.post(CORE, &event("forbidden", "", 0)).await.expect(403);

    edge.cut().await;
    let kept = kubelet.post(CORE, &event("kubelet", "no image", 1)).await;
    assert!(kept.expect(202).contains("no image") && kept.header("warning").unwrap().contains("waits on the device"));
    kubelet.post(CORE, &event("kubelet", "no image", 1)).await.expect(409);
    repeat(&kubelet, &format!("{CORE}/kubelet"), json!({ "count": 7, "lastTimestamp": "2026-01-02T03:09:00Z" }))
        .await
        .expect(202);
    repeat(&edge.api, &format!("{CORE}/online"), json!({ "count": 2 })).await.expect(202);
    repeat(&edge.api, &format!("{CORE}/unheard-of"), json!({ "count": 2 })).await.expect(404);
    repeat(&edge.api, &format!("{CORE}/kubelet"), json!({ "message": "forged" })).await.expect(503);
    for minute in 1..4 {
        till.post(CORE, &event(&format!("till-{minute}"), "jammed", minute)).await.expect(202);
        till.post(V1, &event_v1(&format!("v1-{minute}"), "sold", minute)).await.expect(202);
    }
    let mut generated = event("", "generated", 5);
    generated["metadata"] = json!({ "generateName": "generated-" });
    let generated = name(&edge.api.post(CORE, &generated).await.ok()).to_owned();
    assert!(stranger.post(CORE, &event("forbidden", "", 1)).await.expect(503).contains("was not allowed"));
    edge.api.post(CORE, &json!({ "metadata": { "name": "a/b" } })).await.expect(422);
    assert_eq!(edge.api.metric("holdfast_edge_events_waiting", &[]).await, 5.0);
    assert!(edge.status_text().await.contains("Events: 5 waiting"));

    // The replica knew the token. The reply to the first delivery is lost too.
    edge.link.set(holdfast_tests::relay::Mode::Cut);
    edge.restart_without_store().await;
    let is_first = std::sync::atomic::AtomicBool::new(true);
    gate.set(move |head| match head.uri.path() == CORE && is_first.swap(false, std::sync::atomic::Ordering::SeqCst) {
        true => Action::LoseReply,
        false => Action::Pass,
    });
    edge.reconnect().await;
    assert_eq!(drained(&edge).await, json!({ "waiting": 0, "bytes": 0, "overflowed": 0, "refused": 0 }));
    let events = arrived(&world).await;
    let names = [&generated, "kubelet", "kubelet-online", "online", "till-1", "till-online", "till-online-v1", "v1-1"];
    assert_eq!(events.keys().collect::<Vec<_>>(), names);
    let times = |name: &str| json!(["count", "firstTimestamp", "lastTimestamp"].map(|field| &events[name][field]));
    assert_eq!(times("kubelet"), json!([7, "2026-01-02T03:01:00Z", "2026-01-02T03:09:00Z"]));
    assert_eq!(times("till-1"), json!([3, "2026-01-02T03:01:00Z", "2026-01-02T03:03:00Z"]));
    assert_eq!(events["online"]["count"], 2);
    assert_eq!(events["v1-1"]["eventTime"], "2026-01-02T03:01:00.000007Z");
    assert_eq!(events["v1-1"]["series"], json!({ "count": 3, "lastObservedTime": "2026-01-02T03:03:00.000007Z" }));

    let audit = std::fs::read_to_string(world.cluster.path("audit.log")).unwrap();
    let entries: Vec<Value> = audit.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let account = edge.account();
    for (name, writer) in
        [("kubelet", "system:node:a"), ("till-1", "system:serviceaccount:default:till"), (&generated, &account)]
    {
        let entry = entries.iter().find(|it| it["objectRef"]["name"] == name).unwrap();
        assert_eq!(entry.get("impersonatedUser").unwrap_or(&entry["user"])["username"], writer);
    }
}

#[tokio::test]
async fn an_event_whose_reply_is_lost_is_sent_again_only_if_it_has_a_name() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&writer_rules()), &[]).await;
    let edge = world.edge("a").await;
    acquainted(&edge, &edge.api).await;
    gate.set(|head| if head.uri.path() == CORE { Action::LoseReply } else { Action::Pass });
    let mut nameless = event("", "nameless", 0);
    nameless["metadata"] = json!({ "generateName": "generated-" });
    edge.api.post(CORE, &nameless).await.expect(504);
    edge.api.post(CORE, &event("named", "named", 0)).await.expect(202);
    gate.set(|_| Action::Pass);
    drained(&edge).await;
    let events = arrived(&world).await;
    assert_eq!(events.values().map(|it| &it["count"]).collect::<Vec<_>>(), [1, 1]);
}

#[tokio::test]
async fn counts_add_up_after_lost_replies_a_kill_and_repeats_of_what_was_folded() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&writer_rules()), &[]).await;
    let mut edge = world.edge("a").await;
    write_in_both_groups(&edge.api).await;
    let counts = async |edge: &Edge, message: &str| -> Vec<_> {
        drained(edge).await;
        let events = arrived(&world).await.into_values().filter(|it| it["message"] == message);
        events.map(|it| it["count"].as_u64().unwrap()).collect()
    };
    gate.set(|head| if head.uri.path() == CORE { Action::LoseReply } else { Action::Pass });
    for number in 0..5 {
        edge.api.post(CORE, &event(&format!("lost-{number}"), "lost", 0)).await.expect(202);
    }
    gate.set(|_| Action::Pass);
    assert_eq!(counts(&edge, "lost").await, [1; 5]);

    // The edge dies before its writer has read the reply, and the writer tries again.
    edge.api.post(CORE, &event("killed", "jam", 0)).await.expect(201);
    edge.restart_offline().await;
    for name in ["folded-1", "folded-2", "folded-3", "killed"] {
        edge.api.post(CORE, &event(name, "jam", 0)).await.expect(202);
    }
    repeat(&edge.api, &format!("{CORE}/first"), json!({ "count": 2 })).await.expect(404);
    edge.reconnect().await;
    assert_eq!(counts(&edge, "jam").await, [3, 1]);

    edge.restart().await;
    edge.online().await;
    for name in ["folded-1", "folded-3"] {
        repeat(&edge.api, &format!("{CORE}/{name}"), json!({ "count": 2 })).await.ok();
    }
    assert_eq!(counts(&edge, "jam").await, [3, 2, 1]);
    // The create that the 404 has asked for comes when the link is back.
    let mut first = event("first", "again", 0);
    first["count"] = 2.into();
    edge.api.post(CORE, &first).await.ok();
    assert_eq!(counts(&edge, "again").await, [2]);

    // The repeat comes with a token that the edge has not seen.
    let till = edge.api.with_token(&world.cluster.account("till", &writer_rules()).await);
    till.post(CORE, &event("till", "", 0)).await.expect(201);
    edge.cut().await;
    for number in 0..5 {
        till.post(CORE, &event(&format!("till-{number}"), "rotated", 0)).await.expect(202);
    }
    edge.reconnect().await;
    assert_eq!(counts(&edge, "rotated").await, [5]);
    let till = edge.api.with_token(&world.cluster.token("default", "till").await);
    repeat(&till, &format!("{CORE}/till-0"), json!({ "count": 2 })).await.ok();
    assert_eq!(counts(&edge, "rotated").await, [6]);
}

#[tokio::test]
async fn a_message_that_was_cut_inside_a_character_arrives_as_it_would_online() {
    let world = World::with(&access(&writer_rules()), &[]).await;
    let edge = world.edge("a").await;
    write_in_both_groups(&edge.api).await;
    edge.cut().await;
    // With U+FFFD in the place of its last two bytes, it would be over the limit.
    let message = "a".repeat(1022) + CUT;
    let series = json!({ "series": { "count": 2, "lastObservedTime": "2026-01-02T03:04:05.000006Z" } });
    for (api, name) in [(&world.admin, "online"), (&edge.api, "offline")] {
        api.send(Method::POST, CORE, PROTOBUF, protobuf(EVENT, &event(name, &message, 0))).await.ok();
        let name = format!("{name}-v1");
        api.send(Method::POST, V1, PROTOBUF, protobuf(EVENT_V1, &event_v1(&name, &message, 0))).await.ok();
        repeat(api, &format!("{V1}/{name}"), series.clone()).await.ok();
    }
    edge.reconnect().await;
    assert_eq!(drained(&edge).await["refused"], 0);
    let events = arrived(&world).await;
    for field in ["message", "series"] {
        assert_eq!(events["offline"][field], events["online"][field]);
        assert_eq!(events["offline-v1"][field], events["online-v1"][field]);
    }
}

#[tokio::test]
async fn what_the_cluster_refuses_is_dropped_and_holds_up_nothing() {
    let world = World::with(&access(&writer_rules()), &[]).await;
    let mut edge = world.edge("a").await;
    let [revoked, replaced] = [
        world.cluster.account("revoked", &writer_rules()).await,
        world.cluster.account("replaced", &writer_rules()).await,
    ];
    let [revoked, replaced] = [revoked, replaced].map(|token| edge.api.with_token(&token));
    for (api, name) in [(&edge.api, "a"), (&revoked, "b"), (&replaced, "c")] {
        api.post(CORE, &event(name, name, 0)).await.expect(201);
    }
    let token = world.cluster.mortal_token("replaced").await;
    let mortal = edge.api.with_token(&token);
    mortal.get(CONFIGMAPS).await.ok();

    edge.cut().await;
    mortal.post(CORE, &event("late", "its token ends", 1)).await.expect(202);
    revoked.post(CORE, &event("revoked", "its right ends", 1)).await.expect(202);
    let mut astray = event("astray", "its namespace does not exist", 1);
    astray["involvedObject"]["namespace"] = "other".into();
    edge.api.post(CORE, &astray).await.expect(422);
    edge.api.post(&CORE.replace("default", "other"), &astray).await.expect(202);
    edge.api.post(CORE, &event("good", "it comes last", 1)).await.expect(202);
    world.cluster.withdraw("revoked").await;
    world.cluster.end_token(&token).await;
    edge.restart_without_store().await;

    edge.reconnect().await;
    until("all but one are settled", async || edge.status().await["events"]["waiting"] == 1).await;
    assert_eq!(arrived(&world).await.keys().collect::<Vec<_>>(), ["a", "b", "c", "good"]);
    replaced.get(CONFIGMAPS).await.ok();
    revoked.get("/version").await.ok();
    assert_eq!(drained(&edge).await["refused"], 2);
    assert!(arrived(&world).await.contains_key("late"));

    edge.restart_offline().await;
    assert_eq!(edge.api.metric("holdfast_edge_events_dropped_total", &["refused"]).await, 2.0);
    revoked.post(CORE, &event("revoked", "its right has ended", 2)).await.expect(503);
}

#[tokio::test]
async fn the_oldest_events_make_room_and_the_rest_outlast_a_power_cut_and_a_full_disk() {
    let world = World::with(&access(&writer_rules()), &[]).await;
    let mut setup = world.setup("a").await;
    let shim = Shim::install(&mut setup).await;
    shim.track_syncs();
    let mut edge = world.connect(setup).await;
    acquainted(&edge, &edge.api).await;
    // The disk is full from before the first Event.
    shim.set_no_growth(true);
    edge.restart_offline().await;
    let write = async |api: &Api, number: usize, bytes: usize| {
        api.post(CORE, &event(&format!("{number:03}"), &format!("{number}{}", " ".repeat(bytes)), 0)).await.code
    };
    let mut written = 0;
    for operation in [7, 12, 17] {
        shim.cut_power_at(operation);
        while write(&edge.api, written, 10).await == 202 {
            written += 1;
        }
        edge.process.exit().await;
        shim.lose_unsynced(&edge.setup.data);
        edge.restart().await;
        assert!([202, 409].contains(&write(&edge.api, written, 10).await));
        written += 1;
        assert_eq!(edge.status().await["events"]["waiting"], written);
        edge.restart().await;
    }

    for number in written..written + 100 {
        assert_eq!(write(&edge.api, number, 50_000).await, 202);
    }
    assert_eq!(write(&edge.api, 999, 70_000).await, 503);
    shim.set_disk_full(true);
    assert_eq!(write(&edge.api, 999, 10).await, 500);
    edge.restart().await;
    let before = edge.status().await["events"].take();
    let dropped = edge.api.metric("holdfast_edge_events_dropped_total", &["overflow"]).await as usize;
    assert!(before["waiting"] == 41 && before["overflowed"] == dropped && dropped + 41 == written + 100, "{before}");

    // That an Event has arrived cannot be written either, and it is still sent only once.
    edge.reconnect().await;
    assert_eq!(drained(&edge).await["refused"], 0);
    let expected: Vec<_> = (dropped..written + 100).map(|number| format!("{number:03}")).collect();
    assert_eq!(arrived(&world).await.into_keys().collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn a_backlog_takes_one_request_at_a_time_and_keeps_no_other_waiting() {
    let rules = [writer_rules(), vec![rule("coordination.k8s.io", "leases", "create")]].concat();
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&rules), &[]).await;
    let edge = world.connect(world.setup("a").await.with_flags(&["--local-lease", "default/local"])).await;
    acquainted(&edge, &edge.api).await;
    edge.cut().await;
    for number in 0..20 {
        edge.api.post(CORE, &event(&number.to_string(), &number.to_string(), 0)).await.expect(202);
    }
    let release = tokio_util::sync::CancellationToken::new();
    let hold = Action::Hold(release.clone());
    gate.set(move |head| if head.uri.path() == CORE { hold.clone() } else { Action::Pass });
    edge.reconnect().await;
    until("the first is on its way", async || gate.count("/default/events") > 0).await;
    world.create(&["news"]).await;
    assert!(edge.api.get(&format!("{CONFIGMAPS}/news")).await.is_fresh());
    edge.api.delete(&format!("{CONFIGMAPS}/news")).await.ok();
    for name in ["local", "of-the-cluster"] {
        let lease = json!({ "metadata": { "name": name } });
        edge.api.post("/apis/coordination.k8s.io/v1/namespaces/default/leases", &lease).await.expect(201);
    }
    // The one that is on its way is repeated meanwhile.
    repeat(&edge.api, &format!("{CORE}/0"), json!({ "count": 2 })).await.expect(202);
    assert_eq!(gate.count("/default/events"), 1);
    release.cancel();
    drained(&edge).await;
    let events = arrived(&world).await;
    assert!(events.len() == 20 && events["0"]["count"] == 2);
}

#[tokio::test]
async fn trouble_in_one_namespace_holds_up_no_other_and_a_right_that_is_gone_is_gone_offline() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&writer_rules()), &[]).await;
    let edge = world.edge("a").await;
    let till = edge.api.with_token(&world.cluster.account("till", &writer_rules()).await);
    for (api, name) in [(&edge.api, "a"), (&till, "b")] {
        api.post(CORE, &event(name, name, 0)).await.expect(201);
    }
    edge.cut().await;
    for namespace in ["kube-public", "kube-system"] {
        let mut stuck = event("stuck", "", 1);
        stuck["involvedObject"]["namespace"] = namespace.into();
        edge.api.post(&CORE.replace("default", namespace), &stuck).await.expect(202);
    }
    edge.api.post(CORE, &event("behind", "", 1)).await.expect(202);
    // As a client does that sends back what it has got.
    let patch = json!({ "metadata": arrived(&world).await["a"]["metadata"], "message": "changed" });
    repeat(&edge.api, &format!("{CORE}/a"), patch).await.expect(202);
    repeat(&edge.api, &format!("{CORE}/a"), json!({ "metadata": { "resourceVersion": "5" } })).await.expect(409);
    gate.set(|head| match head.uri.path() {
        "/api/v1/namespaces/kube-public/events" => Action::LoseReply,
        "/api/v1/namespaces/kube-system/events" => Action::Throttle,
        _ => Action::Pass,
    });
    world.cluster.withdraw("till").await;
    edge.reconnect().await;
    until("only those two wait", async || edge.status().await["events"]["waiting"] == 2).await;
    let events = arrived(&world).await;
    assert!(events.contains_key("behind") && events["a"]["message"] == "changed");
    gate.set(|_| Action::Pass);
    assert_eq!(drained(&edge).await["refused"], 0);

    edge.cut().await;
    till.post(CORE, &event("late", "", 2)).await.expect(503);
}

#[tokio::test]
async fn the_recorder_of_kube_rs_loses_no_repeat_to_a_restart_of_the_edge() {
    let world = World::with(&access(&writer_rules()), &[]).await;
    let mut edge = world.edge("a").await;
    let config = Kubeconfig::read_from(edge.write_kubeconfig()).unwrap();
    let config = kube::Config::from_custom_kubeconfig(config, &Default::default()).await.unwrap();
    let recorder = Recorder::new(config.try_into().unwrap(), "till".into());
    let about = serde_json::from_value(event("", "", 0)["involvedObject"].take()).unwrap();
    let jam =
        Event { type_: EventType::Warning, reason: "Jam".into(), note: None, action: "Print".into(), secondary: None };
    recorder.publish(&jam, &about).await.unwrap();
    edge.restart_offline().await;
    for _ in 0..2 {
        recorder.publish(&jam, &about).await.unwrap();
    }
    edge.reconnect().await;
    drained(&edge).await;
    assert_eq!(arrived(&world).await.values().map(|it| &it["series"]["count"]).collect::<Vec<_>>(), [3]);
}

#[tokio::test]
async fn the_hub_paces_a_backlog_and_gives_one_edge_one_turn() {
    let world = World::start().await;
    let token = holdfast_tests::cloud::join_token(&world.cluster, "eager", &[]).await;
    let mut eager = Identity::joining("eager", &token).welcomed(world.cloud.address).await;
    let mut streams = streams();
    for has_waited in [false, true] {
        for stream in streams.by_ref().take(100) {
            let request = Request { method: "GET".into(), target: "/version".into(), has_waited, ..Request::default() };
            eager.sender.post(stream, Body::Request(request));
        }
        let (mut answered, mut refusals) = (0, Vec::new());
        while answered + refusals.len() < 100 {
            match eager.next().await.unwrap().1 {
                Body::Response(_) => answered += 1,
                Body::Rejected(why) => refusals.push(Failure::from(why).message()),
                _ => {}
            }
        }
        assert!(answered > 0 && refusals.is_empty() != has_waited, "{answered}");
        assert!(refusals.iter().all(|it| it.contains("one request at a time")), "{refusals:?}");
    }
}
