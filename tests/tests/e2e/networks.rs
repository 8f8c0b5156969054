//! Proxies, and IPv6.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use holdfast_tests::cloud::Cloud;
use holdfast_tests::objects::CONFIGMAPS;
use holdfast_tests::process::{free_address, program};
use holdfast_tests::relay::Relay;
use holdfast_tests::{World, until};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufStream};
use tokio::net::{TcpListener, TcpStream};

/// `shop:p@ss`.
const CREDENTIALS: &str = "Basic c2hvcDpwQHNz";

/// A name for 127.0.0.1 that only the proxy knows. The apiserver's certificate has it.
const BEHIND_PROXY: &str = "kubernetes.default.svc";

/// Gives its address, and the first line of each request.
async fn proxy() -> (SocketAddr, Arc<Mutex<Vec<String>>>) {
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(Mutex::new(Vec::new())));
    let result = (listener.local_addr().unwrap(), requests.clone());
    let tunnel = async move |client: TcpStream| {
        let (mut client, mut head) = (BufStream::new(client), String::new());
        while client.read_line(&mut head).await? > 2 {}
        requests.lock().push(head.lines().next().unwrap().into());
        let status = if head.contains(CREDENTIALS) { "200 OK" } else { "407 Proxy Authentication Required" };
        client.write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes()).await?;
        client.flush().await?;
        let mut server = TcpStream::connect(head.split(' ').nth(1).unwrap().replace(BEHIND_PROXY, "127.0.0.1")).await?;
        tokio::io::copy_bidirectional(&mut client.into_inner(), &mut server).await
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let tunnel = tunnel.clone();
            tokio::spawn(async move { tunnel(client).await });
        }
    });
    result
}

#[tokio::test]
async fn the_link_works_through_a_proxy_and_over_ipv6() {
    let world = World::start().await;
    let (proxy, requests) = proxy().await;
    let through = |password: &str| ("HTTPS_PROXY".to_owned(), format!("http://shop:{password}@{proxy}"));
    let mut setup = world.setup("a").await;
    setup.environment = vec![through("mistyped")];
    setup.listen.set_ip(Ipv6Addr::LOCALHOST.into());
    let mut edge = setup.start(Relay::at((Ipv6Addr::LOCALHOST, 0).into(), world.cloud.address).await).await;
    until("the edge says what is wrong", async || edge.process.log().contains("check HTTPS_PROXY")).await;
    assert!(edge.process.log().contains("authorization required") && !edge.process.log().contains("mistyped"));

    let unless = |list: String| vec![through("p%40ss"), ("no_proxy".into(), list)];
    for (environment, is_proxied) in [
        (unless(edge.link.address.to_string()), false),
        (unless("[::1]:1".into()), true),
        (vec![("ALL_PROXY".into(), format!("socks5://{}", free_address()))], false),
        (vec![("ALL_PROXY".into(), through("p%40ss").1)], true),
        (vec![("HTTPS_PROXY".into(), String::new()), ("https_proxy".into(), format!("shop:p%40ss@{proxy}"))], true),
        (vec![through("p%40ss")], true),
        (vec![through("p%40ss"), ("NO_PROXY".into(), "example.com,::1".into())], false),
    ] {
        edge.process.kill();
        requests.lock().clear();
        edge.setup.environment = environment;
        edge.restart().await;
        edge.online().await;
        assert!(edge.api.get(CONFIGMAPS).await.is_fresh());
        assert_eq!(requests.lock().contains(&format!("CONNECT {} HTTP/1.1", edge.link.address)), is_proxied);
    }
}

#[tokio::test]
async fn the_link_works_through_a_socks_proxy() {
    let world = World::start().await;
    let (socks, hub) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), world.cloud.address);
    let mut setup = world.setup("a").await;
    setup.environment = vec![("HTTPS_PROXY".into(), format!("socks5://{}", socks.local_addr().unwrap()))];
    let edge = setup.start(Relay::to(hub).await).await;

    let dialled = tokio::time::timeout(std::time::Duration::from_secs(60), socks.accept()).await;
    let (mut client, _) = dialled.expect("the edge does not use the proxy").unwrap();
    let (mut greeting, mut request) = ([0; 3], [0; 10]);
    client.read_exact(&mut greeting).await.unwrap();
    client.write_all(&[5, 0]).await.unwrap();
    client.read_exact(&mut request).await.unwrap();
    assert_eq!(request[..], [&[5, 1, 0, 1, 127, 0, 0, 1][..], &edge.link.address.port().to_be_bytes()].concat());
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(hub).await?).await });
    edge.online().await;
    assert_eq!(edge.link.connections(), 0);
}

#[tokio::test]
async fn the_cloud_reads_proxy_variables_as_kubectl_does() {
    let world = World::start().await;
    let (proxy, requests) = proxy().await;
    let port = world.cluster.address.port();
    let spawn = async |host: &str, no_proxy: &str| {
        let mut command = world.cluster.command(program("holdfast-cloud"));
        command.env("HTTPS_PROXY", format!("http://shop:p%40ss@{proxy}")).env("NO_PROXY", no_proxy);
        Cloud::spawn_as(command, &world.cluster, &format!("https://{host}:{port}"), &[]).await
    };
    for no_proxy in ["127.0.0.1", ""] {
        spawn("127.0.0.1", no_proxy).await.ready().await;
    }
    // This reaches the machine itself, though it is no loopback address. Only a direct connection gets as far as TLS.
    let direct = spawn("0.0.0.0", &format!("example.com, 0.0.0.0:{port}")).await;
    until("it has seen the apiserver", async || direct.process.log().contains("certificate")).await;
    assert_eq!(requests.lock().len(), 0);

    let mut proxied = spawn(BEHIND_PROXY, "example.com").await;
    proxied.ready().await;
    let edge = world.setup("a").await.start(Relay::to(proxied.address).await).await;
    until("the edge reads", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;
    assert!(requests.lock().contains(&format!("CONNECT {BEHIND_PROXY}:{port} HTTP/1.1")));
}
