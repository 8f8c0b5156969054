//! Sites: which nodes can reach each other, and so which endpoints each is shown.
//!
//! [`rules`] says who is in which site. [`splitter`] applies that to EndpointSlices, without sockets or clocks. `watches`
//! keeps the rules equal to the cluster, and with them the `exports` that edges may reach.

pub(crate) mod exports;
pub(crate) mod known;
pub mod rules;
mod slice;
pub mod splitter;
pub(crate) mod watches;
