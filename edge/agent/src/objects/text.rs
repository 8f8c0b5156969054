//! Strings as Go has them: any bytes. In JSON each byte that is not UTF-8 becomes U+FFFD.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serializer};

/// Gives bytes as text, with U+FFFD for each that is not UTF-8. Unlike [`String::from_utf8_lossy`], it replaces each
/// byte of a character that was cut.
pub fn to_utf8(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    text.into()
}

/// Replaces what Go's parser replaces and serde's refuses: bytes that are not UTF-8, and half of a surrogate pair.
pub fn repair_json(json: &[u8]) -> Cow<'_, str> {
    let mut json = to_utf8(json);
    let mut from = 0;
    while let Some(found) = json.as_bytes().iter().skip(from).position(|&byte| byte == b'\\') {
        let at = from + found;
        let escaped = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
        from = match (escaped(at), escaped(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at + 12,
            (Some(0xd800..0xe000), _) => {
                json.to_mut().replace_range(at..at + 6, "\\ufffd");
                at + 6
            }
            _ => at + 2,
        };
    }
    json
}

/// Writes bytes as a string, for `#[serde(with)]` on a field that keeps its bytes.
pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&to_utf8(bytes))
}

/// Reads a string as bytes, for the same fields.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    String::deserialize(deserializer).map(String::into_bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PIECES: [&[u8]; 8] = [br"\ud83d", br"\ude00", br"\\", b"ud83d", br"\n", b"\xe2", b"\x82", b"\xac"];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn any_string_is_read_and_a_valid_one_is_left_alone(pieces in prop::collection::vec(prop::sample::select(&PIECES), 0..6)) {
            let json = [b"\"", &pieces.concat()[..], b"\""].concat();
            let repaired: String = serde_json::from_str(&repair_json(&json)).unwrap();
            match serde_json::from_slice::<String>(&json) {
                Ok(text) => prop_assert_eq!(repaired, text),
                Err(_) => prop_assert!(repaired.contains(char::REPLACEMENT_CHARACTER)),
            }
        }
    }
}
