//! Waiting Events as a reader gets them.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use holdfast_proto::api::json::scalar;
use holdfast_proto::api::object::{Header, Record, key};
use holdfast_proto::api::scope::Scope;
use holdfast_proto::api::status::Status;
use holdfast_proto::api::table::{age, column};
use holdfast_proto::wire::{Kinds, Reply};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::group::Group;
use super::queue::unpack;
use crate::api::Overlay;
use crate::objects::{Event, EventV1, Kind, Time, to_utf8};

/// In one answer, the newest.
const MAX_SHOWN: usize = 1000;
/// No further Event is added to an answer that has this many bytes of them.
const MAX_BYTES: usize = 3 << 20;
/// The bytes for all answers that their clients have not read yet.
pub const ROOM: usize = 16 << 20;

/// The waiting Events that one answer shows.
#[derive(Default)]
pub struct Shown {
    /// The row and the JSON of each, the oldest first.
    records: Vec<(Vec<u8>, Vec<u8>)>,
    keys: BTreeSet<String>,
    /// How many the scope has.
    pub count: usize,
    bytes: usize,
    room: Option<OwnedSemaphorePermit>,
}

impl Shown {
    /// Picks the newest Events of a scope, and counts them all. `packed` has the newest first.
    pub fn select(packed: &[Bytes], group: Group, scope: &Scope, now: u64) -> Self {
        let (core, mut shown) = (group.to_core(scope), Self::default());
        let is_in = |event: &Event| {
            let header = || Header::parse(&core.resource, &Group::Core.to_json(event));
            !core.has_selectors() || header().is_ok_and(|it| core.opaque().next().is_none() && core.matches(&it))
        };
        for event in packed.iter().map(|it| unpack(it).whole()).filter(is_in) {
            shown.count += 1;
            if shown.count <= MAX_SHOWN && shown.bytes < MAX_BYTES {
                shown.add(&event, group, now);
            }
        }
        shown.records.reverse();
        shown
    }

    /// Makes one Event that says what is not known. It is for kubectl, which takes an error and an empty list alike for
    /// "none".
    pub fn notice(group: Group, scope: &Scope, text: &str, now: u64) -> Self {
        let (core, mut event, mut shown) = (group.to_core(scope), Event::default(), Self::default());
        let asked = |field, default: &str| core.fields.required(field).unwrap_or(default).to_owned();
        (event.involved_object.kind, event.involved_object.name) =
            (asked("involvedObject.kind", "Edge"), asked("involvedObject.name", "holdfast"));
        event.metadata.name = "holdfast-offline".into();
        event.metadata.namespace = scope.namespace.clone().unwrap_or_else(|| "default".into());
        (event.r#type, event.reason, event.message) = ("Warning".into(), "EventsUnknown".into(), text.into());
        (event.first_timestamp, event.last_timestamp, event.count) = (Some(Time::at(now)), Some(Time::at(now)), 1);
        event.source.component = "holdfast-edge".into();
        shown.add(&event, group, now);
        shown
    }

    fn add(&mut self, event: &Event, group: Group, now: u64) {
        self.keys.insert(key(&event.metadata.namespace, &event.metadata.name));
        let record = (row(event, now), group.to_json(event));
        self.bytes += record.0.len() + record.1.len();
        self.records.push(record);
    }

    /// Takes one of `room`'s permits for each byte of these Events, and of their copy in the answer.
    pub fn take_room(mut self, room: Arc<Semaphore>) -> Result<Self, Reply> {
        let busy = |_| {
            let full = Status::too_many(format!("this edge holds {ROOM} bytes of unread lists of Events, its limit"));
            Reply { retry_after: 1, ..full.into() }
        };
        self.room = Some(room.try_acquire_many_owned(2 * self.bytes as u32).map_err(busy)?);
        Ok(self)
    }
}

impl Overlay for Shown {
    fn records(&self) -> Box<dyn Iterator<Item = Record<'_>> + '_> {
        Box::new(self.records.iter().map(|(row, json)| Record { row, json }))
    }

    fn replaces(&self, stored: Record<'_>) -> bool {
        let part = |path| scalar(stored.json, path).unwrap_or_default();
        !self.keys.is_empty() && self.keys.contains(&key(&part("metadata.namespace"), &part("metadata.name")))
    }
}

/// Gives the kinds and the table columns of a group's Events.
pub fn kinds(group: Group) -> Kinds {
    let wide = ["Subobject", "Source", "First Seen", "Count", "Name"];
    let names = ["Last Seen", "Type", "Reason", "Object", wide[0], wide[1], "Message", wide[2], wide[3], wide[4]];
    Kinds {
        api_version: if group == Group::Core { Event::API_VERSION } else { EventV1::API_VERSION }.into(),
        kind: Event::KIND.into(),
        list_kind: "EventList".into(),
        namespaced: true,
        columns: json!(names.map(|name| column(name, wide.contains(&name).into()))).to_string().into(),
        ..Kinds::default()
    }
}

/// As the apiserver prints it.
fn row(event: &Event, now: u64) -> Vec<u8> {
    let since = |seconds: Option<i64>| seconds.map_or("<unknown>".into(), |it| age(now as i64 - it));
    let first = event.first_timestamp.and_then(|it| it.seconds).or(event.event_time.and_then(|it| it.seconds));
    let last = match &event.series {
        Some(series) => series.last_observed_time.and_then(|it| it.seconds),
        None => event.last_timestamp.and_then(|it| it.seconds).or(first),
    };
    let join = |parts: [&str; 2], by| parts.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join(by);
    let either = |a: &str, b: &str| if a.is_empty() { b.to_owned() } else { a.to_owned() };
    let (object, source) = (&event.involved_object, &event.source);
    let source = [
        either(&source.component, &event.reporting_component),
        either(&source.host, &to_utf8(&event.reporting_instance)),
    ];
    let cells = json!([
        since(last),
        event.r#type,
        to_utf8(&event.reason),
        join([&object.kind.to_lowercase(), &object.name], "/"),
        object.field_path,
        join([&source[0], &source[1]], ", "),
        to_utf8(&event.message).trim(),
        since(first),
        event.occurrences(),
        event.metadata.name,
    ]);
    json!({ "cells": cells }).to_string().into()
}
