//! A shop's connections to an exported Service.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use holdfast_proto::wire::{Body, Connect, MAX_CONNECTS};
use holdfast_tests::cloud::join_token;
use holdfast_tests::exports::{self, Echo};
use holdfast_tests::raw::{Identity, streams};
use holdfast_tests::relay::Mode;
use holdfast_tests::until;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{Bench, DEFAULT, EDGE_NODES, Shop};

impl Bench {
    async fn export(&self, name: &str, server: SocketAddr) {
        exports::export(&self.world.cluster, name, server).await;
    }

    async fn patch_service(&self, name: &str, metadata: Value) {
        self.world.admin.patch(&format!("{DEFAULT}/services/{name}"), &json!({ "metadata": metadata })).await.ok();
    }
}

impl Shop {
    /// Waits until a Service is led to the agent, and gives where.
    async fn way_to(&self, service: &str) -> SocketAddr {
        self.until_led_to(service, &[&self.edge.setup.name]).await;
        self.routes(service).await[0].1
    }
}

async fn echoes(socket: &mut TcpStream) -> std::io::Result<()> {
    socket.write_all(b"!").await?;
    socket.read_u8().await.map(|byte| assert_eq!(byte, b'!'))
}

/// Waits until a connection to an [`Echo`] works.
async fn open(address: SocketAddr) -> TcpStream {
    let mut working = None;
    until("a connection works", async || {
        let Ok(mut socket) = TcpStream::connect(address).await else { return false };
        working = echoes(&mut socket).await.ok().map(|()| socket);
        working.is_some()
    })
    .await;
    working.unwrap()
}

async fn assert_reset(mut socket: TcpStream) {
    let end = tokio::time::timeout(Duration::from_secs(60), socket.read_to_end(&mut Vec::new())).await;
    assert_eq!(end.expect("it hangs").map_err(|it| it.kind()), Err(ErrorKind::ConnectionReset));
}

