//! Holdfast's edge agent: the Kubernetes API from a local replica, connected or not.

mod api;
mod authz;
mod context;
mod control;
mod controller;
pub mod data_dir;
pub mod features;
pub mod hold;
pub mod host_api;
mod layers;
mod ledger;
pub mod link;
mod maintenance;
mod metrics;
pub mod node;
pub mod objects;
mod outbox;
pub mod pin;
mod recorder;
mod reporter;
pub mod run;
pub mod sealing;
pub mod serve;
pub mod slots;
pub mod status;
pub mod support;
pub mod upgrade;
mod window;

pub use self::link::reconnect_pauses;
