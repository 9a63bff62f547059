//! The types of the configuration's values. Each is read from text, ignoring the spaces around it,
//! and its error says what to write instead.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use waldelta_model::{
    Mask, Mode, NewTables, OnPartitionDrop, OnSchemaChange, RefreshMode, Shard, TargetLag,
    TypeOverride,
};
use waldelta_pipeline::OnGap;
use waldelta_pipeline::pipes::{Format, NewColumns, OnChange};

use crate::arguments::LogFormat;

pub(super) const MIB: u64 = 1 << 20;
const LONGEST_DURATION: Duration = Duration::from_secs(100 * 366 * 86_400);
/// Postgres's names have 63 bytes, and the second publication's ends in `_inserts`.
const LONGEST_NAME: usize = 55;

pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    // Lower case makes `M` minutes: nobody means months here.
    match humantime::parse_duration(&text.to_lowercase().replace(' ', "")) {
        Ok(duration) if duration <= LONGEST_DURATION => Ok(duration),
        _ => Err(format!(
            "{text:?} is not a duration of up to 100 years. \
             Write a number and a unit, such as \"500ms\", \"5s\" or \"7d\""
        )),
    }
}

/// A duration such as `5s`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Interval<const LEAST_SECONDS: u64 = 0>(pub(super) Duration);

impl<const LEAST_SECONDS: u64> TryFrom<String> for Interval<LEAST_SECONDS> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let length = duration(text.trim())?;
        if length.as_secs() < LEAST_SECONDS {
            return Err(format!("it must be at least {LEAST_SECONDS}s"));
        }
        Ok(Interval(length))
    }
}

/// A number of bytes, such as `256MiB`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Lag(pub(super) TargetLag);

impl TryFrom<String> for Lag {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Lag(match text.trim().to_lowercase().as_str() {
            "downstream" => TargetLag::Downstream,
            "manual" => TargetLag::Manual,
            _ => TargetLag::Within(
                duration(text.trim())
                    .map_err(|problem| problem + ", or \"downstream\" or \"manual\"")?,
            ),
        }))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Size<const LEAST: u64 = 1>(pub(super) u64);

impl<const LEAST: u64> TryFrom<String> for Size<LEAST> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        match text.parse() {
            Ok(ByteSize(bytes)) if bytes >= LEAST => Ok(Size(bytes)),
            Ok(_) => Err(format!("{text:?} is too small: the least is {}", ByteSize(LEAST))),
            Err(_) => Err(format!(
                "{text:?} is not a size. Write a number and a unit, such as \"256MiB\" or \"10GB\""
            )),
        }
    }
}

/// Bytes in a second, such as `50MiB/s`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Rate(pub(super) u64);

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim().to_lowercase().replace(' ', "");
        let size: Size = text.trim_end_matches("/s").to_owned().try_into()?;
        Ok(Rate(size.0))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Workers(pub(super) usize);

impl TryFrom<String> for Workers {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        match text.parse() {
            Ok(count @ 1..=64) => Ok(Workers(count)),
            _ => Err(format!("{text:?} is not a number from 1 to 64")),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct NonEmpty(pub(super) String);

impl TryFrom<String> for NonEmpty {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim() {
            "" => Err("it is empty".into()),
            text => Ok(NonEmpty(text.into())),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct SlotName(pub(super) String);

impl TryFrom<String> for SlotName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let is_plain = text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'));
        if is_plain && (1..=LONGEST_NAME).contains(&text.len()) {
            return Ok(SlotName(text.into()));
        }
        Err(format!(
            "{text:?} cannot name a replication slot. Use up to {LONGEST_NAME} of a-z, 0-9 and `_`"
        ))
    }
}

/// An address to listen on. A port alone is on loopback.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Listen(pub(super) SocketAddr);

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(port) = text.trim_start_matches("localhost").trim_start_matches(':').parse() {
            return Ok(Listen(SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port)));
        }
        text.parse().map(Listen).map_err(|_| {
            format!(
                "{text:?} is not a port or an address. \
                 Write 9464, or \"0.0.0.0:9464\" for all interfaces"
            )
        })
    }
}

/// One pipeline's share of the tables, such as `1/3`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Share(pub(super) Shard);

impl TryFrom<String> for Share {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let (number, count) = text.split_once('/').unwrap_or_default();
        match (number.trim().parse(), count.trim().parse()) {
            (Ok(number), Ok(count)) if (1..=count).contains(&number) => {
                Ok(Share(Shard { number, count }))
            }
            _ => Err(format!(
                "{text:?} is not a share. Write \"1/3\" for the first of three pipelines"
            )),
        }
    }
}

