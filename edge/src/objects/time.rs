//! The two kinds of time in Kubernetes' objects.

use jiff::Timestamp;
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// In JSON it has this many digits after the second.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct Stamp<const DIGITS: usize> {
    /// Protobuf has none where JSON has null.
    #[prost(int64, optional, tag = "1")]
    pub seconds: Option<i64>,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

pub type Time = Stamp<0>;
pub type MicroTime = Stamp<6>;

impl<const DIGITS: usize> Stamp<DIGITS> {
    pub fn at(unix_time: u64) -> Self {
        Self { seconds: Some(unix_time as i64), nanos: 0 }
    }
}

impl<const DIGITS: usize> Serialize for Stamp<DIGITS> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(seconds) = self.seconds else { return serializer.serialize_none() };
        let time = Timestamp::new(seconds, self.nanos).map_err(ser::Error::custom)?;
        serializer.collect_str(&format_args!("{time:.DIGITS$}"))
    }
}

impl<'de, const DIGITS: usize> Deserialize<'de> for Stamp<DIGITS> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let digits = text.split_once('.').map_or(0, |(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count());
        if DIGITS > 0 && digits != DIGITS {
            return Err(de::Error::custom(format_args!(
                "the time {text:?} must have {DIGITS} digits after the second"
            )));
        }
        let time: Timestamp = text.parse().map_err(de::Error::custom)?;
        Ok(Self { seconds: Some(time.as_second()), nanos: if DIGITS > 0 { time.subsec_nanosecond() } else { 0 } })
    }
}
