//! A link that can be broken: a TCP relay that counts what crosses it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

const PACKET: usize = 1400;
/// How many pieces wait in each direction, beside those that are travelling on a slow line.
const QUEUE: usize = 64;
const MAX_PIECES: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Direction {
    ToServer,
    ToClient,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Up,
    /// Connections are closed.
    Cut,
    /// Connections stay open, and nothing arrives in one direction, or with `None` in either.
    Silent(Option<Direction>),
    Slow {
        bits_per_second: u32,
        round_trip: Duration,
    },
    /// Each connection is closed after this many bytes to the client.
    Flapping(u64),
}

struct Shared {
    mode: watch::Sender<Mode>,
    target: watch::Sender<SocketAddr>,
    /// The connections up to this number stay silent for ever.
    dead_up_to: AtomicU64,
    connections: AtomicU64,
    bytes: AtomicU64,
    /// When a slow line has sent all that it was given, in each direction. All connections share it.
    line_free: parking_lot::Mutex<[Instant; 2]>,
}

pub struct Relay {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(target: SocketAddr) -> Self {
        Self::at(([127, 0, 0, 1], 0).into(), target).await
    }

    pub async fn at(address: SocketAddr, target: SocketAddr) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let (dead_up_to, connections, bytes) = Default::default();
        let shared = Arc::new(Shared {
            mode: watch::Sender::new(Mode::Up),
            target: watch::Sender::new(target),
            dead_up_to,
            connections,
            bytes,
            line_free: [Instant::now(); 2].into(),
        });
        let (address, relay) = (listener.local_addr().unwrap(), shared.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay.clone().carry(client));
            }
        });
        Self { address, shared, _task: AbortOnDropHandle::new(task) }
    }

    pub fn set(&self, mode: Mode) {
        self.shared.mode.send_replace(mode);
    }

    pub fn mode(&self) -> Mode {
        *self.shared.mode.borrow()
    }

    /// For new connections.
    pub fn retarget(&self, target: SocketAddr) {
        self.shared.target.send_replace(target);
    }

    /// As when a NAT forgets them: the open connections carry nothing more, not even their end. New ones work.
    pub fn strand(&self) {
        self.shared.dead_up_to.store(self.connections(), Ordering::SeqCst);
    }

    pub fn connections(&self) -> u64 {
        self.shared.connections.load(Ordering::SeqCst)
    }

    /// TCP payload so far, in both directions.
    pub fn bytes(&self) -> u64 {
        self.shared.bytes.load(Ordering::SeqCst)
    }

    /// What a metered line counts: [`Relay::bytes`], and the headers of each packet of the connections that are open.
    pub fn metered_bytes(&self) -> u64 {
        /// IPv4, and TCP with timestamps.
        const HEADERS: u64 = 20 + 32;
        let sockets = std::process::Command::new("ss").args(["-Htin", "src", &self.address.to_string()]).output();
        let sockets = String::from_utf8(sockets.expect("ss is missing: install iproute2").stdout).unwrap();
        let count = |word: &str| word.strip_prefix("segs_in:").or(word.strip_prefix("segs_out:"))?.parse::<u64>().ok();
        self.bytes() + HEADERS * sockets.split_whitespace().filter_map(count).sum::<u64>()
    }
}

/// Waits until the channel holds fewer than so many pieces.
async fn until_fewer<T>(channel: &mpsc::Sender<T>, pieces: usize) {
    let _ = channel.reserve_many(MAX_PIECES.saturating_sub(pieces) + 1).await;
}

impl Shared {
    async fn carry(self: Arc<Self>, client: TcpStream) -> Option<()> {
        let mut mode = self.mode.subscribe();
        (*mode.borrow() != Mode::Cut).then_some(())?;
        let target = *self.target.borrow();
        let server = TcpStream::connect(target).await.ok()?;
        let number = self.connections.fetch_add(1, Ordering::SeqCst) + 1;
        client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
        let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
        tokio::select! {
            biased;
            _ = mode.wait_for(|mode| *mode == Mode::Cut) => None,
            end = self.pump(number, Direction::ToServer, from_client, to_server) => end,
            end = self.pump(number, Direction::ToClient, from_server, to_client) => end,
        }
    }

    /// When a packet that takes so long has left.
    fn queue(&self, direction: Direction, takes: Duration) -> Instant {
        let line_free = &mut self.line_free.lock()[direction as usize];
        *line_free = Instant::now().max(*line_free) + takes;
        *line_free
    }

    async fn pump(
        &self,
        number: u64,
        direction: Direction,
        mut from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
    ) -> Option<()> {
        let (send, mut pieces) = mpsc::channel(MAX_PIECES);
        let read = async move {
            let mut buffer = vec![0; 16 << 10];
            while let Ok(size @ 1..) = from.read(&mut buffer).await {
                let mode = *self.mode.borrow();
                if let Mode::Slow { bits_per_second, round_trip } = mode {
                    let on_the_line = (round_trip / 2).as_secs_f64() * f64::from(bits_per_second) / 8.0;
                    for packet in buffer[..size].chunks(PACKET) {
                        until_fewer(&send, QUEUE + on_the_line as usize / PACKET).await;
                        let sent =
                            self.queue(direction, Duration::from_secs(8) * packet.len() as u32 / bits_per_second);
                        let _ = send.send((Some(sent + round_trip / 2), packet.to_vec())).await;
                    }
                } else {
                    until_fewer(&send, QUEUE).await;
                    let _ = send.send((None, buffer[..size].to_vec())).await;
                }
            }
            let _ = send.send((None, Vec::new())).await;
            std::future::pending().await
        };
        let write = async {
            let (mut mode, mut carried) = (self.mode.subscribe(), 0);
            loop {
                let (due, piece) = pieces.recv().await?;
                if let Some(due) = due {
                    tokio::time::sleep_until(due).await;
                }
                let now = *mode
                    .wait_for(|mode| ![Mode::Silent(None), Mode::Silent(Some(direction))].contains(mode))
                    .await
                    .ok()?;
                if number <= self.dead_up_to.load(Ordering::SeqCst) {
                    std::future::pending::<()>().await;
                }
                carried += piece.len() as u64;
                if piece.is_empty()
                    || matches!(now, Mode::Flapping(limit) if direction == Direction::ToClient && carried > limit)
                {
                    return None;
                }
                self.bytes.fetch_add(piece.len() as u64, Ordering::SeqCst);
                to.write_all(&piece).await.ok()?;
            }
        };
        tokio::select! {
            end = read => end,
            end = write => end,
        }
    }
}
