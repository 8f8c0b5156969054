//! What many edges or scopes ask of the apiserver is asked once, and nobody gains a right by it.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::wire::{Application, Barrier, Body, Credential, Verb};
use holdfast_tests::cloud::join_token;
use holdfast_tests::cluster::Cluster;
use holdfast_tests::gate::{Action, Gate};
use holdfast_tests::objects::{CONFIGMAPS, labels, rule};
use holdfast_tests::raw::{Identity, RawEdge, application};
use holdfast_tests::world::{access, usual_access};
use holdfast_tests::{World, until};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

const REVIEWS: &str = "selfsubjectaccessreviews";
const EDGES_ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/holdfast-edges";

fn configmaps() -> Scope {
    Scope::all(Resource::new("", "v1", "configmaps"), Some("default"))
}

pub async fn fleet(world: &World, size: usize) -> Vec<RawEdge> {
    let mut edges = Vec::new();
    for name in (0..size).map(|number| format!("e{number}")) {
        let identity = Identity::joining(&name, &join_token(&world.cluster, &name, &[]).await);
        edges.push(identity.welcomed(world.cloud.address).await);
    }
    edges
}

/// Asks for access alone, as after a reconnect.
fn ask(edge: &RawEdge, stream: u64, scope: &Scope, credential: Credential) {
    let renewal =
        Application { verb: None, held: None, credential: Some(credential), ..application(scope, Verb::List) };
    edge.sender.post(stream, Body::Application(renewal));
}

/// The verbs of the next answer. A refusal has none.
async fn verbs(edge: &mut RawEdge) -> (u64, Vec<Verb>) {
    match edge.next().await.unwrap() {
        (stream, Body::Approved(approved)) => (stream, approved.verbs().collect()),
        (stream, Body::Rejected(why)) if why.reply.as_ref().is_some_and(|it| it.code == 403) => (stream, Vec::new()),
        other => panic!("{other:?}"),
    }
}

/// Each edge asks for the ConfigMap that has its number.
async fn renew(edges: &mut [RawEdge], stream: u64) -> Vec<Vec<Verb>> {
    for (number, edge) in edges.iter().enumerate() {
        ask(edge, stream, &configmaps().named(&number.to_string()), Credential::EDGE);
    }
    join_all(edges.iter_mut().map(async |edge| verbs(edge).await.1)).await
}

async fn set_edges_rules(world: &World, rules: &[Value], may_list: bool) {
    world.admin.patch(EDGES_ROLE, &json!({ "rules": rules })).await.ok();
    let attributes = json!({ "resource": "configmaps", "verb": "list", "name": "0" });
    let review = json!({ "spec": { "groups": ["holdfast:edges"], "resourceAttributes": attributes } });
    until("they are in force", async || {
        let reply = world.admin.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review).await.ok();
        reply["status"]["allowed"] == may_list
    })
    .await;
}

#[tokio::test]
async fn a_review_of_the_group_answers_for_all_edges_and_only_for_what_it_includes() {
    let (world, gate) = World::gated(&[]).await;
    let mut edges = fleet(&world, 24).await;
    assert_eq!(renew(&mut edges, 1).await, [Verb::ALL; 24]);
    let before = gate.count(REVIEWS);
    assert_eq!(renew(&mut edges, 3).await, [Verb::ALL; 24]);
    assert!(gate.count(REVIEWS) - before <= 9, "{} reviews", gate.count(REVIEWS) - before);

    // The last yes is only a moment old, and a rule for the empty name includes no other.
    let mut nameless = rule("", "configmaps", "get list watch");
    nameless["resourceNames"] = json!([""]);
    world.cluster.grant("own", "system:serviceaccount:holdfast-edges:e5", &[rule("", "configmaps", "list")]).await;
    set_edges_rules(&world, &[nameless], false).await;
    let mut expected = vec![Vec::new(); 24];
    expected[5] = vec![Verb::List];
    for stream in [5, 7] {
        assert_eq!(renew(&mut edges, stream).await, expected);
    }
}

