//! Holdfast's edge agent: the Kubernetes API from a local replica, connected or not.

pub mod auth;
pub mod cli;
mod controller;
mod data_dir;
mod host;
mod host_api;
mod http;
mod link;
mod local;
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
