//! State that is kept in a ledger. It changes only by entries that are on disk, so a restart finds what readers saw.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use holdfast_proto::api::status::Status;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::{Semaphore, watch};

use super::ledger::{Entry, Ledger};
use crate::data_dir::DataDir;

/// The rules' side: what the entries add up to.
pub trait Book: Default + Send + Sync + 'static {
    const FILE: &str;
    /// What its file takes from the start.
    const ROOM: usize;

    fn enter(&mut self, entry: Entry);

    /// All that was in the file has been entered.
    fn loaded(&mut self) {}
}

/// What comes of a change that cannot be written.
#[derive(Clone, Copy, PartialEq)]
pub enum Unwritten {
    Fails,
    /// It holds in memory, and is written with the next change.
    Holds,
    /// The same, and it is not synced either: it outlasts the process, but perhaps not a power cut.
    HoldsUnsynced,
}

struct Disk {
    ledger: Ledger,
    unwritten: BTreeMap<String, Option<Bytes>>,
    is_failing: bool,
}

impl Disk {
    fn write(&mut self, entries: &[Entry], is_synced: bool, file: &str) -> Result<(), Status> {
        let earlier = self.unwritten.iter().map(|(key, value)| Entry { key: key.clone(), value: value.clone() });
        let all: Vec<_> = earlier.chain(entries.iter().cloned()).collect();
        let written = if is_synced { self.ledger.write(&all) } else { self.ledger.write_unsynced(&all) };
        match (&written, std::mem::replace(&mut self.is_failing, written.is_err())) {
            (Err(error), false) => tracing::error!(%error, "cannot write {file}; check the disk"),
            (Ok(()), true) => tracing::info!("{file} can be written again"),
            _ => {}
        }
        written
            .map_err(|error| Status::new(500, "InternalError", format!("this edge cannot write {file}: {error}")))?;
        self.unwritten.clear();
        Ok(())
    }
}

pub struct Kept<B> {
    /// Readers wait neither for the disk, nor for a change to be decided.
    book: RwLock<B>,
    disk: Mutex<Disk>,
    /// Changes are made one at a time, in the order of their asking.
    turn: Arc<Semaphore>,
    changes: watch::Sender<()>,
}

impl<B: Book> Kept<B> {
    pub fn open(data: &DataDir) -> anyhow::Result<Arc<Self>> {
        let path = data.path(B::FILE);
        let (ledger, entries) =
            Ledger::open(&path, B::ROOM).with_context(|| format!("cannot use {}", path.display()))?;
        let mut book = B::default();
        entries.into_iter().for_each(|entry| book.enter(entry));
        book.loaded();
        let disk = Disk { ledger, unwritten: BTreeMap::new(), is_failing: false }.into();
        Ok(Arc::new(Self { book: book.into(), disk, turn: Semaphore::new(1).into(), changes: Default::default() }))
    }

    pub fn read(&self) -> RwLockReadGuard<'_, B> {
        self.book.read()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// `decide` sees every earlier change. Once it has run, the change is made even if nobody waits for it any more.
    pub async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        unwritten: Unwritten,
        decide: impl FnOnce(&B) -> Result<(Vec<Entry>, T), Status> + Send + 'static,
    ) -> Result<T, Status> {
        let change = move |kept: &Self, disk: &mut Disk| {
            let (entries, outcome) = decide(&kept.read())?;
            if entries.is_empty() && disk.unwritten.is_empty() {
                return Ok(outcome);
            }
            match disk.write(&entries, unwritten != Unwritten::HoldsUnsynced, B::FILE) {
                Err(status) if unwritten == Unwritten::Fails => return Err(status),
                Err(_) => disk.unwritten.extend(entries.iter().cloned().map(|Entry { key, value }| (key, value))),
                Ok(()) => {}
            }
            let mut book = kept.book.write();
            entries.into_iter().for_each(|entry| book.enter(entry));
            kept.changes.send_replace(());
            Ok(outcome)
        };
        self.in_turn(change).await
    }

    /// Makes the file before it is needed, which may be when the disk is full.
    pub async fn prepare(self: &Arc<Self>) {
        let _ =
            self.in_turn(|_, disk| if disk.ledger.exists() { Ok(()) } else { disk.write(&[], true, B::FILE) }).await;
    }

    /// If the file has entries whose removal could not be written, it goes. `all` gives what is to be in the next.
    pub async fn discard_outdated_file(self: &Arc<Self>, all: fn(&B) -> Vec<Entry>) {
        let discard = move |kept: &Self, disk: &mut Disk| {
            if disk.unwritten.values().any(Option::is_none) && disk.ledger.erase().is_ok() {
                disk.unwritten = all(&kept.read()).into_iter().map(|Entry { key, value }| (key, value)).collect();
            }
            Ok(())
        };
        let _ = self.in_turn(discard).await;
    }

    pub async fn erase(self: &Arc<Self>) {
        let erase = |kept: &Self, disk: &mut Disk| {
            (*kept.book.write(), disk.unwritten) = Default::default();
            kept.changes.send_replace(());
            if let Err(error) = disk.ledger.erase() {
                tracing::error!(%error, "cannot erase {}", B::FILE);
            }
            Ok(())
        };
        let _ = self.in_turn(erase).await;
    }

    async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Disk) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let (kept, turn) = (self.clone(), self.turn.clone().acquire_owned().await);
        let done = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&kept, &mut kept.disk.lock())
        });
        done.await.unwrap_or_else(|_| Err(Status::outcome_unknown("the edge is stopping")))
    }
}
