//! What a local lease and a backlog of Events cost.

use std::time::Duration;

use futures::future::join_all;
use holdfast_tests::api::Api;
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::rule;
use holdfast_tests::world::access;
use holdfast_tests::{World, within};
use http::Method;
use serde_json::{Value, json};

use crate::report::{bytes, median, row, table, time, timed, typical};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
const EVENTS: &str = "/api/v1/namespaces/default/events";
const RENEWALS: usize = 500;
const WRITTEN: usize = 5000;
const EDGES: usize = 40;
const EACH: usize = 50;

struct Lock {
    api: Api,
    lease: Value,
}

impl Lock {
    async fn new(api: &Api, name: &str) -> Self {
        let lease = json!({ "metadata": { "name": name }, "spec": { "holderIdentity": "one", "leaseTransitions": 0 } });
        Self { api: api.clone(), lease: api.post(LEASES, &lease).await.ok() }
    }

    async fn renew(&mut self) {
        self.lease["spec"]["renewTime"] = format!("{:.6}", k8s_openapi::jiff::Timestamp::now()).into();
        let path = format!("{LEASES}/{}", holdfast_tests::api::name(&self.lease));
        self.lease = self.api.send(Method::PUT, &path, "application/json", self.lease.to_string()).await.ok();
    }
}

/// Much like a kubelet's.
async fn write_event(edge: &Edge, number: usize) {
    let (node, pod) = (&edge.setup.name, format!("till-7d9c5b6f4-{number:05}"));
    let event = json!({
        "metadata": { "name": format!("{pod}.{node}") },
        "involvedObject": { "apiVersion": "v1", "kind": "Pod", "namespace": "default", "name": pod, "uid": format!("{number:036}") },
        "type": "Warning", "reason": "BackOff", "message": format!("Back-off restarting failed container main in pod {pod}"),
        "source": { "component": "kubelet", "host": node },
        "firstTimestamp": "2026-01-02T03:04:05Z", "lastTimestamp": "2026-01-02T03:04:05Z", "count": 1,
    });
    edge.api.post(EVENTS, &event).await.ok();
}

async fn waiting(edge: &Edge) -> u64 {
    edge.api.metric("holdfast_edge_events_waiting", &[]).await as u64
}

pub async fn measure() {
    let world = World::with(&access(&[rule("coordination.k8s.io", "leases", "*"), rule("", "events", "*")]), &[]).await;
    let edge = world.connect(world.setup("a").await.with_flags(&["--local-lease", "default/local"])).await;
    let (mut local, mut remote) = (Lock::new(&edge.api, "local").await, Lock::new(&edge.api, "remote").await);
    write_event(&edge, 0).await;
    let (written, memory) = (|| edge.process.figure("io", "write_bytes"), || edge.process.figure("status", "RssAnon"));
    table(&["On the device", "Holdfast"]);
    row("Renewal of the cluster's lease", &[time(typical(RENEWALS, async |_| remote.renew().await).await)]);
    let before = written();
    row("Renewal of a local lease", &[time(typical(RENEWALS, async |_| local.renew().await).await)]);
    row("Written to disk for one", &[bytes((written() - before) / RENEWALS as u64)]);

    edge.cut().await;
    let before = (written(), memory());
    row(
        "An Event that is to wait",
        &[time(typical(WRITTEN, async |number| write_event(&edge, number + 1).await).await)],
    );
    row("Written to disk for one", &[bytes((written() - before.0) / WRITTEN as u64)]);
    let count = waiting(&edge).await;
    row(&format!("Memory for {count} that wait"), &[bytes(memory().saturating_sub(before.1))]);

    let (before, mut renewals) = (edge.link.bytes(), Vec::new());
    edge.reconnect().await;
    let drain = async {
        while waiting(&edge).await > 0 {
            renewals.push(timed(local.renew()).await.1);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    row("Until all have arrived", &[time(timed(drain).await.1)]);
    row("On the link for one", &[bytes((edge.link.bytes() - before) / count)]);
    let slowest = *renewals.iter().max().unwrap();
    row(
        "Renewal of a local lease meanwhile, and the slowest",
        &[format!("{}, {}", time(median(renewals)), time(slowest))],
    );
    return_together(&world).await;
}

async fn return_together(world: &World) {
    let mut edges = Vec::new();
    for number in 0..EDGES {
        let edge = world.edge(&format!("fleet-{number}")).await;
        write_event(&edge, 0).await;
        edge.cut().await;
        for number in 1..=EACH {
            write_event(&edge, number).await;
        }
        edges.push(edge);
    }
    let mut arrivals = world.admin.watch(&format!("{EVENTS}?watch=1&resourceVersion={}", newest(world).await)).await;
    let note_times = async {
        let mut times = Vec::new();
        while times.len() < EDGES * EACH {
            arrivals.next().await.unwrap();
            times.push(std::time::Instant::now());
        }
        times
    };
    let ((_, times), took) =
        timed(async { tokio::join!(join_all(edges.iter().map(Edge::reconnect)), note_times) }).await;
    for edge in &edges {
        within(Duration::from_secs(10), "it has none left", async || waiting(edge).await == 0).await;
    }
    let in_a_second =
        |(place, &start)| times[place..].iter().take_while(|&&it| it < start + Duration::from_secs(1)).count();
    let busiest = times.iter().enumerate().map(in_a_second).max().unwrap();
    row(
        &format!("{EDGES} edges return with {EACH} each"),
        &[format!("{}, and {busiest} in the busiest second", time(took))],
    );
}

async fn newest(world: &World) -> u64 {
    holdfast_tests::api::version(&world.admin.get(&format!("{EVENTS}?limit=1")).await.ok())
}
