//! What a thief can do with the hub's own token, and that the hub needs no more.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use holdfast_proto::wire::Body;
use holdfast_tests::api::{Answer, Api, version};
use holdfast_tests::cloud::{ACCOUNT, join_token};
use holdfast_tests::cluster::NAMESPACE;
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::{labels, pod_spec, rule};
use holdfast_tests::raw::Identity;
use holdfast_tests::{World, until};
use serde_json::{Value, json};

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const DEFAULT: &str = "/api/v1/namespaces/default";
const EDGE_NODES: &str = "/apis/holdfast.io/v1alpha1/edgenodes";
const NODES: &str = "/api/v1/nodes";
const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/holdfast-cloud-nodes";

/// With the README's values.
async fn start() -> World {
    let values = json!({ "kubelet": { "enabled": true }, "tunnel": { "enabled": true } });
    let world = World::with(&values, &["--autonomy"]).await;
    let thief = thief(&world).await;
    until("the policies count", async || {
        let of_role = thief.patch(&format!("{ROLE}?dryRun=All"), &labels(json!({ "a": "b" }))).await;
        let of_namespace = thief.post("/api/v1/namespaces/holdfast/secrets?dryRun=All", &named("a")).await;
        [of_role, of_namespace].iter().all(|answer| answer.text().contains("denied request"))
    })
    .await;
    world
}

async fn thief(world: &World) -> Api {
    world.admin.with_token(&world.cluster.token(NAMESPACE, "holdfast-cloud").await)
}

fn acting_as(api: &Api, user: &str, group: &str) -> Api {
    api.with_headers(&[("impersonate-user", user.into()), ("impersonate-group", group.into())])
}

fn as_node(api: &Api, name: &str) -> Api {
    acting_as(api, &format!("system:node:{name}"), "system:nodes")
}

fn named(name: &str) -> Value {
    json!({ "metadata": { "name": name } })
}

/// An `EdgeNode` as the join of a node leaves it.
fn joined(name: &str) -> Value {
    let spec = json!({ "key": { "sha256": "0", "kubelet": true } });
    json!({ "apiVersion": "holdfast.io/v1alpha1", "kind": "EdgeNode", "metadata": { "name": name }, "spec": spec })
}

/// A patch that gives a role one rule.
fn impersonating(users: Value) -> Value {
    let mut only = rule("", "users", "impersonate");
    only["resourceNames"] = users;
    json!({ "rules": [only] })
}

/// As a kubelet asks for a client certificate.
fn certificate_request(node: &str) -> Value {
    let mut subject = rcgen::CertificateParams::default();
    subject.distinguished_name.push(rcgen::DnType::CommonName, format!("system:node:{node}"));
    subject.distinguished_name.push(rcgen::DnType::OrganizationName, "system:nodes");
    let request = subject.serialize_request(&holdfast_common::tls::generate_key().unwrap()).unwrap().pem().unwrap();
    let spec = json!({
        "request": BASE64_STANDARD.encode(request),
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["digital signature", "client auth"],
    });
    json!({ "metadata": { "name": node }, "spec": spec })
}

async fn create_pod(world: &World, name: &str, node: &str, secret: &str) {
    let mut spec = pod_spec();
    spec["nodeName"] = node.into();
    spec["volumes"] = json!([{ "name": "secret", "secret": { "secretName": secret } }]);
    world.admin.post(&format!("{DEFAULT}/pods"), &json!({ "metadata": { "name": name }, "spec": spec })).await.ok();
}

/// The nodes `a` and `cloud` each have a pod and a Secret of their name. The pod `pending` has no node.
async fn edge_beside_a_cloud_node(world: &World) -> Edge {
    world.admin.post(NODES, &named("cloud")).await.ok();
    for node in ["a", "cloud"] {
        world.admin.post(&format!("{DEFAULT}/secrets"), &named(node)).await.ok();
        create_pod(world, node, node, node).await;
    }
    create_pod(world, "pending", "", "cloud").await;
    world.node_edge("a", &["--kubelet"]).await.0
}

/// The path of a watch that begins now.
async fn from_now(world: &World, path: &str) -> String {
    format!("{path}?watch=1&resourceVersion={}", version(&world.admin.get(path).await.ok()))
}

#[track_caller]
fn assert_refused_by_policy(answer: &Answer) {
    assert!(answer.expect(403).contains("denied request"), "{answer:?}");
}