/// A type that a `numeric` column can have in the lake.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct NumericType(pub(super) TypeOverride);

impl TryFrom<String> for NumericType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        match TypeOverride::try_from(text.to_owned()) {
            Ok(TypeOverride::Timestamp) | Err(_) => Err(format!(
                "{text:?} is not a type for numbers. \
                 Use decimal(p,s) with 0 <= s <= p <= 38, double, long or string"
            )),
            Ok(wanted) => Ok(NumericType(wanted)),
        }
    }
}

/// A list of names. The environment has no lists, so one text with commas is a list too.
#[derive(Default, Deserialize)]
#[serde(from = "WrittenNames")]
pub(super) struct Names(pub(super) Vec<String>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a list of names")]
enum WrittenNames {
    List(Vec<String>),
    WithCommas(String),
}

impl From<WrittenNames> for Names {
    fn from(written: WrittenNames) -> Names {
        match written {
            WrittenNames::List(names) => Names(names),
            WrittenNames::WithCommas(text) => {
                Names(text.split(',').map(|name| name.trim().to_owned()).collect())
            }
        }
    }
}

/// One of a few words, in any letter case.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String", bound = "T: Choice")]
pub(super) struct OneOf<T>(pub(super) T);

pub(super) trait Choice: Copy + 'static {
    const WORDS: &[(&str, Self)];
}

impl<T: Choice> TryFrom<String> for OneOf<T> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        if let Some(&(_, value)) = T::WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text))
        {
            return Ok(OneOf(value));
        }
        let words: Vec<_> = T::WORDS.iter().map(|(word, _)| format!("{word:?}")).collect();
        Err(format!("{text:?} is not one of {}", words.join(", ")))
    }
}

#[derive(Clone, Copy)]
pub(super) struct LogLevel(pub(super) &'static str);

impl Choice for LogLevel {
    const WORDS: &[(&str, Self)] = &[
        ("error", Self("error")),
        ("warn", Self("warn")),
        ("info", Self("info")),
        ("debug", Self("debug")),
    ];
}

impl Choice for LogFormat {
    const WORDS: &[(&str, Self)] = &[("text", Self::Text), ("json", Self::Json)];
}

impl Choice for bool {
    const WORDS: &[(&str, Self)] = &[("true", true), ("false", false)];
}

impl Choice for OnGap {
    const WORDS: &[(&str, Self)] = &[("stop", Self::Stop), ("resync", Self::Resync)];
}

impl Choice for NewTables {
    const WORDS: &[(&str, Self)] = &[("add", Self::Add), ("ignore", Self::Ignore)];
}

impl Choice for OnSchemaChange {
    const WORDS: &[(&str, Self)] = &[("rebuild", Self::Rebuild), ("stop", Self::Stop)];
}

impl Choice for OnPartitionDrop {
    const WORDS: &[(&str, Self)] = &[("delete", Self::Delete), ("keep", Self::Keep)];
}

impl Choice for RefreshMode {
    const WORDS: &[(&str, Self)] =
        &[("auto", Self::Auto), ("incremental", Self::Incremental), ("full", Self::Full)];
}

impl Choice for Mask {
    const WORDS: &[(&str, Self)] = &[("hash", Self::Hash), ("null", Self::Null)];
}

/// `Mode::SoftDelete` has no word: it is written as a mirror with `soft_delete = true`.
impl Choice for Mode {
    const WORDS: &[(&str, Self)] = &[
        ("mirror", Self::Mirror),
        ("append", Self::Append),
        ("changelog", Self::Changelog),
        ("history", Self::History),
    ];
}

impl Choice for Format {
    const WORDS: &[(&str, Self)] = &[
        ("json", Self::Json),
        ("csv", Self::Csv),
        ("parquet", Self::Parquet),
        ("avro", Self::Avro),
        ("debezium", Self::Debezium),
    ];
}

impl Choice for NewColumns {
    const WORDS: &[(&str, Self)] =
        &[("add", Self::Add), ("rescue", Self::Rescue), ("stop", Self::Stop)];
}

impl Choice for OnChange {
    const WORDS: &[(&str, Self)] = &[
        ("stop", Self::Stop),
        ("replace", Self::Replace),
        ("append", Self::Append),
        ("ignore", Self::Ignore),
    ];
}

#[derive(Clone, Copy, Default)]
pub(super) struct SkipsGaps(pub(super) bool);

impl Choice for SkipsGaps {
    const WORDS: &[(&str, Self)] = &[("stop", Self(false)), ("skip", Self(true))];
}
