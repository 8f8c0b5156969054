//! Shops do the cluster no harm, however many are offline.

use holdfast_proto::wire::Body;
use holdfast_tests::api::Api;
use holdfast_tests::cloud::join_token;
use holdfast_tests::cluster::NAMESPACE;
use holdfast_tests::objects::{deployment, labels, pod_spec};
use holdfast_tests::process::{Process, program, run};
use holdfast_tests::raw::Identity;
use holdfast_tests::{World, released, repository, until};
use reqwest::Method;
use serde_json::{Value, json};

const DNS: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/holdfast-dns";
const EDGE_NODES: &str = "/apis/holdfast.io/v1alpha1/edgenodes";
const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/namespaces/default/pods";

async fn start() -> World {
    World::with(&json!({ "kubelet": { "enabled": true }, "replicas": 0 }), &["--autonomy"]).await
}

/// A Node whose kubelet has reported once.
async fn create_node(admin: &Api, name: &str, labels: Value, taints: Value) {
    let ready = json!({ "type": "Ready", "status": "True", "lastHeartbeatTime": "2026-01-01T00:00:00Z" });
    let status = json!({ "conditions": [ready], "capacity": { "pods": "110", "cpu": "4", "memory": "4Gi" } });
    let node =
        json!({ "metadata": { "name": name, "labels": labels }, "spec": { "taints": taints }, "status": status });
    admin.post(NODES, &node).await.ok();
}

/// As an earlier release has left it: joined, and with the one label.
async fn create_shop(admin: &Api, name: &str) {
    create_node(admin, name, json!({ "holdfast.io/edge": "true" }), json!([])).await;
    let spec = json!({ "key": { "sha256": "0", "kubelet": true } });
    let edge =
        json!({ "apiVersion": "holdfast.io/v1alpha1", "kind": "EdgeNode", "metadata": { "name": name }, "spec": spec });
    admin.post(EDGE_NODES, &edge).await.ok();
}

async fn start_controllers(world: &World, flags: &[&str]) -> Process {
    world.cluster.start_controller("kube-controller-manager", flags).await
}

#[tokio::test]
async fn only_pods_that_tolerate_it_come_to_a_new_node_unless_its_token_says_otherwise() {
    let world = start().await;
    let mut print = world.cluster.command(program("holdfast-edge"));
    print.args(["kubelet-config", "--tls-listen=169.254.20.1:10443", "--node-name=shop"]);
    let usual: Value = serde_json::from_str(&run(print).await.success()).unwrap();

    for (flags, is_untainted) in [(&["--kubelet", "--no-taint"][..], true), (&["--kubelet"], false)] {
        let device = Identity::joining("shop", &join_token(&world.cluster, "shop", flags).await);
        for binds in [false, true, false] {
            let Body::PreflightResult(checked) = device.preflight(world.cloud.address, binds).await else { panic!() };
            assert_eq!(checked.untainted, is_untainted);
        }
    }

    let controllers = ["--controllers=nodelifecycle,deployment,replicaset", "--node-monitor-grace-period=1h"];
    let _controllers = start_controllers(&world, &controllers).await;
    let _scheduler = world.cluster.start_controller("kube-scheduler", &[]).await;
    create_node(&world.admin, "shop", json!({ "holdfast.io/edge": "true" }), usual["registerWithTaints"].clone()).await;
    create_node(&world.admin, "cloud", json!({}), json!([])).await;
    until("both take pods", async || !world.admin.get(NODES).await.text().contains("not-ready")).await;
    let mut ordinary = deployment("ordinary");
    ordinary["spec"]["replicas"] = 4.into();
    world.admin.post("/apis/apps/v1/namespaces/default/deployments", &ordinary).await.ok();
    let mut spec: Value = serde_saphyr::from_str(&holdfast_tests::yaml_in("guides/workloads.md")[0]).unwrap();
    spec["containers"] = pod_spec()["containers"].take();
    world.admin.post(PODS, &json!({ "metadata": { "name": "till" }, "spec": spec })).await.ok();
    let on = async |node: &str| world.admin.items(&format!("{PODS}?fieldSelector=spec.nodeName={node}")).await.len();
    until("four pods are in the cloud, and the till is in the shop", async || {
        (on("cloud").await, on("shop").await) == (4, 1)
    })
    .await;
}

