//! The kubelet's identity, its tokens and what its pods need. The test `node` runs a real one.

use std::fs;

use holdfast_tests::api::Api;
use holdfast_tests::cluster::Cluster;
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::{CONFIGMAPS, pod_spec, rule};
use holdfast_tests::process::{command, program, run};
use holdfast_tests::shim::Shim;
use holdfast_tests::{World, cloud, until};
use serde_json::{Value, json};

const DEFAULT: &str = "/api/v1/namespaces/default";

async fn create(world: &World, plural: &str, name: &str, mut object: Value) -> Value {
    object["metadata"] = json!({ "name": name });
    world.admin.post(&format!("{DEFAULT}/{plural}"), &object).await.ok()
}

/// A pod with the account `app`, which mounts a Secret of its own name.
async fn create_pod(world: &World, name: &str, node: &str) -> Value {
    create(world, "secrets", name, json!({ "stringData": { "a": "1" } })).await;
    let mut spec = pod_spec();
    (spec["nodeName"], spec["serviceAccountName"]) = (node.into(), "app".into());
    spec["volumes"] = json!([
        { "name": "a", "secret": { "secretName": name } },
        { "name": "b", "persistentVolumeClaim": { "claimName": "claim" } },
        { "name": "c", "projected": { "sources": [{ "serviceAccountToken": { "path": "token" } }] } },
    ]);
    create(world, "pods", name, json!({ "spec": spec })).await
}

/// The chart allows the nodes `a` and `plain`. The pod `mine` is on `a`, and `theirs` on `b`.
async fn world_with_two_pods() -> World {
    let world = World::with(&json!({ "kubelet": { "enabled": true, "nodeNames": ["a", "plain"] } }), &[]).await;
    for (pod, node) in [("mine", "a"), ("theirs", "b")] {
        create_pod(&world, pod, node).await;
    }
    world
}

#[tokio::test]
async fn a_node_needs_both_opt_ins() {
    let world = world_with_two_pods().await;
    for (name, flags, code, advice) in
        [("plain", &[][..], 403, "--kubelet"), ("b", &["--kubelet"], 503, "kubelet.nodeNames")]
    {
        let (edge, address) = world.node_edge(name, flags).await;
        assert!(edge.as_kubelet(address).get(&format!("{DEFAULT}/secrets/theirs")).await.expect(code).contains(advice));
    }

    until("the admin is told", async || world.admin.get("/api/v1/events").await.text().contains("kubelet.nodeNames"))
        .await;
}

#[tokio::test]
async fn a_node_reads_only_what_is_its_own() {
    let world = world_with_two_pods().await;
    let (edge, address) = world.node_edge("a", &["--kubelet"]).await;
    let node = edge.as_kubelet(address);
    node.get(&format!("{DEFAULT}/secrets/mine")).await.ok();
    // As the kubelet itself asks.
    let by_name = format!("{DEFAULT}/secrets?fieldSelector=metadata.name=mine");
    assert_eq!(node.items(&by_name).await.len(), 1);
    assert_eq!(node.watch(&format!("{by_name}&watch=1")).await.next_line().await, "ADDED mine");
    // Before Kubernetes 1.32 a node may list all pods.
    let pods = (world.cluster.minor_version().await >= 32).then_some("pods");
    for path in ["secrets/theirs", "secrets?fieldSelector=metadata.name=theirs", "secrets"].into_iter().chain(pods) {
        assert!(node.get(&format!("{DEFAULT}/{path}")).await.expect(403).contains("system:node:a"));
    }
    node.post("/api/v1/nodes", &json!({ "metadata": { "name": "b" } })).await.expect(403);
    node.post("/api/v1/nodes", &json!({ "metadata": { "name": "a" } })).await.ok();
    edge.api.get(&format!("{DEFAULT}/secrets/mine")).await.expect(403);

    // The TLS listener never acts as the edge, and never ignores a token.
    let stranger = Api::new(format!("https://{address}"));
    for api in [&stranger, &node.with_token("forged")] {
        for path in ["/api/v1/services", "/metrics", "/holdfast/status"] {
            api.get(path).await.expect(401);
        }
    }
    let (other, _) = world.node_edge("other", &[]).await;
    other.as_kubelet(address).get("/api/v1/services").await.expect(0);
    node.with_headers(&[("impersonate-user", "admin".into())]).get("/api/v1/services").await.expect(403);
}

