//! What the apiserver serves, and its watch does not tell in the usual way.

use std::sync::Arc;
use std::time::Duration;

use holdfast_tests::api::{Api, name, version};
use holdfast_tests::cluster::Cluster;
use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, CRDS, CRONTABS, GROUP, crontab_crd, custom, labels, rule};
use holdfast_tests::world::access;
use holdfast_tests::{World, until};
use serde_json::{Value, json};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

async fn cells(api: &Api, path: &str) -> Value {
    api.get_as(&format!("{path}?resourceVersion=0"), TABLE).await.json()["rows"][0]["cells"].take()
}

#[tokio::test]
async fn events_that_expire_in_one_version_all_go_and_go_at_once() {
    const EVENTS: &str = "/api/v1/namespaces/default/events";
    let cluster = Cluster::with_flags(&["--event-ttl=20s"]).await;
    let (world, gate) = World::gated_on(cluster, &access(&[rule("", "events", "get list watch")]), &[]).await;
    let drip = Action::Drip(Duration::from_millis(200));
    gate.set(move |head| if head.uri.to_string().contains("watch=true") { drip.clone() } else { Action::Pass });
    let mut edge = world.edge("a").await;
    let create = async |number| {
        let about = json!({ "kind": "Pod", "namespace": "default", "name": "till" });
        world
            .admin
            .post(EVENTS, &json!({ "metadata": { "name": format!("e{number}") }, "involvedObject": about }))
            .await
            .ok()
    };
    futures::future::join_all((0..5).map(create)).await;
    let scope = format!("{EVENTS}?fieldSelector=involvedObject.name=till");
    let before = edge.api.get(&scope).await.ok();
    assert_eq!(before["items"].as_array().unwrap().len(), 5);
    let from = |version| format!("{scope}&watch=1&resourceVersion={version}");
    let mut direct = world.admin.watch(&from(version(&before))).await;

    until("they have expired", async || {
        let count = edge.api.items(&format!("{scope}&resourceVersion=0")).await.len();
        assert!(count == 5 || count == 0, "the cluster never had {count}");
        count == 0
    })
    .await;
    let mut versions = Vec::new();
    for _ in 0..5 {
        versions.push(version(&direct.next().await.unwrap()["object"]));
    }
    assert_eq!(versions, [versions[0]; 5], "etcd has deleted them in one version");

    edge.restart_offline().await;
    let events_from = async |version| edge.api.watch(&(from(version) + "&timeoutSeconds=1")).await.rest().await;
    let deletions = events_from(version(&before)).await;
    assert_eq!(deletions.iter().map(|it| it["type"].as_str().unwrap()).collect::<Vec<_>>(), ["DELETED"; 5]);
    for (taken, last) in deletions.iter().enumerate() {
        let resumed = events_from(version(&last["object"])).await;
        assert!(resumed.ends_with(&deletions[taken + 1..]), "after {}: {resumed:?}", name(&last["object"]));
    }
    assert_eq!(events_from(versions[0]).await, [] as [Value; 0]);
    let page = edge.api.get(&format!("{scope}&limit=2")).await.ok();
    assert_eq!((version(&page), &page["items"]), (versions[0], &json!([])));
}