#[tokio::test]
async fn a_revocation_reaches_edges_whose_rechecks_are_shared() {
    let world = World::with(&usual_access(), &["--recheck-interval", "2s"]).await;
    let mut edges = fleet(&world, 12).await;
    renew(&mut edges, 1).await;
    set_edges_rules(&world, &[], false).await;
    join_all(edges.iter_mut().map(async |edge| while !verbs(edge).await.1.is_empty() {})).await;
}

#[tokio::test]
async fn the_scopes_of_one_caller_share_its_reviews_and_no_other_callers() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&[]), &[]).await;
    let reader = world.cluster.account("reader", &[rule("", "configmaps", "get list watch")]).await;
    let stranger = world.cluster.account("stranger", &[rule("", "secrets", "get")]).await;
    let edge = &mut fleet(&world, 1).await[0];
    for number in 0..500 {
        ask(edge, 1 + 2 * number, &configmaps().named(&number.to_string()), Credential::bearer(&reader));
    }
    for _ in 0..500 {
        assert_eq!(verbs(edge).await.1, Verb::ALL);
    }
    assert!(gate.count(REVIEWS) < 150, "{} reviews", gate.count(REVIEWS));
    for (stream, credential) in [(1001, Credential::bearer(stranger)), (1003, Credential::EDGE)] {
        ask(edge, stream, &configmaps().named("0"), credential);
        assert_eq!(verbs(edge).await, (stream, Vec::new()));
    }
}

/// An authorization webhook that denies the edge `e11` everything, and has no opinion on others.
async fn deny_one(listener: tokio::net::TcpListener) {
    let answer = async |request: http::Request<hyper::body::Incoming>| {
        let mut review: Value = serde_json::from_slice(&request.collect().await.unwrap().to_bytes()).unwrap();
        let spec = &review["spec"];
        let is_denied = spec["user"] == "system:serviceaccount:holdfast-edges:e11"
            && spec["resourceAttributes"]["resource"] == "configmaps";
        review["status"] = json!({ "allowed": false, "denied": is_denied });
        let response = http::Response::builder().header("content-type", "application/json");
        Ok::<_, Infallible>(response.body(Full::<Bytes>::from(review.to_string())).unwrap())
    };
    let mut connections = tokio::task::JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        let server = hyper::server::conn::http1::Builder::new();
        connections.spawn(server.serve_connection(TokioIo::new(socket), hyper::service::service_fn(answer)));
    }
}

#[tokio::test]
async fn with_a_webhook_nothing_is_shared_unless_the_admin_says_so() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    let _webhook = AbortOnDropHandle::new(tokio::spawn(deny_one(listener)));
    let mut cluster = Cluster::start().await;
    cluster.authorize_by_webhook(&server).await;
    let mut world = World::on(cluster, &usual_access(), &[]).await;
    for (when, is_shared) in [("auto", false), ("always", true), ("never", false)] {
        world.cloud.command.env("HOLDFAST_SHARED_REVIEWS", when);
        world.cloud.restart().await;
        let mut edges = fleet(&world, 12).await;
        renew(&mut edges[..11], 1).await;
        let verbs = renew(&mut edges, 3).await;
        assert_eq!((&verbs[10][..], verbs[11].is_empty()), (&Verb::ALL[..], !is_shared), "{when}");
    }
}

/// The lists of a whole scope's metadata so far, in either encoding.
fn count_scans(gate: &Gate) -> Arc<AtomicUsize> {
    let scans = Arc::new(AtomicUsize::new(0));
    let counted = scans.clone();
    gate.set(move |head| {
        let accept = head.headers.get("accept").and_then(|it| it.to_str().ok()).unwrap_or_default();
        let is_scan = accept.contains("PartialObjectMetadataList") && head.uri.path() == CONFIGMAPS;
        counted.fetch_add(is_scan.into(), Ordering::SeqCst);
        Action::Pass
    });
    scans
}

