//! One stream that has a holder.

use std::collections::VecDeque;
use std::sync::Arc;

use holdfast_proto::wire::{Body, Data, Empty, Failure, Response};
use tokio::sync::Notify;

use super::flow::{Inbound, Outbound};
use super::kind::{self, Directions, Opening, Role};
use super::usage::{Share, Usage};

/// A peer waits for the answer to each message, so it never comes near this.
const MAX_MESSAGES: usize = 8;

/// Why a stream is over.
#[derive(Debug, Clone, PartialEq)]
pub enum End {
    /// Both sides have said all that they had to say.
    Finished,
    /// The opener has no more use for it.
    Cancelled,
    /// The acceptor has turned it down, or one side has broken its rules.
    Rejected(Failure),
    /// The connection has ended, so what the peer made of it is not known.
    Lost,
}

impl From<End> for Failure {
    fn from(end: End) -> Self {
        match end {
            End::Rejected(why) => why,
            End::Finished | End::Cancelled => Failure::unavailable("the stream has ended"),
            End::Lost => Failure::unavailable("the link to the cloud was lost"),
        }
    }
}

/// The state of one stream, at one of its ends.
pub struct Stream {
    pub opening: Opening,
    role: Role,
    outbound: Outbound,
    inbound: Inbound,
    /// Boxed, as a queue allocates room for several at once.
    messages: VecDeque<Box<Body>>,
    end: Option<End>,
    /// `None` once the opener has cancelled it, and may count on its place being free.
    share: Option<Share>,
    pub holder: Arc<Notify>,
}

fn data_in(body: &Body) -> Option<&Data> {
    match body {
        Body::Data(data) | Body::Response(Response { data: Some(data), .. }) => Some(data),
        _ => None,
    }
}

impl Stream {
    /// Starts a stream, with those directions open that `opening` names.
    pub fn new(role: Role, opening: Opening, share: Share) -> Self {
        let (window, first) = (opening.kind.window(), *opening.kind.window().start());
        let (outbound, inbound) = match (opening.directions, role) {
            (Directions::Neither, _) => (Outbound::Closed, Inbound::closed()),
            (Directions::Acceptor, Role::Opener) => (Outbound::Closed, Inbound::new(first)),
            (Directions::Acceptor, Role::Acceptor) => (Outbound::new(window), Inbound::closed()),
            (Directions::Both, _) => (Outbound::new(window), Inbound::new(first)),
        };
        let (messages, holder) = Default::default();
        Self { opening, role, outbound, inbound, messages, end: None, share: Some(share), holder }
    }

    /// Wakes the holder, if it waits.
    pub fn wake(&self) {
        self.holder.notify_waiters();
    }

    /// Gives why the stream is over, if it is.
    pub fn end(&self) -> Option<&End> {
        self.end.as_ref()
    }

    /// Ends the stream, and wakes its holder. The first reason stands. What is unread can still be read.
    pub fn break_off(&mut self, end: End) {
        if self.end.as_ref().is_none_or(|earlier| *earlier == End::Finished) {
            self.end = Some(end);
        }
        self.wake();
    }

    /// Gives the frame that tells the peer of a stream that this side gives up. `None` if it is over already.
    pub fn farewell(&self, why: impl FnOnce() -> Failure) -> Option<Body> {
        self.end.is_none().then(|| match self.role {
            Role::Opener => Body::Cancel(Empty {}),
            Role::Acceptor => Body::Rejected(why().into()),
        })
    }

    /// Frees the stream's share of `usage`, if it still has one.
    pub fn give_back(&mut self, usage: &mut Usage) {
        if let Some(share) = self.share.take() {
            usage.give_back(share);
        }
    }

