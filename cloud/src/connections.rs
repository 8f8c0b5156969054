//! Lets all open connections to the apiserver be closed at once.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

/// The open connections to the apiserver.
#[derive(Clone, Default)]
pub struct Connections(Arc<Mutex<CancellationToken>>);

impl Connections {
    /// Wraps a socket, so that `close_all` reaches it.
    pub fn add(&self, socket: TokioIo<TcpStream>) -> TokioIo<Closable> {
        // A token of its own, so that its reads share no lock with the others'.
        let closed = Box::pin(self.0.lock().child_token().cancelled_owned());
        TokioIo::new(Closable { socket: socket.into_inner(), closed })
    }

    /// Fails the next read of each that is open now, or the one that it waits in.
    pub fn close_all(&self) {
        std::mem::take(&mut *self.0.lock()).cancel();
    }
}

/// A socket whose reads fail after `Connections::close_all`.
pub struct Closable {
    socket: TcpStream,
    closed: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Connection for Closable {
    fn connected(&self) -> Connected {
        self.socket.connected()
    }
}

impl AsyncRead for Closable {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.closed.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Err(io::Error::other("the apiserver's address leads to another cluster now")));
        }
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Closable {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
