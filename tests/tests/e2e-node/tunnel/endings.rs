//! What a session is told when a process stops, and how long it holds its place.

use holdfast_tests::api::Api;
use holdfast_tests::at_most;
use holdfast_tests::objects::rule;
use holdfast_tests::process::{Process, free_address};
use http::Method;
use nix::sys::signal::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Bench, PODS, upgrade};

/// For each listener of an edge.
const MAX_CONNECTIONS: usize = 4096;
const SPDY_DATA: [u8; 9] = [0, 0, 0, 3, 0, 0, 0, 1, b'!'];

fn exec() -> String {
    format!("{PODS}/a/exec?command=sh&stdout=true")
}

async fn expect_failure_at_sigterm(api: &Api, path: &str, process: &mut Process) {
    let request = api.request(Method::POST, path).header("connection", "Upgrade").header("upgrade", "SPDY/3.1");
    let mut socket = request.send().await.unwrap().upgrade().await.unwrap();
    socket.write_all(&SPDY_DATA).await.unwrap();
    socket.read_exact(&mut [0; SPDY_DATA.len()]).await.unwrap();
    process.signal(Signal::SIGTERM);
    let mut rest = Vec::new();
    let _ = socket.read_to_end(&mut rest).await;
    assert!(String::from_utf8_lossy(&rest).contains("the connection to the container was lost"), "{path}");
    assert!(process.exit().await.success());
}

#[tokio::test]
async fn a_session_counts_as_a_connection_until_its_client_leaves() {
    holdfast_common::process::raise_file_limit();
    let bench = Bench::start().await;
    let a = bench.node("a").await;
    bench.world.cluster.grant("edge", &a.edge.account(), &[rule("", "pods/exec", "create")]).await;
    let mut sessions = Vec::new();
    for _ in 0..16 {
        sessions.push(upgrade(&a.edge.api, &exec()).await.unwrap());
    }
    let (address, mut idle) = (a.edge.api.base.trim_start_matches("http://"), Vec::new());
    while sessions.len() + idle.len() < MAX_CONNECTIONS {
        idle.push(TcpStream::connect(address).await.unwrap());
    }
    let mut refusal = String::new();
    at_most(10, TcpStream::connect(address).await.unwrap().read_to_string(&mut refusal)).await.unwrap();
    assert!(refusal.contains("connections open, its limit"), "{refusal}");
}

#[tokio::test]
async fn sigterm_fails_an_open_session() {
    let bench = Bench::start().await;
    let mut a = bench.node("a").await;
    // This replica does not have the edge, so no link falls with it.
    let address = free_address();
    let mut second = Bench::replica(&bench.world.cluster, address, bench.address).await;
    let door = Api::new(format!("https://{address}")).with_token(&bench.world.cluster.token);
    expect_failure_at_sigterm(&door, "/exec/default/a/main", &mut second.process).await;
    expect_failure_at_sigterm(&a.root, &exec(), &mut a.edge.process).await;
}
