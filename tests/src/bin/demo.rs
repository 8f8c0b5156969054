//! Tells Holdfast's story with real programs and real requests, then lets the user play.

use std::process::ExitCode;

use holdfast_tests::World;
use holdfast_tests::api::{name, version};
use holdfast_tests::edge::Edge;
use holdfast_tests::keys::{Keys, has_terminal};
use holdfast_tests::objects::{CONFIGMAPS, labels, rule};
use holdfast_tests::relay::Mode;
use holdfast_tests::tools::tool;
use holdfast_tests::world::access;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let listen = std::env::var("HOLDFAST_LISTEN").unwrap_or("127.0.0.1:10550".into()).parse()?;
    if let Err(error) = std::net::TcpListener::bind(listen) {
        eprintln!("error: cannot listen on {listen} ({error}); stop what is there, or set HOLDFAST_LISTEN");
        return Ok(ExitCode::FAILURE);
    }
    let (terminated, mut hang_up) = (holdfast_common::process::termination()?, signal(SignalKind::hangup())?);
    // Dropping the story ends its processes and removes its files.
    tokio::select! {
        biased;
        () = terminated => Ok(ExitCode::from(130)),
        _ = hang_up.recv() => Ok(ExitCode::from(129)),
        told = story(listen) => told.map(|()| ExitCode::SUCCESS),
    }
}

async fn list(edge: &Edge) -> u64 {
    let answer = edge.api.get(CONFIGMAPS).await;
    let list = answer.ok();
    let names: Vec<_> = list["items"].as_array().into_iter().flatten().map(name).collect();
    println!("   GET {CONFIGMAPS} -> {} {}", answer.code, names.join(", "));
    answer.header("warning").into_iter().for_each(|warning| println!("   Warning: {warning}"));
    version(&list)
}

async fn story(listen: std::net::SocketAddr) -> anyhow::Result<()> {
    println!("Starting etcd, kube-apiserver, the chart, the cloud and one edge on {listen} ...");
    let world =
        World::with(&access(&[rule("", "configmaps", "*"), rule("", "services namespaces", "get list watch")]), &[])
            .await;
    world.create(&["menu", "prices"]).await;
    let mut setup = world.setup("shop").await;
    setup.listen = listen;
    let mut edge = world.connect(setup).await;

    println!("\n1. Read through the edge.");
    list(&edge).await;
    println!("2. Cut the link, kill the edge and start it again. It still answers.");
    edge.restart_offline().await;
    let from = list(&edge).await;
    println!("3. What it does not hold, it does not guess.");
    let unknown = edge.api.get("/api/v1/services").await;
    println!("   GET /api/v1/services -> {} {}", unknown.code, unknown.json()["reason"].as_str().unwrap_or_default());

    println!("4. Watch at the edge. In the cluster: delete menu, change prices, create offers.");
    let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1&resourceVersion={from}")).await;
    world.admin.delete(&format!("{CONFIGMAPS}/menu")).await.ok();
    world.admin.patch(&format!("{CONFIGMAPS}/prices"), &labels(json!({ "season": "winter" }))).await.ok();
    world.create(&["offers"]).await;
    println!("5. Restore the link. The watch catches up.");
    edge.reconnect().await;
    for _ in 0..3 {
        println!("   {}", watch.next_line().await);
    }
    list(&edge).await;

    if has_terminal() {
        play(&world, &edge).await?;
    }
    Ok(())
}

async fn play(world: &World, edge: &Edge) -> anyhow::Result<()> {
    let kubectl = tool("kubectl").await;
    let at_edge = format!("{} --kubeconfig /dev/null --server {}", kubectl.display(), edge.api.base);
    println!("\nTry these in another terminal:");
    println!("   {at_edge} get configmaps --watch");
    println!("   {at_edge} get services -A");
    println!("   {} --kubeconfig {} create configmap news", kubectl.display(), world.cluster.kubeconfig.display());
    println!("\nSpace cuts or restores the link; q quits. The link is up.");
    let (keys, mut is_up) = (Keys::take()?, true);
    while let Some(key) = keys.next().await? {
        if key == ' ' {
            is_up = !is_up;
            edge.link.set(if is_up { Mode::Up } else { Mode::Cut });
            println!(
                "{}\r",
                if is_up { "The link is up; the edge reconnects within 20 s." } else { "The link is cut." }
            );
        }
    }
    Ok(())
}