    /// Whether this frame may be sent now, or its Data has to wait for credit.
    pub fn may_send(&self, body: &Body) -> Result<bool, End> {
        match (&self.end, data_in(body), &self.outbound) {
            (Some(end), ..) => Err(end.clone()),
            (None, Some(_), Outbound::Closed) => Err(End::Finished),
            (None, Some(data), open) => Ok(open.has_room_for(data)),
            (None, None, _) => Ok(true),
        }
    }

    /// Counts a frame as sent, which may finish the stream.
    pub fn note_sent(&mut self, body: &Body) {
        if let Some(data) = data_in(body) {
            self.outbound.spend(data);
            self.finish_if_closed();
        }
        if self.opening.kind.is_finished_by(body) {
            self.end.get_or_insert(End::Finished);
        }
    }

    /// Takes in a frame from the peer, and wakes the holder. An error means that the peer has broken the rules.
    pub fn receive(&mut self, body: Body, usage: &mut Usage) -> Result<(), Failure> {
        match (body, self.role) {
            (Body::Cancel(_) | Body::Rejected(_), Role::Acceptor) => {
                self.break_off(End::Cancelled);
                self.give_back(usage);
            }
            (Body::Rejected(why), Role::Opener) => self.break_off(End::Rejected(why.into())),
            _ if self.end.is_some() => {}
            (Body::Credit(bytes), _) => self.outbound.add_credit(bytes),
            (Body::Data(data), _) => self.receive_data(data)?,
            (body, role) if self.opening.kind.takes(role, &body) => self.receive_message(body, usage)?,
            _ => {}
        }
        self.wake();
        Ok(())
    }

    fn receive_message(&mut self, mut body: Body, usage: &mut Usage) -> Result<(), Failure> {
        if self.messages.len() >= MAX_MESSAGES {
            return Err(Failure::limit("too many frames wait for this stream"));
        }
        let data = if let Body::Response(response) = &mut body { response.data.take() } else { None };
        if let Some(share) = &mut self.share {
            usage.grow(share, kind::weight(&body))?;
        }
        self.messages.push_back(Box::new(body));
        data.map_or(Ok(()), |data| self.receive_data(data))
    }

    fn receive_data(&mut self, data: Data) -> Result<(), Failure> {
        self.inbound.receive(data)?;
        self.finish_if_closed();
        Ok(())
    }

    fn finish_if_closed(&mut self) {
        let are_closed = matches!(self.outbound, Outbound::Closed) && self.inbound.is_closed();
        if are_closed && self.opening.directions != Directions::Neither {
            self.end.get_or_insert(End::Finished);
        }
    }

    /// Takes the next frame that is not Data. `None` if the holder has to wait.
    pub fn read_message(&mut self, usage: &mut Usage) -> Result<Option<Box<Body>>, End> {
        let Some(message) = self.messages.pop_front() else { return self.end.clone().map_or(Ok(None), Err) };
        if let Some(share) = &mut self.share {
            usage.shrink(share, kind::weight(&message));
        }
        Ok(Some(message))
    }

    /// Takes the credit that is due to the peer, unless the stream is over.
    pub fn take_credit(&mut self, usage: &mut Usage) -> Option<u32> {
        let share = self.share.as_mut().filter(|_| self.end.is_none())?;
        self.inbound.take_credit(|possible| usage.resize_window(share, possible))
    }

    /// Gives how many bytes of Data may be sent now.
    pub fn credit(&self) -> Result<usize, End> {
        match (&self.end, &self.outbound) {
            (None, Outbound::Open { credit, .. }) => Ok(*credit),
            (end, _) => Err(end.clone().unwrap_or(End::Finished)),
        }
    }

    /// Takes the next piece of Data. An error means that the Data was cut short.
    pub fn read_data(&mut self) -> Result<Option<Data>, End> {
        match (self.inbound.read(), &self.end) {
            (None, Some(end)) => Err(end.clone()),
            (data, _) => Ok(data),
        }
    }

    /// Gives how many bytes of Data wait for the holder.
    pub fn unread_bytes(&self) -> usize {
        self.inbound.unread()
    }
}
