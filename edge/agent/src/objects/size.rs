//! Limits how many values a body may have. Parsed, a value takes up to a hundred times its bytes, so a limit on those
//! alone does not bound memory.

use holdfast_proto::api::status::Status;

/// The most values of a Lease, an Event or a review.
pub const MAX_VALUES: usize = 8192;
/// How many values an object counts as. It has room for several members from the start.
pub const VALUES_OF_OBJECT: usize = 8;
const MAX_DEPTH: usize = 100;

/// Makes the 413 for a body with more than `limit` values.
pub fn too_many_values(limit: usize) -> Status {
    Status::too_large(format!("this edge reads at most {limit} values, where an object counts as {VALUES_OF_OBJECT}"))
}

/// Counts the values of JSON without parsing it. Whether it is valid is for the parser to say.
pub fn check_values(json: &[u8], limit: usize) -> Result<(), Status> {
    let mut bytes = json.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).peekable();
    let mut values = 0;
    let mut depth = 0_usize;
    let mut previous = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => skip_string(&mut bytes),
            b',' => values += 1,
            // Each field in `managedFields` is such a member, and it takes no room of its own.
            b'{' if previous == b':' && bytes.next_if_eq(&b'}').is_some() => {}
            b'{' | b'[' => {
                values += if byte == b'{' { VALUES_OF_OBJECT } else { 2 };
                depth += 1;
            }
            b'}' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if values > limit {
            return Err(too_many_values(limit));
        }
        if depth > MAX_DEPTH {
            return Err(Status::too_large(format!("this edge reads values that are at most {MAX_DEPTH} deep")));
        }
        previous = byte;
    }
    Ok(())
}

fn skip_string(bytes: &mut impl Iterator<Item = u8>) {
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => return,
            b'\\' => _ = bytes.next(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::Value;

    use super::*;

    fn any_json() -> impl Strategy<Value = Value> {
        let text = r#"[\\"{}\[\],: a]{0,6}"#;
        text.prop_map(Value::from).prop_recursive(4, 40, 5, move |inner| {
            let members = prop::collection::vec((text, inner.clone()), 0..5);
            prop_oneof![prop::collection::vec(inner, 0..5).prop_map(Value::from), members.prop_map(Value::from_iter)]
        })
    }

    fn values_inside(value: &Value) -> usize {
        match value {
            Value::Array(items) => items.iter().map(|item| 1 + values_inside(item)).sum(),
            Value::Object(members) => members.values().map(|member| 1 + values_inside(member)).sum(),
            _ => 0,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_value_is_missed_and_no_text_is_counted(value in any_json()) {
            let json = format!("{value:#}");
            let values = values_inside(&value);
            prop_assert!(values == 0 || check_values(json.as_bytes(), values - 1).is_err());
            prop_assert!(check_values(json.as_bytes(), (values + 1) * (VALUES_OF_OBJECT + 1)).is_ok());
            prop_assert!(check_values(Value::from(json).to_string().as_bytes(), 0).is_ok());
        }
    }
}
