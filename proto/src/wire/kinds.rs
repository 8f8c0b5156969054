//! What the columns of a resource's Table show.

use serde::Deserialize;

use super::Kinds;

#[derive(Deserialize)]
struct Column {
    name: String,
    r#type: String,
    description: String,
}

impl Kinds {
    /// Finds the column that shows the time since `metadata.creationTimestamp`.
    pub fn age_column(&self) -> Option<usize> {
        let columns: Vec<Column> = serde_json::from_slice(&self.columns).ok()?;
        columns.iter().position(|Column { name, r#type, description }| {
            let is_date = !self.custom || r#type == "date";
            // A CRD's column without a description of its own shows its path.
            match description.split_once("(in JSONPath format): ") {
                Some((_, path)) => is_date && path == ".metadata.creationTimestamp",
                None => is_date && name.eq_ignore_ascii_case("age"),
            }
        })
    }
}
