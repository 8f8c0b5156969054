//! The program `holdfast-edge`. It has the command line, and three crates have the rest:
//!
//! - `holdfast_replica` holds the cluster's objects, of any kind, and decides who may read them.
//! - `holdfast_agent` is `holdfast-edge run`: the link, the metaserver and its features. It needs no privileges.
//! - `holdfast_host` is all that needs root: `join`, `reset` and the root helper.

pub mod cli;
