//! Shared informers: each lists and watches a scope once, for all edges that follow a part of it.
//!
//! [`cache`], [`follower`] and `intake` are the rules, without sockets or clocks. `informer` carries out a follower's
//! steps at the apiserver, and `registry` starts and stops informers.

pub mod cache;
pub(crate) mod callers;
pub(crate) mod consistent_read;
mod definition;
pub(crate) mod echo;
pub mod follower;
mod identities;
pub(crate) mod informer;
mod intake;
pub(crate) mod mailbox;
mod narrowing;
pub(crate) mod notification;
mod quota;
pub(crate) mod registry;
mod rows;
mod siblings;
pub(crate) mod source;
mod splitting;
mod watch;
