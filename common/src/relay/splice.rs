//! Copies bytes between a client and a server, and sees to it that a command's last output and exit status arrive.
//!
//! A container runtime closes its socket when a command ends, while megabytes may still wait in the device's kernel for
//! a slow link. Whatever it is sent then resets the socket, and those are lost. Clients ping every five seconds, so their
//! pings are answered here, on their side of the link.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::MAX_DATA;
use http::HeaderMap;
use parking_lot::Mutex;
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::Socket;
use super::frames::{self, Piece, Protocol, Splitter};

/// How long a client gets to close after its server has. Closing on its unread bytes would take the server's last with them.
const LINGER: Duration = Duration::from_secs(5);
/// The same for a client that pings. It may be the apiserver, with megabytes to pass on to a device on a slow link.
const LINGER_FOR_PINGS: Duration = Duration::from_secs(1200);
/// A server that has been silent for this long has no output waiting. It gets the next ping, or it would end an idle session.
const SILENCE: Duration = Duration::from_secs(120);
/// Further pings get no answer while this many wait for theirs.
const MAX_PONGS: usize = 4;
const CUT_SHORT: &str = "the connection to the container was lost, so its output may be incomplete";

/// What a client and a server have agreed on. By default nothing is known of their bytes.
#[derive(Clone, Copy, Default)]
pub struct Upgraded {
    protocol: Option<Protocol>,
    /// The server ends with an exit status, and its client would take the lack of one for success.
    owes_status: bool,
    /// The end of the connection may be all that ends the server's answer, so a failure must not pass for one.
    ends_answer: bool,
}

impl Upgraded {
    /// For a server of plain HTTP, which may be of version 1.0.
    pub const PLAIN_HTTP: Self = Self { protocol: None, owes_status: false, ends_answer: true };

    /// Reads what was agreed from the headers of the 101.
    pub fn of(headers: &HeaderMap) -> Self {
        let protocol = Protocol::of(headers);
        let version = headers.get("x-stream-protocol-version");
        let has_status = version.is_some_and(|it| it == "v4.channel.k8s.io" || it == "v5.channel.k8s.io");
        Self { protocol, owes_status: protocol == Some(Protocol::Spdy) && has_status, ends_answer: false }
    }
}

enum Ending {
    /// The reader has closed its direction.
    Closed,
    ReaderFailed,
    WriterFailed,
    /// The reader has failed, and the writer is to be dropped unclosed.
    CutShort,
}

/// Safe to cancel.
async fn read(from: &mut (impl AsyncRead + Unpin), into: &mut Splitter) -> Result<(), Ending> {
    into.buffer.reserve(MAX_DATA.saturating_sub(into.buffer.len()).max(1));
    match from.read_buf(&mut into.buffer).await {
        Ok(0) => Err(Ending::Closed),
        Ok(_) => Ok(()),
        Err(_) => Err(Ending::ReaderFailed),
    }
}

