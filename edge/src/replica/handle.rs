//! Runs the engine on a thread of its own, since it waits for the disk.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use holdfast_common::connection::Sender;
use holdfast_proto::scope::Scope;
use holdfast_proto::wire::{Frame, Rejected, Verb};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use super::catalog::{Caller, Catalog};
use super::engine::Engine;
use super::input::{Ask, Input, Keep, Need, Outcome};
use crate::store::Reader;
use crate::store::rows::SubscriptionId;

const TICK: Duration = Duration::from_secs(1);
const QUEUE: usize = 256;
/// How many bytes of frames may wait for the disk before the link stops reading.
const QUEUED_BYTES: usize = 512 << 10;

struct Message {
    input: Input,
    /// Comes with [`Input::Connected`].
    sender: Option<Sender>,
    _room: Option<OwnedSemaphorePermit>,
}

impl From<Input> for Box<Message> {
    fn from(input: Input) -> Self {
        Box::new(Message { input, sender: None, _room: None })
    }
}

#[derive(Clone)]
pub struct Replica {
    inbox: mpsc::Sender<Box<Message>>,
    room: Arc<Semaphore>,
    catalog: watch::Receiver<Arc<Catalog>>,
    pub reader: Reader,
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Replica {
    /// The thread ends with the last handle.
    pub fn spawn(mut engine: Engine) -> std::io::Result<Self> {
        let (inbox, mut messages) = mpsc::channel::<Box<Message>>(QUEUE);
        let replica = Self {
            inbox,
            room: Semaphore::new(QUEUED_BYTES).into(),
            catalog: engine.catalog(),
            reader: engine.reader(),
        };
        std::thread::Builder::new().name("replica".into()).spawn(move || {
            let (mut batch, mut sender) = (Vec::new(), None);
            while messages.blocking_recv_many(&mut batch, QUEUE) > 0 {
                let inputs = batch.drain(..).map(|message| {
                    let Message { input, sender: newer, .. } = *message;
                    sender = newer.or(sender.take());
                    input
                });
                for Frame { stream, body } in engine.process(inputs, unix_time()) {
                    sender.iter().zip(body).for_each(|(sender, body)| sender.post(stream, body));
                }
            }
        })?;
        Ok(replica)
    }

    /// Tells the engine how time passes. Ends only if the engine has.
    pub async fn keep_time(&self) {
        let mut last = Instant::now();
        loop {
            tokio::time::sleep(TICK).await;
            let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed();
            if self.inbox.send(Input::Tick(elapsed).into()).await.is_err() {
                return;
            }
        }
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }

    pub fn changes(&self) -> watch::Receiver<Arc<Catalog>> {
        self.catalog.clone()
    }

    pub async fn ask(&self, ask: Ask) -> Outcome {
        let (reader, outcome) = oneshot::channel();
        let _ = self.inbox.send(Input::Ask(ask, reader).into()).await;
        outcome.await.unwrap_or_else(|_| Outcome::Rejected(Rejected::unavailable("the replica has stopped")))
    }

    /// Has a scope followed without reading it. Asking marks the grant as read, which keeps it from lapsing.
    pub async fn hold(&self, caller: Caller, verb: Verb, scope: Arc<Scope>) -> Result<(), Rejected> {
        let credential = self.catalog().credential(&caller).unwrap_or_default();
        match self.ask(Ask { need: Need::Follow, caller, credential, verb, scope }).await {
            Outcome::Rejected(why) => Err(why),
            _ => Ok(()),
        }
    }

    /// Resolves once the change is on disk, or has failed to get there.
    pub async fn keep(&self, keep: Keep) {
        let (done, kept) = oneshot::channel();
        let _ = self.inbox.send(Input::Keep(keep, done).into()).await;
        let _ = kept.await;
    }

    pub fn report_damage(&self, subscription: SubscriptionId) {
        // If this is lost, the next reader reports it.
        let _ = self.inbox.try_send(Input::Damaged(subscription).into());
    }

    pub async fn connected(&self, sender: Sender) {
        let _ = self.inbox.send(Box::new(Message { input: Input::Connected, sender: Some(sender), _room: None })).await;
    }

    /// `silent_for` is how long nothing had been heard from the cloud.
    pub async fn disconnected(&self, silent_for: Duration) {
        let _ = self.inbox.send(Input::Disconnected { silent_for }.into()).await;
    }

    /// Resolves once all that came before is on disk.
    pub async fn stop(&self, silent_for: Duration) {
        self.disconnected(silent_for).await;
        self.keep(Keep::AllSoFar).await;
    }

    pub async fn receive(&self, frame: Frame) {
        let size = prost::Message::encoded_len(&frame).min(QUEUED_BYTES);
        let _room = self.room.clone().acquire_many_owned(size as u32).await.ok();
        let _ = self.inbox.send(Box::new(Message { input: Input::Frame(frame), sender: None, _room })).await;
    }
}
