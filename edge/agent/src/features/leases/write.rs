//! What a write does to the local leases, by the rules of kube-apiserver. It has no disk and no clock.

use bytes::Bytes;
use holdfast_proto::api::object::key;
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use serde::Deserialize;
use serde_json::Value;

use super::managers::{Managers, Writer};
use super::resource;
use super::storage::LeaseStorage;
use super::validation::{validate, version_of_update};
use crate::api::write_options::WriteOptions;
use crate::ledger::Entry;
use crate::objects::patch::{Patch, PatchType, invalid_result, merge_strategically};
use crate::objects::size::{MAX_VALUES, check_values};
use crate::objects::validation::{MODIFIED, check_name, check_namespace, check_unversioned, parse_version};
use crate::objects::{self, Body, Decoded, Kind, Lease, MicroTime, Preconditions, Time};

/// The most bytes of a lease as JSON, and of a request's body.
pub const MAX_LEASE: usize = 64 << 10;
const MAX_LEASES: usize = 1024;
const MAX_BYTES: usize = 1 << 20;

/// What a write does, with what it has sent.
pub enum Action {
    Create(Body),
    Update(Body),
    Patch(Patch),
    Delete(Preconditions),
    DeleteAll(Scope),
}

/// A request that writes local leases.
pub struct Write {
    pub namespace: String,
    /// Empty for [`Action::DeleteAll`].
    pub name: String,
    pub action: Action,
    pub options: WriteOptions,
}

/// What a write takes from outside.
pub struct Circumstances {
    pub now: Time,
    /// For a new lease.
    pub uid: String,
    /// Whether the caller may make one. An update and an apply do so if there is none.
    pub may_create: bool,
}

/// What a write has done, for its answer.
#[derive(Debug)]
pub enum Outcome {
    Created(Bytes),
    /// Also one that is to be deleted once its finalizers are gone.
    Changed(Bytes),
    Deleted {
        uid: String,
    },
    DeletedAll(Vec<Bytes>),
}

#[derive(Clone, Default, PartialEq)]
struct Stored {
    lease: Lease,
    managers: Managers,
    /// Its JSON has a time that was left out, so no write leaves it as it is.
    has_invalid_time: bool,
}

impl Stored {
    /// An earlier release has stored times before the year 0, which no client can read.
    fn parse(json: &[u8]) -> Result<Self, Status> {
        let mut value: Value = serde_json::from_slice(json).unwrap_or_default();
        let managers = Managers::from_json(&value["metadata"]["managedFields"]);
        let mut has_invalid_time = false;
        for path in ["/spec/acquireTime", "/spec/renewTime"] {
            if let Some(time) = value.pointer_mut(path).filter(|time| MicroTime::deserialize(&**time).is_err()) {
                *time = Value::Null;
                has_invalid_time = true;
            }
        }
        Ok(Self { lease: objects::from_value(value)?.object, managers, has_invalid_time })
    }

    fn to_json(&self) -> Bytes {
        let mut value = objects::to_value(&self.lease);
        if let Some(managers) = self.managers.to_json() {
            value["metadata"]["managedFields"] = managers;
        }
        objects::to_json::<Lease>(&value).into()
    }
}

/// A write that is being decided.
pub struct Decision<'a> {
    storage: &'a LeaseStorage,
    write: &'a Write,
    circumstances: Circumstances,
    pub entries: Vec<Entry>,
    pub warnings: Vec<String>,
}

