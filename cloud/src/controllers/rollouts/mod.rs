//! The hub's part in rollouts.

pub mod kinds;
pub mod pacing;
pub mod rules;
mod template;
pub mod workload;
