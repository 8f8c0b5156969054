//! Local leases: who may use them, where they are, and what they outlast.

mod differential;
mod histories;
mod rechecks;
mod schedulers;

use std::sync::atomic::{AtomicUsize, Ordering};

use holdfast_proto::wire::MAX_PERMITS;
use holdfast_tests::api::{Answer, Api, version};
use holdfast_tests::cluster::Cluster;
use holdfast_tests::edge::{Edge, PERMITS, Setup};
use holdfast_tests::gate::Action;
use holdfast_tests::objects::rule;
use holdfast_tests::process::run;
use holdfast_tests::shim::Shim;
use holdfast_tests::world::access;
use holdfast_tests::{World, until, yaml_in};
use http::Method;
use serde_json::{Value, json};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const GROUP: &str = "coordination.k8s.io";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
const LOCK: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases/lock";

async fn world(cloud_flags: &[&str]) -> World {
    World::with(&access(&[rule(GROUP, "leases", "*"), rule("", "configmaps", "*")]), cloud_flags).await
}

async fn setup(world: &World, declared: &str) -> Setup {
    world.setup("a").await.with_flags(&["--local-lease", declared])
}

fn lease(name: &str, holder: &str) -> Value {
    let spec = json!({ "holderIdentity": holder });
    json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": { "name": name }, "spec": spec })
}

/// Writes `lease` back with another holder.
async fn take(api: &Api, lease: &Value, holder: &str) -> Answer {
    let mut lease = lease.clone();
    lease["spec"]["holderIdentity"] = holder.into();
    api.send(Method::PUT, LOCK, "application/json", lease.to_string()).await
}

#[tokio::test]
async fn a_local_lease_is_never_in_the_cluster_and_no_list_mixes_the_two() {
    let world = world(&[]).await;
    let edge = world.connect(setup(&world, "default/lock; kube-public/*").await).await;
    world.admin.post(LEASES, &lease("lock", "the cluster")).await.ok();
    edge.api.get(LOCK).await.expect(404);
    edge.api.post(LEASES, &lease("lock", "the device")).await.expect(201);
    edge.api.post(LEASES, &lease("shared", "the device")).await.expect(201);
    edge.api.send(Method::POST, LEASES, "application/yaml", "metadata: {name: lock}").await.expect(415);
    edge.api.send(Method::POST, LEASES, "application/json", vec![b' '; 100_000]).await.expect(413);
    let holders = async |api: &Api, query: &str| -> Vec<Value> {
        api.items(&format!("{LEASES}{query}")).await.iter().map(|it| it["spec"]["holderIdentity"].clone()).collect()
    };
    assert_eq!(holders(&world.admin, "").await, ["the cluster", "the device"]);
    assert_eq!(holders(&edge.api, "?fieldSelector=metadata.name=lock").await, ["the device"]);

    for spanning in [LEASES, &format!("{LEASES}?watch=1"), "/apis/coordination.k8s.io/v1/leases?labelSelector=a"] {
        assert!(edge.api.get(spanning).await.expect(503).contains("the local lease default/lock"));
    }
    edge.api.delete(LEASES).await.expect(503);
    let advice = "--field-selector metadata.name!=lock";
    assert!(edge.kubectl("get leases").await.stderr.contains(advice));
    assert_eq!(
        edge.kubectl(&format!("get leases -o name {advice}")).await.success(),
        "lease.coordination.k8s.io/shared\n"
    );
    assert!(edge.kubectl("get lease lock").await.success().contains("lock   the device"));

    let status = edge.status_text().await;
    for line in ["default/lock: held by the device", "kube-public/*: not in use yet"] {
        assert!(status.contains(line), "{status}");
    }
    let refused = run(setup(&world, "kube-node-lease/a").await.command(world.cloud.address)).await;
    assert!(refused.code == Some(2) && refused.stderr.contains("a node's own lease cannot be local"), "{refused:?}");
}

