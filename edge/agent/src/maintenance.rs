//! For work on the data directory before the agent serves: a trial's snapshot, and the migration to a sealed directory.

use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags};
use sd_notify::NotifyState;

/// systemd's default.
const START_TIMEOUT: Duration = Duration::from_secs(90);

/// Opens a database that no agent has open. It needs no room on the disk.
pub fn open_database(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    Ok(connection)
}

/// Has systemd wait for the agent's start for as long again as it may take to write these bytes.
pub fn extend_start(bytes: u64) {
    // A slow card writes a byte in a microsecond.
    let microseconds = START_TIMEOUT.as_micros() + u128::from(bytes);
    let _ = sd_notify::notify(&[NotifyState::ExtendTimeoutUsec(microseconds.try_into().unwrap_or(u32::MAX))]);
}
