//! What a node says of its pods, and of a reboot offline. The test is the kubelet, kube-proxy and the root helper.
//! The tests `node` and `vm` run the real ones.

use holdfast_tests::api::Api;
use holdfast_tests::cluster::Cluster;
use holdfast_tests::edge::Edge;
use holdfast_tests::process::{Process, free_address};
use holdfast_tests::tools::tool;
use holdfast_tests::{World, repository, until};
use http::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::sync::watch;

const DEFAULT: &str = "/api/v1/namespaces/default";
const EDGE_NODE: &str = "/apis/holdfast.io/v1alpha1/edgenodes/a";
const AS_KUBE_PROXY: &str = "/api/v1/services?watch=1&labelSelector=!service.kubernetes.io/service-proxy-name";

async fn create(world: &World, plural: &str, name: &str, spec: Value) -> Value {
    let object = json!({ "metadata": { "name": name }, "spec": spec });
    world.admin.post(&format!("{DEFAULT}/{plural}"), &object).await.ok()
}

fn pod(image: &str, volumes: Value) -> Value {
    json!({ "nodeName": "a", "serviceAccountName": "app", "containers": [{ "name": "main", "image": image }], "volumes": volumes })
}

async fn patch_status(kubelet: &Api, path: &str, status: Value) -> u16 {
    kubelet.get(path).await.ok();
    let patch = json!({ "status": status }).to_string();
    kubelet.send(Method::PATCH, &format!("{path}/status"), "application/strategic-merge-patch+json", patch).await.code
}

/// Answers each inspection with the findings that were last sent, and fails any other request.
fn play_helper(edge: &Edge, findings: Value) -> watch::Sender<Value> {
    let listener = UnixListener::bind(edge.setup.data.join("host.sock")).unwrap();
    let (sender, findings) = watch::channel(findings);
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let mut request = String::new();
            let _ = socket.read_to_string(&mut request).await;
            let reply =
                if request.contains("inspect") { json!({ "Ok": *findings.borrow() }) } else { json!({ "Err": "" }) };
            let _ = socket.write_all(reply.to_string().as_bytes()).await;
        }
    });
    sender
}

async fn lacks(edge: &Edge) -> Vec<String> {
    let lacks = edge.status().await["node"]["lacks"].as_array().cloned().unwrap_or_default();
    lacks
        .iter()
        .map(|it| format!("{}: {}", it["pod"].as_str().unwrap_or_default(), it["what"].as_str().unwrap()))
        .collect()
}

async fn condition(world: &World, kind: &str) -> Value {
    let conditions = world.admin.get(EDGE_NODE).await.ok()["status"]["conditions"].take();
    conditions.as_array().into_iter().flatten().find(|it| it["type"] == kind).cloned().unwrap_or_default()
}

/// With the chart's alerts.
async fn prometheus(world: &World) -> (Process, Api) {
    let target = world.cloud.admin.base.trim_start_matches("http://");
    let config = json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": [repository().join("deploy/helm/holdfast/alerts.yaml")],
        "scrape_configs": [{ "job_name": "hub", "static_configs": [{ "targets": [target] }] }],
    });
    std::fs::write(world.cluster.path("prometheus.yml"), config.to_string()).unwrap();
    let (address, mut command) = (free_address(), world.cluster.command(tool("prometheus").await));
    command.arg(format!("--web.listen-address={address}"));
    (Process::spawn(&mut command, world.cluster.path("prometheus.log")), Api::new(format!("http://{address}")))
}

