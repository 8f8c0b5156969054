//! What a node's controllers read of Kubernetes' objects. Each type has only the fields that the edge goes by.
//!
//! They are for reading alone. An object that is shown changed is edited as JSON, so that it loses no field.

/// Gives each struct Kubernetes' names for its fields, and an empty value for a field that is missing.
macro_rules! from_json {
    ($($kind:item)*) => {$(
        #[derive(Debug, Clone, Default, PartialEq, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $kind
    )*};
}

pub mod node;
pub mod pod;
pub mod service;
pub mod volume;
