//! End-to-end tests of what a node does beside being a replica. They are like those of `e2e`, and play the kubelet.

#[path = "../common/mod.rs"]
mod common;
mod images;
mod local_view;
mod rollouts;
mod sites;
mod tunnel;