#[tokio::test]
async fn a_cloud_node_fails_over_as_fast_with_fifty_offline_shops_as_with_none() {
    let world = start().await;
    for number in 0..50 {
        create_shop(&world.admin, &format!("a-shop-{number}")).await;
    }
    let kept_out = format!("{NODES}?labelSelector=node.kubernetes.io/exclude-from-external-load-balancers");
    until("no load balancer takes a shop", async || world.admin.items(&kept_out).await.len() == 50).await;
    for name in ["cloud-1", "cloud-2", "dead"] {
        create_node(&world.admin, name, json!({}), json!([])).await;
    }
    // At this rate a zone has one eviction at once, and no second within the test.
    let flags = [
        "--controllers=nodelifecycle",
        "--kube-api-qps=1000",
        "--node-eviction-rate=0.001",
        "--node-monitor-grace-period=4s",
        "--node-monitor-period=1s",
    ];
    let _controllers = start_controllers(&world, &flags).await;
    let report = async |names: &[&str]| {
        let now = format!("{:.0}", k8s_openapi::jiff::Timestamp::now());
        let status =
            json!({ "status": { "conditions": [{ "type": "Ready", "status": "True", "lastHeartbeatTime": now }] } });
        for name in names {
            world.admin.patch(&format!("{NODES}/{name}/status"), &status).await.ok();
        }
    };
    until("all shops are offline", async || {
        report(&["cloud-1", "cloud-2", "dead"]).await;
        world.admin.items(&kept_out).await.iter().all(|shop| shop["status"]["conditions"][0]["status"] == "Unknown")
    })
    .await;
    until("the dead node's pods are evicted", async || {
        report(&["cloud-1", "cloud-2"]).await;
        world.admin.get(&format!("{NODES}/dead")).await.ok()["spec"]["taints"].to_string().contains("NoExecute")
    })
    .await;

    // An operator may take these labels away, but not the one that marks an edge's Node.
    let shop = format!("{NODES}/a-shop-0");
    let without = json!({ "node.kubernetes.io/exclude-from-external-load-balancers": null, "holdfast.io/edge": null });
    world.admin.patch(&shop, &labels(without)).await.ok();
    until("it is back", async || world.admin.get(&shop).await.ok()["metadata"]["labels"]["holdfast.io/edge"] == "true")
        .await;
    assert_eq!(world.admin.items(&kept_out).await.len(), 49);
}

#[tokio::test]
async fn a_cloud_provider_cannot_delete_an_edges_node_and_a_person_can() {
    let world = start().await;
    create_shop(&world.admin, "shop").await;
    create_node(&world.admin, "cloud", json!({}), json!([])).await;
    let delete = async |user: &str, node: &str| {
        let headers = [("impersonate-user", user.into()), ("impersonate-group", "system:masters".into())];
        world.admin.with_headers(&headers).delete(&format!("{NODES}/{node}?dryRun=All")).await
    };
    for controller in [
        "system:serviceaccount:kube-system:node-controller",
        "system:serviceaccount:hetzner:hcloud-cloud-controller-manager",
        "system:cloud-controller-manager",
        "system:kube-controller-manager",
        "k3s-cloud-controller-manager",
        "eks:cloud-controller-manager",
        "aksService",
    ] {
        until(&format!("{controller} is refused"), async || {
            delete(controller, "shop").await.text().contains("only be offline")
        })
        .await;
        delete(controller, "cloud").await.ok();
    }
    for person in ["admin", "system:admin", "kubernetes-admin", "someone@example.com"] {
        delete(person, "shop").await.ok();
    }
}

