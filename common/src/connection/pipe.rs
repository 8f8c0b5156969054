//! A stream's Data, as a socket.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use holdfast_proto::wire::{Body, Data, Failure, MAX_DATA};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::StreamReader;

use super::Stream;
use crate::mux::End;

/// A socket that reads and writes a stream's Data. A shutdown closes its direction. What has been written may wait for
/// credit until it is flushed.
pub struct Pipe {
    stream: Arc<Stream>,
    reader: StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>,
    sending: Option<BoxFuture<'static, Result<usize, End>>>,
    is_shut: bool,
}

fn broken(end: End) -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, Failure::from(end).message())
}

impl Pipe {
    /// Makes a socket of `stream`.
    pub fn new(stream: Arc<Stream>) -> Self {
        let pieces = stream::try_unfold(Some(stream.clone()), |open| async {
            let Some(stream) = open else { return Ok(None) };
            let Data { bytes, last } = stream.data().await.map_err(broken)?;
            Ok(Some((bytes, (!last).then_some(stream))))
        });
        Self { stream, reader: StreamReader::new(pieces.fuse().boxed()), sending: None, is_shut: false }
    }

    fn send(&mut self, data: Data) {
        let stream = self.stream.clone();
        self.sending = Some(async move { stream.send(Body::Data(data)).await }.boxed());
    }

    fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some(sending) = &mut self.sending else { return Poll::Ready(Ok(())) };
        let sent = ready!(sending.poll_unpin(context));
        self.sending = None;
        Poll::Ready(sent.map(drop).map_err(broken))
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, buffer)
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_sent(context))?;
        let taken = bytes.len().min(MAX_DATA);
        self.send(Data { bytes: Bytes::copy_from_slice(&bytes[..taken]), last: false });
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_sent(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_sent(context))?;
        if !std::mem::replace(&mut self.is_shut, true) {
            self.send(Data { bytes: Bytes::new(), last: true });
        }
        self.poll_sent(context)
    }
}
