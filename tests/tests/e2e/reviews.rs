//! Access reviews during an outage, and the programs that show nothing without them.

use holdfast_tests::World;
use holdfast_tests::api::Api;
use holdfast_tests::cluster::Cluster;
use holdfast_tests::conversation::Conversation;
use holdfast_tests::gate::Action;
use holdfast_tests::objects::{CONFIGMAPS, configmap, pod_spec, rule};
use holdfast_tests::process::command;
use holdfast_tests::tools::tool;
use holdfast_tests::world::access;
use serde_json::{Value, json};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

async fn review(api: &Api, attributes: Value) -> Value {
    let review = json!({ "spec": { "resourceAttributes": attributes } });
    api.post(REVIEWS, &review).await.ok()["status"].take()
}

#[tokio::test]
async fn an_offline_review_says_what_the_edge_would_allow() {
    let rules = [rule("", "configmaps secrets namespaces events", "*"), rule("coordination.k8s.io", "leases", "*")];
    let world = World::with(&access(&rules), &[]).await;
    let mut edge = world.connect(world.setup("a").await.with_flags(&["--local-lease", "default/lock"])).await;
    world.cluster.create_namespace("shop").await;
    for (name, labels) in [("inside", json!({ "a": "1" })), ("outside", json!({}))] {
        world.admin.post("/api/v1/namespaces/shop/configmaps", &configmap(name, labels)).await.ok();
    }
    for read in ["get cm", "get cm -n shop -l a=1", "get ns"] {
        edge.kubectl(read).await.success();
    }
    edge.api.get(&format!("{LEASES}/lock")).await.expect(404);
    edge.api.post("/api/v1/namespaces/default/events", &json!({ "metadata": { "name": "a" } })).await.ok();
    let other = edge.api.with_token(&world.cluster.account("other", &[rule("", "configmaps", "list")]).await);
    let list = json!({ "verb": "list", "resource": "configmaps", "namespace": "default" });
    other.get("/version").await.ok();
    assert_eq!(review(&other, list.clone()).await["allowed"], true);
    assert_eq!(edge.kubectl("auth can-i delete secrets").await.success(), "yes\n");

    edge.restart_offline().await;
    // Each question, with a command that does what it asks about.
    for (question, deed, is_allowed) in [
        ("list cm", "get cm", true),
        ("watch cm", "get --raw /api/v1/namespaces/default/configmaps?watch=1&timeoutSeconds=1", true),
        ("list cm -A", "get cm -A", false),
        ("list cm -n shop", "get cm -n shop", false),
        ("get cm/inside -n shop", "get cm inside -n shop", true),
        ("get cm/outside -n shop", "get cm outside -n shop", false),
        ("list ns", "get ns", true),
        ("list secrets", "get secrets", false),
        ("create cm", "create cm new", false),
        ("delete leases/lock", "delete lease lock --ignore-not-found", true),
        ("delete leases/other", "delete lease other --ignore-not-found", false),
        ("list leases", "get leases", false),
        ("get /version", "get --raw /version", true),
        ("get /logs", "get --raw /logs", false),
    ] {
        let (answer, done) = (edge.kubectl(&format!("auth can-i {question}")).await, edge.kubectl(deed).await);
        assert_eq!([answer.code, done.code].map(|code| code == Some(0)), [is_allowed; 2], "{answer:?} {done:?}");
        assert!(is_allowed || answer.stdout.starts_with("no - holdfast: this edge is offline"), "{answer:?}");
    }
    assert_eq!(edge.kubectl("auth can-i create events").await.success(), "yes\n");
    assert!(review(&edge.api, list.clone()).await["reason"].as_str().unwrap().contains("offline"));
    assert_eq!(review(&other, list).await["allowed"], false);
    other.get(CONFIGMAPS).await.expect(503);

    let listed = edge.kubectl("auth can-i --list").await;
    assert!(listed.stderr.contains("this edge is offline"), "{listed:?}");
    let has = |parts: &[&str]| listed.stdout.lines().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(has(&["configmaps", "[get list watch]"]) && has(&["leases", "[lock]"]) && !has(&["secrets"]), "{listed:?}");
}

#[tokio::test]
async fn a_throttled_review_is_no_denial() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&[rule("", "configmaps", "*")]), &[]).await;
    let edge = world.edge("a").await;
    edge.api.get(CONFIGMAPS).await.ok();
    gate.set(|head| if head.uri.path() == REVIEWS { Action::Throttle } else { Action::Pass });
    let may = |verb| json!({ "verb": verb, "resource": "configmaps", "namespace": "default" });
    assert_eq!(review(&edge.api, may("list")).await["allowed"], true);
    let throttled = edge.api.post(REVIEWS, &json!({ "spec": { "resourceAttributes": may("create") } })).await;
    assert_eq!((throttled.code, throttled.header("retry-after")), (429, Some("1")));
}

#[tokio::test]
async fn k9s_shows_what_the_edge_holds_offline() {
    let rules = [rule("", "pods namespaces configmaps secrets", "get list watch"), rule("", "events", "create list")];
    let world = World::with(&access(&rules), &[]).await;
    let pod = json!({ "metadata": { "name": "till" }, "spec": pod_spec() });
    world.admin.post("/api/v1/namespaces/default/pods", &pod).await.ok();
    world.create(&["prices"]).await;
    let mut edge = world.edge("a").await;
    edge.kubectl("get pods,ns,cm -A").await.success();
    edge.wait_for_permit("create").await;
    edge.wait_for_permit("list").await;

    edge.restart_offline().await;
    let event = json!({ "metadata": { "name": "a" }, "reason": "Jammed" });
    edge.api.post("/api/v1/namespaces/default/events", &event).await.expect(202);
    let mut k9s = command(tool("k9s").await, &edge.setup.home);
    k9s.env("KUBECONFIG", edge.write_kubeconfig());
    k9s.args(["--splashless", "--headless", "--logFile"]).arg(edge.setup.home.join("k9s.log")).env("TERM", "xterm");
    // Or it would ask the internet for its latest release.
    std::fs::write(edge.setup.home.join("config.yaml"), "k9s: {skipLatestRevCheck: true}").unwrap();
    k9s.env("K9S_CONFIG_DIR", &edge.setup.home);
    let mut screen = Conversation::on_own_terminal(k9s);
    screen.expect("till").await;
    screen.say(":configmaps\r").await;
    screen.expect("prices").await;
    screen.say(":events\r").await;
    screen.expect("Jammed").await;
    screen.say(":secrets\r").await;
    screen.expect("denied").await;
}