#[tokio::test]
async fn helm_waits_for_no_offline_shop_and_no_upgrade_replaces_its_dns_pod() {
    let old = released::LAST.chart();
    let cluster = holdfast_tests::cluster::Cluster::start().await;
    let values = json!({ "kubelet": { "enabled": true }, "dns": { "enabled": true }, "replicas": 0 });
    cluster.install_chart(&old, &values).await;
    join_token(&cluster, "shop-to-come", &[]).await;
    create_shop(&cluster.admin, "shop").await;
    let flags = ["--controllers=daemonset,deployment,replicaset,garbagecollector,disruption"];
    let _controllers = cluster.start_controller("kube-controller-manager", &flags).await;
    let admin = cluster.admin.clone();
    let pods = async || {
        let pods = admin.items("/api/v1/namespaces/kube-system/pods").await;
        let staying = pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        staying.map(|pod| pod["metadata"]["uid"].clone()).collect::<Vec<_>>()
    };
    until("the shop has its pod", async || pods().await.len() == 1).await;
    let (first_pod, first) = (pods().await, admin.get(DNS).await.ok());

    let mut world = World::on(cluster, &values, &["--autonomy"]).await;
    until("the hub has taken it over", async || admin.get(DNS).await.text().contains("ownerReferences")).await;
    assert_eq!(admin.get(DNS).await.ok()["spec"], first["spec"]);
    let chart = repository().join("deploy/helm/holdfast");
    let upgrade = async |settings: &str| {
        let settings = format!("--set=kubelet.enabled=true,replicas=0,{settings}");
        let words =
            ["upgrade", "holdfast", chart.to_str().unwrap(), "-n", NAMESPACE, "--wait", "--timeout=40s", &settings];
        world.cluster.run("helm", &words).await.success();
    };
    upgrade("dns.image=example.com/dns:2,dns.pullSecrets[0].name=registry").await;
    until("new pods get the new image", async || admin.get(DNS).await.text().contains("example.com/dns:2")).await;
    assert_eq!(pods().await, first_pod);

    // The hub may write what the chart says, and nothing else.
    let thief = admin.with_token(&world.cluster.token(NAMESPACE, "holdfast-cloud").await);
    for spec in [
        json!({ "template": { "spec": { "nodeSelector": null } } }),
        json!({ "template": { "spec": { "hostPID": true } } }),
        json!({ "template": { "spec": { "containers": [{ "name": "coredns", "image": "example.com/other:1" }] } } }),
        json!({ "template": { "metadata": { "labels": { "k8s-app": "kube-dns" } } } }),
        json!({ "updateStrategy": { "type": "RollingUpdate" } }),
    ] {
        assert!(thief.patch(DNS, &json!({ "spec": spec })).await.expect(403).contains("ValidatingAdmissionPolicy"));
    }

    // With a wider selector it would adopt other pods, and delete them.
    let mut wider = admin.get(DNS).await.ok();
    wider["metadata"] = json!({ "name": "holdfast-dns" });
    wider["spec"]["selector"] = json!({ "matchExpressions": [{ "key": "any", "operator": "DoesNotExist" }] });
    world.cloud.process.kill();
    admin.delete(DNS).await.ok();
    let apply = format!("{DNS}?fieldManager=thief");
    let applied = thief.send(Method::PATCH, &apply, "application/apply-patch+yaml", wider.to_string()).await;
    assert!(applied.expect(403).contains("ValidatingAdmissionPolicy"));
    world.cloud.restart().await;
    until("the hub makes it", async || admin.get(DNS).await.code == 200).await;
    admin.delete(DNS).await.ok();
    until("the hub makes it again", async || admin.get(DNS).await.text().contains("example.com/dns:2")).await;
    upgrade("dns.enabled=false").await;
    until("it goes with the chart's value", async || admin.get(DNS).await.code == 404).await;
}

#[tokio::test]
async fn the_hub_makes_the_charts_kube_proxy_and_no_other() {
    let path = DNS.replace("holdfast-dns", "holdfast-kube-proxy");
    let mut values = json!({ "kubelet": { "enabled": true } });
    values["kubeProxy"] =
        json!({ "enabled": true, "config": { "mode": "nftables" }, "pullSecrets": [{ "name": "a" }] });
    let cluster = holdfast_tests::cluster::Cluster::with_flags(&["--allow-privileged"]).await;
    let world = World::on(cluster, &values, &[]).await;
    until("the hub has made it", async || world.admin.get(&path).await.code == 200).await;
    let version = world.admin.get("/version").await.ok()["gitVersion"].take();
    let image = world.admin.get(&path).await.ok()["spec"]["template"]["spec"]["containers"][0]["image"].take();
    assert_eq!(image.as_str().unwrap().rsplit_once("/kube-proxy:").unwrap().1, version);
    let config = world.admin.get("/api/v1/namespaces/kube-system/configmaps/holdfast-kube-proxy").await.ok();
    assert!(config["data"]["config.json"].as_str().unwrap().contains(r#""mode":"nftables""#));

    let thief = world.admin.with_token(&world.cluster.token(NAMESPACE, "holdfast-cloud").await);
    let on_any_node = json!({ "spec": { "template": { "spec": { "nodeSelector": null } } } });
    // A new policy takes a moment to count.
    let trial = format!("{path}?dryRun=All");
    until("the policy counts", async || thief.patch(&trial, &on_any_node).await.code == 403).await;
    assert!(thief.patch(&path, &on_any_node).await.expect(403).contains("ValidatingAdmissionPolicy"));
}
