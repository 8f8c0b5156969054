//! Edges that have joined, without the cost of a join each.

use holdfast_proto::sync::digest::sha256_hex;
use holdfast_proto::token::JoinToken;
use holdfast_tests::World;
use holdfast_tests::cloud::join_token;
use holdfast_tests::raw::Identity;
use rcgen::PublicKeyData;
use serde_json::json;

use crate::workload::fill;

pub const EDGE_NODES: &str = "/apis/holdfast.io/v1alpha1/edgenodes";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Edge,
    Node,
}

/// Makes the `EdgeNode`s as a join would have left them.
pub async fn enrol(world: &World, names: &[String], role: Role) -> Vec<Identity> {
    let token: JoinToken = join_token(&world.cluster, "spare", &[]).await.parse().unwrap();
    let keys: Vec<_> = names.iter().map(|_| holdfast_common::tls::generate_key().unwrap()).collect();
    let edge_node = |index: usize| {
        let key =
            json!({ "sha256": sha256_hex(&keys[index].subject_public_key_info()), "kubelet": role == Role::Node });
        let metadata = json!({ "name": names[index] });
        json!({ "apiVersion": "holdfast.io/v1alpha1", "kind": "EdgeNode", "metadata": metadata, "spec": { "key": key } })
    };
    fill(&world.admin, EDGE_NODES, 0..names.len(), edge_node).await;
    names.iter().zip(&keys).map(|(name, key)| Identity::new(name, key, token.ca_hash)).collect()
}
