//! What marks a Node as an edge's.

/// The key of its label, whose value is `true`, and of its taint.
pub const EDGE_LABEL: &str = "holdfast.io/edge";
