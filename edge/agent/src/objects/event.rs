//! An Event, in the core group and in `events.k8s.io`. The two are one object under other names.

use prost::Message;
use serde::{Deserialize, Serialize};

use super::meta::Metadata;
use super::protobuf::{Field, Layout};
use super::time::{MicroTime, Time};
use super::{Kind, text};

/// An Event of the core group. Four fields keep the bytes that protobuf has brought, UTF-8 or not. The apiserver limits
/// their length, and recorders cut them to it anywhere, so with U+FFFD in the place of a byte the Event could be
/// refused.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Event {
    #[prost(message, required, tag = "1")]
    pub metadata: Metadata,
    #[prost(message, required, tag = "2")]
    pub involved_object: Reference,
    #[serde(with = "text")]
    #[prost(bytes = "vec", tag = "3")]
    pub reason: Vec<u8>,
    #[serde(with = "text")]
    #[prost(bytes = "vec", tag = "4")]
    pub message: Vec<u8>,
    #[prost(message, required, tag = "5")]
    pub source: Source,
    #[prost(message, tag = "6")]
    pub first_timestamp: Option<Time>,
    #[prost(message, tag = "7")]
    pub last_timestamp: Option<Time>,
    #[prost(int32, tag = "8")]
    pub count: i32,
    #[prost(string, tag = "9")]
    pub r#type: String,
    #[prost(message, tag = "10")]
    pub event_time: Option<MicroTime>,
    #[prost(message, tag = "11")]
    pub series: Option<Series>,
    #[serde(with = "text")]
    #[prost(bytes = "vec", tag = "12")]
    pub action: Vec<u8>,
    #[prost(message, tag = "13")]
    pub related: Option<Reference>,
    #[prost(string, tag = "14")]
    pub reporting_component: String,
    #[serde(with = "text")]
    #[prost(bytes = "vec", tag = "15")]
    pub reporting_instance: Vec<u8>,
}

impl Kind for Event {
    const API_VERSION: &str = "v1";
    const KIND: &str = "Event";
    const LAYOUT: Layout = &[
        (1, Field::Message(Metadata::LAYOUT)),
        (2, Field::Message(&[])),
        (3, Field::Bytes),
        (4, Field::Bytes),
        (5, Field::Message(&[])),
        (6, Field::Pair),
        (7, Field::Pair),
        (10, Field::Pair),
        (11, Field::Message(Series::LAYOUT)),
        (12, Field::Bytes),
        (13, Field::Message(&[])),
        (15, Field::Bytes),
    ];

    fn restore_bytes(&mut self, before: &Self) {
        let fields = [&mut self.reason, &mut self.message, &mut self.action, &mut self.reporting_instance];
        for (field, bytes) in fields.into_iter().zip(before.byte_fields()) {
            if *field == text::to_utf8(bytes).as_bytes() {
                *field = bytes.into();
            }
        }
    }
}

impl Event {
    fn byte_fields(&self) -> [&[u8]; 4] {
        [&self.reason, &self.message, &self.action, &self.reporting_instance]
    }

    /// Whether JSON can carry it unchanged.
    pub fn is_utf8(&self) -> bool {
        self.byte_fields().iter().all(|bytes| str::from_utf8(bytes).is_ok())
    }

    /// Counts how often it has happened.
    pub fn occurrences(&self) -> i32 {
        self.series.as_ref().map_or(self.count, |series| series.count).max(1)
    }

    /// Adds `count` occurrences, of which `last` is the last. An Event with `eventTime` counts in its series.
    pub fn add_occurrences(&mut self, count: i32, last: &Self) {
        let count = self.occurrences().saturating_add(count);
        if self.event_time.is_some() || self.series.is_some() {
            let observed = self.series.as_ref().and_then(|series| series.last_observed_time);
            self.series =
                Some(Series { count, last_observed_time: observed.max(self.event_time).max(last.event_time) });
        } else {
            (self.count, self.last_timestamp) = (count, self.last_timestamp.max(last.last_timestamp));
        }
    }
}

