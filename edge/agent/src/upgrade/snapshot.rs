//! A copy of the databases and the keys from before a trial. It is made and used while no agent runs.
//!
//! After a rollback a file is put back only if the old agent could not use it. So what was written during the trial stays.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use holdfast_replica::store::{self, Error};

use crate::data_dir::{DataDir, EDGE_KEY, HUB_CA, JOINED};
use crate::link::Enrolment;
use crate::maintenance::{extend_start, open_database};

const DIRECTORY: &str = "before-trial";
/// It has the path of the slot on trial, and is written last.
const MARKER: &str = "slot";
const KEYS: [&str; 3] = [EDGE_KEY, HUB_CA, JOINED];

fn is_database(path: &Path) -> bool {
    // A ledger's salvage has two extensions. If it came back, it would undo later writes.
    path.extension().is_some_and(|it| it == "db") && path.with_extension("").extension().is_none()
}

/// Gives those that a snapshot has.
fn files_in(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| is_database(path) || KEYS.iter().any(|name| path.ends_with(name))).collect()
}

/// Gives the bytes that a snapshot of a data directory takes.
pub fn size(data_dir: &Path) -> u64 {
    files_in(data_dir).iter().map(|path| store::size(path)).sum()
}

fn format_of(path: &Path) -> store::Result<i64> {
    Ok(open_database(path)?.pragma_query_value(None, "user_version", |row| row.get(0))?)
}

/// A database becomes one file, so that one rename puts it back.
fn copy(from: &Path, to: &Path) -> anyhow::Result<()> {
    fs::copy(from, to)?;
    let (log, its_copy) = (from.with_extension("db-wal"), to.with_extension("db-wal"));
    if is_database(from) && log.exists() {
        fs::copy(log, &its_copy)?;
        open_database(to)?.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        fs::remove_file(its_copy)?;
    }
    Ok(File::open(to)?.sync_all()?)
}

fn take(data: &DataDir, slot: &Path) -> anyhow::Result<()> {
    extend_start(size(&data.path("")));
    let snapshot = DataDir::create(&data.path(DIRECTORY))?;
    for path in files_in(&data.path("")) {
        copy(&path, &snapshot.path("").join(path.file_name().unwrap_or_default()))?;
    }
    snapshot.write(MARKER, slot.as_os_str().as_bytes())?;
    Ok(File::open(data.path(""))?.sync_all()?)
}

/// Whether a database is damaged, or has another format than its copy. One that cannot be read for now is left alone.
fn is_spoiled(live: &Path, saved: &Path) -> bool {
    let check = || -> store::Result<bool> {
        let format = format_of(live)?;
        let verdict: String = open_database(live)?.pragma_query_value(None, "quick_check", |row| row.get(0))?;
        Ok(verdict != "ok" || format_of(saved).is_ok_and(|before| before != format))
    };
    check().unwrap_or_else(|why| matches!(why, Error::Corrupt(_)))
}

fn restore(data: &DataDir) -> anyhow::Result<()> {
    let Enrolment { key, ca_hash, node_name } = Enrolment::read(&data.path(""));
    let keys = KEYS.into_iter().zip([key.is_some(), ca_hash.is_some(), node_name.is_some()]);
    let readable: Vec<_> = keys.filter(|(_, is_readable)| *is_readable).map(|(name, _)| data.path(name)).collect();
    for saved in files_in(&data.path(DIRECTORY)) {
        let live = data.path("").join(saved.file_name().unwrap_or_default());
        if readable.contains(&live) || (is_database(&live) && live.exists() && !is_spoiled(&live, &saved)) {
            continue;
        }
        // A database goes before its log. If that is cut short, it is found missing.
        if live.exists() {
            fs::remove_file(&live)?;
        }
        if is_database(&live) {
            store::remove(&live)?;
        }
        File::open(data.path(""))?.sync_all()?;
        fs::rename(&saved, &live)?;
    }
    Ok(File::open(data.path(""))?.sync_all()?)
}

