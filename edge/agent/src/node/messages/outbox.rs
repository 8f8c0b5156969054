//! The store, for many tasks at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdfast_common::tasks::blocking;
use holdfast_proto::api::status::Status;
use holdfast_replica::store::Result;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use super::store::{Counts, QueueId, Shelf, Store, Stored};
use crate::data_dir::DataDir;
use crate::status;

const FILE: &str = "outbox.db";
/// How many bytes of messages may wait for their sync.
const UNSYNCED_BYTES: usize = 4 << 20;

/// How the store was after its last use.
#[derive(Clone, Default, PartialEq)]
pub struct Summary {
    /// False until the first use. The counts say nothing before that.
    pub is_known: bool,
    pub counts: Counts,
    pub has_file: bool,
    /// Why a use has failed, if nothing has been written since.
    pub fault: Option<String>,
}

type Writer = (oneshot::Sender<Result<(), Status>>, OwnedSemaphorePermit);

/// The messages that wait for the cloud.
pub struct Outbox {
    store: Mutex<Store>,
    /// Tasks use the store in the order of their asking, and take one thread.
    turn: Arc<Semaphore>,
    unsynced: Mutex<Vec<(Stored, Writer)>>,
    room_for_unsynced: Arc<Semaphore>,
    pub summary: watch::Sender<Summary>,
    /// Why each queue does not move, as far as that is known.
    pub delays: Mutex<BTreeMap<QueueId, String>>,
    pub limit: u64,
}

impl Outbox {
    /// Sets up the outbox without reading its file, which may be large and must not delay the agent's start.
    pub fn new(data: &DataDir, limit: u64) -> Arc<Self> {
        Arc::new(Self {
            store: Store::new(data.path(FILE), limit, data.cipher().clone()).into(),
            turn: Semaphore::new(1).into(),
            unsynced: Mutex::default(),
            room_for_unsynced: Semaphore::new(UNSYNCED_BYTES).into(),
            summary: watch::Sender::default(),
            delays: Mutex::default(),
            limit,
        })
    }

    /// Gives what waits. `None` while the file is still being read, since "nothing" would be wrong.
    pub fn status(&self) -> Option<status::Outbox> {
        let (summary, delays) = (self.summary.borrow().clone(), self.delays.lock().clone());
        let mut services = BTreeMap::<_, status::Waiting>::new();
        for (queue, count) in summary.counts.queues() {
            let waiting = services.entry(count.service.clone()).or_default();
            waiting.messages += count.messages;
            waiting.delay = waiting.delay.take().or_else(|| delays.get(&queue).cloned());
        }
        summary.is_known.then(|| status::Outbox {
            waiting: services.values().map(|it| it.messages).sum(),
            set_aside: summary.counts.shelves.get(&Shelf::SetAside).map_or(0, |it| it.messages),
            bytes: summary.counts.bytes(),
            limit: self.limit,
            services,
            fault: summary.fault,
        })
    }

    /// Does some work on the store. Once that has begun, it is finished even if nobody waits for it any more.
    pub async fn with_store<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (outbox, turn) = (self.clone(), self.turn.clone().acquire_owned().await);
        blocking(move || {
            let (mut store, _turn) = (outbox.store.lock(), turn);
            let (was_open, last) = (store.is_open(), outbox.summary.borrow().clone());
            let outcome = work(&mut store);
            if let Some(error) = outcome.as_ref().err().filter(|_| last.fault.is_none()) {
                tracing::error!(%error, "cannot use {FILE}; check the disk");
            }
            // A read says nothing of a disk that is full.
            let earlier = last.fault.filter(|_| was_open && last.counts == store.counts);
            let fault = outcome.as_ref().err().map(ToString::to_string).or(earlier);
            let summary = Summary { is_known: true, counts: store.counts.clone(), has_file: store.exists(), fault };
            outbox.summary.send_if_modified(|last| std::mem::replace(last, summary) != *last);
            outcome
        })
        .await
    }

    /// Resolves once the message is on disk. All that arrive during one sync share the next.
    pub async fn add(self: &Arc<Self>, stored: Stored) -> Result<(), Status> {
        let room = self.room_for_unsynced.clone().try_acquire_many_owned(stored.size() as u32);
        let room = room.map_err(|_| Status::too_many("the outbox gets messages faster than its disk takes them"))?;
        let (tell, outcome) = oneshot::channel();
        let is_first = {
            let mut unsynced = self.unsynced.lock();
            unsynced.push((stored, (tell, room)));
            unsynced.len() == 1
        };
        if is_first {
            tokio::spawn(self.clone().sync());
        }
        outcome.await.unwrap_or_else(|_| Err(Status::outcome_unknown("the edge is stopping")))
    }

    async fn sync(self: Arc<Self>) {
        let outbox = self.clone();
        let add_all = move |store: &mut Store| {
            let (messages, writers): (Vec<_>, Vec<_>) =
                std::mem::take(&mut *outbox.unsynced.lock()).into_iter().unzip();
            let outcomes = store.add(messages);
            for (index, (tell, _room)) in writers.into_iter().enumerate() {
                let _ = tell.send(match &outcomes {
                    Ok(outcomes) => outcomes[index].clone(),
                    Err(error) => Err(Status::too_many(format!("the outbox has not taken the message: {error}"))),
                });
            }
            outcomes.map(drop)
        };
        let _ = self.with_store(add_all).await;
    }
}
