//! Migrations of the kinds that a release might bring, to try the runner with.

use holdfast_replica::store::migrations::{MIGRATIONS, Migration};

/// Today's, and two more. Half of either, or either of them twice, would leave the objects unreadable.
pub const TRIAL: &[Migration] = &[
    MIGRATIONS[0],
    |store| {
        store.execute_batch(
            "CREATE TABLE blobs (id INTEGER PRIMARY KEY, content BLOB NOT NULL);
             INSERT INTO blobs SELECT id, data FROM records;
             DROP TABLE records;",
        )
    },
    |store| {
        store.execute_batch(
            "ALTER TABLE blobs RENAME TO records;
             ALTER TABLE records RENAME COLUMN content TO data;
             CREATE INDEX objects_by_record ON objects (record);",
        )
    },
];
