//! Trouble with the device: its disk, its store and its clock.

use std::fs;
use std::time::Duration;

use holdfast_tests::api::version;
use holdfast_tests::at_most;
use holdfast_tests::edge::Edge;
use holdfast_tests::objects::{CONFIGMAPS, CRONTABS, configmap, crontab_crd, custom, random_hex};
use holdfast_tests::process::{free_address, run};
use holdfast_tests::relay::Mode;
use holdfast_tests::shim::Shim;
use holdfast_tests::{World, until};
use rusqlite::Connection;
use serde_json::json;

use crate::common::assert_one_line;

fn open(edge: &Edge) -> Connection {
    Connection::open(edge.setup.data.join("edge.db")).unwrap()
}

/// Waits until the edge would serve what the cluster has without its link.
async fn healed(world: &World, edge: &mut Edge) {
    let expected = world.admin.items(CONFIGMAPS).await;
    edge.reconnect().await;
    until("the store has healed", async || {
        assert_eq!(edge.api.items(CONFIGMAPS).await, expected);
        edge.cut().await;
        let stored = edge.api.get(CONFIGMAPS).await;
        edge.reconnect().await;
        // A link that keeps failing is tried ever more slowly.
        let settled = std::time::Instant::now() + std::time::Duration::from_millis(2100);
        let is_right = stored.code == 200 && stored.json()["items"].as_array() == Some(&expected);
        while !is_right && std::time::Instant::now() < settled {
            assert_eq!(edge.api.items(CONFIGMAPS).await, expected);
        }
        is_right
    })
    .await;
    edge.restart_offline().await;
    assert_eq!(edge.api.items(CONFIGMAPS).await, expected);
}

#[tokio::test]
async fn a_store_that_cannot_be_written_keeps_serving_and_heals() {
    let world = World::start().await;
    let mut setup = world.setup("a").await;
    let shim = Shim::install(&mut setup).await;
    let mut edge = world.connect(setup).await;
    for (name, reason) in [("full", "disk is full"), ("locked", "database is locked")] {
        edge.reconnect().await;
        let before = edge.api.items(CONFIGMAPS).await;
        let mut watch = edge.api.watch(&format!("{CONFIGMAPS}?watch=1")).await;
        let other = open(&edge);
        match name {
            "full" => shim.set_disk_full(true),
            _ => other.execute_batch("BEGIN EXCLUSIVE").unwrap(),
        }
        world.create(&[name]).await;
        until("the edge says what is wrong", async || edge.process.log().contains(reason)).await;
        assert_eq!(edge.api.items(CONFIGMAPS).await, world.admin.items(CONFIGMAPS).await);
        watch.rest().await;
        let again = format!("{CONFIGMAPS}?watch=1&fieldSelector=metadata.name={name}");
        assert_eq!(edge.api.watch(&again).await.next_line().await, format!("ADDED {name}"));
        edge.cut().await;
        assert_eq!(edge.api.items(CONFIGMAPS).await, before);

        shim.set_disk_full(false);
        drop(other);
        healed(&world, &mut edge).await;
    }
}

