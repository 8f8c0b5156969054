//! Rules that take days or much data, or an order of events that seeds rarely draw.

use std::time::Duration;

use holdfast_proto::api::object::Record;
use holdfast_proto::wire::{Body, Reply, Verb};
use holdfast_replica::auth::Caller;
use holdfast_replica::input::{Command, Input};
use holdfast_replica::reading::read::Freshness;
use holdfast_replica::store::FILE_NAME;
use holdfast_replica::store::rows::EntryKind;
use tokio::sync::oneshot;

use crate::informer::Replica;
use crate::model::Query;
use crate::readers::Ending;
use crate::world::Simulation;

fn pass_days(simulation: &mut Simulation, days: u32) {
    for _ in 0..24 * days {
        simulation.process(vec![Input::Tick(Duration::from_secs(3600))]);
        simulation.drain();
    }
}

#[test]
fn a_scope_lapses_after_a_week_of_connected_time_without_a_reader() {
    let mut simulation = Simulation::new(1);
    (0..50).for_each(|_| simulation.model.write(&mut simulation.random));
    let (unread, read) = (Query::NotLabel("2"), Query::Name("absent"));
    let file = rusqlite::Connection::open(simulation.edge.directory.path().join(FILE_NAME)).unwrap();
    let records = || file.query_one("SELECT count(*) FROM records", [], |row| row.get::<_, i64>(0)).unwrap();
    simulation.connect();
    assert!(!simulation.read(unread, Freshness::Newest).unwrap().is_empty());
    simulation.read(read, Freshness::Newest).unwrap();

    pass_days(&mut simulation, 4);
    simulation.restart_edge();
    pass_days(&mut simulation, 400);
    simulation.connect();
    simulation.read(read, Freshness::Newest).unwrap();
    pass_days(&mut simulation, 2);
    assert!(records() > 0, "time offline does not count");

    pass_days(&mut simulation, 2);
    assert_eq!(records(), 0);
    simulation.cut();
    assert_eq!(simulation.read(unread, Freshness::Newest), None);
    assert!(simulation.read(read, Freshness::Newest).is_some());
}

#[test]
fn a_scope_that_a_pin_holds_never_lapses() {
    let mut simulation = Simulation::new(1);
    let (pinned, unread) = (Query::Name("a"), Query::Name("absent"));
    simulation.connect();
    for query in [pinned, unread] {
        simulation.read(query, Freshness::Newest).unwrap();
    }
    // Nothing asks for it again, so once it had lapsed it would stay away.
    let pin = simulation.catalog().holds.add(Caller::Edge, pinned.scope().into());
    pass_days(&mut simulation, 20);
    simulation.cut();
    assert!(simulation.read(pinned, Freshness::Newest).is_some());
    assert_eq!(simulation.read(unread, Freshness::Newest), None);

    drop(pin);
    simulation.connect();
    pass_days(&mut simulation, 8);
    simulation.cut();
    assert_eq!(simulation.read(pinned, Freshness::Newest), None);
}

/// A barrier that passes through a subscription with selectors says nothing of an object that has left them.
#[test]
fn a_barrier_through_one_selector_does_not_vouch_for_a_get_from_another() {
    let mut simulation = Simulation::new(1);
    let (first, second, one) = (Query::Label("1"), Query::NotLabel("1"), Query::Name("a"));
    simulation.model.put("a", "1");
    simulation.connect();
    for query in [first, second] {
        simulation.read(query, Freshness::Newest).unwrap();
    }
    // It moves to the second and changes again there, before the get begins. All that is still on its way.
    let mut change = |label| {
        simulation.model.put("a", label);
        for replica in &mut simulation.replicas {
            while replica.advance(&simulation.model) {}
        }
        while simulation.carry(1) {}
    };
    change("2");
    change("3");
    let last_change = simulation.edge.connection.as_mut().unwrap().to_edge.pop_back().unwrap();
    let mut get = simulation.request(one, Verb::Get, Freshness::Newest);
    assert!(simulation.poll(&mut get).is_none());
    while (0..3).any(|place| simulation.carry(place)) {}
    assert!(simulation.poll(&mut get).is_none(), "the second still has the object as it was before the get");

    simulation.process(vec![Input::Frame(last_change)]);
    simulation.drain();
    let Some(Ending::Served(served)) = simulation.poll(&mut get) else { panic!("it is not served") };
    assert_eq!(simulation.check(&get, &served)["a"]["metadata"]["labels"]["k"], "3");
}

#[test]
fn the_oldest_openapi_documents_make_room() {
    let mut simulation = Simulation::new(1);
    for name in ["a", "b", "a", "c"] {
        let keep =
            Command::OpenApi { name: name.into(), reply: Reply { body: vec![0; 22 << 20].into(), ..Reply::default() } };
        simulation.process(vec![Input::Command(keep, oneshot::channel().0)]);
    }
    let reader = simulation.engine().reader();
    let is_kept = |name: &str| reader.entry::<Reply>(EntryKind::OpenApi, name.as_bytes()).unwrap().is_some();
    assert_eq!(["a", "b", "c"].map(is_kept), [true, false, true]);
}

