//! What a connection to an exported Service costs, beside a direct one over the same kind of link.

use std::net::SocketAddr;
use std::time::Duration;

use holdfast_tests::exports::{Echo, export};
use holdfast_tests::relay::{Mode, Relay};
use holdfast_tests::{World, until};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::report::{bytes, row, table, time, timed, typical};

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

async fn connect(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).await.unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

async fn request(socket: &mut TcpStream) {
    socket.write_all(&[7; 100]).await.unwrap();
    socket.read_exact(&mut [0; 100]).await.unwrap();
}

/// The speed at which bytes that do not compress go there and come back, in each direction.
async fn speed(address: SocketAddr, size: usize) -> String {
    let (mut socket, mut noise) = (connect(address).await, vec![0; size]);
    fastrand::fill(&mut noise);
    let ((mut reader, mut writer), mut echoed) = (socket.split(), vec![0; size]);
    let ((written, read), took) =
        timed(async { tokio::join!(writer.write_all(&noise), reader.read_exact(&mut echoed)) }).await;
    assert!(written.is_ok() && read.is_ok() && echoed == noise);
    format!("{}/s", bytes((size as f64 / took.as_secs_f64()) as u64))
}

pub async fn measure() {
    let world = World::with(&json!({ "kubelet": { "enabled": true } }), &[]).await;
    let (server, (edge, address)) = (Echo::start().await, world.node_edge("shop", &["--kubelet"]).await);
    edge.as_kubelet(address).get("/api/v1/pods?fieldSelector=spec.nodeName=shop").await.ok();
    export(&world.cluster, "office", server.address).await;
    let mut port = None;
    until("the Service leads to the agent", async || {
        let slices = edge.api.items(SLICES).await;
        let of_agent = slices.iter().find(|it| it["endpoints"][0]["nodeName"] == "shop");
        port = of_agent.and_then(|it| it["ports"][0]["port"].as_u64());
        port.is_some()
    })
    .await;
    let direct = Relay::to(server.address).await;
    let ways = [SocketAddr::new(address.ip(), port.unwrap() as u16), direct.address];

    let line = |megabits: u32, milliseconds| Mode::Slow {
        bits_per_second: megabits * 1_000_000,
        round_trip: Duration::from_millis(milliseconds),
    };
    table(&["The link", "A request", "Direct", "With a new connection", "Direct", "Bulk", "Direct"]);
    for (name, mode, runs, size) in [
        ("Loopback", Mode::Up, 1000, 200 << 20),
        ("100 Mbit/s and 20 ms", line(100, 20), 100, 50 << 20),
        ("10 Mbit/s and 100 ms", line(10, 100), 30, 10 << 20),
        ("2 Mbit/s and 600 ms", line(2, 600), 9, 4 << 20),
    ] {
        edge.link.set(mode);
        direct.set(mode);
        let mut cells = [const { Vec::new() }; 3];
        for way in ways {
            let mut socket = connect(way).await;
            cells[0].push(time(typical(runs, async |_| request(&mut socket).await).await));
            cells[1].push(time(typical(runs, async |_| request(&mut connect(way).await).await).await));
            cells[2].push(speed(way, size).await);
        }
        row(name, &cells.concat());
    }

    edge.link.set(Mode::Up);
    let memory = || [&edge.process, &world.cloud.process].map(|it| it.figure("status", "RssAnon"));
    let (before, mut sockets) = (memory(), Vec::new());
    for _ in 0..1000 {
        sockets.push(connect(ways[0]).await);
        request(sockets.last_mut().unwrap()).await;
    }
    table(&["Anonymous memory", "The agent", "The hub"]);
    row("Before", &before.map(bytes));
    row("With 1,000 idle connections", &memory().map(bytes));
}
