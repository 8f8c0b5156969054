//! What all kinds share.

use std::collections::BTreeMap;

use prost::Message;
use serde::{Deserialize, Serialize};

use super::Kind;
use super::time::Time;

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub generate_name: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
    #[prost(string, tag = "5")]
    pub uid: String,
    #[prost(string, tag = "6")]
    pub resource_version: String,
    #[prost(int64, tag = "7")]
    pub generation: i64,
    #[prost(message, tag = "8")]
    pub creation_timestamp: Option<Time>,
    #[prost(message, tag = "9")]
    pub deletion_timestamp: Option<Time>,
    #[prost(int64, optional, tag = "10")]
    pub deletion_grace_period_seconds: Option<i64>,
    #[prost(btree_map = "string, string", tag = "11")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "13")]
    pub owner_references: Vec<Owner>,
    #[prost(string, repeated, tag = "14")]
    pub finalizers: Vec<String>,
}

impl Metadata {
    /// Gives it a name, if it asks for one to be made.
    pub fn make_name(&mut self) {
        if self.name.is_empty() && !self.generate_name.is_empty() {
            let letter = || fastrand::choice(b"bcdfghjklmnpqrstvwxz2456789").map(|&byte| char::from(byte));
            self.name = self.generate_name.chars().take(58).chain(std::iter::from_fn(letter).take(5)).collect();
        }
    }
}

#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Owner {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub uid: String,
    #[prost(string, tag = "5")]
    pub api_version: String,
    #[prost(bool, optional, tag = "6")]
    pub controller: Option<bool>,
    #[prost(bool, optional, tag = "7")]
    pub block_owner_deletion: Option<bool>,
}

#[derive(Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeleteOptions {
    #[prost(message, required, tag = "2")]
    pub preconditions: Preconditions,
    #[prost(string, repeated, tag = "5")]
    pub dry_run: Vec<String>,
}

impl Kind for DeleteOptions {
    /// It is part of every group.
    const API_VERSION: &str = "";
    const KIND: &str = "DeleteOptions";
}

#[derive(Clone, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Preconditions {
    #[prost(string, optional, tag = "1")]
    pub uid: Option<String>,
    #[prost(string, optional, tag = "2")]
    pub resource_version: Option<String>,
}
