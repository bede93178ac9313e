//! Sizes and durations with units, such as `256MiB` and `500ms`.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A size, written as `256MiB` or `1.5GB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Bytes(pub u64);

/// A length of time, written as `500ms`, `2s`, `5m` or `1h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub Duration);

/// Each unit's name and its size in the smallest unit, largest first.
type Units = &'static [(&'static str, u64)];

const SIZES: Units = &[
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("GB", 1_000_000_000),
    ("MiB", 1 << 20),
    ("MB", 1_000_000),
    ("KiB", 1 << 10),
    ("kB", 1000),
    ("B", 1),
];
const TIMES: Units = &[("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];

fn parse(text: &str, units: Units) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).map(|&(_, scale)| scale as f64);
    let amount = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    amount.filter(|amount| (0.0..1e15).contains(amount)).map(|amount| amount as u64).ok_or_else(|| {
        format!(
            "expected a number with one of the units {}",
            units.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
        )
    })
}

/// Writes `amount` in the largest unit that divides it.
fn show(amount: u64, units: Units, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let (name, scale) = units.iter().find(|(_, scale)| amount.is_multiple_of(*scale)).unwrap_or(&("", 1));
    write!(f, "{}{name}", amount / scale)
}

impl TryFrom<String> for Bytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse(&text, SIZES).map(Self)
    }
}

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse(&text, TIMES).map(Duration::from_millis).map(Self)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(self.0, SIZES, f)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(self.0.as_millis() as u64, TIMES, f)
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        bytes.to_string()
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        time.to_string()
    }
}