impl Write {
    /// Gives the verb by which it is authorised.
    pub fn verb(&self) -> &'static str {
        match self.action {
            Action::Create(_) => "create",
            Action::Update(_) => "update",
            Action::Patch(_) => "patch",
            Action::Delete(_) => "delete",
            Action::DeleteAll(_) => "deletecollection",
        }
    }

    /// Whether it makes the lease if that is missing, although its verb is another.
    pub fn may_turn_into_create(&self) -> bool {
        matches!(self.action, Action::Update(_) | Action::Patch(Patch { r#type: PatchType::Apply, .. }))
    }

    fn conflict(&self, why: &str) -> Status {
        Status::conflict(&resource(), &self.name, why)
    }

    fn check_precondition(&self, what: &str, wanted: Option<&str>, found: &str) -> Result<(), Status> {
        match wanted.filter(|wanted| *wanted != found) {
            Some(wanted) => Err(self.conflict(&format!(
                "Precondition failed: {what} in precondition: {wanted}, {what} in object meta: {found}"
            ))),
            None => Ok(()),
        }
    }
}

/// In a few errors the apiserver has the kind where it otherwise has the resource.
fn naming_the_kind(mut status: Status) -> Status {
    status.details.iter_mut().for_each(|details| details.kind = Lease::KIND.into());
    status
}

impl<'a> Decision<'a> {
    /// Begins a decision that has no entries and no warnings.
    pub fn new(storage: &'a LeaseStorage, write: &'a Write, circumstances: Circumstances) -> Self {
        Self { storage, write, circumstances, entries: Vec::new(), warnings: Vec::new() }
    }

    /// Works out the write's outcome, and fills in `entries` and `warnings`.
    pub fn decide(&mut self) -> Result<Outcome, Status> {
        let Write { namespace, name, action, .. } = self.write;
        let old = self.storage.all().get(&key(namespace, name)).map(|json| Stored::parse(json)).transpose()?;
        match (action, old) {
            (Action::Create(body), old) => {
                let mut sent = objects::decode::<Lease>(&body.content_type, &body.bytes)?;
                // It may have been made from `generateName`.
                sent.object.metadata.name.clone_from(name);
                let lease = self.take(sent)?;
                validate(&lease, None)?;
                if !self.write.options.is_dry_run {
                    check_unversioned(&lease.metadata)?;
                }
                if old.is_some() {
                    return Err(Status::already_exists(&resource(), name));
                }
                self.create(self.updated(&Stored::default(), lease))
            }
            (Action::Update(body), old) => self.update(objects::decode(&body.content_type, &body.bytes)?, old),
            (Action::Patch(patch), old) if patch.r#type == PatchType::Apply => self.apply(&patch.to_object()?, old),
            (Action::Patch(patch), Some(old)) => {
                let mut value = objects::to_value(&old.lease);
                patch.change(&mut value, MAX_LEASE)?;
                let lease = self.take(objects::from_value(value).map_err(invalid_result)?)?;
                self.replace(self.updated(&old, lease), &old)
            }
            (Action::Delete(Preconditions { uid, resource_version }), Some(old)) => {
                let metadata = &old.lease.metadata;
                let check = |what, wanted: &Option<String>, found| {
                    self.write.check_precondition(what, wanted.as_deref(), found).map_err(naming_the_kind)
                };
                check("UID", uid, &metadata.uid)?;
                check("ResourceVersion", resource_version, &metadata.resource_version)?;
                Ok(self.delete(old))
            }
            (Action::DeleteAll(scope), _) => {
                let all: Vec<_> =
                    self.storage.list(scope, self.storage.version())?.into_iter().map(|it| it.1).collect();
                all.iter().try_for_each(|json| Stored::parse(json).map(|old| _ = self.delete(old)))?;
                Ok(Outcome::DeletedAll(all))
            }
            (Action::Patch(_) | Action::Delete(_), None) => Err(Status::not_found(&resource(), name)),
        }
    }

    /// The lease that was sent, if it fits the request.
    fn take(&mut self, sent: Decoded<Lease>) -> Result<Lease, Status> {
        let Write { namespace, name, options, .. } = self.write;
        self.warnings = sent.check_fields(options.field_validation)?;
        let mut lease = sent.object;
        check_namespace(&lease.metadata, namespace)?;
        check_name(&lease.metadata, name)?;
        self.warnings.extend(lease.metadata.remove_repeated_owners());
        (lease.metadata.namespace, lease.spec.strategy, lease.spec.preferred_holder) = (namespace.clone(), None, None);
        Ok(lease)
    }

    fn writer(&self) -> Writer<'a> {
        Writer { name: &self.write.options.manager, time: self.circumstances.now }
    }

    fn updated(&self, old: &Stored, lease: Lease) -> Stored {
        let mut managers = old.managers.clone();
        managers.update(self.writer(), &objects::to_value(&old.lease), &objects::to_value(&lease));
        Stored { lease, managers, has_invalid_time: false }
    }

    fn update(&mut self, sent: Decoded<Lease>, old: Option<Stored>) -> Result<Outcome, Status> {
        let lease = self.take(sent)?;
        let uid = Some(lease.metadata.uid.as_str()).filter(|uid| !uid.is_empty());
        self.write.check_precondition("UID", uid, old.as_ref().map_or("", |old| &old.lease.metadata.uid))?;
        match old {
            None => self.create(self.updated(&Stored::default(), lease)),
            Some(old) => self.replace(self.updated(&old, lease), &old),
        }
    }

    fn apply(&mut self, wanted: &Value, old: Option<Stored>) -> Result<Outcome, Status> {
        if wanted["apiVersion"].is_null() || wanted["kind"].is_null() || !wanted["metadata"]["managedFields"].is_null()
        {
            return Err(Status::bad_request("an apply must have apiVersion and kind, and no managedFields"));
        }
        let mut decoded = objects::from_value::<Lease>(wanted.clone())?;
        if let Some(path) = decoded.unknown.first() {
            return Err(Status::new(500, "", format!(".{path:.200}: field not declared in schema")));
        }
        if old.is_some() && decoded.object.metadata.name.is_empty() {
            decoded.object.metadata.name.clone_from(&self.write.name);
        }
        // Its writer takes a field of the spec that is null, and empties it.
        let nulls = wanted["spec"].as_object().into_iter().flatten().filter(|(_, value)| value.is_null());
        let mut wanted = objects::to_value(&self.take(decoded)?);
        nulls.for_each(|(name, _)| wanted["spec"][name] = Value::Null);
        let Stored { lease, mut managers, .. } = old.clone().unwrap_or_default();
        let (before, mut after) = (objects::to_value(&lease), objects::to_value(&lease));
        merge_strategically(&mut after, &wanted)?;
        managers.apply(self.writer(), [&before, &wanted], &mut after, self.write.options.is_forced)?;
        let new = Stored { lease: objects::from_value(after)?.object, managers, has_invalid_time: false };
        match old {
            Some(old) => self.replace(new, &old),
            None if new.lease.metadata.uid.is_empty() => self.create(new),
            None => Err(self.write.conflict("it names a UID, and no such object exists")),
        }
    }

    fn create(&mut self, mut new: Stored) -> Result<Outcome, Status> {
        let Circumstances { now, uid, may_create } = &self.circumstances;
        if !may_create {
            return Err(self.write.conflict("the object has just been deleted"));
        }
        let metadata = &mut new.lease.metadata;
        metadata.clear_system_fields();
        metadata.uid.clone_from(uid);
        metadata.creation_timestamp = Some(*now);
        validate(&new.lease, None)?;
        self.check_room(&new)?;
        Ok(Outcome::Created(self.store(new)))
    }

    fn replace(&mut self, mut new: Stored, old: &Stored) -> Result<Outcome, Status> {
        let sent = &mut new.lease.metadata;
        let kept = &old.lease.metadata;
        if version_of_update(sent)? != parse_version(&kept.resource_version)? {
            return Err(self.write.conflict(MODIFIED));
        }
        sent.resource_version.clone_from(&kept.resource_version);
        sent.inherit(kept);
        validate(&new.lease, Some(&old.lease))?;
        if new.lease.metadata.deletion_timestamp.is_some() && new.lease.metadata.finalizers.is_empty() {
            self.put(&new.lease, None);
            return Ok(Outcome::Changed(new.to_json()));
        }
        if new == *old {
            return Ok(Outcome::Changed(old.to_json()));
        }
        self.check_room(&new)?;
        Ok(Outcome::Changed(self.store(new)))
    }

    /// Nothing collects garbage here, so how a deletion is to propagate makes no difference.
    fn delete(&mut self, mut old: Stored) -> Outcome {
        let metadata = &mut old.lease.metadata;
        if metadata.finalizers.is_empty() {
            self.put(&old.lease, None);
            return Outcome::Deleted { uid: old.lease.metadata.uid };
        }
        if metadata.deletion_timestamp.is_some() {
            return Outcome::Changed(old.to_json());
        }
        (metadata.deletion_timestamp, metadata.deletion_grace_period_seconds) = (Some(self.circumstances.now), Some(0));
        Outcome::Changed(self.store(old))
    }

    /// However full the storage is, a lease of the usual size that is there can be renewed.
    fn check_room(&self, new: &Stored) -> Result<(), Status> {
        const USUAL: usize = 2 << 10;
        let json = new.to_json();
        // A client must be able to send back what it has read.
        check_values(&json, MAX_VALUES)?;
        let (all, size) = (self.storage.all(), json.len());
        let old_size = all.get(&key(&self.write.namespace, &self.write.name)).map(Bytes::len);
        if size > MAX_LEASE {
            return Err(Status::too_large(format!("a local lease may have {MAX_LEASE} bytes")));
        }
        let is_full = all.values().map(Bytes::len).sum::<usize>() + size > MAX_BYTES;
        let has_room = match old_size {
            Some(old_size) => !is_full || size <= old_size.max(USUAL),
            None => !is_full && all.len() < MAX_LEASES,
        };
        let full = || format!("this edge has {MAX_LEASES} local leases or {MAX_BYTES} bytes of them, its limit");
        if has_room { Ok(()) } else { Err(Status::too_many(full())) }
    }

    /// Gives it the next version.
    fn store(&mut self, mut new: Stored) -> Bytes {
        if !self.write.options.is_dry_run {
            new.lease.metadata.resource_version = self.next_version().to_string();
        }
        let json = new.to_json();
        self.put(&new.lease, Some(json.clone()));
        json
    }

    fn put(&mut self, lease: &Lease, json: Option<Bytes>) {
        if !self.write.options.is_dry_run {
            let key = key(&lease.metadata.namespace, &lease.metadata.name);
            self.entries.extend(LeaseStorage::entries(self.next_version(), &key, json));
        }
    }

    /// Each change has two entries.
    fn next_version(&self) -> u64 {
        self.storage.version() + 1 + self.entries.len() as u64 / 2
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ledger::LedgerState;

    #[test]
    fn a_lease_that_was_stored_with_a_negative_year_can_be_updated_and_deleted() {
        let metadata = json!({ "namespace": "a", "name": "b", "uid": "c", "resourceVersion": "2" });
        let time = "-000001-01-02T03:04:05.000006Z";
        let stored = json!({ "metadata": metadata, "spec": { "acquireTime": time, "renewTime": time } });
        let mut storage = LeaseStorage::default();
        LeaseStorage::entries(2, "a/b", Some(stored.to_string().into()))
            .into_iter()
            .for_each(|entry| storage.enter(entry));
        let stored_after = |action| {
            let write = Write { namespace: "a".into(), name: "b".into(), action, options: WriteOptions::default() };
            let circumstances = Circumstances { now: Time::at(0), uid: String::new(), may_create: false };
            let mut decision = Decision::new(&storage, &write, circumstances);
            decision.decide().unwrap();
            decision.entries.pop().unwrap().value
        };
        let body = Body { content_type: String::new(), bytes: json!({ "metadata": metadata }).to_string().into() };
        let updated: Value = serde_json::from_slice(&stored_after(Action::Update(body)).unwrap()).unwrap();
        assert_eq!(updated["metadata"]["resourceVersion"], "3");
        assert!(!updated.to_string().contains(time));
        assert_eq!(stored_after(Action::Delete(Preconditions::default())), None);
    }
}
