//! Numbers that are kept in a file of a fixed size beside the database. Overwriting it takes no room on a full disk.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Enough for every verb of every grant, and every token. A zero is an empty place.
const PLACES: usize = 10_240;

/// A set of numbers, and the file that keeps it.
pub struct Markers {
    path: PathBuf,
    on_disk: BTreeSet<u64>,
    is_reserved: bool,
}

impl Markers {
    /// Reads the markers that are kept beside a database. Without a file there are none.
    pub(super) fn beside(database: &Path) -> io::Result<Self> {
        let path = database.with_extension("db-withdrawn");
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            other => other?,
        };
        let places = bytes.as_chunks().0;
        let on_disk = places.iter().map(|&place| u64::from_le_bytes(place)).filter(|&marker| marker != 0).collect();
        Ok(Self { path, on_disk, is_reserved: places.len() >= PLACES })
    }

    /// Gives the markers that are on disk.
    pub fn get(&self) -> &BTreeSet<u64> {
        &self.on_disk
    }

    /// Replaces the markers, durably. Touches the disk only if they differ, or the file has not been made yet.
    pub fn set(&mut self, wanted: &BTreeSet<u64>) -> io::Result<()> {
        if *wanted == self.on_disk && self.is_reserved {
            return Ok(());
        }
        let mut bytes: Vec<u8> = wanted.iter().flat_map(|marker| marker.to_le_bytes()).collect();
        bytes.resize(8 * PLACES.max(wanted.len()), 0);
        let mut file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        (self.on_disk, self.is_reserved) = (wanted.clone(), true);
        Ok(())
    }
}
