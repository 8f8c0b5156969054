//! The Kubernetes API as far as Holdfast looks into it: scopes, selectors, objects, errors and tables.

pub mod affinity;
pub mod discovery;
pub mod endpoint_slice;
pub mod fields;
pub mod json;
pub mod labels;
pub mod node;
pub mod object;
pub mod path;
mod resource;
pub mod scope;
pub mod selectable;
pub mod status;
pub mod table;
pub mod workload;
