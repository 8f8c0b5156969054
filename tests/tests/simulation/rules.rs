//! Rules that take days, in virtual time.

use std::time::Duration;

use holdfast_edge::replica::engine::Input;
use holdfast_edge::replica::read::Freshness;
use holdfast_edge::store::FILE_NAME;

use crate::model::Query;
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
    let file = rusqlite::Connection::open(simulation.directory.path().join(FILE_NAME)).unwrap();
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