/// An Event of `events.k8s.io/v1`.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EventV1 {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, tag = "2")]
    event_time: Option<MicroTime>,
    #[prost(message, tag = "3")]
    series: Option<Series>,
    #[prost(string, tag = "4")]
    reporting_controller: String,
    #[serde(with = "text")]
    #[prost(bytes = "vec", tag = "5")]
    reporting_instance: Vec<u8>,
    #[serde(with = "text")]
    #[prost(bytes = "vec", tag = "6")]
    action: Vec<u8>,
    #[serde(with = "text")]
    #[prost(bytes = "vec", tag = "7")]
    reason: Vec<u8>,
    #[prost(message, required, tag = "8")]
    regarding: Reference,
    #[prost(message, tag = "9")]
    related: Option<Reference>,
    #[serde(with = "text")]
    #[prost(bytes = "vec", tag = "10")]
    note: Vec<u8>,
    #[prost(string, tag = "11")]
    r#type: String,
    #[prost(message, required, tag = "12")]
    deprecated_source: Source,
    #[prost(message, tag = "13")]
    deprecated_first_timestamp: Option<Time>,
    #[prost(message, tag = "14")]
    deprecated_last_timestamp: Option<Time>,
    #[prost(int32, tag = "15")]
    deprecated_count: i32,
}

impl Kind for EventV1 {
    const API_VERSION: &str = "events.k8s.io/v1";
    const KIND: &str = "Event";
    const LAYOUT: Layout = &[
        (1, Field::Message(Metadata::LAYOUT)),
        (2, Field::Pair),
        (3, Field::Message(Series::LAYOUT)),
        (5, Field::Bytes),
        (6, Field::Bytes),
        (7, Field::Bytes),
        (8, Field::Message(&[])),
        (9, Field::Message(&[])),
        (10, Field::Bytes),
        (12, Field::Message(&[])),
        (13, Field::Pair),
        (14, Field::Pair),
    ];

    fn restore_bytes(&mut self, before: &Self) {
        let mut event = Event::from(std::mem::take(self));
        event.restore_bytes(&before.clone().into());
        *self = event.into();
    }
}

impl From<EventV1> for Event {
    fn from(event: EventV1) -> Self {
        Self {
            metadata: event.metadata,
            involved_object: event.regarding,
            reason: event.reason,
            message: event.note,
            source: event.deprecated_source,
            first_timestamp: event.deprecated_first_timestamp,
            last_timestamp: event.deprecated_last_timestamp,
            count: event.deprecated_count,
            r#type: event.r#type,
            event_time: event.event_time,
            series: event.series,
            action: event.action,
            related: event.related,
            reporting_component: event.reporting_controller,
            reporting_instance: event.reporting_instance,
        }
    }
}

impl From<Event> for EventV1 {
    fn from(event: Event) -> Self {
        Self {
            metadata: event.metadata,
            regarding: event.involved_object,
            reason: event.reason,
            note: event.message,
            deprecated_source: event.source,
            deprecated_first_timestamp: event.first_timestamp,
            deprecated_last_timestamp: event.last_timestamp,
            deprecated_count: event.count,
            r#type: event.r#type,
            event_time: event.event_time,
            series: event.series,
            action: event.action,
            related: event.related,
            reporting_controller: event.reporting_component,
            reporting_instance: event.reporting_instance,
        }
    }
}

/// An object that an Event is about.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub uid: String,
    #[prost(string, tag = "5")]
    pub api_version: String,
    #[prost(string, tag = "6")]
    pub resource_version: String,
    #[prost(string, tag = "7")]
    pub field_path: String,
}

/// The component and the host that have reported an Event.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    #[prost(string, tag = "1")]
    pub component: String,
    #[prost(string, tag = "2")]
    pub host: String,
}

/// How often an Event has happened, and when it last did.
#[derive(Clone, PartialEq, Message, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Series {
    #[prost(int32, tag = "1")]
    pub count: i32,
    #[prost(message, tag = "2")]
    pub last_observed_time: Option<MicroTime>,
}

impl Series {
    const LAYOUT: Layout = &[(2, Field::Pair)];
}
