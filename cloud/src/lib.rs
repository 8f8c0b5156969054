//! Holdfast's cloud: the hub that edges connect to, and the dynamic controller behind it.

mod admin;
mod apiserver;
mod autonomy;
pub mod cli;
mod discovery;
pub mod dynamic;
mod forward;
pub mod hub;
mod metrics;
mod run;
mod transport;
