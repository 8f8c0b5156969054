//! Holdfast's edge agent: the Kubernetes API from a local replica, connected or not.

pub mod cli;
mod data_dir;
mod link;
mod metaserver;
mod pin;
pub mod replica;
mod run;
pub mod store;
