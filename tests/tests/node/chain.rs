//! A second shop, to whose pods the first has no route, and a database in the cloud.

use std::net::SocketAddr;
use std::process::Command;

use holdfast_tests::blocks_in;
use holdfast_tests::node::device::Device;
use holdfast_tests::node::postgres::{self, Postgres};
use holdfast_tests::node::shop::{Kind, SLICES, Shop, now};
use holdfast_tests::process::{Output, run};
use holdfast_tests::relay::Mode;
use holdfast_tests::until;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

const DEFAULT: &str = "/api/v1/namespaces/default";
const OFFICE: &str = "office.default.svc.cluster.local";
/// The address of the database's pod in the cloud.
const DATABASE: &str = "10.99.0.5:5432";

async fn in_cloud(script: &str) {
    let mut shell = Command::new("sh");
    shell.args(["-c", script]);
    run(shell).await.success();
}

async fn until_kiosk_is(shop: &Shop, is_ready: bool) {
    until(&format!("the cluster takes the kiosk's database for ready: {is_ready}"), async || {
        let slices = shop.site.admin.items(&format!("{SLICES}?labelSelector=kubernetes.io/service-name=db")).await;
        let mut endpoints = slices.iter().flat_map(|slice| slice["endpoints"].as_array()).flatten();
        endpoints.any(|it| it["nodeName"] == "kiosk" && it["conditions"]["ready"] == is_ready)
    })
    .await;
}

/// The kiosk's pod is behind the shop's two Services, and behind one of its own.
async fn open_kiosk(shop: &Shop) -> Device {
    let (admin, kiosk) = (&shop.site.admin, shop.site.second_edge_device().await);
    let mut spec = shop.site.pod_spec("kiosk").await;
    spec["containers"][0]["ports"] = json!([{ "name": "sql", "containerPort": 8080 }]);
    let metadata = json!({ "name": "of-kiosk", "labels": { "app": "db", "in": "kiosk" } });
    admin.post(&format!("{DEFAULT}/pods"), &json!({ "metadata": metadata, "spec": spec })).await.ok();
    let spec = json!({ "selector": { "in": "kiosk" }, "ports": [{ "port": 80 }] });
    admin.post(&format!("{DEFAULT}/services"), &json!({ "metadata": { "name": "kiosk" }, "spec": spec })).await.ok();
    until_kiosk_is(shop, true).await;
    kiosk
}

async fn another_shop_costs_no_sale(shop: &mut Shop) {
    let since = now();
    let kiosk = open_kiosk(shop).await;
    assert_eq!(shop.look_up("db-pods.default.svc.cluster.local").await, shop.addresses());
    let fetch = "busybox timeout 2 wget -q -O- http://kiosk.default.svc.cluster.local/";
    until("its Service refuses", async || shop.pods.till.run(fetch).await.contains("Connection refused")).await;
    let status = shop.device.run("bin/holdfast-edge status").await.success();
    assert!(status.contains("default/kiosk: refuses connections, since its pods are all in other sites"), "{status}");

    kiosk.link.set(Mode::Cut);
    until_kiosk_is(shop, false).await;
    kiosk.link.set(Mode::Up);
    until_kiosk_is(shop, true).await;
    shop.outage().await;
    let tally = shop.tally(since).await;
    assert_eq!(tally.lost, 0, "{tally:?}");
}

/// Runs `psql` in the till's network.
async fn psql(shop: &Shop, address: &str, sql: &str) -> Output {
    let ca = shop.site.cluster.path("ca.crt");
    // A try that comes before kube-proxy has followed goes nowhere.
    let target = format!(
        "host={OFFICE} hostaddr={address} connect_timeout=10 user=shop dbname=postgres sslmode=verify-full sslrootcert={}",
        ca.display()
    );
    let till = "$(grep -l POD=till /proc/[0-9]*/environ 2>/dev/null | head -1 | cut -d/ -f3)";
    let psql = postgres::program("psql");
    shop.device.run(&format!("nsenter --net --target {till} {} '{target}' -Atc \"{sql}\"", psql.display())).await
}

async fn the_till_reaches_a_database_in_the_cloud(shop: &Shop) {
    let (cluster, address) = (&shop.site.cluster, DATABASE.parse::<SocketAddr>().unwrap());
    in_cloud(&format!("ip address add {}/32 dev lo", address.ip())).await;
    let _postgres = Postgres::start(cluster, address, OFFICE).await;
    let service = json!({ "metadata": { "name": "office" }, "spec": { "ports": [{ "port": 5432 }] } });
    cluster.admin.post(&format!("{DEFAULT}/services"), &service).await.ok();
    let metadata = json!({ "name": "office", "labels": { "kubernetes.io/service-name": "office" } });
    let (ports, endpoints) = (json!([{ "name": "", "port": 5432 }]), json!([{ "addresses": [address.ip()] }]));
    let slice = json!({ "metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints });
    cluster.admin.post(SLICES, &slice).await.ok();
    let export = blocks_in("guides/services.md", "sh").remove(0);
    cluster.run("kubectl", &export.split_whitespace().skip(1).collect::<Vec<_>>()).await.success();

    until("it has its name", async || !shop.look_up(OFFICE).await.is_empty()).await;
    let cluster_ip = shop.look_up(OFFICE).await.remove(0);
    let query = async |sql| psql(shop, &cluster_ip, sql).await;

    // It is the hub that connects, from the database's own network.
    let client = "select host(inet_client_addr()), ssl from pg_stat_ssl where pid = pg_backend_pid()";
    until("the till reaches it", async || query(client).await.stdout == format!("{}|t\n", address.ip())).await;
    let rows = query("select md5(n::text) from generate_series(1, 100000) n").await.success();
    assert_eq!(rows.lines().count(), 100_000);

    // The shop's LAN can send packets to the agent's address.
    let slices = shop.device.run(&format!("busybox wget -q -O- http://127.0.0.1:10550{SLICES}")).await.success();
    let slices: serde_json::Value = serde_json::from_str(&slices).unwrap();
    let is_agents = |it: &&serde_json::Value| holdfast_tests::api::name(it).starts_with("office-local-");
    let port = &slices["items"].as_array().unwrap().iter().find(is_agents).unwrap()["ports"][0]["port"];
    in_cloud("ip route add 169.254.20.1 dev shop src 10.200.0.1").await;
    let from_lan = async { TcpStream::connect(format!("169.254.20.1:{port}")).await?.read_u8().await };
    assert_eq!(from_lan.await.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);

    let cut = async {
        let sleepers = "select count(*) from pg_stat_activity where query like 'select pg_sleep%'";
        until("the query runs", async || query(sleepers).await.stdout == "1\n").await;
        shop.device.link.set(Mode::Cut);
    };
    let (broken, ()) = tokio::join!(query("select pg_sleep(100)"), cut);
    assert!(broken.stderr.contains("connection to server was lost"), "{broken:?}");
    until("it is refused", async || query(client).await.stderr.contains("Connection refused")).await;
    shop.device.link.set(Mode::Up);
    until("it is back", async || query(client).await.code == Some(0)).await;
}

#[test]
fn a_shop_in_a_chain_sees_its_own_services_and_those_that_the_cloud_exports() {
    crate::alone(async |network| {
        let mut shop = Shop::open(network, Kind::WithHoldfast).await;
        another_shop_costs_no_sale(&mut shop).await;
        the_till_reaches_a_database_in_the_cloud(&shop).await;
    });
}
