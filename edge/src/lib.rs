//! Holdfast's edge agent: the Kubernetes API from a local replica, connected or not.

mod api;
pub mod auth;
mod authz;
pub mod cli;
mod controller;
mod data_dir;
mod features;
mod host;
mod host_api;
mod link;
mod metrics;
mod node;
mod objects;
mod pin;
pub mod replica;
mod run;
pub mod serve;
mod setup;
mod status;
pub mod store;

pub use self::link::reconnect_pauses;