#[tokio::test]
async fn damage_is_never_served_and_heals_without_a_new_join() {
    let world = World::start().await;
    world.cluster.create_crd(&crontab_crd()).await;
    world.admin.post(CRONTABS, &custom("CronTab", "one")).await.ok();
    world.create(&["one", "two"]).await;
    let mut edge = world.edge("a").await;
    edge.setup.token = None;
    let two = "subscription = (SELECT subscription FROM objects WHERE key = CAST('default/two' AS BLOB)) AND key = CAST('default/two' AS BLOB)";
    let damages = [
        format!(
            "UPDATE records SET data = CAST(replace(data, '\"of\":\"two', '\"of\":\"ten') AS BLOB) WHERE id = (SELECT record FROM objects WHERE {two})"
        ),
        format!("DELETE FROM records WHERE id = (SELECT record FROM objects WHERE {two})"),
        format!("DELETE FROM objects WHERE {two}"),
        format!(
            "INSERT INTO objects SELECT subscription, key, born - 1, died, hash, uid, size, record FROM objects WHERE {two}"
        ),
        format!("UPDATE objects SET key = CAST('default/too' AS BLOB) WHERE {two}"),
        format!(
            "UPDATE subscriptions SET data = zeroblob(40) WHERE id = (SELECT subscription FROM objects WHERE {two})"
        ),
    ];
    for path in [CONFIGMAPS, CRONTABS] {
        edge.api.get(path).await.ok();
    }
    for damage in damages {
        edge.process.kill();
        assert_eq!(open(&edge).execute(&damage, []).unwrap(), 1);
        let complaints = edge.process.log().matches("damaged").count();
        edge.restart_offline().await;
        for rest in ["/two", "", "?watch=1&labelSelector=!a"] {
            let answer = edge.api.get(&format!("{CONFIGMAPS}{rest}")).await;
            assert!(answer.code == 503 || answer.text().contains("\"ERROR\""), "{damage}: {answer:?}");
        }
        assert_eq!(edge.api.items(CRONTABS).await.len(), 1);
        until("the edge says what is wrong", async || edge.process.log().matches("damaged").count() > complaints).await;
        healed(&world, &mut edge).await;
    }

    // The file's header, and then the root page of one table after another.
    for table in [None, Some("records"), Some("objects"), Some("entries")] {
        edge.process.kill();
        let (store, path) = (open(&edge), edge.setup.data.join("edge.db"));
        // A newer copy of the page in the write-ahead log would hide the damage.
        assert_eq!(store.query_one("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get("busy")), Ok(false));
        let page = table.map_or(1, |table| {
            store
                .query_one("SELECT rootpage FROM sqlite_schema WHERE name = ?", [table], |row| row.get::<_, u32>(0))
                .unwrap()
        }) as usize;
        drop(store);
        let mut bytes = fs::read(&path).unwrap();
        bytes[(page - 1) * 4096..page * 4096].fill(0x55);
        fs::write(&path, bytes).unwrap();
        edge.restart_offline().await;
        edge.api.get(CONFIGMAPS).await.expect(503);
        healed(&world, &mut edge).await;
    }
    assert_eq!(edge.process.log().matches(" joined ").count(), 1);
}

#[tokio::test]
async fn a_data_directory_that_is_not_ours_to_use_is_left_alone() {
    let world = World::start().await;
    let mut edge = world.edge("a").await;
    let mut second = edge.setup.clone();
    second.listen = free_address();
    assert_one_line(&run(second.command(world.cloud.address)).await, "another holdfast-edge is using");
    assert!(edge.api.get(CONFIGMAPS).await.is_fresh());

    edge.process.kill();
    second.name = "b".into();
    assert_one_line(&run(second.command(world.cloud.address)).await, "belongs to the edge \"a\"");
    open(&edge).pragma_update(None, "user_version", 1000).unwrap();
    let before = fs::read(edge.setup.data.join("edge.db")).unwrap();
    assert_one_line(&run(edge.setup.command(world.cloud.address)).await, "newer release");
    assert!(fs::read(edge.setup.data.join("edge.db")).unwrap() == before);
}

#[tokio::test]
async fn a_wrong_clock_deletes_nothing_and_the_link_works() {
    let world = World::start().await;
    world.create(&["one"]).await;
    let mut setup = world.setup("a").await;
    let shim = Shim::install(&mut setup).await;
    shim.set_year(1970);
    let mut edge = world.connect(setup).await;
    assert!(edge.api.get(CONFIGMAPS).await.is_fresh());
    for year in [2090, 1970, 2002] {
        shim.set_year(year);
        world.create(&[&format!("year-{year}")]).await;
        world.converged(&edge, CONFIGMAPS).await;
        edge.restart_offline().await;
        assert_eq!(edge.api.items(CONFIGMAPS).await, world.admin.items(CONFIGMAPS).await);
        assert!(edge.process.log().lines().last().unwrap().starts_with(&format!("{year}-")));
        edge.link.set(Mode::Up);
        until("reads are fresh", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn all_that_was_served_is_there_after_a_power_cut() {
    let world = World::start().await;
    let mut setup = world.setup("a").await;
    let shim = Shim::install(&mut setup).await;
    shim.track_syncs();
    let mut edge = world.connect(setup).await;
    edge.setup.token = None;
    let (mut random, mut count) = (fastrand::Rng::with_seed(1), 0);
    let mut change = async || {
        count += 1;
        let mut object = configmap(&format!("n{count}"), json!({}));
        object["data"]["of"] = random_hex(&mut random, 3000).into();
        world.admin.post(CONFIGMAPS, &object).await.ok();
        world.admin.delete(&format!("{CONFIGMAPS}/n{}", count - 3)).await;
    };
    // Each round begins with a catch-up, and its cut falls at another place in that or in a later commit.
    let mut served = version(&edge.api.get(CONFIGMAPS).await.ok());
    for operation in (1..240).step_by(7) {
        edge.cut().await;
        change().await;
        shim.cut_power_at(operation);
        edge.link.set(Mode::Up);
        until("the power is cut", async || {
            change().await;
            let answer = edge.api.get(CONFIGMAPS).await;
            served = if answer.code == 200 { version(&answer.json()) } else { served };
            !edge.process.is_running()
        })
        .await;
        shim.lose_unsynced(&edge.setup.data);
        edge.restart_offline().await;
        let stored = edge.api.get(CONFIGMAPS).await.ok();
        assert!(version(&stored) >= served, "operation {operation}: {} after {served}", version(&stored));
        let then = format!("{CONFIGMAPS}?resourceVersionMatch=Exact&resourceVersion={}", version(&stored));
        assert_eq!(stored["items"], json!(world.admin.items(&then).await), "operation {operation}");
    }
    assert!(!edge.process.log().contains("damaged"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_disk_holds_up_neither_the_link_nor_what_does_not_need_it() {
    let world = World::start().await;
    let mut setup = world.setup("a").await;
    let shim = Shim::install(&mut setup).await;
    let mut edge = world.connect(setup).await;
    let pod = edge.api.with_token(&world.cluster.token);
    pod.get(CONFIGMAPS).await.ok();
    // After a start the token is verified again.
    edge.restart().await;
    until("it follows", async || edge.api.get(CONFIGMAPS).await.is_fresh()).await;
    let write = async || edge.api.post(&format!("{CONFIGMAPS}?dryRun=All"), &configmap("a", json!({}))).await;
    shim.set_sync_time(Duration::from_secs(5));
    // Far more than may wait for the disk.
    world.create_bulky(40, 300_000).await;
    for _ in 0..3 {
        at_most(2, write()).await.ok();
        at_most(3, pod.get(&format!("{CONFIGMAPS}/bulky-39?resourceVersion=0"))).await.expect(404);
        let answer = at_most(6, edge.api.get(&format!("{CONFIGMAPS}/bulky-39"))).await;
        assert!(answer.header("warning").is_some_and(|it| it.contains("disk is slow")), "{answer:?}");
    }
    shim.set_sync_time(Duration::ZERO);
    until("it has caught up", async || edge.api.get(&format!("{CONFIGMAPS}/bulky-39")).await.is_fresh()).await;

    shim.set_read_time(Duration::from_millis(40));
    let (api, mut forwarded) = (edge.api.clone(), 0);
    let get = tokio::spawn(async move { api.get(&format!("{CONFIGMAPS}/bulky-0?resourceVersion=0")).await });
    while !get.is_finished() {
        at_most(2, write()).await.ok();
        forwarded += 1;
    }
    assert!(get.await.unwrap().code == 200 && forwarded > 3);
    assert!(edge.link.connections() == 2 && !edge.process.log().contains("silent"));
}

#[tokio::test]
async fn objects_are_stored_against_a_sample_which_is_no_secret_and_goes_with_its_subscription() {
    const SECRETS: &str = "/api/v1/namespaces/default/secrets";
    let rules = [holdfast_tests::objects::rule("", "configmaps secrets", "*")];
    let world = World::with(&holdfast_tests::world::access(&rules), &[]).await;
    let text = holdfast_tests::objects::random_hex(&mut fastrand::Rng::with_seed(1), 2000);
    for (path, name) in [(CONFIGMAPS, "one"), (CONFIGMAPS, "two"), (SECRETS, "one")] {
        world.admin.post(path, &serde_json::json!({ "metadata": { "name": name }, "data": { "of": text } })).await.ok();
    }
    let mut edge = world.edge("a").await;
    for path in [CONFIGMAPS, SECRETS] {
        edge.api.get(path).await.ok();
    }
    world.admin.delete(&format!("{CONFIGMAPS}/one")).await.ok();
    world.admin.patch(&format!("{CONFIGMAPS}/two"), &serde_json::json!({ "data": { "more": "1" } })).await.ok();
    world.converged(&edge, CONFIGMAPS).await;
    edge.restart_offline().await;
    world.converged(&edge, CONFIGMAPS).await;
    let count = |edge: &Edge, sql| open(edge).query_one(sql, [], |row| row.get::<_, i64>(0)).unwrap();
    let samples = "SELECT count(*) FROM samples";
    assert_eq!([count(&edge, samples), count(&edge, "SELECT count(*) FROM records WHERE length(data) < 400")], [1, 3]);

    edge.process.kill();
    open(&edge).execute("UPDATE samples SET data = CAST(replace(data, 'ConfigMap', 'ConfigMop') AS BLOB)", []).unwrap();
    edge.restart_offline().await;
    edge.api.get(&format!("{CONFIGMAPS}/two")).await.expect(503);
    healed(&world, &mut edge).await;

    edge.reconnect().await;
    world.cluster.install(&holdfast_tests::world::access(&[])).await;
    until("access is gone", async || edge.api.get(CONFIGMAPS).await.code == 403).await;
    until("the sample has gone", async || count(&edge, samples) == 0).await;
}

#[tokio::test]
async fn an_edge_starts_on_a_full_disk() {
    let world = World::start().await;
    let mut setup = world.setup("a").await;
    let shim = Shim::install(&mut setup).await;
    let mut edge = world.connect(setup).await;
    world.create(&["before"]).await;
    let stored = edge.api.items(CONFIGMAPS).await;

    shim.set_disk_full(true);
    edge.restart_offline().await;
    assert_eq!(edge.api.items(CONFIGMAPS).await, stored);
    shim.set_disk_full(false);
    world.create(&["after"]).await;
    edge.reconnect().await;
    until("it follows again", async || edge.status().await["subscriptions"][0]["objects"] == 2).await;
    edge.restart_offline().await;
    assert_eq!(edge.api.items(CONFIGMAPS).await, world.admin.items(CONFIGMAPS).await);
}
