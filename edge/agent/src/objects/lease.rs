//! A Lease of `coordination.k8s.io/v1`.

use prost::Message;
use serde::{Deserialize, Serialize};

use super::Kind;
use super::meta::Metadata;
use super::protobuf::{Field, Layout};
use super::time::MicroTime;

/// A Lease, without its `managedFields`.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Lease {
    #[prost(message, required, tag = "1")]
    pub metadata: Metadata,
    #[prost(message, required, tag = "2")]
    pub spec: Spec,
}

impl Kind for Lease {
    const API_VERSION: &str = "coordination.k8s.io/v1";
    const KIND: &str = "Lease";
    const LAYOUT: Layout =
        &[(1, Field::Message(Metadata::LAYOUT)), (2, Field::Message(&[(3, Field::Pair), (4, Field::Pair)]))];
}

/// Who holds a lease, and for how long.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    #[prost(string, optional, tag = "1")]
    pub holder_identity: Option<String>,
    #[prost(int32, optional, tag = "2")]
    pub lease_duration_seconds: Option<i32>,
    #[prost(message, tag = "3")]
    pub acquire_time: Option<MicroTime>,
    #[prost(message, tag = "4")]
    pub renew_time: Option<MicroTime>,
    #[prost(int32, optional, tag = "5")]
    pub lease_transitions: Option<i32>,
    /// These two are for coordinated leader election. As an apiserver without it does, the edge takes and drops them.
    #[serde(skip_serializing)]
    #[prost(string, optional, tag = "6")]
    pub strategy: Option<String>,
    #[serde(skip_serializing)]
    #[prost(string, optional, tag = "7")]
    pub preferred_holder: Option<String>,
}
