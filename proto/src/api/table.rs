//! The rows that `kubectl get` prints. The apiserver makes them; only their Age is Holdfast's.

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::Malformed;

/// A Table's row, without its object.
#[derive(Serialize, Deserialize)]
pub struct Row<'a> {
    #[serde(borrow)]
    pub cells: Vec<&'a RawValue>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conditions: Option<&'a RawValue>,
}

impl Row<'_> {
    /// Gives the row as JSON, with `age` in the given column.
    pub fn with_age(self, column: Option<usize>, age: &str) -> Result<Vec<u8>, Malformed> {
        let age = to_raw_value(age)?;
        let mut row: Row<'_> = self;
        if let Some(cell) = column.and_then(|column| row.cells.get_mut(column)) {
            *cell = &age;
        }
        Ok(serde_json::to_vec(&row)?)
    }
}

/// Makes one of a Table's `columnDefinitions`. kubectl shows those with a `priority` above 0 only when told `-o wide`.
pub fn column(name: &str, priority: u8) -> serde_json::Value {
    let format = if name == "Name" { "name" } else { "" };
    serde_json::json!({ "name": name, "type": "string", "format": format, "description": name, "priority": priority })
}

/// Writes an age as the apiserver does: two units while the first is small, then one.
pub fn age(seconds: i64) -> String {
    const MINUTE: i64 = 60;
    const HOUR: i64 = 60 * MINUTE;
    const DAY: i64 = 24 * HOUR;
    const YEAR: i64 = 365 * DAY;
    let one = |size, unit| format!("{}{unit}", seconds / size);
    let two = |size, unit, small, small_unit| match seconds % size / small {
        0 => one(size, unit),
        rest => format!("{}{rest}{small_unit}", one(size, unit)),
    };
    match seconds {
        ..-1 => "<invalid>".into(),
        -1 => "0s".into(),
        _ if seconds < 2 * MINUTE => one(1, 's'),
        _ if seconds < 10 * MINUTE => two(MINUTE, 'm', 1, 's'),
        _ if seconds < 3 * HOUR => one(MINUTE, 'm'),
        _ if seconds < 8 * HOUR => two(HOUR, 'h', MINUTE, 'm'),
        _ if seconds < 2 * DAY => one(HOUR, 'h'),
        _ if seconds < 8 * DAY => two(DAY, 'd', HOUR, 'h'),
        _ if seconds < 2 * YEAR => one(DAY, 'd'),
        _ if seconds < 8 * YEAR => two(YEAR, 'y', DAY, 'd'),
        _ => one(YEAR, 'y'),
    }
}
