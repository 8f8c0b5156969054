//! Keeps the disk off the runtime's thread: the engine has a thread of its own, and reads have another.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use holdfast_common::connection::Sender;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::wire::{Body, Failure, Frame, Verb};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use super::burst::Burst;
use super::catalog::Catalog;
use super::engine::Engine;
use super::input::{Ask, Command, Input, Need, Outcome};
use crate::auth::Caller;
use crate::store::rows::SubscriptionId;
use crate::store::{self, Reader};

const TICK: Duration = Duration::from_secs(1);
const QUEUE: usize = 8192;
/// How many bytes of frames may wait for the disk before the link stops reading. A cloud that heeds credit stays below.
const QUEUED_BYTES: usize = 8 << 20;
/// So many come only when all grants are renewed, and are worth bundling.
const MANY_FRAMES: usize = 64;
/// A batch that takes longer is put down to the disk.
const SLOW: Duration = Duration::from_secs(1);

struct Message {
    input: Input,
    /// Where the engine's frames go from now on. It comes with [`Input::Connected`].
    cloud: Option<Sender>,
    _room: Option<OwnedSemaphorePermit>,
}

impl From<Input> for Box<Message> {
    fn from(input: Input) -> Self {
        Box::new(Message { input, cloud: None, _room: None })
    }
}

#[derive(Default)]
struct Pace {
    busy_since: Option<Instant>,
    /// When the last slow batch ended.
    slow_until: Option<Instant>,
}

impl Pace {
    fn end_batch(&mut self) {
        if self.busy_since.take().is_some_and(|start| start.elapsed() > SLOW) {
            self.slow_until = Some(Instant::now());
        }
    }
}

/// A handle to the engine's thread, and to the thread that reads the store.
#[derive(Clone)]
pub struct Replica {
    inbox: mpsc::Sender<Box<Message>>,
    /// One permit for each byte of frames that may still wait for the disk.
    room: Arc<Semaphore>,
    pace: Arc<Mutex<Pace>>,
    reads: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    catalog: watch::Receiver<Arc<Catalog>>,
    pub reader: Reader,
}

fn is_change(message: &Message) -> bool {
    matches!(message.input, Input::Frame(Frame { body: Some(Body::Changes(_)), .. }))
}

fn run_engine(mut engine: Engine, mut messages: mpsc::Receiver<Box<Message>>, pace: &Mutex<Pace>) {
    let (mut batch, mut cloud, mut burst) = (Vec::new(), None::<Sender>, Burst::default());
    while messages.blocking_recv_many(&mut batch, QUEUE) > 0 {
        burst.fill(&mut batch, &mut messages, |message| is_change(message));
        let mut feed_weight = 0;
        let inputs = batch.drain(..).map(|message| {
            if let Some(newer) = message.cloud {
                (cloud, feed_weight) = (Some(newer), 0);
            }
            if let Input::Frame(Frame { body: Some(body), .. }) = &message.input {
                feed_weight += body.feed_weight();
            }
            message.input
        });
        pace.lock().busy_since = Some(Instant::now());
        let frames = engine.process(inputs, unix_time());
        pace.lock().end_batch();
        let Some(cloud) = &cloud else { continue };
        if frames.len() >= MANY_FRAMES {
            cloud.gather();
        }
        for Frame { stream, body } in frames {
            if let Some(body) = body {
                cloud.post(stream, body);
            }
        }
        cloud.feed_written(feed_weight);
    }
}