#[test]
fn a_get_does_not_go_back_when_a_wider_first_sync_ends() {
    let mut simulation = Simulation::new(1);
    let (narrow, one) = (Query::NotLabel("9"), Query::Name("a"));
    let change_it = |simulation: &mut Simulation| {
        let current = |simulation: &Simulation| simulation.model.select(one, simulation.model.version());
        let before = current(simulation);
        while current(simulation).is_empty() || current(simulation) == before {
            simulation.model.write(&mut simulation.random);
        }
    };
    change_it(&mut simulation);
    simulation.connect();
    simulation.read(narrow, Freshness::Newest).unwrap();

    let mut wide = simulation.request(Query::All, Verb::List, Freshness::AtLeast(0));
    assert!(simulation.poll(&mut wide).is_none());
    while simulation.carry(0) || simulation.carry(1) {}
    let commit = simulation.edge.connection.as_mut().unwrap().to_edge.pop_back().unwrap();
    assert!(matches!(commit.body, Some(Body::Commit(_))));
    while simulation.carry(2) {}

    change_it(&mut simulation);
    for replica in &mut simulation.replicas {
        while replica.advance(&simulation.model) {}
    }
    while simulation.carry(1) {}
    simulation.edge.connection.as_mut().unwrap().to_edge.retain(|frame| frame.stream != commit.stream);
    while simulation.carry(2) {}
    assert!(simulation.read_with(Verb::Get, one, Freshness::AtLeast(0)).is_some());

    simulation.process(vec![Input::Frame(commit)]);
    let connection = simulation.edge.connection.take();
    assert_eq!(simulation.read_with(Verb::Get, one, Freshness::AtLeast(0)), None);

    // It gets there without a reader's help.
    simulation.edge.connection = connection;
    simulation.drain();
    simulation.cut();
    assert!(simulation.read_with(Verb::Get, one, Freshness::AtLeast(0)).is_some());
}

#[test]
fn a_sync_ends_although_its_scope_changes_more_than_a_mailbox_holds() {
    let mut simulation = Simulation::new(1);
    let churn = |simulation: &mut Simulation, changes| {
        for (name, _) in ["a", "b", "c", "d", "e"].into_iter().cycle().zip(0..changes) {
            simulation.model.put(name, &"1".repeat(600));
        }
        for replica in &mut simulation.replicas {
            while replica.advance(&simulation.model) {}
        }
    };
    churn(&mut simulation, 5);
    let began = simulation.model.version();
    simulation.connect();
    let mut list = simulation.request(Query::All, Verb::List, Freshness::AtLeast(0));
    assert!(simulation.poll(&mut list).is_none());
    // The Application arrives and is approved, and its feed has one turn.
    assert!(simulation.carry(0) && simulation.carry(1) && simulation.carry(1));
    churn(&mut simulation, 4200);
    while simulation.carry(1) || simulation.carry(2) {}
    let Some(Ending::Served(served)) = simulation.poll(&mut list) else { panic!("it is not served") };
    assert_eq!((simulation.check(&list, &served).len(), served.cursor.version), (5, began));
    simulation.drain();
    assert_eq!(simulation.catalog().exactly(&Query::All.scope()).unwrap().head.version, simulation.model.version());
}

/// Each seed cuts the link at other places, in a first sync and in reprints, and changes the printer meanwhile.
#[test]
fn no_row_stays_old_if_the_printer_changes_during_an_interrupted_sync() {
    for seed in 0..60 {
        let mut simulation = Simulation::new(seed);
        ["a", "b", "c", "d", "e"].into_iter().for_each(|name| simulation.model.put_data(name, "1", "-".repeat(600)));
        for _ in 0..4 {
            simulation.cut();
            simulation.model.printer = simulation.random.u64(1..4);
            // The edit of a CRD takes a version.
            simulation.model.delete("absent");
            simulation.replicas = [Replica::start(&simulation.model), Replica::start(&simulation.model)];
            if simulation.random.bool() {
                simulation.restart_edge();
            }
            simulation.connect();
            let mut list = simulation.request(Query::All, Verb::List, Freshness::AtLeast(0));
            simulation.poll(&mut list);
            for _ in 0..simulation.random.u8(..16) {
                (0..3).for_each(|place| _ = simulation.carry(place));
            }
        }
        for _ in 0..2 {
            simulation.drain();
            simulation.process(vec![Input::Tick(Duration::from_secs(20))]);
        }
        simulation.drain();

        let mut list = simulation.request(Query::All, Verb::List, Freshness::AtLeast(0));
        let Some(Ending::Served(served)) = simulation.poll(&mut list) else { panic!("seed {seed} is not served") };
        let mut rows = Vec::new();
        let keep = |record: Record<'_>| {
            rows.push(String::from_utf8_lossy(record.row).parse::<u64>().unwrap());
            Ok(())
        };
        served.cursor.list(&mut served.cursor.scan(None, None).unwrap(), keep).unwrap();
        assert_eq!(rows, [simulation.model.printer; 5], "seed {seed}");
    }
}
