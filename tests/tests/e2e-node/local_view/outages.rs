//! The view through outages, restarts and faults.

use std::collections::BTreeMap;

use holdfast_tests::api::{Watch, name, version};
use holdfast_tests::edge::POD_STATUS;
use holdfast_tests::objects::pod_spec;
use holdfast_tests::shim::Shim;
use holdfast_tests::until;
use http::Method;
use serde_json::{Value, json};

use super::{Bench, DEFAULT, SLICES, STRATEGIC, is_local, report, status};

const POD: &str = "/api/v1/namespaces/default/pods/db";
pub(super) const OF_DB: &str = "labelSelector=kubernetes.io/service-name=db";

pub(super) fn running(is_ready: bool, address: &str) -> Value {
    status("Running", is_ready, &[address.into()])
}

/// The addresses that get traffic.
pub(super) fn ready<'a>(slices: impl IntoIterator<Item = &'a Value>) -> Vec<&'a str> {
    let endpoints = slices.into_iter().flat_map(|slice| slice["endpoints"].as_array()).flatten();
    endpoints.filter(|it| it["conditions"]["ready"] == true).map(|it| it["addresses"][0].as_str().unwrap()).collect()
}

/// What kube-proxy knows of the Service `db`.
pub(super) struct Proxy {
    slices: BTreeMap<String, Value>,
    pub version: u64,
    pub watch: Watch,
}

impl Proxy {
    pub async fn start(bench: &Bench) -> Self {
        let list = bench.edge.api.get(&format!("{SLICES}?{OF_DB}")).await.ok();
        let slices = list["items"].as_array().unwrap().iter().map(|it| (name(it).into(), it.clone())).collect();
        Self { slices, version: version(&list), watch: Self::watch(bench, version(&list)).await }
    }

    async fn watch(bench: &Bench, from: u64) -> Watch {
        bench.edge.api.watch(&format!("{SLICES}?{OF_DB}&watch=1&allowWatchBookmarks=true&resourceVersion={from}")).await
    }

    pub async fn resume(&mut self, bench: &Bench) {
        self.watch = Self::watch(bench, self.version).await;
    }

    /// Takes in one change, and gives the addresses that get traffic after it.
    pub async fn next(&mut self) -> Vec<&str> {
        let mut event = self.watch.next().await.unwrap();
        while event["type"] == "BOOKMARK" {
            assert!(version(&event["object"]) >= self.version, "{event}");
            event = self.watch.next().await.unwrap();
        }
        let slice = event["object"].take();
        self.version = version(&slice);
        self.slices.remove(name(&slice));
        self.slices.extend((event["type"] != "DELETED").then(|| (name(&slice).into(), slice)));
        ready(self.slices.values())
    }

    /// Resumes, and must be told to list again.
    pub async fn expect_expired(&mut self, bench: &Bench) {
        self.resume(bench).await;
        assert_eq!(self.watch.next().await.unwrap()["object"]["code"], 410);
    }
}

impl Bench {
    /// With the Service `db`, whose one pod is ready at 10.244.0.1.
    pub(super) async fn with_database() -> Self {
        let bench = Self::start().await;
        let service = json!({ "selector": { "app": "db" }, "ports": [{ "port": 5432 }] });
        bench.create("services", "db", json!({}), service).await;
        let mut pod = pod_spec();
        pod["nodeName"] = "a".into();
        bench.create("pods", "db", json!({ "app": "db" }), pod).await;
        bench.pods_are_kept().await;
        report(&bench.kubelet, "db", &running(true, "10.244.0.1")).await.ok();
        bench.agrees(|slices| ready(slices) == ["10.244.0.1"]).await;
        bench
    }

    pub(super) async fn slices_of_db(&self) -> Vec<Value> {
        self.edge.api.items(&format!("{SLICES}?{OF_DB}")).await
    }

    /// As the node controller does when a node is silent.
    async fn mark_not_ready(&self) {
        let mark = json!({ "status": { "conditions": [{ "type": "Ready", "status": "False" }] } });
        self.world.admin.send(Method::PATCH, &format!("{POD}/status"), STRATEGIC, mark.to_string()).await.ok();
        until("the controller follows", async || ready(&self.world.admin.items(SLICES).await).is_empty()).await;
    }
}

