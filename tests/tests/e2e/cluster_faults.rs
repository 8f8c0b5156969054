//! Trouble with the cloud, the apiserver or a CRD.

use holdfast_tests::api::version;
use holdfast_tests::at_most;
use holdfast_tests::cloud::Cloud;
use holdfast_tests::cluster::Cluster;
use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, CRDS, CRONTABS, GROUP, configmap, crd, crontab_crd, custom};
use holdfast_tests::{World, until};
use nix::sys::signal::Signal;
use serde_json::json;
use tokio_util::sync::CancellationToken;

const CA: &str = "/api/v1/namespaces/holdfast/secrets/holdfast-ca";

#[tokio::test]
async fn replicas_agree_on_one_ca_so_that_each_can_take_over() {
    let cluster = Cluster::start().await;
    cluster.install(&holdfast_tests::world::access(&[holdfast_tests::objects::rule("", "configmaps", "*")])).await;
    let mut clouds = futures::future::join_all((0..3).map(|_| Cloud::start(&cluster, &cluster.admin.base, &[]))).await;
    let mut world = World { admin: cluster.admin.clone(), cloud: clouds.remove(0), cluster };
    let edge = world.edge("a").await;
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await;
    for (next, signal) in clouds.into_iter().zip([Signal::SIGTERM, Signal::SIGKILL]) {
        edge.link.retarget(next.address);
        let mut old = std::mem::replace(&mut world.cloud, next);
        old.process.signal(signal);
        assert_eq!(at_most(8, old.process.exit()).await.success(), signal == Signal::SIGTERM);
        let name = signal.as_str().to_lowercase();
        world.create(&[&name]).await;
        assert_eq!(watch.next_line().await, format!("ADDED {name}"));
    }
    assert!(edge.process.log().contains("shutting down"));
}

#[tokio::test]
async fn a_missing_ca_is_not_replaced_while_edge_nodes_exist() {
    let world = World::start().await;
    let _edge = world.edge("a").await;
    world.admin.delete(CA).await.ok();
    let mut orphan = Cloud::spawn(&world.cluster, &world.admin.base, &[]).await;
    assert!(!orphan.process.exit().await.success());
    let log = orphan.process.log();
    assert!(log.lines().count() == 1 && log.contains("holdfast-ca is missing, but EdgeNodes exist"), "{log}");
    world.admin.get(CA).await.expect(404);
}

#[tokio::test]
async fn a_write_under_way_gets_its_reply_from_a_replica_that_drains() {
    let (mut world, gate) = World::gated(&[]).await;
    let (writing, idle) = (world.edge("writing").await, world.edge("idle").await);
    let release = CancellationToken::new();
    let hold = Action::Hold(release.clone());
    gate.set(move |head| if head.method == "POST" && head.uri == CONFIGMAPS { hold.clone() } else { Action::Pass });
    let object = configmap("late", json!({}));
    let (answer, ()) = tokio::join!(writing.api.post(CONFIGMAPS, &object), async {
        until("the write is under way", async || gate.count(&format!("POST {CONFIGMAPS}")) == 1).await;
        world.cloud.process.signal(Signal::SIGTERM);
        until("the other edge is sent away", async || idle.process.log().contains("shutting down")).await;
        release.cancel();
    });
    answer.expect(201);
    assert!(at_most(8, world.cloud.process.exit()).await.success());
}