#[tokio::test]
async fn only_the_kubelet_is_shown_the_edge_and_damaged_certificates_are_repaired() {
    let world = World::with(&json!({ "kubelet": { "enabled": true } }), &[]).await;
    let mut spec = pod_spec();
    (spec["nodeName"], spec["volumes"]) =
        ("a".into(), json!([{ "name": "a", "configMap": { "name": "kube-root-ca.crt" } }]));
    create(&world, "configmaps", "kube-root-ca.crt", json!({ "data": { "ca.crt": "the cluster's\n" } })).await;
    create(&world, "pods", "one", json!({ "spec": spec })).await;
    let (mut edge, address) = world.node_edge("a", &["--kubelet"]).await;
    let service = format!("{DEFAULT}/services/kubernetes");
    until("the Service exists", async || world.admin.get(&service).await.code == 200).await;
    assert_eq!(edge.api.get(&service).await.ok(), world.admin.get(&service).await.ok());

    let mut print = command(program("holdfast-edge"), &edge.setup.home);
    print.args(["kubeconfig", "--tls-listen", &address.to_string(), "--data-dir"]).arg(&edge.setup.data);
    let kubeconfig = edge.setup.home.join("kubelet.conf");
    fs::write(&kubeconfig, run(print).await.success()).unwrap();
    let check = async |edge: &Edge| {
        let get = async |words: &str| {
            let words = format!("--kubeconfig {} get {words}", kubeconfig.display());
            world.cluster.run("kubectl", &words.split(' ').collect::<Vec<_>>()).await.success()
        };
        let shown = get("services -o jsonpath={.items[0].spec.clusterIP}:{.items[0].spec.ports[0].port}").await;
        assert_eq!(shown, address.to_string());
        let ours = fs::read_to_string(edge.setup.data.join("local-ca.crt")).unwrap();
        assert_eq!(
            get("configmap kube-root-ca.crt -o jsonpath={.data.ca\\.crt}").await,
            format!("{ours}the cluster's\n")
        );
    };
    check(&edge).await;
    let mut watch = edge
        .as_kubelet(address)
        .watch(&format!("{CONFIGMAPS}?watch=1&fieldSelector=metadata.name=kube-root-ca.crt"))
        .await;
    assert!(watch.next().await.unwrap()["object"]["data"]["ca.crt"].as_str().unwrap().contains("BEGIN CERTIFICATE"));

    let shim = Shim::install(&mut edge.setup).await;
    let ca = edge.setup.data.join("local-ca.crt");
    for (file, year) in [("kubelet.pem", 1970), ("local-ca.crt", 2090), ("local-ca.key", 2090)] {
        let before = fs::read(&ca).unwrap();
        fs::write(edge.setup.data.join(file), "damaged").unwrap();
        shim.set_year(year);
        edge.restart_offline().await;
        check(&edge).await;
        assert_eq!(fs::read(&ca).unwrap() == before, file != "local-ca.key");
    }
}

#[tokio::test]
async fn what_a_pod_needs_is_kept_for_as_long_as_it_exists() {
    let values = json!({ "kubelet": { "enabled": true } });
    let world = World::with(&values, &["--recheck-interval=2s"]).await;
    create(&world, "serviceaccounts", "app", json!({})).await;
    world.cluster.grant("app", "system:serviceaccount:default:app", &[rule("", "configmaps", "list")]).await;
    let (storage, modes) = (json!({ "storage": "1Mi" }), json!(["ReadWriteOnce"]));
    let claim = json!({ "accessModes": modes, "resources": { "requests": storage }, "volumeName": "disk" });
    create(&world, "persistentvolumeclaims", "claim", json!({ "spec": claim })).await;
    let bound = json!({ "namespace": "default", "name": "claim" });
    let volume =
        json!({ "capacity": storage, "accessModes": modes, "hostPath": { "path": "/disk" }, "claimRef": bound });
    world
        .admin
        .post("/api/v1/persistentvolumes", &json!({ "metadata": { "name": "disk" }, "spec": volume }))
        .await
        .ok();
    let (one, two) = (create_pod(&world, "one", "a").await, create_pod(&world, "two", "a").await);

    let (mut edge, address) = world.node_edge("a", &["--kubelet"]).await;
    let node = edge.as_kubelet(address);
    let ask = async |pod: &Value, seconds: u64| {
        let bound = json!({ "apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"] });
        let request = json!({ "spec": { "audiences": null, "expirationSeconds": seconds, "boundObjectRef": bound } });
        node.post(&format!("{DEFAULT}/serviceaccounts/app/token"), &request).await
    };
    let as_pod =
        |reply: &Value| Api::new(format!("https://{address}")).with_token(reply["status"]["token"].as_str().unwrap());
    let (previous, newest, other) =
        (ask(&one, 3607).await.ok(), ask(&one, 3607).await.ok(), ask(&two, 3607).await.ok());
    assert_ne!(previous, newest);
    as_pod(&previous).get(CONFIGMAPS).await.ok();

    // The kubelet has read none of these.
    let secret = format!("{DEFAULT}/secrets/one");
    let needs =
        [secret.clone(), format!("{DEFAULT}/persistentvolumeclaims/claim"), "/api/v1/persistentvolumes/disk".into()];
    let status = async |edge: &Edge| edge.api.get("/holdfast/status").await.ok()["subscriptions"].take();
    let size = async |edge: &Edge, part: &str| {
        let all = status(edge).await;
        all.as_array()
            .unwrap()
            .iter()
            .find(|it| it["scope"].as_str().unwrap().contains(part))
            .map(|it| it["bytes"].as_u64().unwrap())
    };
    until("the volume is followed", async || size(&edge, "name=disk").await > Some(0)).await;
    world.admin.patch(&secret, &json!({ "stringData": { "a": "2".repeat(2000) } })).await.ok();
    until("the Secret is current", async || size(&edge, "name=one").await > Some(2000)).await;
    edge.restart_offline().await;
    for path in &needs {
        assert_eq!(node.get(path).await.ok(), world.admin.get(path).await.ok());
    }
    assert_eq!((ask(&one, 3607).await.ok(), ask(&two, 3607).await.ok()), (newest.clone(), other.clone()));
    let namesake = json!({ "metadata": { "name": "one", "uid": "another" } });
    ask(&namesake, 3607).await.expect(503);
    ask(&one, 7200).await.expect(503);
    for reply in [&previous, &newest, &other] {
        as_pod(reply).get(CONFIGMAPS).await.ok();
        as_pod(reply).get(&secret).await.expect(503);
    }

    world.admin.delete(&format!("{DEFAULT}/pods/one?gracePeriodSeconds=0")).await.ok();
    edge.reconnect().await;
    let size_of =
        async |plural: &str| size(&edge, &format!("{plural} -n default --field-selector 'metadata.name=one'")).await;
    until("its Secret is gone", async || size_of("secrets").await.is_none()).await;
    // Before 1.32 a node may get any pod, so that scope stays, empty.
    let left = (world.cluster.minor_version().await < 32).then_some(0);
    until("the pod is gone", async || size_of("pods").await == left).await;
    until("its token is forgotten", async || {
        let store = rusqlite::Connection::open(edge.setup.data.join("edge.db")).unwrap();
        let count = "SELECT count(*) FROM entries WHERE instr(data, CAST(? AS BLOB))";
        store.query_one(count, [one["metadata"]["uid"].as_str().unwrap()], |row| row.get::<_, u32>(0)).unwrap() == 0
    })
    .await;
    edge.restart_offline().await;
    ask(&one, 3607).await.expect(503);
    node.get(&secret).await.expect(503);
    as_pod(&newest).get(CONFIGMAPS).await.expect(503);
    assert_eq!(ask(&two, 3607).await.ok(), other);
    assert!(!edge.process.log().contains(other["status"]["token"].as_str().unwrap()));
}

