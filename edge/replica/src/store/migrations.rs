//! Brings a store to this release's schema.
//!
//! Each migration is one transaction, together with the number that it leads to. So wherever the power fails, the
//! file is whole at some schema, and the next start goes on from there.

use rusqlite::{Connection, ErrorCode, TransactionBehavior};

use super::{Error, Result};

/// A step from one schema to the next. It must neither commit nor begin a transaction.
pub type Migration = fn(&Connection) -> rusqlite::Result<()>;

/// This release's migrations, in order. The first takes schema 1 to 2. A new store goes through them all, so
/// `schema.sql` and a released one never change.
pub const MIGRATIONS: &[Migration] =
    &[|store| store.execute_batch("CREATE TABLE samples (subscription INTEGER PRIMARY KEY, data BLOB NOT NULL)")];

/// An update changes a few small rows in as many pages, and each of those is written whole.
const PAGE_SIZE: i64 = 1024;
/// The `application_id` of a store in which all that was deleted has been overwritten.
const SCRUBBED: i64 = 1;
/// A store without those two is rewritten if it is no larger than this. That takes its size in memory, and delays the
/// start.
const LARGEST_TO_REWRITE: i64 = 32 << 20;

/// Gives the number of the schema that the migrations lead to.
pub const fn schema_after(migrations: &[Migration]) -> i64 {
    1 + migrations.len() as i64
}

/// Sets up a new store, or migrates an older one. It refuses a newer one.
pub(super) fn run(connection: &mut Connection, migrations: &[Migration]) -> Result<()> {
    let found = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if !(0..=schema_after(migrations)).contains(&found) {
        return Err(Error::Newer(found));
    }
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY; PRAGMA cell_size_check = ON;")?;
    connection.pragma_update(None, "secure_delete", true)?;
    if found == 0 {
        connection.pragma_update(None, "page_size", PAGE_SIZE)?;
        connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;")?;
        connection.pragma_update(None, "application_id", SCRUBBED)?;
        apply(connection, |connection| connection.execute_batch(include_str!("schema.sql")), 1)?;
    }
    for (schema, &migration) in (2..).zip(migrations).filter(|(schema, _)| *schema > found) {
        apply(connection, migration, schema).map_err(|error| explain(error, schema))?;
        if found > 0 {
            tracing::info!(schema, "the store has been migrated");
        }
    }
    if let Err(error) = rewrite(connection) {
        tracing::warn!(%error, "the store is not rewritten for now");
    }
    // The rewrite leaves that mode, and a power cut may have come before its end.
    Ok(connection.execute_batch("PRAGMA journal_mode = WAL")?)
}

fn rewrite(connection: &Connection) -> rusqlite::Result<()> {
    let number = |pragma| connection.pragma_query_value(None, pragma, |row| row.get::<_, i64>(0));
    let size = number("page_size")?;
    let bytes = size * number("page_count")?;
    // It gives up files that are kept for a full disk, so there must be room to spare.
    let free = || rustix::fs::statvfs(connection.path().unwrap_or_default()).map_or(0, |it| it.f_bavail * it.f_frsize);
    let is_up_to_date = size == PAGE_SIZE && number("application_id")? == SCRUBBED;
    if is_up_to_date || bytes > LARGEST_TO_REWRITE || free() < (2 * bytes + LARGEST_TO_REWRITE) as u64 {
        return Ok(());
    }
    connection.execute_batch(&format!("PRAGMA journal_mode = DELETE; PRAGMA page_size = {PAGE_SIZE}; VACUUM"))?;
    connection.pragma_update(None, "application_id", SCRUBBED)
}

fn apply(connection: &mut Connection, migration: Migration, schema: i64) -> rusqlite::Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    migration(&transaction)?;
    transaction.pragma_update(None, "user_version", schema)?;
    transaction.commit()
}

/// A corrupt store is replaced with an empty one, so a mistake in a migration must not pass for that.
fn explain(error: rusqlite::Error, schema: i64) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt) => error.into(),
        _ => Error::Failed(format!("it cannot be migrated to schema {schema}, and is left as it was: {error}")),
    }
}
