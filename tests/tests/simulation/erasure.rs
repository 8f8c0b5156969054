//! What is left in the store's files of objects that are gone.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use holdfast_proto::wire::Verb;
use holdfast_replica::LogLimits;
use holdfast_replica::input::{Command, Input};
use holdfast_replica::reading::read::Freshness;
use holdfast_replica::store::FILE_NAME;

use crate::model::Query;
use crate::readers::Ending;
use crate::world::Simulation;

const LOG: LogLimits = LogLimits { events: 20, bytes: 32 << 20, step: 2 };
/// Too small to be packed, packed against the sample, and too large.
const SIZES: [usize; 7] = [10, 100, 600, 600, 1500, 4000, 70_000];
const HOUR: Duration = Duration::from_secs(3600);

impl Simulation {
    fn following_all(seed: u64) -> Self {
        let mut simulation = Self::new(seed);
        simulation.edge.log_limits = LOG;
        simulation.restart_edge();
        simulation.connect();
        simulation.read(Query::All, Freshness::Newest).unwrap();
        simulation
    }

    /// Its name is all over it.
    fn put_marked(&mut self, number: usize, size: usize) {
        let name = format!("mark-{number:04}");
        self.model.put_data(&name, "1", name.repeat(size / name.len()));
    }

    fn delete_marked(&mut self, number: usize) {
        self.model.delete(&format!("mark-{number:04}"));
    }

    /// The numbers of the objects of which any file has a trace.
    fn traces(&self) -> BTreeSet<usize> {
        let files = fs::read_dir(self.edge.directory.path()).unwrap().map(|file| file.unwrap().path());
        let bytes: Vec<u8> = files.flat_map(|file| fs::read(file).unwrap()).collect();
        let text = String::from_utf8_lossy(&bytes);
        text.split("mark-").skip(1).filter_map(|rest| rest.get(..4)?.parse().ok()).collect()
    }

    fn pass(&mut self, time: Duration) {
        self.drain();
        self.process(vec![Input::Tick(time)]);
    }

    /// Pushes all earlier events out of the log.
    fn fill_log(&mut self) {
        self.connect();
        self.drain();
        for _ in 0..2 * LOG.events + 100 {
            self.model.put("filler", "1");
            self.drain();
        }
        self.pass(Duration::from_secs(1));
    }
}

#[test]
fn nothing_of_a_deleted_object_stays_once_it_has_left_the_log() {
    for seed in 0..crate::seeds() / 200 {
        let mut simulation = Simulation::following_all(seed);
        if seed % 2 == 1 {
            simulation.edge.view = Some(Default::default());
            simulation.turn_view_on();
        }
        let mut alive = BTreeSet::new();
        for step in 0..200 {
            let size = simulation.random.choice(SIZES).unwrap();
            match (simulation.random.u8(..20), simulation.random.choice(&alive).copied()) {
                (0, _) => simulation.cut(),
                (1..=3, _) => simulation.connect(),
                (4..=9, Some(number)) => {
                    simulation.delete_marked(number);
                    alive.remove(&number);
                }
                (10..=12, Some(number)) => simulation.put_marked(number, size),
                _ => {
                    simulation.put_marked(step, size);
                    alive.insert(step);
                }
            }
            simulation.pass(Duration::from_secs(1));
        }
        simulation.fill_log();
        assert_eq!(simulation.traces(), alive, "seed {seed}");
        assert_eq!(simulation.read(Query::All, Freshness::Newest).unwrap().len(), alive.len() + 1);
    }
}

#[test]
fn a_deleted_object_leaves_a_quiet_log_within_two_hours_online() {
    let mut simulation = Simulation::following_all(1);
    simulation.put_marked(0, 600);
    simulation.put_marked(1, 600);
    simulation.drain();
    let before = simulation.model.version();
    simulation.delete_marked(0);
    let can_resume = |simulation: &mut Simulation| {
        let mut watch = simulation.request(Query::All, Verb::Watch, Freshness::Resume(before));
        matches!(simulation.poll(&mut watch), Some(Ending::Served(_)))
    };
    simulation.pass(HOUR);
    assert!(can_resume(&mut simulation));
    let log = simulation.edge.directory.path().join(FILE_NAME).with_extension("db-wal");
    let room = log.metadata().unwrap().len();
    simulation.pass(HOUR);
    assert!(room > 0 && log.metadata().unwrap().len() >= room, "the write-ahead log has given up its room");
    assert!(!can_resume(&mut simulation));
    assert_eq!(simulation.traces(), [1].into());
}

#[test]
fn nothing_stays_of_objects_that_the_edge_may_no_longer_read() {
    let lose_rights = |simulation: &mut Simulation| {
        simulation.model.rights.deny_all();
        simulation.edge.connection.as_mut().unwrap().cloud.recheck();
    };
    let revoke = |simulation: &mut Simulation| {
        simulation.cut();
        simulation.command(Some(Command::EraseAll));
    };
    for end in [lose_rights, revoke] {
        let mut simulation = Simulation::following_all(1);
        SIZES.into_iter().enumerate().for_each(|(number, size)| simulation.put_marked(number, size));
        simulation.drain();
        assert_eq!(simulation.traces().len(), SIZES.len());
        end(&mut simulation);
        simulation.drain();
        assert_eq!(simulation.traces(), [].into());
    }
}

#[test]
fn what_an_earlier_release_has_left_behind_is_erased() {
    let mut simulation = Simulation::following_all(1);
    simulation.put_marked(0, 600);
    simulation.put_marked(1, 600);
    simulation.drain();
    simulation.edge.stop();
    // Such a store does not know which object a sample is, and its deletions have not overwritten anything.
    let file = rusqlite::Connection::open(simulation.edge.directory.path().join(FILE_NAME)).unwrap();
    file.execute_batch(
        "PRAGMA secure_delete = OFF; PRAGMA application_id = 0; DELETE FROM entries WHERE shelf = 8;
         INSERT INTO records VALUES (-1, 'it was deleted: mark-0002'); DELETE FROM records WHERE id = -1;",
    )
    .unwrap();
    drop(file);
    assert_eq!(simulation.traces(), [0, 1, 2].into());

    simulation.restart_edge();
    simulation.delete_marked(0);
    simulation.fill_log();
    assert_eq!(simulation.traces(), [1].into());
    assert_eq!(simulation.read(Query::All, Freshness::Newest).unwrap().len(), 2);
}
