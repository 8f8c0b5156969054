//! The paths and names of the first release, for programs that were written against it.

pub use crate::api::{fields, json, labels, object, scope, selectable, status};
pub use crate::sync::{delta, digest};
use crate::wire::{Cause, Failure, Purpose, Rejected, Reply, Request};

/// [`Failure`] has taken the place of these.
impl Rejected {
    pub fn new(cause: Cause, reply: impl Into<Reply>) -> Self {
        Self { cause: cause.into(), reply: Some(reply.into()) }
    }

    #[deprecated = "use `Failure::unavailable`"]
    pub fn unavailable(why: impl std::fmt::Display) -> Self {
        Failure::unavailable(why).into()
    }

    #[deprecated = "use `Failure::limit`"]
    pub fn limit(why: impl Into<String>) -> Self {
        Failure::limit(why).into()
    }

    pub fn code(&self) -> u32 {
        self.reply.as_ref().map_or(0, |reply| reply.code)
    }

    pub fn message(&self) -> String {
        self.reply.as_ref().map(Reply::message).unwrap_or_default()
    }

    #[deprecated = "use `Failure::into_reply`"]
    pub fn into_reply(self) -> Reply {
        Failure::from(self).into_reply()
    }
}

impl Request {
    #[deprecated = "use `Request::purpose`"]
    pub fn repeats(&self) -> bool {
        self.purpose() == Purpose::Renewal
    }
}

pub mod table {
    pub use crate::api::table::*;

    #[deprecated = "use `Kinds::age_column`"]
    pub fn age_column(kinds: &crate::wire::Kinds) -> Option<usize> {
        kinds.age_column()
    }
}

pub mod transfer {
    pub use crate::sync::transfer::*;

    #[deprecated = "use `Reassembler`"]
    pub type Inbox = Reassembler;
}