/// The reset may come before the client has seen that it is connected.
async fn assert_turned_away(address: SocketAddr) {
    match TcpStream::connect(address).await {
        Ok(socket) => assert_reset(socket).await,
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

async fn until_refused(address: SocketAddr) {
    let is_refused =
        async || TcpStream::connect(address).await.is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused);
    until("connections are refused", is_refused).await;
}

/// Opens a connection, and gives its end in the shop and its end in the cloud.
async fn both_ends(way: SocketAddr, server: &TcpListener) -> (TcpStream, TcpStream) {
    (TcpStream::connect(way).await.unwrap(), server.accept().await.unwrap().0)
}

/// The second speaks first, and long after the first has said all.
async fn a_half_closed_connection_goes_on((mut first, mut second): (TcpStream, TcpStream)) {
    second.write_u8(1).await.unwrap();
    assert_eq!(first.read_u8().await.unwrap(), 1);
    first.write_all(b"all").await.unwrap();
    first.shutdown().await.unwrap();
    let mut heard = Vec::new();
    second.read_to_end(&mut heard).await.unwrap();
    assert_eq!(heard, b"all");

    let answer: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
    let send = async {
        second.write_all(&answer).await.unwrap();
        drop(second);
    };
    let mut heard = Vec::new();
    tokio::join!(send, first.read_to_end(&mut heard)).1.unwrap();
    assert!(heard == answer);
}

async fn a_reset_arrives_as_one((mut first, mut second): (TcpStream, TcpStream)) {
    second.write_u8(1).await.unwrap();
    first.read_u8().await.unwrap();
    first.write_u8(7).await.unwrap();
    drop(holdfast_common::relay::tcp::Connection::new(first));
    assert_eq!(second.read_u8().await.expect("what came before the reset is lost"), 7);
    assert_reset(second).await;
}

#[tokio::test]
async fn each_end_of_a_connection_learns_how_the_other_has_ended() {
    let bench = Bench::start(&[]).await;
    let (shop, server) = (bench.shop("a", &[]).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    bench.export("office", server.local_addr().unwrap()).await;
    let way = shop.way_to("office").await;

    // One HTTP/2 stream lasts through all that follows.
    let (near, far) = both_ends(way, &server).await;
    let (client, served) = tokio::join!(h2::client::handshake(near), h2::server::handshake(far));
    let ((mut requests, connection), mut served) = (client.unwrap(), served.unwrap());
    tokio::spawn(connection);
    let (response, mut upload) =
        requests.send_request(http::Request::post("http://office/").body(()).unwrap(), false).unwrap();
    let (request, mut respond) = served.accept().await.unwrap().unwrap();
    tokio::spawn(async move { served.accept().await.is_some() });
    let mut download = respond.send_response(http::Response::new(()), false).unwrap();
    let (mut uploaded, mut downloaded) = (request.into_body(), response.await.unwrap().into_body());
    let mut exchange = async |is_last| {
        for (to, from) in [(&mut upload, &mut uploaded), (&mut download, &mut downloaded)] {
            to.send_data(Bytes::from_static(b"sale"), is_last).unwrap();
            assert_eq!(from.data().await.unwrap().unwrap(), "sale");
        }
    };

    for begins_in_cloud in [false, true] {
        let ends = async || {
            let (near, far) = both_ends(way, &server).await;
            if begins_in_cloud { (far, near) } else { (near, far) }
        };
        exchange(false).await;
        a_half_closed_connection_goes_on(ends().await).await;
        a_reset_arrives_as_one(ends().await).await;
    }
    exchange(true).await;

    // The hub's socket is reset as well as the pod's.
    let (mut near, mut far) = both_ends(way, &server).await;
    far.write_u8(1).await.unwrap();
    near.read_u8().await.unwrap();
    shop.edge.cut().await;
    tokio::join!(assert_reset(near), assert_reset(far));
}

#[tokio::test]
async fn offline_a_connection_is_refused_and_those_that_were_open_are_reset() {
    let mut bench = Bench::start(&[]).await;
    let (mut shop, server) = (bench.shop("a", &[]).await, Echo::start().await);
    bench.export("office", server.address).await;
    let way = shop.way_to("office").await;

    let socket = open(way).await;
    shop.edge.link.set(Mode::Silent(None));
    assert_turned_away(way).await;
    assert_reset(socket).await;
    until_refused(way).await;
    shop.edge.link.set(Mode::Cut);
    shop.edge.reconnect().await;

    let socket = open(way).await;
    bench.world.cloud.restart().await;
    assert_reset(socket).await;

    let socket = open(way).await;
    shop.edge.restart_offline().await;
    assert_reset(socket).await;
    until_refused(way).await;
    assert_eq!(shop.way_to("office").await, way);

    // Another process has taken the port meanwhile.
    let _other = TcpListener::bind(way).await.unwrap();
    shop.edge.reconnect().await;
    until("it has another port", async || shop.way_to("office").await != way).await;
    open(shop.way_to("office").await).await;
}

#[tokio::test]
async fn an_edge_reaches_what_is_exported_to_it_and_nothing_else() {
    let bench = Bench::start(&[]).await;
    let (north, south) = (bench.shop("a", &["--label=region=north"]).await, bench.shop("b", &[]).await);
    let (admin, server) = (&bench.world.admin, Echo::start().await);
    for name in ["office", "private", "forged"] {
        bench.export(name, server.address).await;
    }
    bench.patch_service("private", json!({ "labels": { "holdfast.io/export": null } })).await;
    // A device can report any address for its own pod.
    exports::put_slice(&bench.world.cluster, "forged", server.address, "b").await;
    let (mut of_north, of_south) = (open(north.way_to("office").await).await, open(south.way_to("office").await).await);

    let token = join_token(&bench.world.cluster, "c", &["--kubelet"]).await;
    let mut raw = Identity::joining("c", &token).welcomed(bench.world.cloud.address).await;
    let mut numbers = streams();
    let mut ask = async |service: &str, port: &str| {
        let (number, connect) = (
            numbers.next().unwrap(),
            Connect { namespace: "default".into(), service: service.into(), port: port.into() },
        );
        raw.sender.post(number, Body::Connect(connect));
        loop {
            match raw.next().await.unwrap() {
                (stream, Body::Rejected(why)) if stream == number => return why.code(),
                (stream, Body::Response(_)) if stream == number => return 200,
                _ => {}
            }
        }
    };
    until("the hub knows the edge", async || ask("office", "main").await == 200).await;
    assert_eq!(
        [ask("private", "main").await, ask("office", "unlisted").await, ask("forged", "main").await],
        [403, 403, 503]
    );

    bench.patch_service("office", json!({ "annotations": { "holdfast.io/export-to": "region=north" } })).await;
    assert_reset(of_south).await;
    south.until_led_to("office", &["cloud"]).await;
    echoes(&mut of_north).await.unwrap();
    let in_north = json!({ "metadata": { "labels": { "region": "north" } } });
    south.kubelet.patch("/api/v1/nodes/b", &in_north).await.ok();
    assert_eq!(ask("office", "main").await, 403);
    assert_eq!(south.routes("office").await[0].0, "cloud");
    admin.patch(&format!("{EDGE_NODES}/b"), &in_north).await.ok();
    open(south.way_to("office").await).await;

    bench.patch_service("office", json!({ "labels": { "holdfast.io/export": null } })).await;
    assert_reset(of_north).await;
    north.until_led_to("office", &["cloud"]).await;
}

#[tokio::test]
async fn the_sites_own_endpoints_come_first_and_the_status_says_what_is_wrong() {
    let bench = Bench::start(&[]).await;
    let shop = bench.shop("a", &[]).await;
    let exported = json!({ "labels": { "holdfast.io/export": "true" } });
    bench.service("db", json!({ "metadata": exported })).await;
    bench.service("headless", json!({ "metadata": exported, "spec": { "clusterIP": "None" } })).await;
    let way = shop.way_to("db").await;
    assert_turned_away(way).await;
    until("the status has both", async || shop.edge.status_text().await.contains("default/headless")).await;
    let status = shop.edge.status_text().await;
    assert!(
        status.contains("default/db: exported; the last connection has failed: it has no ready endpoint"),
        "{status}"
    );
    assert!(status.contains("default/headless: cannot be exported, since it has no cluster IP"), "{status}");

    bench.pod("db", "cloud", "10.0.9.1").await;
    bench.pod("db", "a", "10.0.1.1").await;
    until("the pod comes first", async || shop.routes("db").await == [("a".into(), "10.0.1.1:80".parse().unwrap())])
        .await;
    shop.report("db", false).await;
    assert_eq!(shop.routes("db").await, [("a".into(), way)]);
}

#[tokio::test]
async fn a_thousand_connections_fit_and_a_full_link_holds_up_no_lease_and_no_update() {
    let bench = Bench::start(&[]).await;
    let (shop, server) = (bench.shop("a", &[]).await, Echo::start().await);
    bench.export("office", server.address).await;
    let way = shop.way_to("office").await;
    let mut sockets = Vec::new();
    for _ in 0..MAX_CONNECTS {
        sockets.push(open(way).await);
    }
    assert_turned_away(way).await;
    assert!(shop.edge.status_text().await.contains("1024 connections to exported Services open, its limit"));

    // These would fill the link for over half an hour, in both directions.
    shop.edge.link.set(Mode::Slow { bits_per_second: 256_000, round_trip: Duration::from_millis(50) });
    let before = shop.edge.link.bytes();
    let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(64 << 10).collect();
    for (number, socket) in sockets.iter().enumerate() {
        socket.try_write(&noise[..if number % 2 == 0 { 3000 } else { noise.len() }]).unwrap();
    }
    until("the link is full", async || shop.edge.link.bytes() > before + 50_000).await;
    let lease = json!({ "metadata": { "name": "a" }, "spec": { "holderIdentity": "a" } });
    shop.kubelet.post("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", &lease).await.ok();
    bench.service("db", json!({})).await;
    bench.pod("db", "a", "10.0.1.1").await;
    shop.until_led_to("db", &["a"]).await;
    let crossed = shop.edge.link.bytes() - before;
    assert!(crossed < 600_000, "they have waited for {crossed} bytes");
}
