//! Holdfast's cloud: the hub that edges connect to, and the dynamic controller behind it.

mod admin;
mod apiserver;
pub mod cli;
mod connections;
mod controllers;
mod discovery;
pub mod dynamic;
mod hub;
mod identity;
mod metrics;
mod proxy;
mod replicas;
mod roster;
mod run;
mod switch;
mod transport;
mod tunnel;
