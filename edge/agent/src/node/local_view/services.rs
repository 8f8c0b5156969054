//! The Services that select this node's pods. Others are read when they change, or when a pod has new labels.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_proto::api::labels::Labels;
use holdfast_proto::api::object::{Partial, Record};
use holdfast_proto::api::scope::Scope;
use holdfast_replica::reading::cursor::{Cursor, Notice};
use holdfast_replica::store::{self, Reader};
use holdfast_replica::view::Group;

use super::pod::Pod;
use crate::node::kinds::service::Service;
use crate::node::stored;

/// The Services that select a pod of this node.
#[derive(Default)]
pub struct Services {
    pub selecting: BTreeMap<Group, Service>,
    /// The namespaces and labels for which `selecting` is whole, as of `cursor`.
    searched: BTreeSet<(String, Labels)>,
    cursor: Option<Cursor>,
}

fn group_of(service: &Service) -> Group {
    Group { namespace: service.metadata.namespace.clone(), name: service.metadata.name.clone() }
}

impl Services {
    /// Brings them up to date with the stored Services and with `pods`. `newest` is a cursor on all Services. It waits
    /// for the disk.
    pub fn update(&mut self, newest: Cursor, pods: &[Pod], reader: &Reader) -> store::Result<()> {
        let behind = self.cursor.take().filter(|it| it.subscription.id == newest.subscription.id);
        if behind.is_none_or(|behind| self.catch_up(behind, &newest, pods).is_err()) {
            *self = Self::default();
        }
        let needed: BTreeSet<_> = pods.iter().map(|pod| (pod.namespace.clone(), pod.labels.clone())).collect();
        let namespaces: BTreeSet<_> = needed.difference(&self.searched).map(|(namespace, _)| namespace).collect();
        for namespace in namespaces {
            let scope = Scope::all(newest.scope.resource.clone(), Some(namespace));
            stored::each(&Cursor::at_head(newest.subscription.clone(), scope.into(), reader.clone()), |json| {
                self.selecting.extend(Service::selecting(json, pods).map(|it| (group_of(&it), it)));
                Ok(())
            })?;
        }
        self.selecting.retain(|_, service| pods.iter().any(|pod| service.selects(pod)));
        (self.searched, self.cursor) = (needed, Some(newest));
        Ok(())
    }

    fn catch_up(&mut self, mut behind: Cursor, newest: &Cursor, pods: &[Pod]) -> store::Result<()> {
        while behind.watch(&newest.subscription, |notice| self.take_in(notice, pods))? {}
        Ok(())
    }

    fn take_in(&mut self, notice: Notice<'_>, pods: &[Pod]) -> store::Result<()> {
        let (Record { json, .. }, exists) = match notice {
            Notice::Added(record) | Notice::Modified(record) => (record, true),
            Notice::Deleted(record) => (record, false),
            Notice::Bookmark(_) => return Ok(()),
        };
        let Partial { metadata } = serde_json::from_slice(json).map_err(holdfast_proto::Malformed::from)?;
        self.selecting.remove(&Group { namespace: metadata.namespace, name: metadata.name });
        self.selecting.extend(Service::selecting(json, pods).filter(|_| exists).map(|it| (group_of(&it), it)));
        Ok(())
    }
}