/// Gives the seconds since 1970, or 0 if the clock is before that.
pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Replica {
    /// Starts the engine's thread and the reading thread. The threads end with the last handle.
    pub fn spawn(engine: Engine) -> std::io::Result<Self> {
        let ((inbox, messages), pace) = (mpsc::channel(QUEUE), Arc::<Mutex<Pace>>::default());
        let (reads, mut to_read) = mpsc::channel::<Box<dyn FnOnce() + Send>>(QUEUE);
        std::thread::Builder::new().name("reader".into()).spawn(move || {
            while let Some(read) = to_read.blocking_recv() {
                read();
            }
        })?;
        let replica = Self {
            inbox,
            room: Semaphore::new(QUEUED_BYTES).into(),
            pace: pace.clone(),
            reads,
            catalog: engine.catalog(),
            reader: engine.reader(),
        };
        std::thread::Builder::new().name("replica".into()).spawn(move || run_engine(engine, messages, &pace))?;
        Ok(replica)
    }

    /// Runs `work` on the reading thread. It may use [`Replica::reader`].
    pub async fn read<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, result) = oneshot::channel();
        let read = move || {
            if !done.is_closed() {
                let _ = done.send(catch_unwind(AssertUnwindSafe(work)));
            }
        };
        let _ = self.reads.send(Box::new(read)).await;
        // A panic ends the task that asked, and not the thread that all share.
        result.await.unwrap_or_else(|gone| Err(Box::new(gone))).unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Whether the engine has kept others waiting since `time`.
    pub fn was_slow_since(&self, time: Instant) -> bool {
        let pace = self.pace.lock();
        pace.slow_until.is_some_and(|end| end > time + SLOW)
            || pace.busy_since.is_some_and(|start| start.elapsed() > SLOW)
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

    /// Gives the newest catalog.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }

    /// Gives a receiver of each new catalog.
    pub fn changes(&self) -> watch::Receiver<Arc<Catalog>> {
        self.catalog.clone()
    }

    /// Tells the engine what a read needs from the cloud, and waits for the outcome.
    pub async fn ask(&self, ask: Ask) -> Outcome {
        let (reader, outcome) = oneshot::channel();
        let _ = self.inbox.send(Input::Ask(ask, reader).into()).await;
        outcome.await.unwrap_or_else(|_| Failure::unavailable("the replica has stopped").into())
    }

    /// Has a scope followed without reading it. Asking marks the grant as read, which keeps it from lapsing.
    pub async fn hold(&self, caller: Caller, verb: Verb, scope: Arc<Scope>) -> Result<(), Failure> {
        let credential = self.catalog().credential(&caller).unwrap_or_default();
        match self.ask(Ask { need: Need::Follow, caller, credential, verb, scope }).await {
            Outcome::Rejected(why) => Err(why),
            _ => Ok(()),
        }
    }

    /// Has the engine carry out a command. Resolves once the change is on disk, or has failed to get there.
    pub async fn carry_out(&self, command: Command) {
        let (done, kept) = oneshot::channel();
        let _ = self.inbox.send(Input::Command(command, done).into()).await;
        let _ = kept.await;
    }

    /// Takes a reader's error, and tells the engine if it shows damage.
    pub fn report(&self, subscription: SubscriptionId, error: &store::Error) {
        if matches!(error, store::Error::Damaged(_) | store::Error::Corrupt(_)) {
            // If this is lost, the next reader reports it.
            let _ = self.inbox.try_send(Input::Damaged(subscription).into());
        }
    }

    /// Tells the engine that the link is up, and where its frames go from now on.
    pub async fn connected(&self, sender: Sender) {
        let cloud = Some(sender);
        let _ = self.inbox.send(Box::new(Message { input: Input::Connected, cloud, _room: None })).await;
    }

    /// Tells the engine that the link is down. `silent_for` is how long nothing had been heard from the cloud.
    pub async fn disconnected(&self, silent_for: Duration) {
        let _ = self.inbox.send(Input::Disconnected { silent_for }.into()).await;
    }

    /// Tells the engine that the link is down, before an exit. Resolves once all that came before is on disk.
    pub async fn stop(&self, silent_for: Duration) {
        self.disconnected(silent_for).await;
        self.carry_out(Command::AllSoFar).await;
    }

    /// Hands a frame from the cloud to the engine. It waits while too much is queued for the disk.
    pub async fn receive(&self, frame: Frame) {
        // However large it is, it leaves room for others.
        let bytes = prost::Message::encoded_len(&frame).min(QUEUED_BYTES / 2);
        let _room = self.room.clone().acquire_many_owned(bytes as u32).await.ok();
        let _ = self.inbox.send(Box::new(Message { input: Input::Frame(frame), cloud: None, _room })).await;
    }
}
