//! Kubernetes' protobuf bodies: their envelope, and what must be done to one before prost can read it.

use holdfast_proto::api::status::Status;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use super::size::{MAX_VALUES, VALUES_OF_OBJECT, too_many_values};
use super::text;

/// The media type of a protobuf body.
pub const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
/// The bytes that such a body begins with.
pub const MAGIC: &[u8] = b"k8s\0";

/// What follows the magic number.
#[derive(Message)]
pub struct Envelope {
    #[prost(message, required, tag = "1")]
    pub type_meta: TypeMeta,
    #[prost(bytes = "vec", tag = "2")]
    pub raw: Vec<u8>,
}

/// The kind of the object in an envelope.
#[derive(Message)]
pub struct TypeMeta {
    #[prost(string, tag = "1")]
    pub api_version: String,
    #[prost(string, tag = "2")]
    pub kind: String,
}

impl Envelope {
    /// Reads the envelope of a body.
    pub fn open(body: &[u8]) -> Result<Self, Status> {
        let envelope = body.strip_prefix(MAGIC).ok_or_else(|| malformed("it lacks the magic number"))?;
        Self::decode(envelope).map_err(malformed)
    }

    /// Writes the body, with the magic number.
    pub fn to_body(&self) -> Vec<u8> {
        [MAGIC, &self.encode_to_vec()].concat()
    }
}

/// The fields of a message that have a length and are no `String`, by their tags.
pub type Layout = &'static [(u32, Field)];

/// What a field of a `Layout` holds.
pub enum Field {
    Message(Layout),
    /// A map of strings, or a time.
    Pair,
    Bytes,
}

fn malformed(why: impl std::fmt::Display) -> Status {
    Status::bad_request(format!("the body cannot be read as protobuf: {why}"))
}

/// Makes each string of a message UTF-8, as JSON would show it, and refuses a message with too many values.
pub fn repair(message: &[u8], layout: Layout) -> Result<Vec<u8>, Status> {
    repair_counting(message, layout, &mut 0)
}

fn repair_counting(mut rest: &[u8], layout: Layout, values: &mut usize) -> Result<Vec<u8>, Status> {
    let mut repaired = Vec::new();
    while !rest.is_empty() {
        *values += 1;
        if *values > MAX_VALUES {
            return Err(too_many_values(MAX_VALUES));
        }
        let (tag, wire_type) = decode_key(&mut rest).map_err(malformed)?;
        encode_key(tag, wire_type, &mut repaired);
        let length = match wire_type {
            WireType::Varint => {
                encode_varint(decode_varint(&mut rest).map_err(malformed)?, &mut repaired);
                continue;
            }
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => prost::decode_length_delimiter(&mut rest).map_err(malformed)?,
            WireType::StartGroup | WireType::EndGroup => return Err(malformed("it has a group")),
        };
        let content = rest.split_off(..length).ok_or_else(|| malformed("it is cut short"))?;
        if wire_type != WireType::LengthDelimited {
            repaired.extend(content);
            continue;
        }
        let content = match layout.iter().find(|(known, _)| *known == tag) {
            Some((_, Field::Message(inner))) => {
                *values += VALUES_OF_OBJECT;
                repair_counting(content, inner, values)?
            }
            Some((_, Field::Pair)) => repair_counting(content, &[], &mut 0)?,
            Some((_, Field::Bytes)) => content.into(),
            None => text::to_utf8(content).into_owned().into_bytes(),
        };
        encode_varint(content.len() as u64, &mut repaired);
        repaired.extend(content);
    }
    Ok(repaired)
}