#[tokio::test]
async fn an_apiserver_that_throttles_hangs_or_refuses_the_cloud_counts_as_a_link_that_is_down() {
    let (mut world, gate) = World::gated(&["--recheck-interval", "1s"]).await;
    let edge = world.edge("a").await;
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await;
    for (action, name) in [(Action::Throttle, "throttled"), (Action::SpoilToken, "expired"), (Action::Hang, "hung")] {
        let chosen = action.clone();
        gate.set(move |_| chosen.clone());
        let reviews = gate.count("selfsubjectaccessreviews");
        let answer = at_most(5, edge.api.get(CONFIGMAPS)).await;
        assert!(answer.code == 200 && !answer.is_fresh(), "{answer:?}");
        if matches!(action, Action::SpoilToken) {
            edge.api.post(CONFIGMAPS, &configmap("no", json!({}))).await.expect(503);
            // Access is checked again on a reconnect, and that must withdraw nothing either.
            edge.cut().await;
            edge.link.set(holdfast_tests::relay::Mode::Up);
            until("access was checked", async || gate.count("selfsubjectaccessreviews") > reviews + 1).await;
            edge.api.get(CONFIGMAPS).await.ok();
        }
        gate.set(|_| Action::Pass);
        world.create(&[name]).await;
        assert_eq!(watch.next_line().await, format!("ADDED {name}"));
        until("reads are fresh", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;
    }
    assert!(world.cloud.process.is_running());
}

#[tokio::test]
async fn an_apiserver_that_is_down_restarted_or_compacted_loses_nothing() {
    let (mut world, gate) = World::gated(&["--recheck-interval", "1s"]).await;
    let edge = world.edge("a").await;
    world.create(&["one", "two"]).await;
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await;

    world.cluster.stop_apiserver();
    let answer = at_most(5, edge.api.get(CONFIGMAPS)).await;
    assert!(answer.code == 200 && !answer.is_fresh(), "{answer:?}");
    // An apiserver that is starting denies everything for a moment.
    tokio::select! {
        () = world.cluster.start_apiserver() => {}
        _ = async { loop { edge.api.get(CONFIGMAPS).await.ok(); } } => {}
    }
    world.create(&["three"]).await;
    watch.reach(&world.admin.items(CONFIGMAPS).await).await;

    // The informer cannot watch while the events that it needs are compacted away.
    gate.set(|_| Action::Throttle);
    world.cluster.stop_apiserver();
    world.cluster.start_apiserver().await;
    world.admin.delete(&format!("{CONFIGMAPS}/one")).await.ok();
    world.create(&["four"]).await;
    world.cluster.compact(version(&world.admin.get(CONFIGMAPS).await.ok())).await;
    world.cluster.stop_apiserver();
    world.cluster.start_apiserver().await;
    let lists = gate.count("limit=500");
    gate.set(|_| Action::Pass);
    watch.reach(&world.admin.items(CONFIGMAPS).await).await;
    assert!(gate.count("limit=500") > lists);
}

#[tokio::test]
async fn a_cluster_that_is_restored_from_a_backup_starts_afresh() {
    let mut world = World::start().await;
    let (connected, away) = (world.edge("a").await, world.edge("b").await);
    world.create(&["kept", "deleted-later"]).await;
    world.cluster.back_up().await;
    world.admin.delete(&format!("{CONFIGMAPS}/deleted-later")).await.ok();
    world.create_bulky(300, 1).await;
    let mut watches = Vec::new();
    for edge in [&connected, &away] {
        let from = version(&edge.api.get(CONFIGMAPS).await.ok());
        watches.push(edge.api.watch(&format!("{CONFIGMAPS}?watch=1&resourceVersion={from}")).await);
    }
    away.cut().await;
    world.cluster.restore().await;
    away.reconnect().await;
    for (edge, watch) in [&connected, &away].into_iter().zip(&mut watches) {
        let events = watch.rest().await;
        assert!(events.len() == 1 && events[0]["object"]["code"] == 410, "{events:?}");
        world.converged(edge, CONFIGMAPS).await;
        assert_eq!(edge.api.items(CONFIGMAPS).await.len(), 2);
    }
}

#[tokio::test]
async fn a_crd_is_deleted_or_replaced_while_in_use() {
    let world = World::start().await;
    let (mut connected, away) = (world.edge("a").await, world.edge("b").await);
    let definition = format!("{CRDS}/crontabs.{GROUP}");
    let delete = async || {
        world.admin.delete(&definition).await.ok();
        until("the CRD is gone", async || {
            world.admin.get(&definition).await.code == 404 && world.admin.get(CRONTABS).await.code == 404
        })
        .await;
    };
    world.cluster.create_crd(&crontab_crd()).await;
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    let mut watches = [
        connected.api.watch(&format!("{CRONTABS}?watch=1")).await,
        away.api.watch(&format!("{CRONTABS}?watch=1")).await,
    ];
    away.cut().await;
    delete().await;
    away.reconnect().await;
    for (edge, watch) in [&connected, &away].into_iter().zip(&mut watches) {
        assert_eq!([watch.next_line().await, watch.next_line().await], ["ADDED one", "DELETED one"]);
        assert_eq!(watch.next().await, None);
        edge.api.get(&format!("{CRONTABS}?resourceVersion=0")).await.expect(404);
    }

    world.cluster.create_crd(&crontab_crd()).await;
    for edge in [&connected, &away] {
        assert_eq!(edge.api.get(CRONTABS).await.ok()["kind"], "CronTabList");
    }
    away.cut().await;
    // The cloud is stopped meanwhile, so its informer never sees a 404.
    let mut world = world;
    world.cloud.process.signal(Signal::SIGSTOP);
    world.admin.delete(&definition).await.ok();
    until("the CRD is gone", async || world.admin.get(&definition).await.code == 404).await;
    let mut other = crd("crontabs", "Schedule", "Timetable");
    other["spec"]["versions"][0]["additionalPrinterColumns"] =
        json!([{ "name": "Of", "type": "string", "jsonPath": ".spec.of" }]);
    world.cluster.create_crd(&other).await;
    world.cloud.process.signal(Signal::SIGCONT);
    away.reconnect().await;
    for edge in [&connected, &away] {
        until("the kind is the new one", async || {
            edge.api.get(&format!("{CRONTABS}?resourceVersion=0")).await.json()["kind"] == "Timetable"
        })
        .await;
    }
    world.admin.post(CRONTABS, &custom("Schedule", "two")).await.ok();
    world.converged(&connected, CRONTABS).await;
    connected.restart_offline().await;
    let table = connected.api.get_as(CRONTABS, "application/json;as=Table;v=v1;g=meta.k8s.io").await.ok();
    assert_eq!(table["rows"][0]["cells"], json!(["two", "two"]));
}

#[tokio::test]
async fn a_client_is_asked_to_retry_when_the_apiserver_asks_for_that() {
    let (world, gate) = World::gated(&[]).await;
    let edge = world.edge("a").await;
    let bearer = edge.api.with_token(&world.cluster.token);
    // The caller's own read, a review, the informer's list and watch, and the check of a token.
    for part in ["configmaps", "accessreviews", "limit=500", "watch=true&allowWatchBookmarks", "selfsubjectreviews"] {
        gate.set(move |head| if head.uri.to_string().contains(part) { Action::Throttle } else { Action::Pass });
        let api = if part == "selfsubjectreviews" { &bearer } else { &edge.api };
        for rest in ["", "/one", "?watch=1&timeoutSeconds=1"] {
            let answer = api.get(&format!("{CONFIGMAPS}{rest}")).await;
            assert_eq!((answer.code, answer.header("retry-after")), (429, Some("1")), "{part} {rest}: {answer:?}");
        }
    }
}

#[tokio::test]
async fn a_switch_to_a_restored_cluster_is_noticed_while_the_old_one_runs() {
    let (world, relay) = World::relayed().await;
    world.create(&["kept"]).await;
    let edge = world.edge("a").await;
    world.cluster.back_up().await;
    world.create(&["lost"]).await;
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await;
    watch.reach(&world.admin.items(CONFIGMAPS).await).await;

    // A replica whose clock is ahead deletes the others' Leases. That is no other cluster.
    let leases = "/apis/coordination.k8s.io/v1/namespaces/holdfast/leases";
    world.admin.delete(leases).await.ok();
    let restored = world.cluster.restore_beside().await;
    until("it has renewed its Lease", async || !world.admin.items(leases).await.is_empty()).await;
    assert!(!world.cloud.process.log().contains("connecting anew"));

    for name in ["new-1", "new-2", "new-3"] {
        restored.admin.post(CONFIGMAPS, &configmap(name, json!({}))).await.ok();
    }
    // As a load balancer or a DNS name does, it leaves the open connections where they are.
    relay.retarget(restored.address);
    let expected = restored.admin.items(CONFIGMAPS).await;
    until("the edge has the restored cluster's objects", async || {
        let answer = edge.api.get(&format!("{CONFIGMAPS}?resourceVersion=0")).await;
        answer.code == 200 && answer.json()["items"].as_array() == Some(&expected)
    })
    .await;
    edge.api.post(CONFIGMAPS, &configmap("written", json!({}))).await.ok();
    restored.admin.get(&format!("{CONFIGMAPS}/written")).await.ok();
}
