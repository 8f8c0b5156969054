//! Local leases: a true lock among the programs of this device. They are kept here and never in the cluster.

mod declared;
mod managers;
mod shelf;
mod validation;
mod watch;
mod write;

use std::sync::Arc;

use holdfast_proto::api::json::scalar;
use holdfast_proto::api::object::key;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::api::table::column;
use holdfast_proto::wire::{Failure, Kinds, Reply};
use serde_json::json;

use self::shelf::Shelf;
use self::write::{Circumstances, Decision};
use crate::authz::authorizer::{Allowed, Asker, Authorizer, Questions};
use crate::authz::review::{self, Attributes};
use crate::data_dir::DataDir;
use crate::objects::{Kind, Lease, Time};
use crate::replica::handle::unix_time;
use crate::status;
use crate::store::persisted::{Kept, Unwritten};

pub use self::declared::{Declared, DeclaredList, Place};
pub use self::watch::Watch;
pub use self::write::{Action, MAX_LEASE, Options, Outcome, Write};

const VERBS: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];

pub fn resource() -> Resource {
    Resource::new("coordination.k8s.io", "v1", "leases")
}

pub fn kinds() -> Kinds {
    let columns = ["Name", "Holder", "Age"].map(|name| column(name, 0));
    Kinds {
        api_version: Lease::API_VERSION.into(),
        kind: Lease::KIND.into(),
        list_kind: "LeaseList".into(),
        namespaced: true,
        columns: json!(columns).to_string().into(),
        ..Kinds::default()
    }
}

/// A lease's `kubectl get` row, but for its age.
pub fn row(json: &[u8]) -> Vec<u8> {
    let [name, holder] = ["metadata.name", "spec.holderIdentity"].map(|path| scalar(json, path).unwrap_or_default());
    json!({ "cells": [name, holder, ""] }).to_string().into()
}

pub struct Leases {
    pub declared: Vec<Declared>,
    pub shelf: Arc<Kept<Shelf>>,
    authorizer: Authorizer,
}

impl Leases {
    pub fn open(declared: Vec<Declared>, data: &DataDir, authorizer: Authorizer) -> anyhow::Result<Self> {
        Ok(Self { declared, shelf: Kept::open(data)?, authorizer })
    }

    pub fn place(&self, scope: &Scope) -> Place<'_> {
        declared::place(&self.declared, scope)
    }

    pub async fn authorize(&self, asker: &Asker, attributes: &Attributes) -> Result<Allowed, Reply> {
        self.authorizer.authorize(asker, attributes, VERBS).await
    }

    /// Finds out what a caller may do, before the day that it first needs to.
    pub async fn learn_of(&self, asker: &Asker) -> Result<(), Failure> {
        for Declared { namespace, name } in &self.declared {
            let name = name.as_deref().unwrap_or_default();
            let get = Attributes::new("get", &resource(), namespace, name);
            if review::review(&self.authorizer.upstream, &asker.credential, &get).await? {
                self.authorizer.learn(asker, &Questions::of_object(resource(), VERBS, namespace, name)).await?;
            }
        }
        Ok(())
    }

    /// With the texts of its warnings. It resolves once the write is on disk.
    pub async fn write(&self, asker: &Asker, write: Write) -> Result<(Outcome, Vec<String>), Reply> {
        let attributes = |verb, name| Attributes::new(verb, &resource(), &write.namespace, name);
        let is_create = matches!(write.action, Action::Create(_));
        // The apiserver authorises a create before it reads the name in the body.
        self.authorize(asker, &attributes(write.verb(), if is_create { "" } else { &write.name })).await?;
        let create = attributes("create", &write.name);
        let is_missing = !self.shelf.read().all().contains_key(&key(&write.namespace, &write.name));
        let must_create = is_missing && write.may_turn_into_create();
        if must_create {
            self.authorize(asker, &create).await?;
        }
        let circumstances = Circumstances {
            now: Time::at(unix_time()),
            uid: uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid().to_string(),
            may_create: is_create || must_create || self.authorizer.allows(&asker.caller, &create),
        };
        let decide = move |shelf: &Shelf| {
            let mut decision = Decision::new(shelf, &write, circumstances);
            let outcome = decision.decide()?;
            Ok((decision.entries, (outcome, decision.warnings)))
        };
        Ok(self.shelf.change(Unwritten::Fails, decide).await?)
    }

    /// Those that exist, and each that is declared and does not yet.
    pub fn status(&self) -> Vec<status::Lease> {
        let (shelf, mut leases) = (self.shelf.read(), Vec::new());
        let is_of =
            |declared: &Declared, key: &str| key.split_once('/').is_some_and(|it| declared.includes(it.0, it.1));
        for (key, json) in shelf.all().iter().filter(|(key, _)| self.declared.iter().any(|it| is_of(it, key))) {
            let [holder, renewed] = ["spec.holderIdentity", "spec.renewTime"].map(|path| scalar(json, path));
            leases.push(status::Lease { name: key.clone(), exists: true, holder, renewed });
        }
        let unused = self.declared.iter().filter(|it| !shelf.all().keys().any(|key| is_of(it, key)));
        leases.extend(unused.map(|it| status::Lease { name: it.to_string(), ..Default::default() }));
        leases
    }
}
