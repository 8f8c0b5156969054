//! Encrypts what a data directory has from before it was sealed. It runs before anything else opens the files.
//!
//! Readers take encrypted values and clear ones alike. So a power cut or a full disk may stop this at any point, and
//! the next start goes on.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use holdfast_common::disk;
use holdfast_replica::store::cipher::{Cipher, MAGIC};
use holdfast_replica::store::{self, Error};
use rusqlite::{Connection, OptionalExtension, params};

use crate::data_dir::{DataDir, EDGE_KEY, KUBELET_PEM, LOCAL_CA_KEY};
use crate::maintenance::{extend_start, open_database};
use crate::upgrade::snapshot;

/// This file says that nothing in the directory is in the clear any more.
const DONE: &str = "encrypted";
/// The data key is in this file after a recovery, for as long as no TPM can seal it.
pub const CLEAR_KEY: &str = "data.key.clear";
/// Those of the store, and that of a ledger.
const COLUMNS: [(&str, &str); 4] =
    [("entries", "data"), ("records", "data"), ("samples", "data"), ("entries", "value")];
/// For the room that the ledgers give up, and take again when they are opened.
const KEPT_FREE: u64 = 32 << 20;
/// How many bytes are encrypted in one transaction.
const AT_ONCE: usize = 256 << 10;

/// Whether all the directory's content is encrypted, with a key that only the TPM gives.
pub(crate) fn is_complete(data: &DataDir) -> bool {
    data.cipher().has_key() && data.path(DONE).exists() && !data.path(CLEAR_KEY).exists()
}

/// Does what is left to do. A failure is logged, since a shop must open all the same.
pub(crate) fn migrate(data: &DataDir) {
    if !data.cipher().has_key() || data.path(DONE).exists() {
        return;
    }
    if let Err(error) = encrypt_all(data) {
        tracing::error!(error = format!("{error:#}"), "a part of the data stays in the clear until the next start");
    }
}

fn encrypt_all(data: &DataDir) -> anyhow::Result<()> {
    // The keys come first: an agent that cannot decrypt stops at them, before it takes the store for damaged.
    for name in [EDGE_KEY, LOCAL_CA_KEY] {
        replace(data, name, DataDir::write_secret)?;
    }
    replace(data, KUBELET_PEM, DataDir::write_volatile)?;
    for path in databases(data)? {
        let size = store::size(&path);
        // A file that could not grow in the middle of this might take no write at all.
        let needed = 2 * size + KEPT_FREE;
        ensure!(disk::spare_bytes(&path, 0)? >= needed as i64, "the disk needs {} MB free", needed / 1_000_000 + 1);
        // It is read once, and written twice through its log.
        extend_start(5 * size);
        match encrypt_database(&path, data.cipher()) {
            Err(Error::Corrupt(_)) if path.to_string_lossy().ends_with(".damaged.db") => store::remove(&path)?,
            outcome => outcome.with_context(|| format!("cannot encrypt {}", path.display()))?,
        }
    }
    ensure!(!snapshot::exists(data), "a release is on trial");
    data.write(DONE, b"")
}

/// Writes a file that is in the clear again with `write`, and then overwrites the blocks that it had.
fn replace(data: &DataDir, name: &str, write: fn(&DataDir, &str, &[u8]) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let path = data.path(name);
    let Some(content) = data.read(name)?.filter(|it| !it.starts_with(MAGIC) && !path.is_symlink()) else {
        return Ok(());
    };
    data.overwrite(name, || write(data, name, &content))
}

fn databases(data: &DataDir) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(data.path(""))?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|it| it == "db")).collect())
}

fn encrypt_database(path: &Path, cipher: &Cipher) -> store::Result<()> {
    let mut connection = open_database(path)?;
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")?;
    for (table, column) in COLUMNS {
        let mut position = connection.column_exists(None, table, column)?.then_some(i64::MIN);
        while let Some(after) = position {
            position = encrypt_part(&mut connection, cipher, (table, column), after)?;
        }
    }
    // Free space in the file and in its log may still have rows that were deleted long ago.
    connection.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")?;
    // SQLite does not wait for the log's truncation, so a power cut would bring its content back.
    match File::open(path.with_extension("db-wal")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        log => log.and_then(|log| log.sync_all()).map_err(|error| Error::Failed(error.to_string())),
    }
}

/// Encrypts some rows after this one. Gives the last of them, or `None` if there were none.
fn encrypt_part(
    connection: &mut Connection,
    cipher: &Cipher,
    (table, column): (&str, &str),
    after: i64,
) -> store::Result<Option<i64>> {
    let transaction = connection.transaction()?;
    let select = format!(
        "SELECT rowid, {column} FROM {table}
         WHERE rowid > ? AND typeof({column}) = 'blob' AND substr({column}, 1, ?) != ? ORDER BY rowid LIMIT 1"
    );
    let update = format!("UPDATE {table} SET {column} = ? WHERE rowid = ?");
    let (mut last, mut bytes) = (None, 0);
    while bytes < AT_ONCE {
        let parameters = params![last.unwrap_or(after), MAGIC.len() as i64, MAGIC];
        let found = transaction.prepare_cached(&select)?.query_one(parameters, |row| <(i64, Vec<u8>)>::try_from(row));
        let Some((id, value)) = found.optional()? else { break };
        transaction.prepare_cached(&update)?.execute(params![cipher.encrypt(&value)?, id])?;
        (last, bytes) = (Some(id), bytes + value.len());
    }
    transaction.commit()?;
    Ok(last)
}
