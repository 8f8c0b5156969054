//! What the hub holds when edges follow a few of many objects.

use holdfast_tests::World;
use holdfast_tests::objects::{pod_spec, random_hex, rule};
use holdfast_tests::world::access;
use serde_json::json;

use crate::report::{bytes, row, table};
use crate::workload::fill;

const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const FOLLOWED: usize = 100;
const PODS_PER_NODE: usize = 10;
const EDGES: usize = 10;

/// How much the hub's memory grows when the edges read these paths between them.
async fn growth(world: &mut World, paths: &[String]) -> u64 {
    world.cloud.restart().await;
    let mut edges = Vec::new();
    for number in 0..EDGES {
        edges.push(world.edge(&format!("edge-{number}")).await);
    }
    let before = world.cloud.process.figure("status", "RssAnon");
    for (path, edge) in paths.iter().zip(edges.iter().cycle()) {
        holdfast_tests::until("it is followed", async || edge.api.get(path).await.is_fresh()).await;
    }
    world.cloud.process.figure("status", "RssAnon").saturating_sub(before)
}

pub async fn measure(objects: usize) {
    let mut world = World::with(&access(&[rule("", "secrets pods", "get list watch")]), &[]).await;
    let secret = |number: usize| {
        let word = random_hex(&mut fastrand::Rng::with_seed(number as u64), 512);
        json!({ "metadata": { "name": format!("secret-{number}") }, "data": { "word": word } })
    };
    let pod = |number: usize| {
        let mut pod = json!({ "metadata": { "name": format!("pod-{number}") }, "spec": pod_spec() });
        pod["spec"]["nodeName"] = format!("node-{}", number / PODS_PER_NODE).into();
        pod
    };
    fill(&world.admin, SECRETS, 0..objects, secret).await;
    fill(&world.admin, "/api/v1/namespaces/default/pods", 0..objects, pod).await;

    let by_name: Vec<_> = (0..FOLLOWED).map(|number| format!("{SECRETS}/secret-{number}")).collect();
    let of_node = |number| format!("/api/v1/pods?fieldSelector=spec.nodeName=node-{number}");
    let by_node: Vec<_> = (0..FOLLOWED / PODS_PER_NODE).map(of_node).collect();
    table(&[&format!("Of {objects}"), &format!("{FOLLOWED} are followed"), "All are held", "For each of those"]);
    for (name, paths, all) in [("Secrets, by name", by_name, SECRETS), ("Pods, by node", by_node, "/api/v1/pods")] {
        // A label selector has no informer of its own.
        let (few, all) =
            (growth(&mut world, &paths).await, growth(&mut world, &[format!("{all}?labelSelector=a")]).await);
        row(name, &[bytes(few), bytes(all), bytes(all / objects as u64)]);
    }
}