#[tokio::test]
async fn a_ready_pod_is_never_missing_from_an_offline_reboot_until_the_cluster_agrees() {
    let mut bench = Bench::with_database().await;
    let (mut proxy, pod) = (Proxy::start(&bench).await, bench.kubelet.get(POD).await.ok());
    bench.edge.cut().await;
    bench.mark_not_ready().await;
    report(&bench.kubelet, "db", &running(false, "10.244.0.2")).await.expect(503);
    assert_eq!(proxy.next().await, [""; 0]);
    // Against the stored pod, which is ready, this patch has no word of readiness.
    report(&bench.kubelet, "db", &running(true, "10.244.0.2")).await.expect(503);
    let before = bench.slices_of_db().await;
    assert!(is_local(&before[0]));
    assert_eq!(bench.kubelet.get(POD).await.ok(), pod, "pods stay the cluster's");

    bench.edge.restart_offline().await;
    assert_eq!(bench.slices_of_db().await, before);
    proxy.resume(&bench).await;
    assert_eq!(proxy.next().await, ["10.244.0.2"]);

    // The cluster's news arrives between the kubelet's get and its patch, and the link falls again.
    let patch = super::difference(&bench.kubelet.get(POD).await.ok(), &running(true, "10.244.0.2")).to_string();
    bench.edge.reconnect().await;
    assert_eq!(proxy.next().await, ["10.244.0.2"]);
    bench.edge.api.get(&format!("{DEFAULT}/services")).await.ok();
    assert!(bench.kubelet.get("/api/v1/pods?fieldSelector=spec.nodeName=a").await.is_fresh());
    bench.edge.cut().await;
    bench.kubelet.send(Method::PATCH, &format!("{POD}/status"), STRATEGIC, patch).await.expect(503);
    assert_eq!(ready(&bench.slices_of_db().await), ["10.244.0.2"]);

    bench.edge.reconnect().await;
    report(&bench.kubelet, "db", &running(true, "10.244.0.2")).await.ok();
    bench.agrees(|slices| ready(slices) == ["10.244.0.2"]).await;
    while proxy.slices.values().any(is_local) {
        assert_eq!(proxy.next().await, ["10.244.0.2"]);
    }

    bench.world.admin.delete(&format!("{POD}?gracePeriodSeconds=0")).await.ok();
    bench.agrees(|slices| ready(slices).is_empty()).await;
    bench.edge.wait_until_gone(POD_STATUS, "10.244").await;
}