#[tokio::test]
async fn a_consistent_list_of_a_large_scope_sees_each_write_and_mostly_costs_only_a_version() {
    let (world, gate) = World::gated(&[]).await;
    world.create_bulky(250, 4).await;
    let edge = world.edge("a").await;
    let is_current = async || {
        let answer = edge.api.get(CONFIGMAPS).await;
        answer.is_fresh() && answer.ok()["items"] == world.admin.get(CONFIGMAPS).await.ok()["items"]
    };
    assert!(is_current().await);
    let scans = count_scans(&gate);
    for _ in 0..20 {
        assert!(is_current().await);
    }
    // The apiserver and the hub renew their leases now and then.
    assert!(scans.load(Ordering::SeqCst) <= 10, "{scans:?}");

    // From here on the informer hears of each write only after the barrier has asked.
    let is_watch = |head: &http::request::Parts| head.uri.to_string().contains("configmaps?includeObject=Object&watch");
    gate.set(move |head| if is_watch(head) { Action::Drip(Duration::from_millis(300)) } else { Action::Pass });
    let watches = gate.count("configmaps?includeObject=Object&watch");
    until("its watch is renewed", async || gate.count("configmaps?includeObject=Object&watch") > watches).await;
    for round in 0..3 {
        world.admin.patch(&format!("{CONFIGMAPS}/bulky-0"), &labels(json!({ "a": round.to_string() }))).await.ok();
        assert!(is_current().await);
        world.admin.delete(&format!("{CONFIGMAPS}/bulky-{}", round + 1)).await.ok();
        world.cluster.create_namespace(&format!("elsewhere-{round}")).await;
        assert!(is_current().await);
    }

    set_edges_rules(&world, &[], false).await;
    assert!(edge.api.get(CONFIGMAPS).await.expect(403).contains("holdfast-edges:a"));
}

#[tokio::test]
async fn barriers_that_come_together_share_their_reads() {
    let (world, gate) = World::gated(&[]).await;
    world.create(&["one"]).await;
    let mut edges = fleet(&world, 24).await;
    for edge in &mut edges {
        edge.sender.post(1, Body::Application(application(&configmaps(), Verb::List)));
        while !matches!(edge.next().await.unwrap().1, Body::Commit(_)) {}
    }
    let scans = count_scans(&gate);
    for edge in &edges {
        let (scope, verb) = (Some((&configmaps()).into()), Verb::List.into());
        edge.sender.post(3, Body::Barrier(Barrier { application: 1, scope, verb, ..Barrier::default() }));
    }
    for edge in &mut edges {
        assert!(matches!(edge.next().await, Some((3, Body::Passed(_)))));
    }
    assert!(scans.load(Ordering::SeqCst) <= 8, "{scans:?}");
}

#[tokio::test]
async fn a_large_scope_syncs_and_is_confirmed_where_metadata_does_not_come_as_protobuf() {
    let (world, gate) = World::gated(&[]).await;
    world.create_bulky(250, 4).await;
    assert!(world.edge("first").await.api.get(CONFIGMAPS).await.is_fresh());
    let garbled = Action::Edit(Arc::new(|_| "{}".into()));
    let asks_for_it = |head: &http::request::Parts| {
        head.headers.get("accept").is_some_and(|it| it.as_bytes().starts_with(b"application/vnd"))
    };
    gate.set(move |head| if asks_for_it(head) { garbled.clone() } else { Action::Pass });
    let edge = world.edge("a").await;
    world.cluster.create_namespace("elsewhere").await;
    assert!(holdfast_tests::at_most(8, edge.api.get(CONFIGMAPS)).await.is_fresh());
}

#[tokio::test]
async fn only_the_loss_of_a_verb_is_asked_twice() {
    let (world, gate) = World::gated_on(Cluster::start().await, &access(&[rule("", "configmaps", "list")]), &[]).await;
    let edge = &mut fleet(&world, 1).await[0];
    for (stream, granted, reviews) in [(1, &[Verb::List][..], 3), (3, &Verb::ALL, 6)] {
        let (before, granted) = (gate.count(REVIEWS), granted.iter().map(|&verb| verb.into()).collect());
        let renewal = Application { verb: None, held: None, granted, ..application(&configmaps(), Verb::List) };
        edge.sender.post(stream, Body::Application(renewal));
        assert_eq!((verbs(edge).await.1, gate.count(REVIEWS) - before), (vec![Verb::List], reviews));
    }
}