#[tokio::test]
async fn a_stolen_hub_acts_as_edges_and_their_nodes_and_as_nobody_else() {
    let world = start().await;
    let thief = thief(&world).await;
    world.admin.post(NODES, &named("cloud")).await.ok();
    for (user, group) in
        [("admin", "system:nodes"), ("system:node:cloud", "system:nodes"), ("system:node:a", "system:masters")]
    {
        assert!(acting_as(&thief, user, group).get("/api").await.expect(403).contains("cannot impersonate"));
    }

    // It may make any `EdgeNode`, but that gives it no cloud node.
    thief.post(EDGE_NODES, &joined("cloud")).await.ok();
    let create = async |number| _ = world.admin.post(EDGE_NODES, &joined(&format!("shop-{number}"))).await.ok();
    futures::stream::iter(0..5000).for_each_concurrent(16, create).await;
    let users = async || world.admin.get(ROLE).await.ok()["rules"][0]["resourceNames"].take();
    until("all shops are in the role", async || users().await.as_array().is_some_and(|it| it.len() == 5000)).await;
    until("that counts", async || as_node(&thief, "shop-4999").get("/api").await.code == 200).await;
    as_node(&thief, "cloud").get("/api").await.expect(403);

    let with = async |user: &str| {
        let mut all = users().await;
        all.as_array_mut().unwrap().push(user.into());
        impersonating(all)
    };
    let mut as_group = impersonating(json!(["system:node:a"]));
    as_group["rules"][0]["resources"] = json!(["users", "groups"]);
    let mut two_rules = impersonating(json!(["system:node:a"]));
    two_rules["rules"].as_array_mut().unwrap().push(rule("", "secrets", "list"));
    let owner = json!({ "apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "gone" });
    for patch in [
        with("admin").await,
        with("system:node:cloud").await,
        impersonating(json!([])),
        as_group,
        two_rules,
        json!({ "rules": [rule("*", "*", "*")] }),
        labels(json!({ "rbac.authorization.k8s.io/aggregate-to-view": "true" })),
        json!({ "metadata": { "ownerReferences": [owner] } }),
        json!({ "aggregationRule": { "clusterRoleSelectors": [{}] } }),
    ] {
        assert_refused_by_policy(&thief.patch(ROLE, &patch).await);
    }
    for (group, resources, verbs) in [
        (
            "rbac.authorization.k8s.io",
            "clusterroles clusterrolebindings roles rolebindings",
            "create patch bind escalate",
        ),
        (
            "admissionregistration.k8s.io",
            "validatingadmissionpolicies validatingadmissionpolicybindings",
            "patch delete",
        ),
        ("", "nodes serviceaccounts/token pods/exec pods/ephemeralcontainers", "create patch update delete"),
        ("", "serviceaccounts", "impersonate"),
        ("apps", "deployments daemonsets", "create patch"),
    ] {
        for resource in resources.split(' ') {
            for verb in verbs.split(' ') {
                assert!(!world.cluster.allows(ACCOUNT, &rule(group, resource, verb)).await, "{verb} {resource}");
            }
        }
    }

    // Nor does a name that it takes before a cloud node of that name comes.
    thief.post(EDGE_NODES, &joined("direct")).await.ok();
    until("it has the name", async || as_node(&thief, "direct").get("/api").await.code == 200).await;
    let kubelet = world.admin.with_token(&format!("{}-node", world.cluster.token));
    assert_refused_by_policy(&kubelet.post(NODES, &named("direct")).await);
    let in_advance = as_node(&thief, "direct").with_headers(&[("impersonate-group", "holdfast:nodes".into())]);
    in_advance.post(NODES, &named("direct")).await.ok();
    let report = async || kubelet.patch(&format!("{NODES}/direct/status"), &json!({ "status": {} })).await;
    assert_refused_by_policy(&report().await);
    assert_refused_by_policy(&as_node(&thief, "direct").post(CSRS, &certificate_request("direct")).await);

    // It could give the name back until that node runs, and then take it again for the label's sake.
    until("it has the label", async || {
        world.admin.get(&format!("{NODES}/direct")).await.text().contains("holdfast.io/edge")
    })
    .await;
    world.admin.delete(&format!("{EDGE_NODES}/direct")).await.ok();
    until("the name is given back", async || as_node(&thief, "direct").get("/api").await.code == 403).await;
    assert_refused_by_policy(&report().await);
    world.admin.patch(&format!("{NODES}/direct"), &labels(json!({ "holdfast.io/edge": null }))).await.ok();
    report().await.ok();
    kubelet.post(CSRS, &certificate_request("direct")).await.ok();
}

#[tokio::test]
async fn a_stolen_hub_reads_no_other_secret() {
    let world = start().await;
    let thief = thief(&world).await;
    let _edge = edge_beside_a_cloud_node(&world).await;
    as_node(&thief, "a").get(&format!("{DEFAULT}/secrets/a")).await.ok();
    let as_edge = acting_as(&thief, "system:serviceaccount:holdfast-edges:a", "holdfast:edges");
    for api in [&thief, &as_node(&thief, "a"), &as_edge] {
        for path in ["secrets", "secrets/cloud", "secrets?fieldSelector=metadata.name=cloud", "secrets?watch=1"] {
            api.get(&format!("{DEFAULT}/{path}")).await.expect(403);
        }
    }
}

#[tokio::test]
async fn a_stolen_hub_nominates_only_edges_and_only_for_pods_that_a_fence_has_refused() {
    let world = start().await;
    let thief = thief(&world).await;
    let _edge = edge_beside_a_cloud_node(&world).await;
    let path = format!("{DEFAULT}/pods/pending/status");
    let nominating = |node| json!({ "status": { "nominatedNodeName": node } });
    assert_refused_by_policy(&thief.patch(&path, &nominating("a")).await);

    let refused = json!({ "type": "PodScheduled", "status": "False", "message": "denied by 'holdfast-fences'" });
    world.admin.patch(&path, &json!({ "status": { "conditions": [refused] } })).await.ok();
    assert_refused_by_policy(&thief.patch(&path, &nominating("cloud")).await);
    thief.patch(&path, &nominating("a")).await.ok();
    for change in [json!({ "status": { "phase": "Failed" } }), json!({ "metadata": { "annotations": { "a": "1" } } })] {
        assert_refused_by_policy(&thief.patch(&path, &change).await);
    }
}

#[tokio::test]
async fn a_stolen_hub_changes_nothing_but_tolerations() {
    let world = start().await;
    let thief = thief(&world).await;
    let _edge = edge_beside_a_cloud_node(&world).await;
    let patch = async |pod: &str, patch: &Value| thief.patch(&format!("{DEFAULT}/pods/{pod}"), patch).await;
    let tolerating = async |pod: &str| {
        let mut all = world.admin.get(&format!("{DEFAULT}/pods/{pod}")).await.ok()["spec"]["tolerations"].take();
        all.as_array_mut().unwrap().push(json!({ "key": "holdfast.io/edge", "operator": "Exists" }));
        json!({ "spec": { "tolerations": all } })
    };
    until("the hub has lifted the limits", async || {
        world.admin.get(&format!("{DEFAULT}/pods/a")).await.text().contains("holdfast.io/toleration-seconds")
    })
    .await;
    patch("a", &tolerating("a").await).await.ok();
    for pod in ["cloud", "pending"] {
        assert_refused_by_policy(&patch(pod, &tolerating(pod).await).await);
    }
    let mut other_image = world.admin.get(&format!("{DEFAULT}/pods/a")).await.ok()["spec"]["containers"].take();
    other_image[0]["image"] = "example.com/other:1".into();
    let owner = json!({ "apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "gone" });
    for change in [
        json!({ "spec": { "containers": other_image } }),
        json!({ "spec": { "activeDeadlineSeconds": 1 } }),
        labels(json!({ "app": "bank" })),
        json!({ "metadata": { "annotations": { "other": "1" } } }),
        json!({ "metadata": { "ownerReferences": [owner] } }),
        json!({ "metadata": { "finalizers": ["example.com/stay"] } }),
    ] {
        for pod in ["a", "cloud"] {
            assert_refused_by_policy(&patch(pod, &change).await);
        }
    }

    // Its namespace may be one that others use too.
    let token = json!({ "metadata": { "name": "bootstrap-token-abcdef" }, "type": "bootstrap.kubernetes.io/token" });
    assert_refused_by_policy(&thief.post("/api/v1/namespaces/holdfast/secrets", &token).await);
    let leases = "/apis/coordination.k8s.io/v1/namespaces/holdfast/leases";
    world.admin.post(leases, &named("a-controller")).await.ok();
    assert_refused_by_policy(&thief.delete(&format!("{leases}/a-controller")).await);
}

#[tokio::test]
async fn a_node_that_exists_becomes_an_edges_only_once_it_has_the_label() {
    let world = start().await;
    world.admin.post(NODES, &named("a")).await.ok();
    let device = Identity::joining("a", &join_token(&world.cluster, "a", &["--kubelet"]).await);
    let hindrance = async || match device.preflight(world.cloud.address, false).await {
        Body::PreflightResult(checked) => checked.hindrance,
        other => panic!("{other:?}"),
    };
    assert!(hindrance().await.ends_with("kubectl label node a holdfast.io/edge=true"));
    world.admin.patch(&format!("{NODES}/a"), &labels(json!({ "holdfast.io/edge": "true" }))).await.ok();
    assert_eq!(hindrance().await, "");
    let (edge, address) = world.node_edge("a", &["--kubelet"]).await;
    edge.as_kubelet(address).get(&format!("{NODES}/a")).await.ok();

    let role = world.admin.get(ROLE).await.ok();
    world.cluster.install(&json!({ "kubelet": { "enabled": true } })).await;
    assert_eq!(world.admin.get(ROLE).await.ok(), role, "an upgrade leaves the names alone");

    // Were a policy to go first, the hub would be an administrator for a moment.
    let mut roles = world.admin.watch(&from_now(&world, "/apis/rbac.authorization.k8s.io/v1/clusterroles").await).await;
    let policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies";
    let mut policies = world.admin.watch(&from_now(&world, policies).await).await;
    world.cluster.run("helm", &["uninstall", "holdfast", "-n", NAMESPACE]).await.success();
    let deleted_at = |event: Option<Value>| version(&event.unwrap()["object"]);
    let mut last_role = 0;
    for _ in ["holdfast-cloud", "holdfast-cloud-nodes", "holdfast-dns", "holdfast-edges"] {
        last_role = deleted_at(roles.next().await);
    }
    assert!(last_role < deleted_at(policies.next().await));
}

#[tokio::test]
async fn a_secret_is_followed_once_as_whoever_may_read_it() {
    let (mut world, shared) = (start().await, format!("{DEFAULT}/secrets/shared"));
    let by_name = format!("{DEFAULT}/secrets?fieldSelector=metadata.name=shared");
    let mut nodes = Vec::new();
    for name in ["a", "b"] {
        create_pod(&world, name, name, "shared").await;
        let (edge, address) = world.node_edge(name, &["--kubelet"]).await;
        let kubelet = edge.as_kubelet(address);
        kubelet.get(&shared).await.expect(404);
        nodes.push((kubelet.watch(&format!("{by_name}&watch=1")).await, edge));
    }
    world.admin.post(&format!("{DEFAULT}/secrets"), &named("shared")).await.ok();
    for (watch, _) in &mut nodes {
        assert_eq!(watch.next_line().await, "ADDED shared");
    }
    assert_eq!(world.cloud.process.log().matches("has synced scope=secrets").count(), 1);

    // The node that has asked last loses its right, and the informer must list again.
    world.admin.delete(&format!("{DEFAULT}/pods/b?gracePeriodSeconds=0")).await.ok();
    world.cluster.stop_apiserver();
    world.cluster.start_apiserver().await;
    world.admin.patch(&shared, &labels(json!({ "round": "2" }))).await.ok();
    let (mut watch, mut edge) = nodes.swap_remove(0);
    assert_eq!(watch.next_line().await, "MODIFIED shared");

    // It must do so while it has nobody to act as.
    drop(nodes);
    edge.cut().await;
    until("the edges have gone", async || world.cloud.connections().await == 0.0).await;
    world.cluster.stop_apiserver();
    world.cluster.start_apiserver().await;
    until("the informer has ended", async || {
        // If the apiserver is slow to start, the informer is found idle before it can fail.
        let ends = ["an informer has failed scope=secrets", "an informer has no subscribers and stops scope=secrets"];
        ends.iter().any(|end| world.cloud.process.log().contains(end))
    })
    .await;
    world.admin.patch(&shared, &labels(json!({ "round": "3" }))).await.ok();
    edge.reconnect().await;
    assert_eq!(watch.next_line().await, "MODIFIED shared");

    // A pod that reads Secrets by a role of its own still has them offline.
    let reader = edge.api.with_token(&world.cluster.account("reader", &[rule("", "secrets", "list watch")]).await);
    let all = reader.items(&format!("{DEFAULT}/secrets")).await;
    edge.restart_offline().await;
    assert_eq!((reader.items(&format!("{DEFAULT}/secrets")).await, all.len()), (all, 1));
    assert!(!world.admin.get("/api/v1/events").await.text().contains("may not list and watch"));

    // One that may only get them is forwarded, unless the operator lets the hub follow them.
    edge.reconnect().await;
    world.admin.post("/api/v1/namespaces/kube-public/secrets", &named("other")).await.ok();
    let other = "/api/v1/namespaces/kube-public/secrets/other";
    let getter = edge.api.with_token(&world.cluster.account("getter", &[rule("", "secrets", "get")]).await);
    getter.get(other).await.ok();
    edge.cut().await;
    getter.get(other).await.expect(503);
    world.cluster.grant("secrets", ACCOUNT, &[rule("", "secrets", "list watch")]).await;
    until("it is kept", async || {
        edge.reconnect().await;
        getter.get(other).await.ok();
        edge.cut().await;
        getter.get(other).await.code == 200
    })
    .await;
}