#[tokio::test]
async fn the_manuals_role_gives_one_lease_and_events() {
    let world = World::start().await;
    world.cluster.create_namespace("shop").await;
    std::fs::write(world.cluster.path("role.yaml"), &yaml_in("guides/controller.md")[2]).unwrap();
    world.cluster.run("kubectl", &["apply", "-f", "role.yaml"]).await.success();
    let edge = world.connect(setup(&world, "shop/till-controller").await).await;
    let leases = LEASES.replace("default", "shop");
    let (own, events) = (format!("{leases}/till-controller"), "/api/v1/namespaces/shop/events");
    edge.api.get(&own).await.expect(404);
    for path in [&format!("{leases}/other"), LOCK] {
        edge.api.send(Method::PUT, path, "application/json", lease("other", "").to_string()).await.expect(403);
    }
    until("it has made room for Events", async || edge.setup.data.join("local-events.db").exists()).await;

    edge.cut().await;
    let created = edge.api.post(&leases, &lease("till-controller", "one")).await.ok();
    edge.api.send(Method::PUT, &own, "application/json", created.to_string()).await.ok();
    let elected = json!({ "metadata": { "name": "elected" }, "involvedObject": { "namespace": "shop" } });
    edge.api.post(events, &elected).await.expect(202);
}

#[tokio::test]
async fn what_the_cluster_last_allowed_holds_for_a_local_lease() {
    let world = world(&["--recheck-interval=1s"]).await;
    let mut edge = world.connect(setup(&world, "default/*").await).await;
    let mut by_name = rule(GROUP, "leases", "get update watch");
    by_name["resourceNames"] = json!(["lock", "absent"]);
    let [standby, reader, stranger, late] = [
        ("standby", by_name),
        ("reader", rule(GROUP, "leases", "get")),
        ("stranger", rule("", "configmaps", "get")),
        ("late", rule(GROUP, "leases", "*")),
    ]
    .map(async |(name, rule)| edge.api.with_token(&world.cluster.account(name, &[rule]).await));
    let (standby, reader, stranger, late) = (standby.await, reader.await, stranger.await, late.await);
    let created = edge.api.post(LEASES, &lease("lock", "first")).await.ok();
    standby.get(LOCK).await.ok();
    reader.get(LOCK).await.ok();
    stranger.get(LOCK).await.expect(403);
    standby.get(&format!("{LEASES}/other")).await.expect(403);
    take(&reader, &created, "reader").await.expect(403);
    // An update of a lease that is not there is a create.
    let absent = format!("{LEASES}/absent");
    standby.send(Method::PUT, &absent, "application/json", lease("absent", "").to_string()).await.expect(403);

    edge.restart_offline().await;
    for refused in [take(&reader, &created, "reader").await, stranger.get(LOCK).await, standby.delete(LOCK).await] {
        assert!(refused.expect(503).contains("was not allowed"));
    }
    late.get(LOCK).await.expect(503);
    take(&standby, &created, "standby").await.ok();
    let mut watch = standby.watch(&format!("{LEASES}?watch=1&fieldSelector=metadata.name=lock")).await;
    assert_eq!(watch.next_line().await, "ADDED lock");

    world.cluster.withdraw("standby").await;
    edge.reconnect().await;
    assert_eq!(watch.rest().await, [] as [Value; 0]);
    until("all its permits are gone", async || take(&standby, &created, "again").await.code == 403).await;
    until("all its permits are gone", async || standby.get(LOCK).await.code == 403).await;
    edge.restart_offline().await;
    standby.get(LOCK).await.expect(503);
    reader.get(LOCK).await.ok();

    world.admin.delete("/apis/holdfast.io/v1alpha1/edgenodes/a").await.ok();
    edge.link.set(holdfast_tests::relay::Mode::Up);
    let is_ledger = |file: std::fs::DirEntry| file.file_name().to_string_lossy().starts_with("local-");
    until("a revoked edge erases them", async || !edge.setup.data.read_dir().unwrap().flatten().any(is_ledger)).await;
    edge.api.get(LOCK).await.expect(503);
}