#[tokio::test]
async fn all_that_a_kubelet_may_read_with_every_feature_on_can_be_kept() {
    let cluster = Cluster::with_flags(&["--feature-gates=AllAlpha=true,AllBeta=true", "--runtime-config=api/all=true"]);
    let world = World::on(cluster.await, &json!({ "kubelet": { "enabled": true } }), &[]).await;
    let texts = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone()).unwrap();
    let role = world.admin.get("/apis/rbac.authorization.k8s.io/v1/clusterroles/system:node").await.ok();
    let reading = role["rules"].as_array().unwrap().iter().filter(|it| texts(&it["verbs"]).contains(&"get".into()));
    let mut missing = Vec::new();
    for allowed in reading {
        for resource in texts(&allowed["resources"]) {
            // A kubelet behind an edge asks for no certificate, and its lease is never stored.
            // Secrets are followed with the node's own right.
            let is_left_out =
                resource.contains('/') || ["certificatesigningrequests", "leases", "secrets"].contains(&&*resource);
            let to_follow = rule(&texts(&allowed["apiGroups"])[0], &resource, "watch");
            if !is_left_out && !world.cluster.allows(cloud::ACCOUNT, &to_follow).await {
                missing.push(resource);
            }
        }
    }
    assert_eq!(missing, [""; 0]);

    let (mut edge, address) = world.node_edge("a", &["--kubelet"]).await;
    let minor = world.cluster.minor_version().await;
    let mut paths = vec!["/apis/certificates.k8s.io/v1alpha1/clustertrustbundles"];
    let requests = "/apis/certificates.k8s.io/v1alpha1/podcertificaterequests?fieldSelector=spec.nodeName=a";
    paths.extend((minor >= 34).then_some(requests));
    let node = edge.as_kubelet(address);
    for path in &paths {
        node.get(path).await.ok();
    }
    edge.restart_offline().await;
    for path in &paths {
        assert_eq!(node.items(path).await, world.admin.items(path).await);
    }
}

#[tokio::test]
async fn with_nodes_an_edge_may_read_endpoint_slices_and_write_kube_proxys_events() {
    let world = World::with(&json!({ "kubelet": { "enabled": true }, "edgeAccess": { "rules": [] } }), &[]).await;
    let edge = world.edge("a").await;
    assert!(edge.api.get("/apis/discovery.k8s.io/v1/endpointslices").await.is_fresh());
    let event = json!({
        "metadata": { "name": "started" },
        "regarding": { "kind": "Node", "name": "a" },
        "eventTime": "2026-01-01T00:00:00.000000Z",
        "reportingController": "kube-proxy",
        "reportingInstance": "kube-proxy-a",
        "type": "Normal",
        "action": "StartKubeProxy",
        "reason": "Starting",
    });
    edge.api.post("/apis/events.k8s.io/v1/namespaces/default/events", &event).await.ok();
    edge.api.post("/apis/events.k8s.io/v1/namespaces/kube-system/events", &event).await.expect(403);
}
