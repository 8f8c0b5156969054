//! The way to a pod's port. Its address is on loopback here, so the pod counts as one on the device's network.

use std::convert::Infallible;

use holdfast_tests::api::Api;
use holdfast_tests::objects::rule;
use holdfast_tests::process::free_address;
use holdfast_tests::until;
use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{Bench, PODS};

const ADDRESS: &str = "127.2.0.1";
const METRICS: usize = 20_000;

/// Starts a server that answers with the head of the request and a page of metrics, and gives its port.
async fn serve() -> (u16, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind((ADDRESS, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let answer = async |request: Request<Incoming>| {
        let metrics: String = (0..METRICS).map(|number| format!("sales_total{{till=\"{number}\"}} 1\n")).collect();
        Ok::<_, Infallible>(Response::new(format!(
            "{} {} {:?}\n{metrics}",
            request.method(),
            request.uri(),
            request.headers()
        )))
    };
    let accept = async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service_fn(answer)),
            );
        }
    };
    (port, AbortOnDropHandle::new(tokio::spawn(accept)))
}

#[tokio::test]
async fn a_caller_with_the_right_reaches_a_pods_own_ports_through_any_replica() {
    let (bench, second_address) = (Bench::start().await, free_address());
    let (admin, a) = (&bench.world.admin, bench.node("a").await);
    let _second = Bench::replica(&bench.world.cluster, second_address, bench.address).await;
    let ((port, _server), (other_port, _other)) = (serve().await, serve().await);
    let kubelet_port = a.kubelet.address.port();
    let ports = [port, kubelet_port].map(|it| json!({ "containerPort": it }));
    let spec = json!({ "nodeName": "a", "containers": [{ "name": "main", "image": "till:1", "ports": ports }] });
    for (name, address) in [("till", ADDRESS), ("forged", "127.0.0.1")] {
        admin.post(PODS, &json!({ "metadata": { "name": name }, "spec": spec })).await.ok();
        let status = json!({ "status": { "phase": "Running", "podIP": address } });
        admin.patch(&format!("{PODS}/{name}/status"), &status).await.ok();
    }
    let mut of_till = rule("", "pods/proxy", "get");
    of_till["resourceNames"] = json!(["till"]);
    let token = bench.world.cluster.account("scraper", &[of_till]).await;
    let (scraper, path) = (bench.stranger().with_token(&token), format!("/pods/default/till:{port}/metrics?a=1"));
    until("the pod has its address", async || scraper.get(&path).await.code == 200).await;

    for door in [&scraper, &Api::new(format!("https://{second_address}")).with_token(&token)] {
        let before = a.edge.link.bytes();
        let page = door.get(&path).await.expect(200);
        let head = page.lines().next().unwrap();
        assert!(head.starts_with("GET /metrics?a=1 ") && !head.contains(&token), "{head}");
        assert_eq!(page.lines().count(), METRICS + 1);
        assert!(a.edge.link.bytes() - before < page.len() as u64 / 5, "it is not compressed");
    }

    bench.stranger().get(&path).await.expect(401);
    scraper.send(Method::POST, &path, "text/plain", "").await.expect(403);
    for pod in ["forged", "absent"] {
        scraper.get(&format!("/pods/default/{pod}:{port}/")).await.expect(403);
    }
    let of_nodes = bench.world.cluster.account("of-nodes", &[rule("", "nodes/proxy", "get")]).await;
    bench.stranger().with_token(&of_nodes).get(&path).await.expect(403);
    bench.admin().get(&format!("/pods/default/absent:{port}/")).await.expect(404);
    for target in [format!("till:{other_port}"), format!("till:{kubelet_port}"), format!("forged:{port}")] {
        let refusal = bench.admin().get(&format!("/pods/default/{target}/")).await.expect(502);
        assert!(refusal.contains("has no such containerPort"), "{target}: {refusal}");
    }

    // Its address may be another pod's by now.
    admin.patch(&format!("{PODS}/till/status"), &json!({ "status": { "phase": "Succeeded" } })).await.ok();
    until("it is not reached", async || scraper.get(&path).await.text().contains("the pod has no address")).await;
}