#[tokio::test]
async fn neither_a_failed_review_nor_the_end_of_another_token_keeps_a_standby_from_taking_over() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&[rule(GROUP, "leases", "*")]), &[]).await;
    let mut setup = setup(&world, "default/*").await;
    let shim = Shim::install(&mut setup).await;
    let mut edge = world.connect(setup).await;
    let created = edge.api.post(LEASES, &lease("lock", "first")).await.ok();
    let mut by_name = rule(GROUP, "leases", "get update");
    by_name["resourceNames"] = json!(["lock"]);
    let standby = edge.api.with_token(&world.cluster.account("standby", &[by_name]).await);
    let answered = AtomicUsize::new(0);
    gate.set(move |head| {
        let is_standbys = head.uri.path().ends_with("accessreviews") && !head.headers.contains_key("impersonate-user");
        match is_standbys && answered.fetch_add(1, Ordering::SeqCst) > 0 {
            true => Action::Throttle,
            false => Action::Pass,
        }
    });
    standby.get(LOCK).await.ok();
    gate.set(|_| Action::Pass);
    let mortal = world.cluster.mortal_token("standby").await;
    edge.api.with_token(&mortal).get("/version").await.ok();
    edge.cut().await;
    edge.reconnect().await;
    let may_update = |line: &str| line.contains("standby") && line.contains("update");
    until("it has asked again", async || edge.ledger(PERMITS).is_some_and(|it| it.lines().any(may_update))).await;

    edge.cut().await;
    let taken = take(&standby, &created, "standby").await.ok();
    world.cluster.end_token(&mortal).await;
    edge.reconnect().await;
    until("the token has ended", async || edge.api.with_token(&mortal).get("/version").await.code == 401).await;
    edge.cut().await;
    take(&standby, &taken, "still the standby").await.ok();
    edge.api.with_token(&mortal).get(LOCK).await.expect(503);

    shim.set_disk_full(true);
    world.cluster.withdraw("standby").await;
    edge.reconnect().await;
    until("it is withdrawn", async || standby.get(LOCK).await.code == 403).await;
    until("no file allows it", async || {
        !edge.setup.data.join("local-permits.db-wal").metadata().is_ok_and(|it| it.len() > 0)
    })
    .await;
    edge.restart_offline().await;
    standby.get(LOCK).await.expect(503);
}

/// Fills the ledger of a stopped edge with permits that no recheck takes away.
fn take_all_permits(edge: &Edge) {
    let ledger = rusqlite::Connection::open(edge.setup.data.join("local-permits.db")).unwrap();
    ledger.execute_batch("PRAGMA synchronous = OFF").unwrap();
    for number in 0..MAX_PERMITS {
        let attributes = json!({ "namespace": number.to_string(), "verb": "create", "resource": "events" });
        let key = json!({ "caller": "kubelet", "attributes": attributes }).to_string();
        let checksum = xxh3_64_with_seed(b"", xxh3_64(key.as_bytes())) as i64;
        ledger.execute("INSERT INTO entries VALUES (?1, x'', ?2)", (key, checksum)).unwrap();
    }
}

