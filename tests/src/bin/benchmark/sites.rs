//! What a shop costs among thousands that come and go, beside one that is alone.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use holdfast_tests::edge::Edge;
use holdfast_tests::{World, until, within};
use http::Method;
use serde_json::{Value, json};

use crate::crew::{Crew, node_name};
use crate::report::{an_hour, bytes, median, row, table, time};
use crate::workload::fill;

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const SERVICES: usize = 5;
/// The controller's default.
const PER_SLICE: usize = 100;
/// One period between rechecks has at most this length.
const IDLE: Duration = Duration::from_secs(540);
const FEW: usize = 100;

/// A cluster in which each of five Services has a pod in each shop. The first shop has a real agent.
struct Chain {
    world: World,
    shops: usize,
}

fn slice(service: usize, shops: std::ops::Range<usize>) -> Value {
    let endpoint = |shop: usize| {
        let (name, uid) = (format!("app-{service}-{shop}"), format!("{:032x}", fastrand::u128(..)));
        json!({
            "addresses": [format!("10.{}.{}.{}", shop / 250, shop % 250, service + 2)],
            "conditions": { "ready": true, "serving": true, "terminating": false },
            "nodeName": node_name(shop),
            "targetRef": { "kind": "Pod", "namespace": "default", "name": name, "uid": uid },
        })
    };
    let labels = json!({
        "kubernetes.io/service-name": format!("app-{service}"),
        "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
    });
    json!({
        "metadata": { "name": format!("app-{service}-{}", shops.start / PER_SLICE), "labels": labels },
        "addressType": "IPv4",
        "ports": [{ "name": "http", "port": 80 }],
        "endpoints": shops.map(endpoint).collect::<Vec<_>>(),
    })
}

fn store_size(edge: &Edge) -> u64 {
    let store = rusqlite::Connection::open(edge.setup.data.join("edge.db")).unwrap();
    let sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
    store.query_one(sql, [], |row| row.get::<_, i64>(0)).unwrap() as u64
}

/// What it has moved on the link, and written.
fn counters(edge: &Edge) -> [u64; 2] {
    [edge.link.bytes(), edge.process.figure("io", "write_bytes")]
}

fn since(edge: &Edge, before: [u64; 2]) -> [u64; 2] {
    let now = counters(edge);
    [now[0] - before[0], now[1] - before[1]]
}

impl Chain {
    async fn new(shops: usize) -> Self {
        let world = World::with(&json!({ "kubelet": { "enabled": true } }), &[]).await;
        let node = |shop| json!({ "metadata": { "name": node_name(shop), "labels": { "holdfast.io/edge": "true" } } });
        fill(&world.admin, "/api/v1/nodes", 0..shops, node).await;
        let service = |number| json!({ "metadata": { "name": format!("app-{number}") }, "spec": { "ports": [{ "name": "http", "port": 80 }] } });
        fill(&world.admin, "/api/v1/namespaces/default/services", 0..SERVICES, service).await;
        let nth = |number: usize| {
            let first = number / SERVICES * PER_SLICE;
            slice(number % SERVICES, first..shops.min(first + PER_SLICE))
        };
        fill(&world.admin, SLICES, 0..SERVICES * shops.div_ceil(PER_SLICE), nth).await;
        Self { world, shops }
    }

    /// Starts the first shop's agent, and waits until it has nothing more to fetch.
    async fn agent(&self) -> Edge {
        let (edge, address) = self.world.node_edge(&node_name(0), &["--kubelet"]).await;
        edge.as_kubelet(address).get(&format!("/api/v1/pods?fieldSelector=spec.nodeName={}", node_name(0))).await.ok();
        until("the view is there", async || edge.status().await["localView"] == true).await;
        until("it is quiet", async || {
            let before = counters(&edge);
            tokio::time::sleep(Duration::from_secs(3)).await;
            counters(&edge) == before
        })
        .await;
        edge
    }

    async fn set_ready(&self, service: usize, shop: usize, is_ready: bool) {
        let path = format!("/endpoints/{}/conditions/ready", shop % PER_SLICE);
        let patch = json!([{ "op": "replace", "path": path, "value": is_ready }]).to_string();
        let slice = format!("{SLICES}/app-{service}-{}", shop / PER_SLICE);
        self.world.admin.send(Method::PATCH, &slice, "application/json-patch+json", patch).await.expect(200);
    }

    /// As the controller shows it.
    async fn outage(&self, shop: usize) {
        for is_ready in [false, true] {
            for service in 0..SERVICES {
                self.set_ready(service, shop, is_ready).await;
            }
        }
    }

    /// Gives one column of the table. Another shop has an outage each second.
    async fn costs(&self) -> [String; 4] {
        let edge = self.agent().await;
        let (first_sync, store) = (edge.link.bytes(), store_size(&edge));
        let (before, start) = (counters(&edge), Instant::now());
        while start.elapsed() < IDLE {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if self.shops > 1 {
                self.outage(fastrand::usize(1..self.shops)).await;
            }
        }
        let [link, disk] = since(&edge, before).map(|count| an_hour(count, start.elapsed()));
        if self.shops > 1 {
            // These shops share the slices of the first. The median leaves out its pings.
            let mut costs = Vec::new();
            for shop in 1..FEW.min(self.shops) {
                let before = counters(&edge);
                self.outage(shop).await;
                tokio::time::sleep(Duration::from_millis(100)).await;
                costs.push(since(&edge, before));
            }
            let [link, disk] = median(costs).map(bytes);
            table(&["Another shop's outage", "On the link", "On the disk"]);
            row(&format!("Among {}", self.shops), &[link, disk]);
        }
        [first_sync, store, link, disk].map(bytes)
    }

    /// The hub's processor time for an endpoint of one shop, with more and more of the others connected.
    async fn hub_costs(&self) {
        let mut crew = Crew::new(self.world.cloud.address);
        table(&["Shops that are connected", "The hub's processor for one changed endpoint", "Its anonymous memory"]);
        for connected in [FEW, self.shops] {
            let shops = crew.shops(&self.world, crew.size() + 1..connected).await;
            crew.start(shops);
            let is_in_sync = async || crew.board.in_sync.load(Ordering::SeqCst) == crew.size();
            within(Duration::from_secs(900), "all are in sync", is_in_sync).await;
            let mut work = Vec::new();
            for run in 0..2 * (FEW - 1) {
                let before = self.world.cloud.process.processor_time();
                self.set_ready(0, 1 + run / 2, run % 2 == 1).await;
                crew.last_of(1, Instant::now() - IDLE).await;
                work.push(self.world.cloud.process.processor_time().saturating_sub(before));
            }
            let memory = self.world.cloud.process.figure("status", "RssAnon");
            row(&connected.to_string(), &[time(median(work)), bytes(memory)]);
        }
    }
}

pub async fn measure(shops: usize) {
    let (alone, chain) = (Chain::new(1).await, Chain::new(shops).await);
    let columns = tokio::join!(alone.costs(), chain.costs());
    table(&["One shop", "Alone", &format!("Among {shops}")]);
    let rows = ["Its join and first sync", "Its store", "Idle, on the link, an hour", "Idle, written, an hour"];
    for (index, name) in rows.into_iter().enumerate() {
        row(name, &[columns.0[index].clone(), columns.1[index].clone()]);
    }
    drop(alone);
    chain.hub_costs().await;
}