/// Whether the directory has a snapshot, whole or not.
pub fn exists(data: &DataDir) -> bool {
    data.path(DIRECTORY).exists()
}

/// Removes the snapshot, if there is one.
pub fn discard(data: &DataDir) {
    let _ = fs::remove_dir_all(data.path(DIRECTORY));
}

/// Makes a data directory fit for the agent that is about to start. `trial` and `current` are the paths of those slots.
pub fn prepare(data_dir: &Path, trial: Option<&Path>, current: Option<&Path>) -> anyhow::Result<()> {
    if trial.is_none() && !data_dir.join(DIRECTORY).exists() {
        return Ok(());
    }
    let data = DataDir::open(data_dir)?;
    let _lock = data.lock()?;
    let taken_for = fs::read(data.path(DIRECTORY).join(MARKER)).ok();
    let is_for = |slot: Option<&Path>| slot.is_some_and(|it| taken_for.as_deref() == Some(it.as_os_str().as_bytes()));
    if is_for(trial) {
        return Ok(());
    }
    if taken_for.is_some() && !is_for(current) {
        restore(&data).context("cannot put back the data from before the trial")?;
    }
    discard(&data);
    trial.map_or(Ok(()), |slot| take(&data, slot).context("cannot copy the data before the trial"))
}

#[cfg(test)]
mod tests {
    use rusqlite::Connection;
    use rusqlite::config::DbConfig;

    use super::*;

    /// As a kill leaves it, with all in its log.
    fn execute(path: &Path, sql: &str) {
        let connection = Connection::open(path).unwrap();
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
        connection.execute_batch(&format!("PRAGMA journal_mode = WAL; {sql}")).unwrap();
    }

    #[test]
    fn a_rollback_puts_back_only_what_the_old_agent_could_not_use() {
        let slot = Some(Path::new("slot"));
        for (current, expected) in [(None, [Some(1), Some(2), Some(1)]), (slot, [Some(2), Some(2), None])] {
            let directory = tempfile::tempdir().unwrap();
            let files = ["migrated.db", "written.db", "removed.db"].map(|name| directory.path().join(name));
            files.iter().for_each(|path| execute(path, "CREATE TABLE t AS SELECT 1 AS n; PRAGMA user_version = 1"));
            prepare(directory.path(), slot, None).unwrap();
            execute(&files[0], "UPDATE t SET n = 2; PRAGMA user_version = 2");
            execute(&files[1], "UPDATE t SET n = 2");
            store::remove(&files[2]).unwrap();
            prepare(directory.path(), slot, None).unwrap();

            prepare(directory.path(), None, current).unwrap();
            let read = |path: PathBuf| {
                open_database(&path).and_then(|it| it.query_one("SELECT n FROM t", [], |row| row.get(0))).ok()
            };
            assert_eq!(files.map(read), expected);
            assert!(!directory.path().join(DIRECTORY).exists());
        }
    }

    #[test]
    fn a_key_or_a_page_that_the_trial_has_damaged_is_put_back() {
        let directory = tempfile::tempdir().unwrap();
        let [key, database] = ["edge.key", "edge.db"].map(|name| directory.path().join(name));
        fs::write(&key, holdfast_common::tls::generate_key().unwrap().serialize_pem()).unwrap();
        execute(&database, "CREATE TABLE t AS SELECT 1 AS n; PRAGMA wal_checkpoint(TRUNCATE)");
        let before = [&key, &database].map(|path| fs::read(path).unwrap());
        prepare(directory.path(), Some("slot".as_ref()), None).unwrap();
        fs::write(&key, "").unwrap();
        fs::write(&database, [&before[1][..4096], &[7; 4096]].concat()).unwrap();

        prepare(directory.path(), None, None).unwrap();
        assert!([&key, &database].map(|path| fs::read(path).unwrap()) == before);
    }
}