async fn write(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<(), Ending> {
    to.write_all(bytes).await.map_err(|_| Ending::WriterFailed)?;
    to.flush().await.map_err(|_| Ending::WriterFailed)
}

/// Passes the end of one direction on, with its `last` bytes.
async fn close(mut to: impl AsyncWrite + Unpin, last: &[u8], ending: Ending) -> Ending {
    if let Err(failure) = write(&mut to, last).await {
        return failure;
    }
    let _ = timeout(LINGER, to.shutdown()).await;
    ending
}

struct Splice {
    upgraded: Upgraded,
    /// When the client last took output of the server.
    last_output: Mutex<Instant>,
    /// The server is not read from meanwhile, so it may have output waiting.
    is_writing: AtomicBool,
    stop: CancellationToken,
    pongs: mpsc::Sender<Bytes>,
}

impl Splice {
    fn is_server_silent(&self) -> bool {
        !self.is_writing.load(Ordering::Relaxed) && self.last_output.lock().elapsed() >= SILENCE
    }

    async fn copy_input(&self, mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> Ending {
        let mut splitter = Splitter::new(self.upgraded.protocol);
        loop {
            if let Err(ending) = read(&mut from, &mut splitter).await {
                return close(to, &splitter.buffer, ending).await;
            }
            let mut passed = Vec::new();
            while let Some(piece) = splitter.next_piece() {
                match piece {
                    Piece::Ping { pong, .. } if !self.is_server_silent() => _ = self.pongs.try_send(pong),
                    piece => passed.extend_from_slice(piece.bytes()),
                }
            }
            if let Err(ending) = write(&mut to, &passed).await {
                return ending;
            }
        }
    }

    async fn copy_output(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        mut pongs: mpsc::Receiver<Bytes>,
    ) -> Ending {
        let mut splitter = Splitter::new(self.upgraded.protocol);
        let mut owes_status = self.upgraded.owes_status;
        let ending = loop {
            let mut passed = Vec::new();
            let mut has_output = false;
            tokio::select! {
                () = self.stop.cancelled() => break Ending::ReaderFailed,
                Some(pong) = pongs.recv(), if splitter.is_between_frames() => passed.extend_from_slice(&pong),
                read = read(&mut from, &mut splitter) => match read {
                    Ok(()) => has_output = true,
                    Err(ending) => break ending,
                },
            }
            while let Some(piece) = splitter.next_piece() {
                owes_status &= !matches!(piece, Piece::Status(_));
                passed.extend_from_slice(piece.bytes());
            }
            self.is_writing.store(true, Ordering::Relaxed);
            if let Err(ending) = write(&mut to, &passed).await {
                return ending;
            }
            self.is_writing.store(false, Ordering::Relaxed);
            if has_output {
                *self.last_output.lock() = Instant::now();
            }
        };
        if self.upgraded.ends_answer && matches!(ending, Ending::ReaderFailed) {
            return Ending::CutShort;
        }
        if owes_status && splitter.is_between_frames() {
            return close(to, &frames::spdy_status(&Status::unavailable(CUT_SHORT).to_json()), ending).await;
        }
        close(to, &splitter.buffer, ending).await
    }
}

/// Copies both ways until the server has ended, or the client has failed. A server that takes no more input may still
/// have output, such as an exit code, on its way.
pub async fn splice(client: impl Socket, server: impl Socket, upgraded: Upgraded) {
    splice_until(client, server, upgraded, CancellationToken::new()).await;
}

/// Copies both ways, as [`splice`] does. At `stop` the client is treated as if the server had failed.
pub async fn splice_until(client: impl Socket, server: impl Socket, upgraded: Upgraded, stop: CancellationToken) {
    let (mut from_client, to_client) = io::split(client);
    let (from_server, to_server) = io::split(server);
    let (pongs, due_pongs) = mpsc::channel(MAX_PONGS);
    let splice = Splice { upgraded, last_output: Instant::now().into(), is_writing: false.into(), stop, pongs };
    let input = async {
        if !matches!(splice.copy_input(&mut from_client, to_server).await, Ending::ReaderFailed) {
            std::future::pending().await
        }
    };
    let ending = tokio::select! {
        () = input => return,
        ending = splice.copy_output(from_server, to_client, due_pongs) => ending,
    };
    if !matches!(ending, Ending::WriterFailed | Ending::CutShort) {
        let linger = if upgraded.protocol.is_some() { LINGER_FOR_PINGS } else { LINGER };
        let _ = timeout(linger, io::copy(&mut from_client, &mut io::sink())).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::DuplexStream;

    use super::*;

    const PING: [u8; 12] = [0x80, 3, 0, 6, 0, 0, 0, 4, 0, 0, 0, 1];
    const DATA: [u8; 10] = [0, 0, 0, 3, 0, 0, 0, 2, b'h', b'i'];

    /// The client's end and the server's.
    fn exec() -> (DuplexStream, DuplexStream) {
        let (client, near) = io::duplex(1024);
        let (far, server) = io::duplex(1024);
        tokio::spawn(splice(
            near,
            far,
            Upgraded { protocol: Some(Protocol::Spdy), owes_status: true, ends_answer: false },
        ));
        (client, server)
    }

    async fn expect(socket: &mut DuplexStream, expected: &[u8]) {
        let mut bytes = vec![0; expected.len()];
        socket.read_exact(&mut bytes).await.unwrap();
        assert_eq!(bytes, expected);
    }

    #[tokio::test(start_paused = true)]
    async fn a_ping_reaches_only_a_server_that_has_long_been_silent() {
        let (mut client, mut server) = exec();
        server.write_all(&DATA[..9]).await.unwrap();
        client.write_all(&[&PING[..], &DATA].concat()).await.unwrap();
        expect(&mut client, &PING).await;
        expect(&mut server, &DATA).await;

        tokio::time::sleep(SILENCE).await;
        client.write_all(&PING).await.unwrap();
        expect(&mut server, &PING).await;
    }

    #[tokio::test(start_paused = true)]
    async fn no_ping_reaches_a_server_whose_output_waits_for_the_client() {
        let (mut client, mut server) = exec();
        server.write_all(&DATA.repeat(200)).await.unwrap();
        tokio::time::sleep(2 * SILENCE).await;
        client.write_all(&[&PING[..], &DATA].concat()).await.unwrap();
        expect(&mut server, &DATA).await;

        // The silence counts from when the client has taken the output.
        client.read_exact(&mut vec![0; 200 * DATA.len() + PING.len()]).await.unwrap();
        client.write_all(&[&PING[..], &DATA].concat()).await.unwrap();
        expect(&mut server, &DATA).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_reads_slowly_may_ping_long_after_the_end() {
        let (mut client, mut server) = exec();
        server.write_all(&DATA).await.unwrap();
        drop(server);
        tokio::time::sleep(Duration::from_secs(300)).await;
        client.write_all(&PING).await.expect("a closed socket would drop what it has not sent");
    }

    #[tokio::test]
    async fn a_command_that_is_cut_short_fails() {
        let success = frames::spdy_status(br#"{"status":"Success"}"#);
        let failure = frames::spdy_status(&Status::unavailable(CUT_SHORT).to_json());
        for (last, expected) in [(&success[..], &success), (&DATA[..9], &failure), (&[], &failure)] {
            let (mut client, mut server) = exec();
            server.write_all(&[&DATA, last].concat()).await.unwrap();
            drop(server);
            let mut output = Vec::new();
            client.read_to_end(&mut output).await.unwrap();
            assert_eq!(output, [&DATA, &expected[..]].concat());
        }
    }

    #[tokio::test]
    async fn the_last_output_arrives_although_the_server_takes_no_more_input() {
        let ((mut client, near), (far, mut server)) = (tokio::io::duplex(16), tokio::io::duplex(1024));
        let splicing = tokio::spawn(splice(near, far, Upgraded::default()));
        server.write_all(&[7; 1024]).await.unwrap();
        drop(server);
        client.write_all(b"input").await.unwrap();
        let mut output = Vec::new();
        client.read_to_end(&mut output).await.unwrap();
        assert_eq!(output, [7; 1024]);
        drop(client);
        splicing.await.unwrap();
    }
}
