//! Frames over a WebSocket.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use holdfast_proto::Malformed;
use holdfast_proto::sync::transfer::{self, Outbox, Overflow, Peer, Reassembler, Received, Remnants};
use holdfast_proto::wire::{Body, Frame, Remnant};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message};

const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// How many bytes of large frames may be encoded and wait for the link. Further senders wait their turn.
const ROOM: usize = 4 << 20;
const LARGE: usize = 8 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection was closed")]
    Closed,
    #[error(transparent)]
    Overflow(#[from] Overflow),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("{0}")]
    Socket(Box<tungstenite::Error>),
}

impl From<tungstenite::Error> for Error {
    fn from(error: tungstenite::Error) -> Self {
        match error {
            tungstenite::Error::Io(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Self::Closed,
            tungstenite::Error::Capacity(error) => Self::Malformed(Malformed(error.to_string())),
            error => Self::Socket(Box::new(error)),
        }
    }
}

/// Small buffers, since a cloud replica holds thousands of connections.
pub fn websocket_config() -> WebSocketConfig {
    WebSocketConfig::default()
        .read_buffer_size(1024)
        .write_buffer_size(2048)
        .max_write_buffer_size(64 << 10)
        .max_message_size(Some(transfer::MAX_MESSAGE))
        .max_frame_size(Some(transfer::MAX_MESSAGE))
}

/// The bytes of frames, without WebSocket's and TLS's own.
#[derive(Clone, Default)]
pub struct Traffic {
    pub sent: Counter,
    pub received: Counter,
}

/// It stays with its frame, so a sender that gives up frees no room.
#[derive(Default)]
struct Receipt {
    sent: Option<oneshot::Sender<()>>,
    _room: Option<OwnedSemaphorePermit>,
}

struct Queue {
    /// `None` once the connection has ended or overflowed.
    outbox: Option<Outbox<Receipt>>,
    ping: bool,
    peer_keeps_remnants: bool,
}

struct Shared {
    queue: Mutex<Queue>,
    work: Notify,
    room: Arc<Semaphore>,
    traffic: Traffic,
}

impl Shared {
    fn with_outbox<T>(&self, change: impl FnOnce(&mut Outbox<Receipt>) -> T) -> Option<T> {
        let result = self.queue.lock().outbox.as_mut().map(change);
        self.work.notify_one();
        result
    }
}

/// Nothing is sent unless [`Writer::run`] is being polled.
pub fn split<S>(socket: WebSocketStream<S>, peer: Peer, traffic: Traffic) -> (Sender, Receiver<S>, Writer<S>)
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let (sink, stream) = socket.split();
    let queue = Mutex::new(Queue { outbox: Some(Outbox::default()), ping: false, peer_keeps_remnants: false });
    let shared = Arc::new(Shared { queue, work: Notify::new(), room: Semaphore::new(ROOM).into(), traffic });
    let receiver = Receiver { stream, reassembler: Reassembler::new(peer), shared: shared.clone() };
    (Sender(shared.clone()), receiver, Writer { sink, shared })
}

#[derive(Clone)]
pub struct Sender(Arc<Shared>);

impl Sender {
    /// Waits until no later frame can overtake this one. Gives its size on the link.
    pub async fn send(&self, stream: u64, body: Body) -> Result<usize, Error> {
        let (bytes, mut _room) = (body.encoded_len(), None);
        if bytes > LARGE {
            _room = Box::pin(self.0.room.clone().acquire_many_owned(bytes.min(ROOM) as u32)).await.ok();
        }
        let is_paced = matches!(body, Body::Changes(_) | Body::Data(_));
        let is_resumable = transfer::is_worth_resuming(&body) && self.0.queue.lock().peer_keeps_remnants;
        let encoded = transfer::encode(&Frame::new(if is_resumable { 0 } else { stream }, body));
        let (size, (receipt, sent)) = (encoded.len(), oneshot::channel());
        let receipt = Receipt { sent: Some(receipt), _room };
        self.push(|outbox| match (is_resumable, is_paced) {
            (true, _) => outbox.push_resumable(stream, encoded, receipt),
            (false, true) => outbox.push_paced(encoded, receipt),
            (false, false) => outbox.push(encoded, receipt),
        });
        sent.await.map(|()| size).map_err(|_| Error::Closed)
    }

    /// As [`Sender::send`]. `repeats` says that the frame will be much like the last one for which that was said.
    pub async fn send_repeating(&self, stream: u64, body: Body, repeats: bool) -> Result<(), Error> {
        if !repeats {
            return self.send(stream, body).await.map(drop);
        }
        let (receipt, sent) = oneshot::channel();
        self.push(|outbox| {
            outbox.push_repeated(&Frame::new(stream, body), Receipt { sent: Some(receipt), _room: None })
        });
        sent.await.map_err(|_| Error::Closed)
    }

