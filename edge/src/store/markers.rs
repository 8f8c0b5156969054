//! Numbers that are kept as the names of empty files beside the database. A disk that is full still takes those.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

const PREFIX: &str = "edge.db-withdrawn-";

pub struct Markers {
    directory: PathBuf,
    on_disk: BTreeSet<u64>,
}

impl Markers {
    pub(super) fn beside(database: &Path) -> io::Result<Self> {
        let directory = std::path::absolute(database)?.parent().unwrap_or(database).to_owned();
        let mut on_disk = BTreeSet::new();
        for entry in fs::read_dir(&directory)? {
            let name = entry?.file_name();
            on_disk.extend(name.to_str().and_then(|name| u64::from_str_radix(name.strip_prefix(PREFIX)?, 16).ok()));
        }
        Ok(Self { directory, on_disk })
    }

    pub fn get(&self) -> &BTreeSet<u64> {
        &self.on_disk
    }

    /// Touches the disk only if they differ.
    pub fn set(&mut self, wanted: &BTreeSet<u64>) -> io::Result<()> {
        if *wanted == self.on_disk {
            return Ok(());
        }
        for marker in wanted ^ &self.on_disk {
            let path = self.directory.join(format!("{PREFIX}{marker:016x}"));
            if wanted.contains(&marker) {
                File::create(path)?;
                self.on_disk.insert(marker);
            } else {
                self.on_disk.remove(&marker);
                fs::remove_file(path)?;
            }
        }
        File::open(&self.directory)?.sync_all()
    }
}