#[tokio::test]
async fn a_caller_past_the_last_permit_is_served_online_until_its_right_is_withdrawn() {
    let values = access(&[rule(GROUP, "leases", "*")]);
    let (world, gate) = World::gated_on(Cluster::start().await, &values, &["--recheck-interval=1s"]).await;
    let mut edge = world.connect(setup(&world, "default/*").await).await;
    let created = edge.api.post(LEASES, &lease("lock", "first")).await.ok();
    edge.process.kill();
    take_all_permits(&edge);
    edge.restart().await;
    edge.online().await;

    let rules = [rule(GROUP, "leases", "*"), rule("", "events", "create patch")];
    let late = edge.api.with_token(&world.cluster.account("late", &rules).await);
    let mut watch = late.watch(&format!("{LEASES}?watch=1")).await;
    assert_eq!(watch.next_line().await, "ADDED lock");
    take(&late, &created, "late").await.ok();
    assert_eq!(watch.next_line().await, "MODIFIED lock");
    let events = "/api/v1/namespaces/default/events";
    late.post(events, &json!({ "metadata": { "name": "elected" } })).await.expect(201);
    let reviews = gate.count("selfsubjectaccessreviews");
    until("there have been rechecks", async || gate.count("selfsubjectaccessreviews") > reviews + 20).await;
    late.patch(LOCK, &lease("lock", "again")).await.ok();
    assert_eq!(watch.next_line().await, "MODIFIED lock");

    world.cluster.withdraw("late").await;
    assert_eq!(watch.rest().await, [] as [Value; 0]);
    late.get(&format!("{LEASES}?watch=1")).await.expect(403);
}

/// Takes the lease until a write fails, and gives the last one that did not.
async fn renew_until_failure(edge: &Edge, mut last: Value) -> Value {
    loop {
        let answer = take(&edge.api, &last, &format!("after {}", version(&last))).await;
        if answer.code != 200 {
            return last;
        }
        last = answer.json();
    }
}

#[tokio::test]
async fn a_local_lease_outlasts_a_power_cut_a_full_disk_and_the_replica() {
    let world = world(&[]).await;
    let mut setup = setup(&world, "default/lock").await;
    let shim = Shim::install(&mut setup).await;
    shim.track_syncs();
    let mut edge = world.connect(setup).await;
    let mut last = edge.api.post(LEASES, &lease("lock", "first")).await.ok();
    edge.restart_offline().await;
    for operation in 10..24 {
        shim.cut_power_at(operation);
        let acknowledged = renew_until_failure(&edge, last).await;
        edge.process.exit().await;
        shim.lose_unsynced(&edge.setup.data);
        edge.restart().await;
        last = edge.api.get(LOCK).await.ok();
        assert!(last == acknowledged || version(&last) == version(&acknowledged) + 1, "{last} after {acknowledged}");
    }

    shim.set_no_growth(true);
    edge.restart().await;
    // Enough for the log to be used up, and used again.
    for round in 0..400 {
        last = take(&edge.api, &last, &round.to_string()).await.ok();
    }
    shim.set_disk_full(true);
    assert!(take(&edge.api, &last, "lost").await.expect(500).contains("disk is full"));
    edge.restart().await;
    assert_eq!(edge.api.get(LOCK).await.ok(), last);
    shim.set_disk_full(false);
    shim.set_no_growth(false);
    last = take(&edge.api, &last, "healed").await.ok();

    edge.restart_without_store().await;
    assert_eq!(edge.api.get(LOCK).await.ok(), last);
    assert_eq!(version(&take(&edge.api, &last, "again").await.ok()), version(&last) + 1);
}

#[tokio::test]
async fn what_is_left_of_a_damaged_ledger_outlasts_a_power_cut_while_it_is_saved() {
    let world = world(&[]).await;
    let mut setup = setup(&world, "default/lock").await;
    let shim = Shim::install(&mut setup).await;
    shim.track_syncs();
    let mut edge = world.connect(setup).await;
    let created = edge.api.post(LEASES, &lease("lock", "first")).await.ok();
    edge.cut().await;
    for operation in (1..100).step_by(7) {
        edge.process.kill();
        let ledger = rusqlite::Connection::open(edge.setup.data.join("local-leases.db")).unwrap();
        ledger.execute_batch("INSERT INTO entries VALUES ('damaged', x'', 0)").unwrap();
        drop(ledger);
        shim.take_as_synced(&edge.setup.data);
        shim.cut_power_at(operation);
        edge.setup.spawn(edge.link.address).exit().await;
        shim.lose_unsynced(&edge.setup.data);
        edge.restart().await;
        assert_eq!(edge.api.get(LOCK).await.ok(), created, "after a cut at {operation}");
    }
}
