//! What messages cost: taking them, a backlog on a long link, and a fleet that returns at once.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::BytesMut;
use futures::future::join_all;
use futures::{StreamExt, stream};
use holdfast_proto::wire::{Body, Data, Deliver, OutboxMessage, messages};
use holdfast_tests::exports::export;
use holdfast_tests::objects::rule;
use holdfast_tests::office::{Office, message};
use holdfast_tests::raw::Identity;
use holdfast_tests::relay::Mode;
use holdfast_tests::{World, until, within};
use serde_json::json;

use crate::crew::node_name;
use crate::enrolment::{Role, enrol};
use crate::report::{bytes, row, table, time, timed};

const BACKLOG: usize = 100_000;
const SALE: usize = 200;
const WRITERS: usize = 32;
const BITS_PER_SECOND: u32 = 1_000_000;
const EDGES: usize = 1000;
const PER_EDGE: usize = 20;
const PATIENCE: Duration = Duration::from_secs(900);

/// Its ID and its numbers are random.
fn sale(number: usize) -> String {
    let item = || json!({ "sku": fastrand::u32(1_000_000..9_999_999), "cents": fastrand::u16(100..9999), "count": 1 });
    let (id, time) =
        (format!("{:032x}", fastrand::u128(..)), 1_800_000_000_000 + number * 2000 + fastrand::usize(..2000));
    let sale =
        json!({ "id": id, "time": time, "till": fastrand::u8(1..9), "paidBy": "card", "items": [item(), item()] });
    format!("{:SALE$}", sale.to_string())
}

async fn backlog(world: &World) {
    let (office, (edge, _)) = (Office::start().await, world.node_edge("shop", &["--kubelet"]).await);
    world.cluster.grant("sender", &edge.account(), &[rule("", "services/proxy", "create")]).await;
    export(&world.cluster, "office", office.address).await;
    let send = async |number| message(&edge.api, "office", sale(number)).send().await.unwrap().status() == 202;
    until("one is taken", async || send(0).await).await;
    until("it has arrived", async || edge.status().await["outbox"]["waiting"] == 0).await;
    edge.cut().await;

    let memory = || bytes(edge.process.figure("status", "RssAnon"));
    let send_all = async |numbers: std::ops::Range<usize>| {
        stream::iter(numbers).for_each_concurrent(WRITERS, async |number| assert!(send(number).await)).await;
    };
    send_all(0..1000).await;
    let (early, written) = (memory(), edge.process.figure("io", "write_bytes"));
    let ((), taking) = timed(send_all(1000..BACKLOG)).await;
    let (late, written) = (memory(), edge.process.figure("io", "write_bytes") - written);
    let on_disk = edge.setup.data.join("outbox.db").metadata().unwrap().len();

    let before = edge.link.bytes();
    edge.link.set(Mode::Slow { bits_per_second: BITS_PER_SECOND, round_trip: Duration::from_millis(600) });
    within(PATIENCE, "the first has arrived", async || office.count() > 1).await;
    let ((), crossing) = timed(within(PATIENCE, "all have arrived", async || office.count() > BACKLOG)).await;
    let on_link = edge.link.bytes() - before;
    assert_eq!(office.bodies().len(), BACKLOG + 1);

    table(&[&format!("{BACKLOG} sales of {SALE} B"), ""]);
    row(
        &format!("Taken from {WRITERS} writers"),
        &[format!("{:.0} a second", (BACKLOG - 1000) as f64 / taking.as_secs_f64())],
    );
    row("Written for each", &[bytes(written / (BACKLOG - 1000) as u64)]);
    row("The file", &[bytes(on_disk)]);
    row("Anonymous memory with 1,000, with all, and afterwards", &[format!("{early}, {late}, {}", memory())]);
    row("On the link", &[bytes(on_link)]);
    let share = on_link as f64 * 800.0 / f64::from(BITS_PER_SECOND) / crossing.as_secs_f64();
    row("At 1 Mbit/s and 600 ms", &[format!("{}, at {share:.0}% of the link's rate", time(crossing))]);
}

async fn fleet(world: &World) {
    let office = Office::start().await;
    *office.desk.delay.lock() = Duration::from_millis(10);
    let identities = enrol(world, &(0..EDGES).map(node_name).collect::<Vec<_>>(), Role::Node).await;
    export(&world.cluster, "of-fleet", office.address).await;
    let connect = async |mut identity: Identity| {
        identity.hello.has_local_view = true;
        let mut edge = identity.connect(world.cloud.address).await.unwrap();
        while !matches!(edge.next().await.unwrap().1, Body::Site(site) if site.exports.iter().any(|it| it.name == "of-fleet"))
        {
        }
        edge
    };
    let edges: Vec<_> = stream::iter(identities).map(connect).buffer_unordered(32).collect().await;
    let deliver = edges.iter().map(async |edge| {
        let mut backlog = BytesMut::new();
        for number in 0..PER_EDGE {
            let (key, port, target, body) = (number.to_string(), "main".into(), "/sales".into(), sale(number).into());
            let message =
                OutboxMessage { serial: number as u64 + 1, key, port, target, body, ..OutboxMessage::default() };
            messages::append(&mut backlog, &message);
        }
        edge.sender.post(1, Body::Deliver(Deliver { namespace: "default".into(), service: "of-fleet".into() }));
        edge.sender.post(1, Body::Data(Data { bytes: backlog.freeze(), last: false }));
    });
    join_all(deliver).await;
    let ((), took) = timed(within(PATIENCE, "all have arrived", async || office.count() >= EDGES * PER_EDGE)).await;
    table(&["Edges that return at once", "Messages", "Until all have arrived", "At the Service at once, at most"]);
    let most = office.desk.most_at_once.load(Ordering::SeqCst);
    row(&EDGES.to_string(), &[office.count().to_string(), time(took), most.to_string()]);
}

pub async fn measure() {
    let world = World::with(&json!({ "kubelet": { "enabled": true } }), &[]).await;
    backlog(&world).await;
    fleet(&world).await;
}