#[tokio::test]
async fn an_edited_crd_changes_cells_defaults_and_warnings() {
    let world = World::start().await;
    let mut crd = crontab_crd();
    let served = &mut crd["spec"]["versions"][0];
    served["additionalPrinterColumns"] =
        json!([{ "name": "Of", "type": "string", "description": "Its own words", "jsonPath": ".spec.of" }]);
    let mut served = served.clone();
    world.cluster.create_crd(&crd).await;
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    let (connected, mut away) = (world.edge("a").await, world.edge("b").await);
    for edge in [&connected, &away] {
        until("it is held", async || cells(&edge.api, CRONTABS).await == json!(["one", "one"])).await;
    }
    let edit = async |served: &Value| {
        world.admin.patch(&format!("{CRDS}/crontabs.{GROUP}"), &json!({ "spec": { "versions": [served] } })).await.ok()
    };

    // The columns' definitions stay the same, and so do the objects.
    away.cut().await;
    served["additionalPrinterColumns"][0]["jsonPath"] = json!(".metadata.namespace");
    edit(&served).await;
    for edge in [&connected, &away] {
        edge.reconnect().await;
        until("the cell is new", async || cells(&edge.api, CRONTABS).await == json!(["one", "default"])).await;
    }

    served["schema"]["openAPIV3Schema"]["properties"] = json!({ "size": { "type": "integer", "default": 3 } });
    edit(&served).await;
    let one = format!("{CRONTABS}/one?resourceVersion=0");
    until("the default shows", async || connected.api.get(&one).await.json()["size"] == 3).await;

    (served["deprecated"], served["deprecationWarning"]) = (json!(true), json!("use \"v2\""));
    edit(&served).await;
    until("the warning shows", async || away.api.get(&one).await.header("warning").is_some()).await;
    away.restart_offline().await;
    for rest in ["?", "/one?", "/absent?", "?watch=1&timeoutSeconds=1&"] {
        let path = format!("{CRONTABS}{rest}resourceVersion=0");
        let (expected, actual) = (world.admin.get(&path).await, away.api.get(&path).await);
        assert_eq!((actual.code, actual.header("warning")), (expected.code, expected.header("warning")), "{path}");
    }
}

#[tokio::test]
async fn an_upgraded_apiserver_changes_cells() {
    let (world, gate) = World::gated(&[]).await;
    world.create(&["one"]).await;
    let edge = world.edge("a").await;
    assert_eq!(cells(&edge.api, CONFIGMAPS).await[1], 1);
    // Behind a load balancer, an upgrade need not break a watch.
    let replace = |old: &'static str, new: &'static str| {
        Action::Edit(Arc::new(move |body| String::from_utf8_lossy(&body).replace(old, new).into()))
    };
    gate.set(move |head| match head.uri.to_string() {
        target if target == "/version" => replace("\"minor\": \"", "\"minor\": \"1"),
        target if target.contains("limit=500") => replace("[\"one\",1,", "[\"one\",7,"),
        _ => Action::Pass,
    });
    until("the cell is new", async || cells(&edge.api, CONFIGMAPS).await[1] == 7).await;
}

#[tokio::test]
async fn what_the_apiserver_adds_on_a_read_is_there_after_a_change() {
    let resources = "services persistentvolumeclaims endpoints";
    let world = World::with(&access(&[rule("", resources, "get list watch")]), &[]).await;
    let edge = world.edge("a").await;
    let source = json!({ "kind": "PersistentVolumeClaim", "name": "other" });
    let size = json!({ "requests": { "storage": "1Gi" } });
    let external = json!({ "type": "ExternalName", "externalName": "example.com", "internalTrafficPolicy": "Cluster" });
    let cases = [
        ("services", "Service", "old", json!({ "clusterIP": "10.96.0.77", "ports": [{ "port": 80 }] })),
        ("services", "Service", "external", external),
        (
            "persistentvolumeclaims",
            "PersistentVolumeClaim",
            "claim",
            json!({ "accessModes": ["ReadWriteOnce"], "resources": size, "dataSource": source }),
        ),
    ];
    for (plural, kind, name, spec) in cases {
        let list = format!("/api/v1/namespaces/default/{plural}");
        edge.api.get(&list).await.ok();
        let metadata =
            json!({ "namespace": "default", "name": name, "uid": name, "creationTimestamp": "2020-01-01T00:00:00Z" });
        let key = format!("{}/default/{name}", plural.replace("services", "services/specs"));
        world
            .cluster
            .put_in_etcd(&key, &json!({ "apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec }))
            .await;
        let path = format!("{list}/{name}");
        for _ in ["as it was stored", "after a patch of its status"] {
            assert_eq!(edge.api.get(&path).await.ok(), world.admin.get(&path).await.ok());
            assert_eq!(edge.api.get_as(&path, TABLE).await.ok(), world.admin.get_as(&path, TABLE).await.ok());
            world.admin.patch(&format!("{path}/status"), &labels(json!({ "a": "1" }))).await.ok();
        }
    }

    // Since Kubernetes 1.33 these come with a warning.
    let endpoints = "/api/v1/namespaces/default/endpoints";
    assert_eq!(edge.api.get(endpoints).await.header("warning"), world.admin.get(endpoints).await.header("warning"));
}
