//! The patches of a request, on an object as JSON.

use bytes::Bytes;
use holdfast_proto::api::status::Status;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::size::{MAX_VALUES, check_values};
use super::{media_type, parse, unsupported};

/// The media type of a server-side apply.
pub const APPLY: &str = "application/apply-patch+yaml";
/// The media type of a strategic merge patch.
pub const STRATEGIC: &str = "application/strategic-merge-patch+json";

/// Of a JSON patch, and items in a list that is merged.
const MAX_OPERATIONS: usize = 256;

/// The lists that a strategic patch merges, all in the metadata, with what tells their items apart.
const MERGED_LISTS: [(&str, Option<&str>); 2] = [("finalizers", None), ("ownerReferences", Some("uid"))];

/// How a patch says what is to change.
#[derive(Clone, Copy, PartialEq)]
pub enum PatchType {
    Json,
    Merge,
    Strategic,
    /// It has what its sender wants the object to have.
    Apply,
}

impl PatchType {
    /// Gives the type that a `Content-Type` names, if it is that of a patch.
    pub fn of(content_type: &str) -> Option<Self> {
        match media_type(content_type) {
            "application/json-patch+json" => Some(Self::Json),
            "application/merge-patch+json" => Some(Self::Merge),
            STRATEGIC => Some(Self::Strategic),
            APPLY => Some(Self::Apply),
            _ => None,
        }
    }
}

/// A patch that is known to parse. It stays text until it is used, since a tree takes many times the room and a write
/// may have to wait.
pub struct Patch {
    pub r#type: PatchType,
    json: Bytes,
}

impl Patch {
    /// Takes a request's body, if it can be read as a patch of its type.
    pub fn parse(content_type: &str, json: Bytes) -> Result<Self, Status> {
        let Some(r#type) = PatchType::of(content_type) else {
            let status = unsupported(content_type, "a JSON, merge, strategic or apply patch");
            return Err(status.with_details(Default::default()));
        };
        let patch = Self { r#type, json };
        match r#type {
            PatchType::Json => _ = patch.read::<json_patch::Patch>()?,
            _ => _ = patch.to_object()?,
        }
        Ok(patch)
    }

    fn read<T: DeserializeOwned>(&self) -> Result<T, Status> {
        parse(&self.json)?.map_err(|why| Status::bad_request(format!("this edge takes a patch as JSON: {why}")))
    }

    /// Parses a patch of any type but a JSON patch.
    pub fn to_object(&self) -> Result<Value, Status> {
        self.read::<Map<_, _>>().map(Value::from)
    }

    /// Applies the patch to an object. `limit` is how many bytes a JSON patch may make of the object. An apply only
    /// adds and changes here.
    pub fn change(&self, object: &mut Value, limit: usize) -> Result<(), Status> {
        match self.r#type {
            PatchType::Json => run(&self.read()?, object, limit),
            PatchType::Merge => self.to_object().map(|patch| json_patch::merge(object, &patch)),
            PatchType::Strategic | PatchType::Apply => merge_strategically(object, &self.to_object()?),
        }
    }
}

/// Turns an error into a 422. A patch whose result cannot be read as its kind is invalid, where such a body is a bad
/// request.
pub fn invalid_result(status: Status) -> Status {
    Status { code: 422, reason: "Invalid".into(), ..status }
}

fn run(operations: &json_patch::Patch, object: &mut Value, limit: usize) -> Result<(), Status> {
    if operations.len() > MAX_OPERATIONS {
        return Err(Status::too_large(format!("a JSON patch may have {MAX_OPERATIONS} operations")));
    }
    for operation in operations.chunks(1) {
        let failed = |why| Status::new(422, "Invalid", format!("the patch cannot be applied: {why:.300}"));
        json_patch::patch(object, operation).map_err(|why| failed(why.to_string()).with_details(Default::default()))?;
        // Each copy can double its size and its depth.
        let text = object.to_string();
        if text.len() > limit {
            return Err(Status::too_large(format!("the patch makes the object larger than {limit} bytes")));
        }
        check_values(text.as_bytes(), MAX_VALUES)?;
    }
    Ok(())
}

/// Applies a strategic merge patch. Only the finalizers and the owners are merged as lists.
pub fn merge_strategically(object: &mut Value, patch: &Value) -> Result<(), Status> {
    let in_metadata = patch["metadata"].as_object().into_iter().flat_map(Map::values);
    if in_metadata.filter_map(Value::as_array).any(|list| list.len() > MAX_OPERATIONS) {
        return Err(Status::too_large(format!("a list in a patch may have {MAX_OPERATIONS} items")));
    }
    let lists = MERGED_LISTS.map(|(name, key)| (name, merged_list(&object["metadata"], &patch["metadata"], name, key)));
    merge_members(object, patch);
    for (name, list) in lists {
        if let (Some(list), Some(metadata)) = (list, object.get_mut("metadata").and_then(Value::as_object_mut)) {
            metadata.insert(name.into(), list.into());
        }
    }
    Ok(())
}

fn merge_members(object: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else { return *object = patch.clone() };
    let mut members = match object.take() {
        Value::Object(members) if !changes.contains_key("$patch") => members,
        _ => Map::new(),
    };
    for (name, change) in changes.iter().filter(|(name, _)| !name.starts_with('$') && patch["$patch"] != "delete") {
        match change {
            Value::Null => _ = members.remove(name),
            _ => merge_members(members.entry(name).or_insert(Value::Null), change),
        }
    }
    *object = members.into();
}

/// `None` if the patch leaves the list alone, or removes it.
fn merged_list(metadata: &Value, patch: &Value, name: &str, key: Option<&str>) -> Option<Vec<Value>> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let [changes, removed, order] =
        ["", "$deleteFromPrimitiveList/", "$setElementOrder/"].map(|prefix| items(&patch[format!("{prefix}{name}")]));
    if patch.get(name).is_none_or(|it| !it.is_array()) && removed.is_empty() && order.is_empty() {
        return None;
    }
    let are_same = |a: &Value, b: &Value| key.map_or(a == b, |key| a[key] == b[key]);
    let is_replaced = patch["$patch"].is_string() || changes.iter().any(|it| it["$patch"] == "replace");
    let mut list = if is_replaced { Vec::new() } else { items(&metadata[name]) };
    let mut added = Vec::new();
    for change in changes.iter().filter(|it| it["$patch"] != "replace") {
        match list.iter().position(|it| are_same(it, change)) {
            _ if change["$patch"] == "delete" => list.retain(|it| !are_same(it, change)),
            Some(place) => merge_members(&mut list[place], change),
            None => added.push(change.clone()),
        }
    }
    added.extend(list.into_iter().filter(|it| !removed.contains(it)));
    added.sort_by_cached_key(|item| order.iter().position(|it| are_same(it, item)).unwrap_or(usize::MAX));
    Some(added)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn copies_cannot_blow_an_object_up() {
        for (from, path) in [("/a", "/a/-"), ("/b", "/b/c")] {
            let copies = Value::from(vec![json!({ "op": "copy", "from": from, "path": path }); MAX_OPERATIONS]);
            let patch = Patch::parse("application/json-patch+json", copies.to_string().into()).unwrap();
            assert_eq!(patch.change(&mut json!({ "a": [1], "b": {} }), 1 << 16).unwrap_err().code, 413);
        }
    }
}
