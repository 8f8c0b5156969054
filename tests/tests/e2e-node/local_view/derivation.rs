//! For generated Services and pods, the view comes to the endpoints that the controller comes to later.

use std::time::{Duration, Instant};

use fastrand::Rng;
use holdfast_tests::api::{Answer, name};
use holdfast_tests::until;
use http::Method;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Bench, DEFAULT, SLICES, endpoints, is_local, report, status};

const SERVICES: usize = 14;
const PODS: usize = 12;
const ROUNDS: usize = 6;
const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

fn labels(random: &mut Rng) -> Value {
    json!({ "app": random.choice(["db", "db", "till"]), "tier": random.choice([Some("back"), None]) })
}

fn without_nulls(mut map: Value) -> Value {
    map.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    map
}

fn ports(random: &mut Rng) -> Value {
    let count = random.choice([1, 1, 2, 4]).unwrap();
    let port = |number: u16| {
        let target = random.choice([json!(8080), json!("sql"), json!("sql"), json!("metrics"), json!("none")]);
        let (protocol, application) = (random.choice(["TCP", "TCP", "UDP"]), random.choice([None, Some("http")]));
        json!({ "name": format!("p{number}"), "port": number, "targetPort": target, "protocol": protocol, "appProtocol": application })
    };
    (80..).map(port).take(count).collect()
}

fn service(random: &mut Rng, minor_version: u32) -> Value {
    let on_node = (minor_version >= 34).then_some("PreferSameNode");
    let families = random.choice([&["IPv4"][..], &["IPv6"], &["IPv4", "IPv6"], &["IPv6", "IPv4"]]).unwrap();
    let is_headless = random.u8(..3) == 0;
    json!({
        "selector": without_nulls(labels(random)),
        "clusterIP": is_headless.then_some("None"),
        "ports": if is_headless && random.bool() { json!([]) } else { ports(random) },
        "ipFamilies": families,
        "ipFamilyPolicy": if families.len() == 1 { "SingleStack" } else { "RequireDualStack" },
        "publishNotReadyAddresses": random.u8(..4) == 0,
        "trafficDistribution": random.choice([None, Some("PreferClose"), on_node]),
    })
}

fn pod(random: &mut Rng, node: &str) -> Value {
    let sql = json!({ "name": "sql", "containerPort": random.u16(5432..5434), "protocol": random.choice(["TCP", "TCP", "UDP"]) });
    let metrics = json!([{ "name": "metrics", "containerPort": 9090 }]);
    let helper = json!({ "name": "helper", "image": "helper:1", "ports": metrics, "restartPolicy": random.choice([None, Some("Always")]) });
    json!({
        "nodeName": node,
        "hostname": random.choice([None, Some("first")]),
        "subdomain": format!("service-{}", random.usize(..4)),
        "containers": [{ "name": "main", "image": "main:1", "ports": if random.u8(..5) > 0 { json!([sql]) } else { json!([]) } }],
        "initContainers": [helper],
    })
}

fn any_status(random: &mut Rng, number: usize) -> Value {
    let host = random.u8(1..4);
    let mut addresses = vec![format!("10.244.{number}.{host}"), format!("fd00:{}::{host}", number + 1)];
    random.shuffle(&mut addresses);
    addresses.truncate(random.choice([0, 1, 2, 2, 2]).unwrap());
    status(if random.u8(..12) == 0 { "Failed" } else { "Running" }, random.u8(..3) > 0, &addresses)
}

impl Bench {
    /// Waits until the controller has come to the endpoints that the edge gives. Gives the edge's slices.
    async fn controller_follows(&self, round: usize) -> Vec<Value> {
        let start = Instant::now();
        let mut ours = Vec::new();
        until("the controller gives the same endpoints", async || {
            ours = self.edge.api.items(SLICES).await;
            let (ours, theirs) = (endpoints(&ours), endpoints(&self.world.admin.items(SLICES).await));
            let (extra, missing) = (&ours - &theirs, &theirs - &ours);
            assert!(start.elapsed() < Duration::from_secs(40), "round {round}: extra {extra:#?}, missing {missing:#?}");
            ours == theirs
        })
        .await;
        ours
    }