#[tokio::test]
async fn a_node_says_before_the_outage_which_pods_would_not_start() {
    let (world, gate) = World::gated_on(Cluster::start().await, &json!({ "kubelet": { "enabled": true } }), &[]).await;
    create(&world, "serviceaccounts", "app", Value::Null).await;
    create(&world, "secrets", "present", Value::Null).await;
    let volumes = json!([
        { "name": "a", "secret": { "secretName": "present" } },
        { "name": "b", "configMap": { "name": "later" } },
        { "name": "c", "configMap": { "name": "never", "optional": true } },
        { "name": "d", "projected": { "sources": [{ "serviceAccountToken": { "path": "token" } }] } },
    ]);
    let till = create(&world, "pods", "till", pod("till:1", volumes)).await;
    create(&world, "pods", "latest", pod("example.com/sign", json!([]))).await;
    let (mut edge, address) = world.node_edge("a", &["--kubelet"]).await;
    let kubelet = edge.as_kubelet(address);
    assert_eq!(edge.status().await.get("node"), None);
    kubelet.post("/api/v1/nodes", &json!({ "metadata": { "name": "a" } })).await.ok();
    kubelet.get("/api/v1/nodes/a").await.ok();
    let of_device = [": no kube-proxy watches", ": the edge cannot tell, since `holdfast-edge host` does not run"];
    until("it names what all pods lack", async || {
        lacks(&edge).await.iter().zip(of_device).filter(|(lack, start)| lack.starts_with(start)).count() == 2
    })
    .await;
    let _proxy = edge.api.watch(AS_KUBE_PROXY).await;
    let running = json!({ till["metadata"]["uid"].as_str().unwrap(): ["main"] });
    let disk = |used| json!({ "path": "/var/lib", "usedPercent": used, "freeBytes": 1 << 30 });
    let findings = play_helper(&edge, json!({ "missingImages": ["till:1"], "running": running, "disk": disk(85) }));

    let expected = [
        "default/latest: the container main is not running",
        "default/latest: the container main pulls example.com/sign at each start, and that has not come through this edge",
        "default/till: a token of its service account is not stored",
        "default/till: the ConfigMap later does not exist",
        "default/till: the image till:1 is not on this device",
    ];
    until("the edge has what there is", async || lacks(&edge).await == expected).await;
    let status = edge.status_text().await;
    assert!(status.contains("would NOT survive a reboot offline") && status.contains(expected[4]), "{status}");
    until("the EdgeNode says so", async || condition(&world, "OfflineReady").await["message"] == expected.join("; "))
        .await;
    let table = world.cluster.run("kubectl", &["get", "edgenodes"]).await.success();
    assert!(table.trim_end().ends_with(" False"), "{table}");
    let (_prometheus, queries) = prometheus(&world).await;
    let is_raised = async || queries.get("/api/v1/alerts").await.text().contains("HoldfastNodeNotOfflineReady");
    until("the alert is pending", is_raised).await;
    until("so is that of the disk", async || {
        queries.get("/api/v1/alerts").await.text().contains("HoldfastNodeLowOnDisk")
    })
    .await;
    assert!(status.contains("low on room: 85% used"), "{status}");

    let other = json!({ "type": "Duplicate", "status": "False" });
    let add = json!([{ "op": "add", "path": "/status/conditions/-", "value": other }]).to_string();
    world.admin.send(Method::PATCH, &format!("{EDGE_NODE}/status"), "application/json-patch+json", add).await.ok();
    world.admin.delete(&format!("{DEFAULT}/pods/latest")).await.ok();
    world.create(&["later"]).await;
    findings.send_replace(json!({ "running": running, "disk": disk(84) }));
    let bound = json!({ "apiVersion": "v1", "kind": "Pod", "name": "till", "uid": till["metadata"]["uid"] });
    kubelet
        .post(&format!("{DEFAULT}/serviceaccounts/app/token"), &json!({ "spec": { "boundObjectRef": bound } }))
        .await
        .ok();
    until("nothing is missing", async || condition(&world, "OfflineReady").await["status"] == "True").await;
    until("the alert has ended", async || !is_raised().await).await;
    assert_eq!(condition(&world, "Duplicate").await, other);
    until("there is room", async || condition(&world, "LowDiskSpace").await["status"] == "False").await;

    edge.cut().await;
    let crashing =
        json!({ "name": "main", "restartCount": 3, "state": { "waiting": { "reason": "CrashLoopBackOff" } } });
    assert_eq!(
        patch_status(&kubelet, &format!("{DEFAULT}/pods/till"), json!({ "containerStatuses": [crashing] })).await,
        503
    );
    edge.restart().await;
    let _proxy = edge.api.watch(AS_KUBE_PROXY).await;
    let status = edge.status_text().await;
    let rows: Vec<_> = status.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in [
        "Reboot: this device would NOT survive a reboot offline",
        "default/till: the container main is crashing",
        "0/1 3 CrashLoopBackOff default/till",
        "0/1 0 Terminating default/latest",
    ] {
        assert!(rows.contains(&row.into()), "{status}");
    }
    let refusal = kubelet.get(&format!("{DEFAULT}/pods")).await.expect(503);
    assert!(refusal.contains("`kubectl get pods -A --field-selector spec.nodeName=a`"), "{refusal}");
    findings.send_replace(json!({ "missingImages": ["till:1"], "running": running }));
    assert_eq!(lacks(&edge).await[1..], [expected[4]]);

    edge.restart_without_store().await;
    assert_eq!(
        lacks(&edge).await[..3],
        [": its Node is not stored", ": the Services are not stored", ": its pods are not stored"]
    );
    // One write for each change, and none for what the EdgeNode shows already.
    assert!(gate.count("fieldManager=holdfast-cloud-OfflineReady") <= 4);
}

#[tokio::test]
async fn a_verdict_that_is_no_longer_given_becomes_unknown() {
    let world = World::with(&json!({ "kubelet": { "enabled": true } }), &["--recheck-interval=1s"]).await;
    let (mut edge, address) = world.node_edge("a", &["--kubelet"]).await;
    edge.as_kubelet(address).get("/api/v1/nodes/a").await.expect(404);
    until("it has given one", async || condition(&world, "OfflineReady").await["status"].is_string()).await;
    edge.setup.flags.clear();
    edge.restart().await;
    until("it is unknown", async || condition(&world, "OfflineReady").await["status"] == "Unknown").await;
}
