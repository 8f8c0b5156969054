//! The link through a proxy, and over IPv6.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use holdfast_tests::objects::CONFIGMAPS;
use holdfast_tests::relay::Relay;
use holdfast_tests::{World, until};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufStream};
use tokio::net::{TcpListener, TcpStream};

/// `shop:p@ss`.
const CREDENTIALS: &str = "Basic c2hvcDpwQHNz";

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
        let mut server = TcpStream::connect(head.split(' ').nth(1).unwrap()).await?;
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

    for (environment, is_proxied) in [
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
