//! Forwarded requests. Each is sent once, on one connection, and its reply is streamed.

use std::time::Duration;

use bytes::Bytes;
use holdfast_common::connection::{Pipe, Stream};
use holdfast_common::mux::End;
use holdfast_proto::api::status::Status;
use holdfast_proto::sync::delta;
use holdfast_proto::wire::{Body, ECHO_HEADER, Failure, Header, MAX_REQUEST_BODY, Reply, Request};

use super::{Link, SILENCE};

/// Giving up on a write leaves its outcome unknown, so it gets more patience than a read.
const WRITE_SILENCE: Duration = Duration::from_secs(10);
const HEAD_TIMEOUT: Duration = Duration::from_secs(90);

/// A reply whose body is still to be read. Dropping it cancels the request.
pub struct Forwarded {
    pub code: u32,
    pub headers: Vec<Header>,
    stream: Stream,
    is_finished: bool,
    /// The request's body, if the reply is a delta against it.
    echo_base: Option<Bytes>,
}

impl Link {
    /// Sends a request to the apiserver, and waits for the head of its reply. An error with the code 503 means that the
    /// request has had no effect.
    pub async fn forward(&self, request: Request) -> Result<Forwarded, Failure> {
        let sender = self.connection().map_err(Failure::unavailable)?;
        let body = request.is_echoed().then(|| request.body.clone());
        let (is_read, request) = (request.is_read(), Body::Request(request));
        let stream = Stream::open(&sender, &self.0.numbers, &request)?;
        let sent = tokio::time::Instant::now();
        if let Some(body) = &body {
            self.0.echoes.lock().keep(stream.number(), body.clone(), sent);
        }
        let exchange = async {
            stream.send(request).await?;
            stream.message().await
        };
        let lost = |why: &str| if is_read { Failure::unavailable(why) } else { Failure::outcome_unknown(why) };
        let head = tokio::select! {
            head = tokio::time::timeout(HEAD_TIMEOUT, exchange) => head.unwrap_or(Err(End::Lost)),
            why = self.silence(if is_read { SILENCE } else { WRITE_SILENCE }) => return Err(lost(&why)),
        };
        match head.map(|body| *body) {
            Ok(Body::Response(mut head)) => {
                self.0.keepalive.lock().note_reply(sent);
                let echo_base = head.headers.pop_if(|last| last.name == ECHO_HEADER).and(body);
                Ok(Forwarded { code: head.code, headers: head.headers, stream, is_finished: false, echo_base })
            }
            Err(End::Rejected(why)) => Err(why),
            Err(End::Lost) => Err(lost("the link to the cloud was lost")),
            Ok(_) | Err(End::Finished | End::Cancelled) => Err(lost("the cloud's reply made no sense")),
        }
    }
}

impl Forwarded {
    /// Gives the first value of a header, if that is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.name == name).and_then(|header| str::from_utf8(&header.value).ok())
    }

    /// Reads the next piece of the body. An error means that the body was cut short.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        match self.echo_base.take() {
            Some(base) => Box::pin(self.read_echo(&base)).await.map(Some),
            None => self.next_piece().await,
        }
    }

    async fn read_echo(&mut self, base: &[u8]) -> Result<Bytes, Failure> {
        let mut packed = Vec::new();
        // What does not compress grows a little.
        while packed.len() <= 2 * MAX_REQUEST_BODY
            && let Some(piece) = self.next_piece().await?
        {
            packed.extend_from_slice(&piece);
        }
        delta::decode(base, &packed, MAX_REQUEST_BODY).map_err(|why| Failure::outcome_unknown(&why.0))
    }

    async fn next_piece(&mut self) -> Result<Option<Bytes>, Failure> {
        if self.is_finished {
            return Ok(None);
        }
        let data = self.stream.data().await?;
        self.is_finished = data.last;
        Ok(Some(data.bytes))
    }

    /// Turns the reply into a pipe, for what follows a 101.
    pub fn into_pipe(self) -> Pipe {
        Pipe::new(self.stream.into())
    }

    /// Reads the whole reply, for one that the edge itself must read. A body over `limit` bytes is an error.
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