    /// Does not wait. If too many frames are waiting, the connection ends.
    pub fn post(&self, stream: u64, body: Body) {
        let encoded = transfer::encode(&Frame::new(stream, body));
        self.push(|outbox| outbox.push(encoded, Receipt::default()));
    }

    /// For a peer that keeps the frames that a connection does not finish, and has these.
    pub fn expect_remnants(&self, remnants: &[Remnant]) {
        self.0.queue.lock().peer_keeps_remnants = true;
        self.0.with_outbox(|outbox| outbox.expect_remnants(remnants));
    }

    pub fn ping(&self) {
        self.0.queue.lock().ping = true;
        self.0.work.notify_one();
    }

    fn push(&self, push: impl FnOnce(&mut Outbox<Receipt>) -> Result<(), Overflow>) {
        if let Some(Err(Overflow)) = self.0.with_outbox(push) {
            self.0.queue.lock().outbox = None;
            self.0.work.notify_one();
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "it is matched at once and never stored")]
pub enum Heard {
    Frame(Frame),
    Pong,
    /// A sign of life, and no more.
    Other,
}

pub struct Receiver<S> {
    stream: SplitStream<WebSocketStream<S>>,
    reassembler: Reassembler,
    shared: Arc<Shared>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Receiver<S> {
    pub fn set_peer(&mut self, peer: Peer) {
        self.reassembler.peer = peer;
    }

    pub fn set_remnants(&mut self, remnants: Remnants) {
        self.reassembler.remnants = remnants;
    }

    pub fn into_remnants(self) -> Remnants {
        self.reassembler.into_remnants()
    }

    /// Safe to cancel.
    pub async fn hear(&mut self) -> Result<Heard, Error> {
        // Messages that are buffered already would otherwise never let another task run.
        tokio::task::coop::consume_budget().await;
        let message = match self.stream.next().await.ok_or(Error::Closed)?? {
            Message::Binary(message) => message,
            Message::Pong(_) => return Ok(Heard::Pong),
            Message::Close(_) => return Err(Error::Closed),
            _ => return Ok(Heard::Other),
        };
        self.shared.traffic.received.inc_by(message.len() as u64);
        Ok(match self.reassembler.receive(message)? {
            Received::Frame(frame) => Heard::Frame(frame),
            Received::Chunk(frame) => {
                self.shared.with_outbox(Outbox::owe_ack);
                frame.map_or(Heard::Other, Heard::Frame)
            }
            Received::Ack(chunks) => {
                self.shared.with_outbox(|outbox| outbox.acked(chunks, Instant::now()));
                Heard::Other
            }
        })
    }

    /// Reads one message without looking at it. False once the connection has ended.
    pub async fn discard(&mut self) -> bool {
        tokio::task::coop::consume_budget().await;
        matches!(self.stream.next().await, Some(Ok(_)))
    }

    pub async fn frame(&mut self) -> Result<Frame, Error> {
        loop {
            if let Heard::Frame(frame) = self.hear().await? {
                return Ok(frame);
            }
        }
    }
}

pub struct Writer<S> {
    sink: SplitSink<WebSocketStream<S>, Message>,
    shared: Arc<Shared>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Writer<S> {
    /// Ends only when the connection has failed.
    pub async fn run(mut self) -> Error {
        loop {
            self.shared.work.notified().await;
            if let Err(error) = self.drain().await {
                return error;
            }
        }
    }

    async fn drain(&mut self) -> Result<(), Error> {
        while let Some(message) = self.next()? {
            tokio::time::timeout(WRITE_TIMEOUT, self.sink.feed(message)).await.map_err(|_| Overflow)??;
        }
        Ok(tokio::time::timeout(WRITE_TIMEOUT, self.sink.flush()).await.map_err(|_| Overflow)??)
    }

    fn next(&self) -> Result<Option<Message>, Overflow> {
        let mut queue = self.shared.queue.lock();
        if std::mem::take(&mut queue.ping) {
            return Ok(Some(Message::Ping(Bytes::new())));
        }
        let Some((message, receipt)) = queue.outbox.as_mut().ok_or(Overflow)?.pop(Instant::now()) else {
            return Ok(None);
        };
        if let Some(sent) = receipt.and_then(|receipt| receipt.sent) {
            let _ = sent.send(());
        }
        self.shared.traffic.sent.inc_by(message.len() as u64);
        Ok(Some(Message::Binary(message)))
    }
}

impl<S> Drop for Writer<S> {
    /// Drops the receipts, which tells those who wait.
    fn drop(&mut self) {
        self.shared.queue.lock().outbox = None;
    }
}
