//! Why something could not be done. Both programs work with [`Failure`]; [`Rejected`] is only how it crosses the link.

use std::fmt::Display;

use super::{Cause, Rejected, Reply};
use crate::api::status::Status;

/// A reason why something could not be done. Each holds the reply for a client that can be given nothing better.
#[derive(Debug, Clone, PartialEq)]
pub enum Failure {
    /// Something on the way is down. It says nothing of the caller or the resource, so what is stored still holds.
    Unavailable(Reply),
    /// The hub may not act as that node. It is for the cluster's admin to mend, and crosses the link as `Unavailable`.
    CannotImpersonateNode(Reply),
    /// The apiserver's verdict on the caller or its request. Nothing else withdraws a grant.
    Answer(Reply),
    /// The caller may read it, but no informer can follow it.
    NotReplicable(Reply),
    /// One of Holdfast's own limits was reached.
    Limit(Reply),
}

impl Failure {
    /// Makes a 503 that says what is down.
    pub fn unavailable(why: impl Display) -> Self {
        Self::Unavailable(Status::unavailable(why.to_string()).into())
    }

    /// Makes the failure of a write that was sent, and whose reply was lost.
    pub fn outcome_unknown(why: &str) -> Self {
        Self::Unavailable(Status::outcome_unknown(why).into())
    }

    /// Makes a verdict on the caller or its request.
    pub fn answer(reply: impl Into<Reply>) -> Self {
        Self::Answer(reply.into())
    }

    /// Makes the 429 for one of Holdfast's own limits.
    pub fn limit(why: impl Into<String>) -> Self {
        Self::Limit(Status::too_many(why).into())
    }

    /// Makes the failure for an apiserver's reply that says nothing of the caller. One that asks for a retry is kept,
    /// since client-go retries on that header alone.
    pub fn apiserver_failed(reply: Reply) -> Self {
        match reply.retry_after {
            0 => Self::unavailable(apiserver_answers(&reply)),
            _ => Self::Unavailable(reply),
        }
    }

    /// Whether something on the way is down, or the hub may not act as the node.
    pub fn is_unavailable(&self) -> bool {
        matches!(self, Self::Unavailable(_) | Self::CannotImpersonateNode(_))
    }

    /// Whether it is a verdict on the caller or its request.
    pub fn is_answer(&self) -> bool {
        matches!(self, Self::Answer(_))
    }

    /// Gives the same failure, as one that is no verdict.
    pub fn into_unavailable(self) -> Self {
        if self.is_unavailable() { self } else { Self::unavailable(self.message()) }
    }

    /// Gives the apiserver's own reply, if it has failed and asks to be tried again.
    pub fn retry(&self) -> Option<&Reply> {
        match self {
            Self::Unavailable(reply) if reply.retry_after > 0 => Some(reply),
            _ => None,
        }
    }

    /// Gives the reply for a client that the edge has no stored answer for. `lack` says what it does not have.
    pub fn explain(&self, lack: impl Display) -> Reply {
        match self.retry() {
            Some(reply) => reply.clone(),
            None => Status::unavailable(format!("{lack}, and {}", self.message())).into(),
        }
    }

    /// Gives the HTTP status of its reply.
    pub fn code(&self) -> u32 {
        self.reply().code
    }

    /// Gives what has gone wrong, for people.
    pub fn message(&self) -> String {
        self.retry().map_or_else(|| self.reply().message(), apiserver_answers)
    }

    /// Gives the reply for a client.
    pub fn reply(&self) -> &Reply {
        use Failure::*;
        let (Unavailable(reply) | CannotImpersonateNode(reply) | Answer(reply) | NotReplicable(reply) | Limit(reply)) =
            self;
        reply
    }

    /// Gives the reply for a client, to keep.
    pub fn into_reply(self) -> Reply {
        self.reply().clone()
    }
}

fn apiserver_answers(reply: &Reply) -> String {
    format!("the cloud's apiserver answers {}: {}", reply.code, reply.message())
}

impl Rejected {
    /// Gives the HTTP status of its reply, or 0 if it has none.
    pub fn code(&self) -> u32 {
        self.reply.as_ref().map_or(0, |reply| reply.code)
    }

    /// Gives the message of its reply.
    pub fn message(&self) -> String {
        self.reply.as_ref().map(Reply::message).unwrap_or_default()
    }
}

impl From<Failure> for Rejected {
    fn from(failure: Failure) -> Self {
        let cause = match failure {
            Failure::Unavailable(_) | Failure::CannotImpersonateNode(_) => Cause::Unavailable,
            Failure::Answer(_) => Cause::Answer,
            Failure::NotReplicable(_) => Cause::NotReplicable,
            Failure::Limit(_) => Cause::Limit,
        };
        Self { cause: cause.into(), reply: Some(failure.into_reply()) }
    }
}

impl From<Rejected> for Failure {
    fn from(rejected: Rejected) -> Self {
        let cause = rejected.cause();
        let reply = rejected.reply.unwrap_or_else(|| Status::unavailable("the cloud gave no reason").into());
        match cause {
            Cause::Unavailable => Self::Unavailable(reply),
            Cause::Answer => Self::Answer(reply),
            Cause::NotReplicable => Self::NotReplicable(reply),
            Cause::Limit => Self::Limit(reply),
        }
    }
}
