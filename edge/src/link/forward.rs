//! Forwarded requests. Each is sent once, on one connection, and its reply is streamed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use holdfast_proto::wire::{
    Body, Data, Empty, Failure, Frame, Header, MAX_REQUESTS, Purpose, REPLY_WINDOW, Reply, Request,
};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::{Connection, Link, SILENCE};

/// Giving up on a write leaves its outcome unknown, so it gets more patience than a read.
const WRITE_SILENCE: Duration = Duration::from_secs(10);
const HEAD_TIMEOUT: Duration = Duration::from_secs(90);

/// Watches and logs can stay open for hours, and must not keep a kubelet from renewing its lease.
const KEPT_FREE: usize = 32;

struct Slot {
    frames: mpsc::UnboundedSender<(Body, OwnedSemaphorePermit)>,
    /// Bounds the channel, should the cloud ignore the window.
    room: Arc<Semaphore>,
}

#[derive(Default)]
pub(super) struct Requests(Mutex<Open>);

#[derive(Default)]
struct Open {
    last_stream: u64,
    slots: HashMap<u64, Slot>,
}

impl Requests {
    pub fn receive(&self, Frame { stream, body }: Frame) {
        let mut open = self.0.lock();
        let (Some(slot), Some(body)) = (open.slots.get(&stream), body) else { return };
        let size = match &body {
            Body::Data(data) => data.bytes.len(),
            _ => 0,
        };
        match slot.room.clone().try_acquire_many_owned(size.max(1) as u32) {
            Ok(room) => _ = slot.frames.send((body, room)),
            Err(_) => _ = open.slots.remove(&stream),
        }
    }

    pub fn close(&self) {
        self.0.lock().slots.clear();
    }
}

/// A reply whose body is still to be read. Dropping it cancels the request.
pub struct Forwarded {
    pub code: u32,
    pub headers: Vec<Header>,
    connection: Arc<Connection>,
    stream: u64,
    frames: mpsc::UnboundedReceiver<(Body, OwnedSemaphorePermit)>,
    first: Option<Data>,
    owed: usize,
    finished: bool,
}

impl Link {
    /// An error with the code 503 means that the request has had no effect.
    pub async fn forward(&self, request: Request) -> Result<Forwarded, Failure> {
        let connection = self.connection().map_err(Failure::unavailable)?;
        let (sender, frames) = mpsc::unbounded_channel();
        let stream = {
            let mut open = connection.requests.0.lock();
            let may_last = request.purpose() == Purpose::Lasting;
            let limit = if may_last { MAX_REQUESTS - KEPT_FREE } else { MAX_REQUESTS };
            if open.slots.len() >= limit {
                return Err(Failure::limit(format!("this edge has {limit} forwarded requests open, its limit")));
            }
            open.last_stream += 2;
            let stream = open.last_stream;
            open.slots.insert(stream, Slot { frames: sender, room: Semaphore::new(2 * REPLY_WINDOW).into() });
            stream
        };
        let mut reply = Forwarded {
            code: 0,
            headers: Vec::new(),
            connection,
            stream,
            frames,
            first: None,
            owed: 0,
            finished: false,
        };
        let (is_read, repeats) = (request.is_read(), request.purpose() == Purpose::Renewal);
        let exchange = async {
            // Waiting keeps a later Cancel from overtaking the request.
            reply.connection.sender.send_repeating(stream, Body::Request(request), repeats).await.ok()?;
            reply.frames.recv().await
        };
        let head = tokio::select! {
            head = tokio::time::timeout(HEAD_TIMEOUT, exchange) => head.ok().flatten().ok_or_else(|| "the link to the cloud was lost".to_owned()),
            why = self.silence(if is_read { SILENCE } else { WRITE_SILENCE }) => Err(why),
        };
        match head.map(|(body, _)| body) {
            Ok(Body::Response(response)) => {
                (reply.code, reply.headers, reply.first) = (response.code, response.headers, response.data);
                Ok(reply)
            }
            Ok(Body::Rejected(why)) => {
                reply.finished = true;
                Err(why.into())
            }
            lost => {
                let why = lost.err().unwrap_or_else(|| "the cloud's reply made no sense".into());
                Err(if is_read { Failure::unavailable(why) } else { Failure::outcome_unknown(&why) })
            }
        }
    }
}

impl Forwarded {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.name == name).and_then(|header| str::from_utf8(&header.value).ok())
    }

    /// The next piece of the body. An error means that the body was cut short.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        if self.finished {
            return Ok(None);
        }
        if self.owed >= REPLY_WINDOW / 4 {
            self.connection.sender.post(self.stream, Body::Credit(std::mem::take(&mut self.owed) as u32));
        }
        let data = match self.first.take() {
            Some(data) => data,
            None => match self.frames.recv().await {
                Some((Body::Data(data), _)) => data,
                Some((Body::Rejected(why), _)) => return Err(why.into()),
                _ => return Err(Failure::unavailable("the link to the cloud was lost")),
            },
        };
        self.owed += data.bytes.len();
        self.finished = data.last;
        Ok(Some(data.bytes))
    }

    /// The whole reply, for one that the edge itself must read.
    pub async fn collect(&mut self, link: &Link, limit: usize) -> Result<Reply, Failure> {
        let mut body = Vec::new();
        let read = async {
            while let Some(piece) = self.next().await? {
                body.extend_from_slice(&piece);
                if body.len() > limit {
                    return Err(Failure::Limit(Status::too_large(format!("the reply is over {limit} bytes")).into()));
                }
            }
            Ok(())
        };
        tokio::select! {
            read = read => read?,
            why = link.silence(SILENCE) => return Err(Failure::unavailable(why)),
        }
        let mut reply = Reply { code: self.code, body: body.into(), ..Reply::default() };
        for Header { name, value } in &self.headers {
            reply.note_header(name, value);
        }
        Ok(reply)
    }
}

impl Drop for Forwarded {
    fn drop(&mut self) {
        self.connection.requests.0.lock().slots.remove(&self.stream);
        if !self.finished {
            self.connection.sender.post(self.stream, Body::Cancel(Empty {}));
        }
    }
}
