//! Looks into JSON and edits it in place, so that the rest keeps its bytes and may nest to any depth.

use std::collections::HashMap;

use serde_json::value::RawValue;

/// Gives the text of the value at a dotted path, as a slice of `object`.
pub fn find<'a>(object: &'a [u8], path: &str) -> Option<&'a [u8]> {
    path.split('.').try_fold(object, |text, key| {
        let members: HashMap<String, &RawValue> = serde_json::from_slice(text).ok()?;
        members.get(key).map(|&value| value.get().as_bytes())
    })
}

/// Gives the texts of an array's items.
pub fn items(array: &[u8]) -> Option<Vec<&[u8]>> {
    let items: Vec<&RawValue> = serde_json::from_slice(array).ok()?;
    Some(items.into_iter().map(|item| item.get().as_bytes()).collect())
}

/// Gives the string, number or boolean at a dotted path, as text.
pub fn scalar(object: &[u8], path: &str) -> Option<String> {
    match serde_json::from_slice(find(object, path)?).ok()? {
        serde_json::Value::String(text) => Some(text),
        serde_json::Value::Null => None,
        other => Some(other.to_string()),
    }
}

/// Gives `object` with `value` in place of what is at a dotted path.
pub fn replace(object: &[u8], path: &str, value: &[u8]) -> Option<Vec<u8>> {
    let old = find(object, path)?;
    let start = old.as_ptr().addr() - object.as_ptr().addr();
    Some([&object[..start], value, &object[start + old.len()..]].concat())
}

/// Gives `text` as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
