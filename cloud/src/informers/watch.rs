//! One watch at the apiserver, and how it ends.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use holdfast_proto::wire::MAX_FRAME_TO_EDGE;
use http_body_util::BodyExt;
use tokio::time::Instant;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};
use tokio_util::io::StreamReader;

use super::cache::{Doubt, Event};
use super::rows::RowReader;
use crate::transport::{PING_INTERVAL, PONG_TIMEOUT};

/// How much sooner or later than it was asked to the apiserver may end a watch.
const LEEWAY: Duration = Duration::from_secs(4);

/// What shows that the connection is alive while nothing changes.
#[derive(Clone, Copy, PartialEq)]
pub enum Heartbeat {
    Pings,
    /// HTTP/1.1 has none, so there the watch is short, and its end is the sign.
    Renewals,
}

impl Heartbeat {
    /// Picks at random how long the next watch is to last.
    pub fn watch_length(self) -> Duration {
        Duration::from_secs(fastrand::u64(if self == Self::Pings { 300..570 } else { 10..16 }))
    }
}

/// How a watch has ended.
pub enum End {
    /// As was asked for. The next watch can go on from here.
    OnTime,
    Broken(Doubt),
}

/// An open watch at the apiserver.
pub struct Watch {
    pub heartbeat: Heartbeat,
    pub reader: RowReader,
    lines: BoxStream<'static, anyhow::Result<Bytes>>,
    due: Instant,
    heard: Instant,
}

impl Watch {
    /// Wraps the response to a watch that was asked to last for `length`.
    pub fn new(response: http::Response<kube::client::Body>, reader: RowReader, length: Duration) -> Self {
        let heartbeat =
            if response.version() == http::Version::HTTP_2 { Heartbeat::Pings } else { Heartbeat::Renewals };
        let bytes = StreamReader::new(response.into_body().into_data_stream().map_err(std::io::Error::other));
        let codec = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), MAX_FRAME_TO_EDGE);
        let lines = FramedRead::new(bytes, codec).map_err(|error| match error {
            tokio_util::codec::AnyDelimiterCodecError::Io(error) => error.into(),
            other => anyhow::Error::from(other),
        });
        Self { heartbeat, reader, lines: lines.boxed(), due: Instant::now() + length, heard: Instant::now() }
    }

    /// Waits for the next event, or for the end of the watch. Safe to cancel.
    pub async fn next(&mut self) -> Result<Event, End> {
        match tokio::time::timeout_at(self.due + LEEWAY, self.lines.next()).await {
            Ok(Some(Ok(line))) => {
                self.heard = Instant::now();
                // An event that cannot be read must not be skipped.
                self.reader.event(&line).map_err(|why| self.broken(why))
            }
            Ok(Some(Err(error))) if !may_be_silence(&error) => Err(self.broken(error.root_cause())),
            Ok(None) if Instant::now() + LEEWAY >= self.due => Err(End::OnTime),
            Ok(None) => Err(self.broken("the apiserver has ended it")),
            Ok(Some(Err(_))) | Err(_) => {
                let unnoticed = (self.heartbeat == Heartbeat::Pings).then_some(PING_INTERVAL + PONG_TIMEOUT);
                Err(self.doubt(unnoticed, "it has gone silent"))
            }
        }
    }

    /// Gives the end of a watch that was alive until a moment ago.
    pub fn broken(&self, why: impl std::fmt::Display) -> End {
        self.doubt(Some(Duration::from_secs(1)), why)
    }

    /// Gives the end of a watch that has not been listened to since its last event.
    pub fn abandoned(&self, why: impl std::fmt::Display) -> End {
        self.doubt(None, why)
    }

    /// `unnoticed` is for how long at most it has been dead, if that is known.
    fn doubt(&self, unnoticed: Option<Duration>, why: impl std::fmt::Display) -> End {
        let alive = unnoticed.and_then(|time| Instant::now().checked_sub(time));
        let confirmed = alive.unwrap_or(self.heard).max(self.heard).into_std();
        End::Broken(Doubt { confirmed, reason: format!("the cloud has lost its watch at the apiserver: {why}") })
    }
}

/// When a ping goes unanswered, hyper drops the connection, and a stream learns only that its pipe is broken.
fn may_be_silence(error: &anyhow::Error) -> bool {
    let io_error = error.chain().find_map(|cause| cause.downcast_ref::<h2::Error>()?.get_io());
    io_error.is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}
