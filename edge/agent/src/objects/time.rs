//! The two kinds of time in Kubernetes' objects.

use jiff::SignedDuration;
use jiff::civil::DateTime;
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

/// A point in time. In JSON it has `DIGITS` digits after the second.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct Stamp<const DIGITS: usize> {
    /// Protobuf has none where JSON has null.
    #[prost(int64, optional, tag = "1")]
    pub seconds: Option<i64>,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

/// A time in whole seconds.
pub type Time = Stamp<0>;
/// A time in microseconds.
pub type MicroTime = Stamp<6>;

impl<const DIGITS: usize> Stamp<DIGITS> {
    /// Gives the time of a second in Unix time.
    pub fn at(unix_time: u64) -> Self {
        Self { seconds: Some(unix_time as i64), nanos: 0 }
    }

    /// `None` outside the years that RFC 3339 can name, since no client could read that.
    fn in_utc(self) -> Option<DateTime> {
        let fraction = SignedDuration::from_micros(if DIGITS > 0 { i64::from(self.nanos) / 1000 } else { 0 });
        let since_epoch = SignedDuration::from_secs(self.seconds?).checked_add(fraction)?;
        EPOCH.checked_add(since_epoch).ok().filter(|time| time.year() >= 0)
    }

    /// Takes what Go's `time.Parse` takes for RFC 3339. A time with digits after the second must have all of them.
    fn parse(text: &str) -> Option<Self> {
        let (date, rest) = text.split_once('T')?;
        let (clock, zone) = rest.split_at(rest.find(['Z', '+', '-'])?);
        let (clock, fraction) = match clock.split_once(['.', ',']) {
            Some((_, "")) => return None,
            split => split.unwrap_or((clock, "")),
        };
        if !fraction.bytes().all(|byte| byte.is_ascii_digit()) || (DIGITS > 0 && fraction.len() != DIGITS) {
            return None;
        }
        let [year, month, day] = numbers(date, '-', [4, 2, 2])?;
        let [hour, minute, second] = numbers(clock, ':', [2, 2, 2]).or_else(|| numbers(clock, ':', [1, 2, 2]))?;
        let local = DateTime::new(year, month as i8, day as i8, hour as i8, minute as i8, second as i8, 0).ok()?;
        let seconds = local.duration_since(EPOCH).as_secs() - seconds_east(zone)?;
        let nanos = if DIGITS > 0 { fraction.parse::<i32>().ok()? * 1000 } else { 0 };
        Some(Self { seconds: Some(seconds), nanos }).filter(|stamp| stamp.in_utc().is_some())
    }
}

/// Splits `text` into numbers, each with as many digits as its width.
fn numbers<const COUNT: usize>(text: &str, separator: char, widths: [usize; COUNT]) -> Option<[i16; COUNT]> {
    let mut parts = text.split(separator);
    let mut numbers = [0; COUNT];
    for (number, width) in numbers.iter_mut().zip(widths) {
        let digits = parts.next().filter(|it| it.len() == width && it.bytes().all(|byte| byte.is_ascii_digit()))?;
        *number = digits.parse().ok()?;
    }
    parts.next().is_none().then_some(numbers)
}

fn seconds_east(zone: &str) -> Option<i64> {
    let (sign, offset) = match zone.split_at_checked(1)? {
        ("Z", "") => return Some(0),
        ("+", offset) => (1, offset),
        ("-", offset) => (-1, offset),
        _ => return None,
    };
    let [hours, minutes] = numbers(offset, ':', [2, 2])?;
    (hours <= 24 && minutes <= 60).then(|| sign * i64::from(hours * 60 + minutes) * 60)
}

impl<const DIGITS: usize> Serialize for Stamp<DIGITS> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.seconds.is_none() {
            return serializer.serialize_none();
        }
        let time = self.in_utc().ok_or_else(|| ser::Error::custom("a time must be in the years 0 to 9999"))?;
        serializer.collect_str(&format_args!("{time:.DIGITS$}Z"))
    }
}

impl<'de, const DIGITS: usize> Deserialize<'de> for Stamp<DIGITS> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let example = || format!("{EPOCH:.DIGITS$}Z");
        Self::parse(&text).ok_or_else(|| de::Error::custom(format_args!("{text:?} is no time like {}", example())))
    }
}
