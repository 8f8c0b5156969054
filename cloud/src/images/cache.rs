//! The hub's cache of layers and patches. Each is made once, whoever asks and however often their links fall.
//!
//! Its files have no names, so a hub that ends leaves nothing behind.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use holdfast_common::disk;
use holdfast_proto::images::Digest;
use holdfast_proto::wire::PullFailure;
use holdfast_proto::wire::pulls::{Cause, Form};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;

/// Each keeps a file open.
const MAX_ENTRIES: usize = 4096;
/// So many can be under way for one edge, which therefore cannot keep the others waiting for long.
const MAX_BEGUN: usize = 16;
/// What cannot be made is not tried again for so long, since a try can take minutes.
const FAILURE_LASTS: Duration = Duration::from_secs(900);
/// A file takes its room in steps of at least this, or of a sixty-fourth of a small cache.
const STEP: u64 = 4 << 20;

/// What is cached. One repository never serves another's blob, since knowing a digest proves no right to it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub repository: String,
    pub layer: Digest,
    pub packing: Packing,
}

/// How a layer is asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Packing {
    Original,
    /// In the fewest bytes, for an edge that has this base.
    Smallest(Option<Digest>),
}

/// A payload that is complete.
pub struct Blob {
    pub form: Form,
    pub digest: Digest,
    pub content: Spool,
}

/// A blob, or why there is none.
pub type Outcome = Result<Arc<Blob>, PullFailure>;

struct Entry {
    outcome: Shared<BoxFuture<'static, Outcome>>,
    begun: Instant,
    used: Instant,
    /// The edge that has asked for it first.
    edge: String,
}

/// The cache of one replica.
pub struct Cache {
    directory: PathBuf,
    limit: u64,
    /// Of all spools, whether or not they are complete.
    bytes: Gauge,
    entries: Mutex<HashMap<Key, Entry>>,
}

impl Cache {
    /// Makes an empty cache of `limit` bytes, which counts them in `bytes`.
    pub fn new(directory: PathBuf, limit: u64, bytes: Gauge) -> Arc<Self> {
        Arc::new(Self { directory, limit, bytes, entries: Mutex::default() })
    }

    /// Gives what is cached, or what `make` makes. That goes on if its asker gives up.
    pub async fn get(&self, key: Key, edge: &str, make: impl Future<Output = Outcome> + Send + 'static) -> Outcome {
        if self.entries.lock().len() >= MAX_ENTRIES && !self.evict() {
            return Err(PullFailure::unavailable("the hub is fetching too many layers"));
        }
        let outcome = {
            let mut entries = self.entries.lock();
            entries.retain(|_, entry| match entry.outcome.peek() {
                Some(Err(why)) => why.cause() == Cause::Unsupported && entry.begun.elapsed() < FAILURE_LASTS,
                _ => true,
            });
            let begun = entries.values().filter(|it| it.edge == edge && it.outcome.peek().is_none());
            if !entries.contains_key(&key) && begun.count() >= MAX_BEGUN {
                return Err(PullFailure::unavailable("the hub is still fetching other layers for this node"));
            }
            let entry = entries.entry(key).or_insert_with(|| {
                let made = tokio::spawn(make)
                    .map(|it| it.unwrap_or_else(|_| Err(PullFailure::unavailable("a task has failed"))));
                let outcome = made.boxed().shared();
                // Only one that has been awaited can be seen to be complete.
                tokio::spawn(outcome.clone().map(drop));
                Entry { outcome, begun: Instant::now(), used: Instant::now(), edge: edge.into() }
            });
            entry.used = Instant::now();
            entry.outcome.clone()
        };
        outcome.await
    }

    /// Forgets a blob that is damaged.
    pub fn forget(&self, damaged: &Arc<Blob>) {
        self.entries.lock().retain(|_, it| !matches!(it.outcome.peek(), Some(Ok(blob)) if Arc::ptr_eq(blob, damaged)));
    }

    /// Forgets the complete entry that has been unused the longest. False if there is none. A blob that somebody holds stays,
    /// since its room would not be free, and the next edge would have it fetched again.
    fn evict(&self) -> bool {
        let mut entries = self.entries.lock();
        let mut cached = HashMap::<_, usize>::new();
        for blob in entries.values().filter_map(|entry| entry.outcome.peek()?.as_ref().ok()) {
            *cached.entry(Arc::as_ptr(blob)).or_default() += 1;
        }
        let is_free = |outcome: &Outcome| {
            outcome.as_ref().map_or(true, |it| Some(&Arc::strong_count(it)) == cached.get(&Arc::as_ptr(it)))
        };
        let complete = entries.iter().filter(|(_, entry)| entry.outcome.peek().is_some_and(is_free));
        let oldest = complete.min_by_key(|(_, entry)| entry.used).map(|(key, _)| key.clone());
        oldest.is_some_and(|key| entries.remove(&key).is_some())
    }

    /// Gives the most that it could hold now, by its bound and by the disk. It waits for the disk.
    pub fn capacity(&self) -> u64 {
        let spare = disk::spare_bytes(&self.directory, u64::MAX).unwrap_or_default();
        self.limit.min(spare.saturating_add(self.bytes.get()).max(0) as u64)
    }

    /// Takes room, and evicts for it. It waits for the disk.
    fn reserve(&self, bytes: u64) -> io::Result<()> {
        loop {
            let before = self.bytes.inc_by(bytes as i64) as u64;
            let has_disk = disk::spare_bytes(&self.directory, u64::MAX).is_ok_and(|spare| spare >= bytes as i64);
            if before + bytes <= self.limit && has_disk {
                return Ok(());
            }
            self.bytes.dec_by(bytes as i64);
            if !self.evict() {
                return Err(io::Error::other("the hub's cache of images has no room"));
            }
        }
    }

    /// Opens an empty file in the cache.
    pub fn spool(self: &Arc<Self>) -> io::Result<Spool> {
        let failed = |error| io::Error::other(format!("the hub cannot write to {}: {error}", self.directory.display()));
        let file = tempfile::tempfile_in(&self.directory).map_err(failed)?;
        Ok(Spool { cache: self.clone(), file, size: 0, reserved: 0 })
    }
}

/// A file that takes room in the cache for as long as it lives. Writing and reading wait for the disk.
pub struct Spool {
    cache: Arc<Cache>,
    pub file: File,
    pub size: u64,
    reserved: u64,
}

impl Spool {
    /// Gives back the room that it has not filled.
    pub fn finish(mut self) -> Self {
        self.cache.bytes.dec_by((self.reserved - self.size) as i64);
        self.reserved = self.size;
        self
    }

    /// Reads it from its start. Many can do so at once.
    pub fn reader(&self) -> impl Read {
        Reader { file: &self.file, position: 0 }
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.size + bytes.len() as u64 > self.reserved {
            let step = STEP.min(self.cache.limit / 64).max(bytes.len() as u64);
            self.cache.reserve(step)?;
            self.reserved += step;
        }
        self.file.write(bytes).inspect(|&written| self.size += written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.cache.bytes.dec_by(self.reserved as i64);
    }
}

struct Reader<'a> {
    file: &'a File,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.position).inspect(|&read| self.position += read as u64)
    }
}