#[tokio::test]
async fn local_status_outlasts_bad_patches_and_the_replica() {
    let mut bench = Bench::with_database().await;
    let (path, shim) = (format!("{POD}/status"), Shim::install(&mut bench.edge.setup).await);
    bench.edge.restart_offline().await;
    report(&bench.kubelet, "db", &running(true, "10.244.0.2")).await.expect(503);
    let (good, deep) = (bench.slices_of_db().await, "[".repeat(100_000));
    let bad = [
        (STRATEGIC, "{", "no JSON object"),
        (STRATEGIC, &deep, "no JSON object"),
        (
            STRATEGIC,
            r#"{"status":{"conditions":[{"type":"Ready","status":"False"}],"podIP":"nowhere"}}"#,
            "no IP address",
        ),
        (STRATEGIC, r#"{"status":{"conditions":7}}"#, "no list"),
        (STRATEGIC, r#"{"metadata":{"uid":"other"},"status":null}"#, "another pod"),
        ("application/json-patch+json", r#"[{"op":"remove","path":"/status"}]"#, "no merge patch"),
    ];
    for (kind, body, cause) in bad.iter().chain(&bad) {
        bench.kubelet.send(Method::PATCH, &path, kind, body.to_string()).await.expect(503);
        assert_eq!(bench.edge.process.log().matches(cause).count(), 1, "{cause}");
        assert_eq!(bench.slices_of_db().await, good);
    }
    let unready = json!({ "status": running(false, "10.244.0.3") }).to_string();
    bench.edge.api.send(Method::PATCH, &path, STRATEGIC, unready.clone()).await.expect(503);
    bench.kubelet.send(Method::PATCH, &format!("{path}?dryRun=All"), STRATEGIC, unready).await.expect(503);
    assert_eq!(bench.slices_of_db().await, good, "only the kubelet's own word counts");
    bench.edge.reconnect().await;
    bench.kubelet.send(Method::PATCH, &path, STRATEGIC, "{").await.expect(400);

    bench.edge.process.kill();
    for file in ["edge.db", "edge.db-wal", "edge.db-shm"] {
        std::fs::remove_file(bench.edge.setup.data.join(file)).unwrap();
    }
    bench.edge.restart().await;
    bench.edge.online().await;
    bench.kubelet.get("/api/v1/pods?fieldSelector=spec.nodeName=a").await.ok();
    until("the view is back", async || bench.edge.status().await["localView"] == true).await;
    assert_eq!(ready(&bench.slices_of_db().await), ["10.244.0.2"]);

    // On a full disk readers get the cluster's slices, and no watch goes on from one kind to the other.
    let mut proxy = Proxy::start(&bench).await;
    shim.set_disk_full(true);
    bench.mark_not_ready().await;
    proxy.watch.rest().await;
    proxy.expect_expired(&bench).await;
    let mut proxy = Proxy::start(&bench).await;
    assert!(ready(proxy.slices.values()).is_empty());
    report(&bench.kubelet, "db", &running(false, "10.244.0.4")).await.ok();
    assert!(proxy.next().await.is_empty());
    report(&bench.kubelet, "db", &running(true, "10.244.0.4")).await.ok();
    assert_eq!(proxy.next().await, ["10.244.0.4"]);
    // A kill leaves the edge no time to tell that watcher anything.
    bench.edge.process.kill();
    shim.set_disk_full(false);
    bench.edge.restart_offline().await;
    proxy.expect_expired(&bench).await;
    // A reflector lists with its last version, which the edge has not reached, and after a 410 without one.
    bench.edge.api.get(&format!("{SLICES}?resourceVersion={}", proxy.version)).await.expect(410);
    report(&bench.kubelet, "db", &running(true, "10.244.0.4")).await.expect(503);
    until("the view follows again", async || ready(&bench.slices_of_db().await) == ["10.244.0.4"]).await;
}

#[tokio::test]
async fn without_the_view_readers_get_the_clusters_slices() {
    let mut bench = Bench::with_database().await;
    bench
        .create("services", "idle", json!({}), json!({ "selector": { "app": "idle" }, "ports": [{ "port": 80 }] }))
        .await;
    bench.agrees(|slices| slices.len() == 2).await;
    let (clusters, setup) = (bench.slices_of_db().await, bench.edge.setup.clone());
    bench.edge.cut().await;
    report(&bench.kubelet, "db", &running(true, "10.244.0.2")).await.expect(503);
    let mut proxy = Proxy::start(&bench).await;

    bench.edge.setup.flags.push("--local-view=false".into());
    bench.edge.restart_offline().await;
    report(&bench.kubelet, "db", &running(true, "10.244.0.3")).await.expect(503);
    assert_eq!(bench.slices_of_db().await, clusters);
    proxy.resume(&bench).await;
    assert_eq!(proxy.next().await, ["10.244.0.1"]);
    bench.edge.reconnect().await;
    bench.mark_not_ready().await;
    bench.agrees(|slices| ready(slices).is_empty()).await;
    assert_eq!(bench.edge.status().await["localView"], false);
    proxy.expect_expired(&bench).await;

    // The node controller's mark alone does not take a pod out, although no patch has been seen.
    bench.edge.setup = setup;
    bench.edge.restart().await;
    until("the view is back", async || ready(&bench.slices_of_db().await) == ["10.244.0.1"]).await;
}

#[tokio::test]
async fn the_api_service_leads_to_the_edge_and_slices_of_others_are_left_alone() {
    let mut bench = Bench::with_database().await;
    let slice = |name: &str, labels: Value| {
        let endpoints = json!([{ "addresses": ["192.0.2.1"], "nodeName": "a", "conditions": { "ready": true } }]);
        let (metadata, ports) = (json!({ "name": name, "labels": labels }), json!([{ "name": "https", "port": 6443 }]));
        json!({ "metadata": metadata, "addressType": "IPv4", "endpoints": endpoints, "ports": ports })
    };
    let by_hand =
        json!({ "kubernetes.io/service-name": "db", "endpointslice.kubernetes.io/managed-by": "example.com" });
    let by_hand = bench.world.admin.post(SLICES, &slice("by-hand", by_hand)).await.ok();
    bench
        .world
        .admin
        .post(SLICES, &slice("kubernetes", json!({ "kubernetes.io/service-name": "kubernetes" })))
        .await
        .ok();
    let of_proxies = format!("{DEFAULT}/services?labelSelector=!service.kubernetes.io/service-proxy-name");
    for path in [SLICES, &of_proxies] {
        assert!(bench.edge.api.get(path).await.is_fresh());
    }
    bench.edge.setup.flags.push("--cluster-domain=shops.example".into());
    bench.edge.restart_offline().await;

    assert_eq!(bench.edge.api.get(&format!("{SLICES}/by-hand")).await.ok(), by_hand);
    let api = bench.edge.api.get(&format!("{SLICES}/kubernetes")).await.ok();
    assert_eq!((ready([&api]), &api["ports"][0]["port"]), (vec!["127.0.0.1"], &json!(bench.address.port())));
    assert!(is_local(&api));
    let addresses = bench.edge.api.items(&of_proxies).await.into_iter().map(|mut it| it["spec"]["externalIPs"].take());
    assert_eq!(addresses.collect::<Vec<_>>(), [Value::Null, json!(["127.0.0.1"])]);

    let (server, ca) = (format!("--server=https://{}", bench.address), bench.edge.setup.data.join("local-ca.crt"));
    let names = ["10.96.0.1", "kubernetes.default.svc", "kubernetes.default.svc.shops.example"];
    for (host, is_named) in names.map(|it| (it, true)).into_iter().chain([("10.96.0.2", false)]) {
        let flags = [format!("--certificate-authority={}", ca.display()), format!("--tls-server-name={host}")];
        let output =
            bench.world.cluster.run("kubectl", &[&server, &flags[0], &flags[1], "get", "--raw=/healthz"]).await;
        assert_eq!(output.stdout == "ok", is_named, "{host}: {output:?}");
    }
}

#[tokio::test]
async fn damage_does_not_bring_the_clusters_old_addresses_back() {
    let mut bench = Bench::with_database().await;
    bench
        .create("services", "idle", json!({}), json!({ "selector": { "app": "idle" }, "ports": [{ "port": 80 }] }))
        .await;
    bench.agrees(|slices| slices.len() == 2).await;
    let (path, data) = (format!("{SLICES}/{}", name(&bench.slices_of_db().await[0])), bench.edge.setup.data.clone());
    let damage = |key: &str| {
        let sql =
            "UPDATE records SET data = x'00' WHERE id IN (SELECT record FROM objects WHERE CAST(key AS TEXT) LIKE ?)";
        assert!(rusqlite::Connection::open(data.join("edge.db")).unwrap().execute(sql, [key]).unwrap() > 0);
    };

    damage("default/idle-%");
    bench.edge.damage_ledger(POD_STATUS);
    std::fs::write(data.join("pod-status.json"), "\u{feff}{\"format\":").unwrap();
    bench.edge.restart_offline().await;
    assert!(bench.edge.process.log().contains("pod-status.json is ignored"));
    report(&bench.kubelet, "db", &running(true, "10.244.0.2")).await.expect(503);
    assert_eq!(ready([&bench.edge.api.get(&path).await.ok()]), ["10.244.0.2"]);

    damage("default/idle");
    bench.edge.restart_offline().await;
    assert_eq!(ready([&bench.edge.api.get(&path).await.ok()]), ["10.244.0.2"]);
}

#[tokio::test]
async fn a_pod_that_moves_between_slices_is_never_missing() {
    let mut bench = Bench::start().await;
    let port = |name| json!({ "ports": [{ "port": 80, "targetPort": name }] });
    let mut service = port("a");
    service["selector"] = json!({ "app": "db" });
    bench.create("services", "db", json!({}), service).await;
    // Only the second pod's port differs between the two names.
    for (number, [a, b]) in [[1, 1], [1, 2], [2, 2]].into_iter().enumerate() {
        let ports = json!([{ "name": "a", "containerPort": a }, { "name": "b", "containerPort": b }]);
        let spec = json!({ "nodeName": "a", "containers": [{ "name": "main", "image": "main:1", "ports": ports }] });
        bench.create("pods", &format!("db-{number}"), json!({ "app": "db" }), spec).await;
        bench.pods_are_kept().await;
        report(&bench.kubelet, &format!("db-{number}"), &running(true, &format!("10.244.0.{number}"))).await.ok();
    }
    bench.agrees(|slices| ready(slices).len() == 3 && slices.len() == 2).await;
    bench.controller.kill();
    let mut proxy = Proxy::start(&bench).await;
    for name in ["b", "a"] {
        bench.world.admin.patch(&format!("{DEFAULT}/services/db"), &json!({ "spec": port(name) })).await.ok();
        assert_eq!(proxy.next().await.len(), 4);
        assert_eq!(proxy.next().await.len(), 3);
    }
}
