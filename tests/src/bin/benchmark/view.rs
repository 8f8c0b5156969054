//! What the local view costs as the cluster's Services grow, beside an edge that holds the same without it.

use std::time::Duration;

use holdfast_tests::api::{Api, version};
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::pod_spec;
use holdfast_tests::{World, within};
use http::Method;
use serde_json::{Value, json};

use crate::report::{bytes, median, row, table, time, timed, typical};
use crate::workload::{fill, update};

const DEFAULT: &str = "/api/v1/namespaces/default";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// Each has a Service of its own.
const PODS: usize = 10;
const RUNS: usize = 100;

fn service(number: usize) -> Value {
    let spec = json!({ "selector": { "app": format!("app-{number}") }, "ports": [{ "name": "http", "port": 80 }] });
    json!({ "metadata": { "name": format!("app-{number}") }, "spec": spec })
}

/// With three endpoints on another node.
fn slice(number: usize) -> Value {
    let endpoint = |host: usize| {
        let target = json!({ "kind": "Pod", "namespace": "default", "name": format!("app-{number}-{host}") });
        let address = format!("10.{host}.{}.{}", number / 250, number % 250 + 1);
        json!({ "addresses": [address], "conditions": { "ready": true }, "nodeName": "other", "targetRef": target })
    };
    let labels = json!({
        "kubernetes.io/service-name": format!("app-{number}"),
        "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
    });
    json!({
        "metadata": { "name": format!("app-{number}"), "labels": labels },
        "addressType": "IPv4",
        "ports": [{ "name": "http", "port": 80 }],
        "endpoints": [endpoint(1), endpoint(2), endpoint(3)],
    })
}

fn pod(node: &str, number: usize) -> Value {
    let mut spec = pod_spec();
    spec["nodeName"] = node.into();
    json!({ "metadata": { "name": format!("{node}-{number}"), "labels": { "app": format!("app-{number}") } }, "spec": spec })
}

async fn report(kubelet: &Api, pod: &str, is_ready: bool) {
    let condition = json!({ "type": "Ready", "status": if is_ready { "True" } else { "False" } });
    let patch = json!({ "status": { "podIP": "10.244.0.1", "conditions": [condition] } }).to_string();
    let path = format!("{DEFAULT}/pods/{pod}/status");
    kubelet.send(Method::PATCH, &path, "application/strategic-merge-patch+json", patch).await.expect(503);
}

/// The edge's processor time for each of `count` runs.
async fn processor(edge: &Edge, count: usize, mut work: impl AsyncFnMut(usize)) -> Duration {
    let before = edge.process.processor_time();
    for run in 0..count {
        work(run).await;
    }
    (edge.process.processor_time() - before) / count as u32
}

/// One column of the table.
async fn costs(world: &World, services: usize, has_view: bool) -> Vec<String> {
    let node = format!("node-{services}-{has_view}");
    fill(&world.admin, &format!("{DEFAULT}/pods"), 0..PODS, |number| pod(&node, number)).await;
    let (mut edge, address) = world.node_edge(&node, &["--kubelet"]).await;
    edge.setup.flags.push(format!("--local-view={has_view}"));
    edge.restart().await;
    edge.online().await;
    let (kubelet, pods) = (edge.as_kubelet(address), format!("/api/v1/pods?fieldSelector=spec.nodeName={node}"));
    for path in ["/apis/discovery.k8s.io/v1/endpointslices?limit=1", "/api/v1/services?limit=1"] {
        edge.api.get(path).await.ok();
    }
    kubelet.get(&pods).await.ok();
    within(Duration::from_secs(120), "the view is there", async || edge.status().await["localView"] == has_view).await;

    let from = version(&edge.api.get(&format!("{SLICES}?limit=1")).await.ok());
    let mut watch = edge.api.watch(&format!("{SLICES}?watch=1&resourceVersion={from}")).await;
    let written = edge.process.figure("io", "write_bytes");
    let other_slice = processor(&edge, RUNS, async |run| {
        update(&world.admin, &format!("{SLICES}/app-{}", PODS + run % 10)).await;
        watch.next().await;
    });
    let (other_slice, written) =
        (other_slice.await, (edge.process.figure("io", "write_bytes") - written) / RUNS as u64);
    let new_pod = processor(&edge, 10, async |run| {
        world.admin.post(&format!("{DEFAULT}/pods"), &pod(&node, PODS + run)).await.ok();
        kubelet.get(&pods).await.ok();
        // It is answered once the view has the pod.
        kubelet
            .send(Method::PATCH, &format!("{DEFAULT}/pods/{node}-0/status"), "application/merge-patch+json", "{}")
            .await;
    });
    let new_pod = new_pod.await;

    edge.cut().await;
    let patch = typical(RUNS, async |run| report(&kubelet, &format!("{node}-0"), run % 2 == 0).await).await;
    let memory = edge.process.figure("status", "RssAnon");
    let store = rusqlite::Connection::open(edge.setup.data.join("edge.db")).unwrap();
    let size: i64 = store
        .query_one("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size", [], |it| it.get(0))
        .unwrap();
    let mut starts = Vec::new();
    for _ in 0..9 {
        starts.push(timed(edge.restart()).await.1);
    }
    vec![
        time(patch),
        time(other_slice),
        bytes(written),
        time(new_pod),
        bytes(memory),
        bytes(size as u64),
        time(median(starts)),
    ]
}

pub async fn measure() {
    let world = World::with(&json!({ "kubelet": { "enabled": true } }), &[]).await;
    let (mut created, mut columns) = (0, Vec::new());
    for services in [50, 5000] {
        fill(&world.admin, &format!("{DEFAULT}/services"), created..services, service).await;
        fill(&world.admin, SLICES, created..services, slice).await;
        created = services;
        for has_view in [true, false] {
            columns.push(costs(&world, services, has_view).await);
        }
    }
    table(&["Services", "50", "50, view off", "5,000", "5,000, view off"]);
    let rows = [
        "A status patch, until readers see it",
        "Another node's slice changes: processor",
        "The same: written to disk",
        "A pod with new labels: processor",
        "Anonymous memory",
        "The store",
        "Start",
    ];
    for (index, name) in rows.into_iter().enumerate() {
        row(name, &columns.iter().map(|column| column[index].clone()).collect::<Vec<_>>());
    }
}
