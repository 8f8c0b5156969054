//! The two API groups of Events. Inside the edge every Event has the core group's form.

use holdfast_proto::api::fields::Term;
use holdfast_proto::api::scope::{Resource, Scope};
use holdfast_proto::api::status::Status;
use serde_json::{Value, json};

use crate::objects::{self, Decoded, Event, EventV1};

/// The most bytes of an Event, and of a request's body.
pub const MAX_EVENT: usize = 64 << 10;

/// An API group that has Events. This is a file format.
#[derive(Debug, Clone, Copy, PartialEq, prost::Enumeration)]
pub enum Group {
    Core = 0,
    Events = 1,
}

impl Group {
    /// The two groups.
    pub const BOTH: [Self; 2] = [Self::Core, Self::Events];

    /// Gives the group of a resource, if that is Events.
    pub fn of(resource: &Resource) -> Option<Self> {
        Self::BOTH.into_iter().find(|group| resource.plural == "events" && group.resource() == *resource)
    }

    /// Gives this group's resource of Events.
    pub fn resource(self) -> Resource {
        Resource::new(if self == Self::Core { "" } else { "events.k8s.io" }, "v1", "events")
    }

    /// Reads a body in this group's form, and gives the Event in the core group's.
    pub fn decode(self, content_type: &str, body: &[u8]) -> Result<Decoded<Event>, Status> {
        match self {
            Self::Core => objects::decode(content_type, body),
            Self::Events => objects::decode::<EventV1>(content_type, body)
                .map(|Decoded { object, unknown }| Decoded { object: object.into(), unknown }),
        }
    }

    /// Gives the content type and the body of a create. It is protobuf only if JSON would change the Event.
    pub fn encode(self, event: &Event) -> (&'static str, Vec<u8>) {
        match self {
            _ if event.is_utf8() => ("application/json", self.to_json(event)),
            Self::Core => (objects::PROTOBUF, objects::to_protobuf(event)),
            Self::Events => (objects::PROTOBUF, objects::to_protobuf(&EventV1::from(event.clone()))),
        }
    }

    /// Gives the Event in this group's form, without its kind.
    pub fn to_value(self, event: &Event) -> Value {
        match self {
            Self::Core => objects::to_value(event),
            Self::Events => objects::to_value(&EventV1::from(event.clone())),
        }
    }

    /// Writes the Event in this group's form, with its kind.
    pub fn to_json(self, event: &Event) -> Vec<u8> {
        let mut value = self.to_value(event);
        match self {
            Self::Core => {
                // Some clients insist on it.
                value["involvedObject"] = value.get("involvedObject").cloned().unwrap_or_else(|| json!({}));
                objects::to_json::<Event>(&value)
            }
            Self::Events => objects::to_json::<EventV1>(&value),
        }
    }

    /// Gives the strategic patch that brings an earlier copy up to `event`. It has all that this group lets a patch
    /// change.
    pub fn patch_to(self, event: &Event) -> Value {
        let mut members = self.to_value(event).as_object().cloned().unwrap_or_default();
        // A count that has gone back to one is left out, and must be removed.
        for name in ["count", "series"] {
            members.entry(name).or_insert(Value::Null);
        }
        // Bytes that are not UTF-8 came with the create, and JSON would change them.
        let is_changed = |value: &Value| {
            !event.is_utf8() && value.as_str().is_some_and(|it| it.contains(char::REPLACEMENT_CHARACTER))
        };
        members.retain(|name, value| match self {
            Self::Core => !is_changed(value),
            Self::Events => name == "metadata" || name == "series",
        });
        members.into()
    }

    /// Gives the scope of the same Events, in the core group's words.
    pub fn to_core(self, scope: &Scope) -> Scope {
        let renamed = |term: &Term| match (self, term.field.as_str()) {
            (Self::Core, _) => term.clone(),
            (_, "reportingController") => Term { field: "reportingComponent".into(), ..term.clone() },
            (_, field) => Term { field: field.replace("regarding.", "involvedObject."), ..term.clone() },
        };
        let mut core = Scope { resource: Self::Core.resource(), ..scope.clone() };
        core.fields.0 = scope.fields.0.iter().map(renamed).collect();
        core
    }
}
