//! Updates of this node's pods: download first, then swap.

pub mod facts;
mod plan;
pub mod rules;
pub mod update;
