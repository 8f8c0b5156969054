//! What answers a request, without HTTP.
//!
//! The rules have no socket and no clock: [`callers`] says who asks, [`source`] where the answer is to come from,
//! [`reading`] takes a read to its answer, and [`watch`] a watch from one catalog to the next. `server` carries out
//! their steps, at the replica and on the link.

pub mod callers;
pub(crate) mod documents;
pub(crate) mod extension;
pub(crate) mod nearest;
pub mod reading;
pub(crate) mod replay;
pub(crate) mod report;
pub(crate) mod server;
pub mod source;
pub(crate) mod unread;
pub(crate) mod upstream;
pub mod watch;
pub(crate) mod watching;
