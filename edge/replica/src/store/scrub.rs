//! Takes the last traces of what has been deleted out of the store's files.
//!
//! SQLite overwrites the rows that it deletes. That leaves the copies: a subscription's sample, and the older pages in
//! the write-ahead log.

use std::fs::File;

use rustix::fs::{FallocateFlags, fallocate};

use super::{Error, Result, Store};

/// What has been deleted since the last scrub.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Deleted {
    Nothing,
    /// Earlier revisions of objects that live on. The write-ahead log is not emptied for those, since they go all the
    /// time.
    Revisions,
    Objects,
}

impl Store {
    /// Notes a deletion for the next scrub.
    pub(super) fn note_deleted(&self, what: Deleted) {
        self.deleted.set(self.deleted.get().max(what));
    }

    /// Erases the traces of what has been deleted. To be called between two transactions. After an error the store is
    /// as it was, and a later call tries again.
    pub fn scrub(&self) -> Result<()> {
        if self.deleted.get() == Deleted::Nothing {
            return Ok(());
        }
        let log_path = self.path.with_extension("db-wal");
        let log_size = log_path.metadata().map_or(0, |metadata| metadata.len());
        for id in self.stale_samples()? {
            self.note_deleted(Deleted::Objects);
            self.replace_sample(id).and_then(|()| self.commit()).inspect_err(|_| self.rollback())?;
        }
        if self.deleted.get() == Deleted::Objects {
            self.give_back_space()?;
            // The log takes its room again, as zeros, so that commits go on for a while if the disk fills up.
            if let Ok(log) = File::options().write(true).open(log_path) {
                let _ = fallocate(log, FallocateFlags::empty(), 0, log_size);
            }
        }
        self.deleted.set(Deleted::Nothing);
        Ok(())
    }

    /// Cuts the free pages off the file, and empties the write-ahead log.
    pub(super) fn give_back_space(&self) -> Result<()> {
        self.each("PRAGMA incremental_vacuum", [], |_| Ok(()))?;
        let is_blocked = self.connection.query_one("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
        if is_blocked { Err(Error::Failed("a reader holds up its log".into())) } else { Ok(()) }
    }
}