    /// The apiserver takes each of the view's own slices for a valid one, and prints the same row for it.
    async fn check_rows(&self, own: &[&Value]) {
        let cells = |table: Value| table["rows"][0]["cells"].as_array().unwrap()[1..4].to_vec();
        for &slice in own {
            let mut copy = slice.clone();
            copy["metadata"] = json!({ "name": "copy" });
            let create =
                self.world.admin.request(Method::POST, &format!("{SLICES}?dryRun=All")).header("accept", TABLE);
            let shown = self.edge.api.get_as(&format!("{SLICES}/{}", name(slice)), TABLE).await;
            assert_eq!(cells(shown.ok()), cells(Answer::of(create.json(&copy)).await.ok()));
        }
    }
}

#[tokio::test]
async fn the_view_and_the_controller_give_the_same_endpoints() {
    let (mut bench, mut random) = (Bench::start().await, Rng::with_seed(1));
    let admin = bench.world.admin.clone();
    for number in 0..SERVICES {
        let mode = (number % 5 == 0).then_some("Auto");
        let annotations = without_nulls(json!({ "service.kubernetes.io/topology-mode": mode }));
        let metadata = json!({ "name": format!("service-{number}"), "annotations": annotations });
        let spec = service(&mut random, bench.world.cluster.minor_version().await);
        admin.post(&format!("{DEFAULT}/services"), &json!({ "metadata": metadata, "spec": spec })).await.ok();
    }
    let is_ours = |number: &usize| !number.is_multiple_of(4);
    for number in 0..PODS {
        let (name, node) = (format!("pod-{number}"), if is_ours(&number) { "a" } else { "b" });
        bench.create("pods", &name, without_nulls(labels(&mut random)), pod(&mut random, node)).await;
        if !is_ours(&number) {
            report(&admin, &name, &any_status(&mut random, number)).await.ok();
        }
    }
    bench.pods_are_kept().await;
    let has_all = |slices: &[Value]| {
        (0..SERVICES).all(|it| slices.iter().any(|slice| name(slice).starts_with(&format!("service-{it}-"))))
    };
    bench.agrees(has_all).await;

    let (mut changed, mut added) = (0, 0);
    for round in 0..ROUNDS {
        // The cluster's slices stand still while its Services and pods change, and the edge learns of none later.
        bench.controller_follows(round).await;
        bench.controller.signal(Signal::SIGSTOP);
        let ours: Vec<_> = (0..PODS).filter(is_ours).collect();
        for number in random.choose_multiple(ours.clone(), 2) {
            let patch = json!({ "metadata": { "labels": { "tier": random.choice([Some("back"), None]) } } });
            admin.patch(&format!("{DEFAULT}/pods/pod-{number}"), &patch).await.ok();
        }
        let terminating = format!("{DEFAULT}/pods/pod-{}", random.choice(&ours).unwrap());
        admin.patch(&terminating, &json!({ "metadata": { "finalizers": ["example.com/kept"] } })).await.ok();
        admin.delete(&terminating).await.ok();
        bench.world.converged(&bench.edge, &format!("{DEFAULT}/services")).await;
        bench.kubelet.get("/api/v1/pods?fieldSelector=spec.nodeName=a").await.ok();
        bench.edge.cut().await;
        for number in ours {
            let (name, wanted) = (format!("pod-{number}"), any_status(&mut random, number));
            // No pod comes back from its end.
            if admin.get(&format!("{DEFAULT}/pods/{name}")).await.ok()["status"]["phase"] != "Failed" {
                report(&bench.kubelet, &name, &wanted).await.expect(503);
                report(&admin, &name, &wanted).await.ok();
            }
        }
        bench.controller.signal(Signal::SIGCONT);
        let slices = bench.controller_follows(round).await;
        let own: Vec<_> = slices.iter().filter(|it| is_local(it)).collect();
        bench.check_rows(&own).await;
        changed += own.len();
        added += own.iter().filter(|it| name(it).contains("-local-")).count();

        bench.edge.reconnect().await;
        bench.agrees(has_all).await;
        // The pods of other nodes change with it, so only a running controller can follow this.
        let patch = json!({ "spec": { "selector": labels(&mut random), "ports": ports(&mut random) } });
        admin.patch(&format!("{DEFAULT}/services/service-{}", random.usize(..SERVICES)), &patch).await.ok();
        bench.edge.api.get(&format!("{DEFAULT}/services")).await.ok();
        bench.agrees(has_all).await;
    }
    assert!(changed > 10 * ROUNDS && added > ROUNDS, "the view has had too little to do: {changed}, {added}");
}
