//! Who gets through the tunnel, and to which node.

use std::sync::Arc;

use holdfast_common::tls;
use holdfast_tests::api::Api;
use holdfast_tests::objects::rule;
use holdfast_tests::pki::Pki;
use holdfast_tests::process::run;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::rustls::ClientConfig;

use super::{Bench, PODS, upgrade};
use crate::common::assert_one_line;

#[tokio::test]
async fn only_a_caller_with_the_right_for_that_node_and_subresource_reaches_the_device() {
    let bench = Bench::start().await;
    let (a, b) = (bench.node("a").await, bench.node("b").await);
    let mut metrics_of_a = rule("", "nodes/metrics", "get");
    metrics_of_a["resourceNames"] = json!(["a"]);
    let token = bench.world.cluster.account("scraper", &[metrics_of_a.clone()]).await;
    bench.world.cluster.grant("certified", "certified", &[metrics_of_a]).await;
    let with_certificate = |pki: &Pki, user| {
        let identity = reqwest::Identity::from_pem(pki.client(user, "shops").as_bytes()).unwrap();
        Api::with_client(bench.stranger().base, |client| client.identity(identity))
    };

    for stranger in
        [bench.stranger(), bench.stranger().with_token("forged"), with_certificate(&Pki::new(), "certified")]
    {
        stranger.get("/nodes/a/metrics").await.expect(401);
        assert_eq!(upgrade(&stranger, "/exec/default/a/main").await.unwrap_err().code, 401);
    }
    let scrapers = [bench.stranger().with_token(&token), with_certificate(&bench.world.cluster.pki, "certified")];
    for scraper in &scrapers {
        for path in [
            "/nodes/b/metrics",
            "/nodes/a/stats/summary",
            "/nodes/a/pods",
            "/containerLogs/default/a/main",
            "/containerLogs/default/none/main",
        ] {
            scraper.get(path).await.expect(403);
        }
        scraper.get("/nodes/a/metrics/..%2fexec/default/a/main").await.expect(400);
        scraper.post("/nodes/a/metrics", &json!({})).await.expect(403);
        assert_eq!(upgrade(scraper, "/exec/default/a/main").await.unwrap_err().code, 403);
    }
    assert!(a.kubelet.take_requests().is_empty() && b.kubelet.take_requests().is_empty());

    for scraper in &scrapers {
        assert_eq!(scraper.get("/nodes/a/metrics/resource?x=1").await.expect(200), "a /metrics/resource?x=1");
    }
    let heads = a.kubelet.take_requests().concat();
    assert!(
        heads.contains("/metrics/resource") && !heads.contains(&token) && !heads.contains("authorization"),
        "{heads}"
    );
    assert!(!bench.world.cloud.process.log().contains(&token));
    let counted =
        async |outcome| bench.world.cloud.admin.metric("holdfast_cloud_tunnel_requests_total", &[outcome]).await;
    assert_eq!([counted("passed").await, counted("denied").await, counted("failed").await], [2.0, 20.0, 2.0]);
}

#[tokio::test]
async fn no_edge_receives_the_streams_of_another_node() {
    let bench = Bench::start().await;
    let (a, b, admin) = (bench.node("a").await, bench.node("b").await, &bench.world.admin);
    let mirror = json!({ "name": "b", "annotations": { "kubernetes.io/config.mirror": "1" } });
    let spec = json!({ "nodeName": "a", "containers": [{ "name": "main", "image": "main:1" }] });
    assert!(a.root.post(PODS, &json!({ "metadata": mirror, "spec": spec })).await.code >= 400);
    a.root.patch(&format!("{PODS}/b"), &json!({ "spec": { "nodeName": "a" } })).await.expect(403);
    let as_b = json!({ "status": { "addresses": [{ "type": "Hostname", "address": "b" }] } });
    a.root.patch("/api/v1/nodes/b/status", &as_b).await.expect(403);
    a.root.patch("/api/v1/nodes/a/status", &as_b).await.ok();
    assert_eq!(admin.get(&format!("{PODS}/b/log")).await.expect(200), "b /containerLogs/default/b/main");
    upgrade(&bench.admin(), "/exec/default/b/main").await.unwrap();
    assert_eq!((a.kubelet.take_requests().len(), b.kubelet.take_requests().len()), (0, 2));

    // An edge that has only taken the name of an ordinary node.
    let mut setup = bench
        .world
        .setup("ordinary")
        .await
        .with_flags(&["--tls-listen", &holdfast_tests::process::free_address().to_string()]);
    setup.flags.push(format!("--kubelet-port={}", a.kubelet.address.port()));
    let _namesake = bench.world.connect(setup).await;
    bench.create_pod("ordinary", "ordinary").await;
    assert!(bench.admin().get("/containerLogs/default/ordinary/main").await.expect(502).contains("no edge's"));

    // Nor can an edge's key pass for a replica's.
    let (key, builder) = (tls::generate_key().unwrap(), ClientConfig::builder_with_provider(tls::provider()));
    let builder = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(tls::any_server());
    let own = tls::params("holdfast tunnel", &["replica.holdfast".into()]).unwrap().self_signed(&key).unwrap();
    for config in [
        builder.clone().with_no_client_auth(),
        builder.with_client_auth_cert(vec![own.into()], tls::private_key(&key)).unwrap(),
    ] {
        let socket = tokio::net::TcpStream::connect(bench.address).await.unwrap();
        let mut socket = tokio_rustls::TlsConnector::from(Arc::new(config))
            .connect("replica.holdfast".try_into().unwrap(), socket)
            .await
            .unwrap();
        let _ = socket.write_all(b"CONNECT a HTTP/1.1\r\n\r\n").await;
        assert!(socket.read_u8().await.is_err());
    }
    assert!(a.kubelet.take_requests().is_empty());
}

#[tokio::test]
async fn a_certificate_from_a_secret_is_shown_and_a_renewed_one_is_taken_up() {
    let bench = Bench::start().await;
    let (cluster, listen) = (&bench.world.cluster, holdfast_tests::process::free_address());
    let directory = cluster.path("secret");
    let flags = [format!("--tunnel-listen={listen}"), format!("--tunnel-certificate={}", directory.display())];
    Pki::new().write_for_server(&directory, "127.0.0.1");
    let crlf = std::fs::read_to_string(directory.join("tls.crt")).unwrap().replace('\n', "\r\n");
    std::fs::write(directory.join("tls.crt"), crlf).unwrap();
    let mut replica = holdfast_tests::cloud::Cloud::start(cluster, &cluster.admin.base, &[&flags[0], &flags[1]]).await;
    let is_trusted = async || {
        let flags = [format!("--server=https://{listen}"), "--certificate-authority=ca.crt".into()];
        !cluster.run("kubectl", &[&flags[0], &flags[1], "get", "--raw=/metrics"]).await.stderr.contains("x509")
    };
    assert!(!is_trusted().await);
    cluster.pki.write_for_server(&directory, "127.0.0.1");
    holdfast_tests::until("the new certificate is shown", is_trusted).await;

    replica.process.kill();
    std::fs::write(directory.join("tls.key"), "").unwrap();
    let mut again = cluster.command(replica.command.get_program());
    again.args(replica.command.get_args());
    assert_one_line(&run(again).await, "tls.key has no key");
}
