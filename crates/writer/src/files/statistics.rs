//! Per-file statistics, as the Delta protocol's "Per-file Statistics" defines them. Each bound is
//! true or absent.

use std::collections::BTreeMap;

use chrono::{DateTime, Datelike};
use deltalake::arrow::array::{ArrayRef, StringArray, make_array};
use deltalake::arrow::compute::cast;
use deltalake::arrow::datatypes::{DataType, Decimal128Type, DecimalType, Schema};
use deltalake::parquet::file::metadata::ParquetMetaData;
use deltalake::parquet::file::statistics::Statistics;
use serde_json::value::{RawValue, to_raw_value};
use waldelta_model::{Column, ColumnType};

use super::parquet::leaves_of;
use crate::log::Add;
use crate::rows::arrow_type;

/// Delta's default for `delta.dataSkippingNumIndexedCols`.
const INDEXED_COLUMNS: usize = 32;

/// A double gives back any decimal number of this many digits.
const DOUBLE_DIGITS: u32 = 15;

/// Raw, so that no decimal ever passes through a float.
type Object = BTreeMap<String, Box<RawValue>>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Bound {
    Number(i128),
    Text(String),
}

/// Parquet's own bounds of long strings are cut short and, for the maximum, rounded up.
fn bounds(statistics: &Statistics, data_type: &DataType) -> Option<[Bound; 2]> {
    let big_endian = |bytes: &[u8]| {
        let sign = -i128::from(*bytes.first()? >= 0x80);
        Some(Bound::Number(bytes.iter().fold(sign, |value, &byte| value << 8 | i128::from(byte))))
    };
    let text = |bytes: &[u8]| {
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= 64)?;
        Some(Bound::Text(text.to_owned()))
    };
    Some(match statistics {
        Statistics::Int32(s) => [*s.min_opt()?, *s.max_opt()?].map(|v| Bound::Number(v.into())),
        Statistics::Int64(s) => [*s.min_opt()?, *s.max_opt()?].map(|v| Bound::Number(v.into())),
        Statistics::FixedLenByteArray(s) => {
            [big_endian(s.min_bytes_opt()?)?, big_endian(s.max_bytes_opt()?)?]
        }
        Statistics::ByteArray(s) if *data_type == DataType::Utf8 => {
            [text(s.min_bytes_opt()?)?, text(s.max_bytes_opt()?)?]
        }
        _ => return None,
    })
}

/// The place value of the last significant digit that a double keeps. `unscaled` has no decimal point.
fn last_safe_unit(unscaled: i128) -> i128 {
    let digits = unscaled.unsigned_abs().checked_ilog10().map_or(0, |log| log + 1);
    10i128.pow(digits.saturating_sub(DOUBLE_DIGITS))
}

/// Some readers, such as Trino, parse a decimal bound as a double. So a long bound is cut to the digits
/// that a double keeps, and moved outwards by at least one of those, which is more than a double's error.
fn widened(unscaled: i128, round_up: bool) -> i128 {
    if round_up {
        return -widened(-unscaled, false);
    }
    match last_safe_unit(unscaled) {
        1 => unscaled,
        unit => {
            // The move can add a digit to a negative number.
            let moved = unscaled - unit;
            moved - moved.rem_euclid(unit.max(last_safe_unit(moved)))
        }
    }
}

/// Whether no decimal bound in these statistics has more digits than a double keeps.
pub(crate) fn survive_doubles(statistics: &str, columns: &[Column]) -> bool {
    let all: Object = serde_json::from_str(statistics).unwrap_or_default();
    let is_decimal = |name: &String| {
        let mut named = columns.iter().filter(|column| column.name == *name);
        named.any(|column| {
            matches!(column.column_type, ColumnType::Decimal { .. } | ColumnType::Money { .. })
        })
    };
    let is_short = |bound: &RawValue| {
        let mantissa = bound.get().split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.', '"'], "").trim_matches('0').len() <= DOUBLE_DIGITS as usize
    };
    let sides = ["minValues", "maxValues"].into_iter().filter_map(|side| all.get(side));
    let mut bounds =
        sides.flat_map(|side| serde_json::from_str::<Object>(side.get()).unwrap_or_default());
    bounds.all(|(name, bound)| !is_decimal(&name) || is_short(&bound))
}

fn to_json(bound: Bound, data_type: &DataType, round_up: bool) -> Option<Box<RawValue>> {
    let number = match bound {
        Bound::Text(text) => return to_raw_value(&text).ok(),
        Bound::Number(number) => number,
    };
    // Readers add a millisecond to a maximum, so the very last one is left out as well.
    let time = |millis: i128, format: &str| {
        let time = DateTime::from_timestamp_millis(millis.try_into().ok()?)?;
        let in_range = (time + chrono::TimeDelta::milliseconds(1)).year() <= 9999;
        in_range.then(|| format!("\"{}\"", time.format(format)))
    };
    let millis = (number + if round_up { 999 } else { 0 }).div_euclid(1000);
    let json = match data_type {
        DataType::Date32 => time(number * 86_400_000, "%Y-%m-%d")?,
        DataType::Timestamp(_, Some(_)) => time(millis, "%Y-%m-%dT%H:%M:%S%.3fZ")?,
        DataType::Timestamp(_, None) => time(millis, "%Y-%m-%dT%H:%M:%S%.3f")?,
        DataType::Decimal128(precision, scale) => {
            let bound = widened(number, round_up);
            Decimal128Type::is_valid_decimal_precision(bound, *precision)
                .then(|| Decimal128Type::format_decimal(bound, *precision, *scale))?
        }
        _ => number.to_string(),
    };
    RawValue::from_string(json).ok()
}

/// A file's statistics as JSON. They cover the first columns, those that modes add, and `also`.
pub(crate) fn of_file(
    schema: &Schema,
    metadata: &ParquetMetaData,
    also: Option<&str>,
) -> Option<String> {
    let (mut minima, mut maxima, mut null_counts) = (Object::new(), Object::new(), Object::new());
    let mut leaves = 0;
    for field in schema.fields() {
        let (name, data_type, position) = (field.name(), field.data_type(), leaves);
        leaves += leaves_of(field, Vec::new()).len();
        if position >= INDEXED_COLUMNS && !name.starts_with('_') && also != Some(name) {
            continue;
        }
        let groups = metadata.row_groups().iter().map(|group| {
            let statistics = group.column(position).statistics()?;
            Some((statistics, statistics.null_count_opt()?, group.num_rows() as u64))
        });
        let Some(groups) = groups.collect::<Option<Vec<_>>>().filter(|_| !data_type.is_nested())
        else {
            continue;
        };
        let nulls: u64 = groups.iter().map(|(_, nulls, _)| nulls).sum();
        null_counts.insert(name.clone(), to_raw_value(&nulls).ok()?);
        let with_values = groups.iter().filter(|(_, nulls, rows)| nulls < rows);
        let all: Option<Vec<_>> = with_values.map(|group| bounds(group.0, data_type)).collect();
        let widest = |[a, b]: [Bound; 2], [c, d]: [Bound; 2]| [a.min(c), b.max(d)];
        if let Some([low, high]) = all.and_then(|all| all.into_iter().reduce(widest))
            && let Some(low) = to_json(low, data_type, false)
            && let Some(high) = to_json(high, data_type, true)
        {
            minima.insert(name.clone(), low);
            maxima.insert(name.clone(), high);
        }
    }
    let statistics = BTreeMap::from([
        ("numRecords", to_raw_value(&metadata.file_metadata().num_rows()).ok()?),
        ("minValues", to_raw_value(&minima).ok()?),
        ("maxValues", to_raw_value(&maxima).ok()?),
        ("nullCount", to_raw_value(&null_counts).ok()?),
    ]);
    serde_json::to_string(&statistics).ok()
}

/// No value of this date or time column is later than the result, in microseconds.
pub(crate) fn latest(statistics: &str, column: &str) -> Option<i64> {
    let all: Object = serde_json::from_str(statistics).ok()?;
    let maxima: Object = serde_json::from_str(all.get("maxValues")?.get()).ok()?;
    let text: String = serde_json::from_str(maxima.get(column)?.get()).ok()?;
    let time =
        deltalake::arrow::compute::kernels::cast_utils::string_to_datetime(&chrono::Utc, &text)
            .ok()?;
    // Other engines cut times down to milliseconds.
    Some(time.timestamp_micros() + 1000)
}

/// Two values between which all of a column's lie. None if the file may have a NULL there, or is another
/// engine's, which may have cut its bounds short.
pub(crate) fn extremes(add: &Add, column: &Column) -> Option<ArrayRef> {
    let all: Object =
        serde_json::from_str(add.stats.as_deref().filter(|_| add.path.starts_with("wd-"))?).ok()?;
    let of = |kind: &str| {
        let raw =
            serde_json::from_str::<Object>(all.get(kind)?.get()).ok()?.remove(&column.name)?;
        Some(serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().to_owned()))
    };
    let texts = StringArray::from(vec![of("minValues")?, of("maxValues")?]);
    let values = match arrow_type(&column.column_type) {
        zoned @ DataType::Timestamp(unit, Some(_)) => {
            let naive = cast(&texts, &DataType::Timestamp(unit, None)).ok()?.to_data();
            make_array(naive.into_builder().data_type(zoned).build().ok()?)
        }
        other => cast(&texts, &other).ok()?,
    };
    (of("nullCount")? == "0" && values.null_count() == 0).then_some(values)
}

/// The statistics for the same file under a deletion vector: they may describe deleted rows.
pub(crate) fn loosened(statistics: Option<&str>, rows: u32) -> Option<String> {
    let mut all: Object = statistics.and_then(|s| serde_json::from_str(s).ok()).unwrap_or_default();
    all.insert("numRecords".into(), to_raw_value(&rows).ok()?);
    all.insert("tightBounds".into(), to_raw_value(&false).ok()?);
    serde_json::to_string(&all).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn bound(unscaled: i128, scale: i8, round_up: bool) -> Option<String> {
        let json = to_json(Bound::Number(unscaled), &DataType::Decimal128(38, scale), round_up);
        json.map(|json| json.get().to_owned())
    }

    #[test]
    fn short_decimal_bounds_are_exact_and_one_that_would_overflow_is_absent() {
        assert_eq!(bound(-12_345, 2, false).as_deref(), Some("-123.45"));
        assert_eq!(
            bound(123_456_789_012_345_678, 18, true).as_deref(),
            Some("0.123456789012347000")
        );
        assert_eq!(bound(10i128.pow(38) - 1, 0, true), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn decimal_bounds_stay_true_through_a_double(
            digits in 0..38u32, fraction in prop_oneof![any::<i128>(), -3..3i128], near_power: bool, scale in 0..38i8,
        ) {
            let power = 10i128.pow(digits);
            let value = if near_power { fraction.signum() * power - fraction % 3 } else { fraction % power };
            for round_up in [false, true] {
                let text = bound(value, scale, round_up).unwrap();
                let exact = format!("{:.*}", scale as usize, text.parse::<f64>().unwrap());
                let read: i128 = exact.replace('.', "").parse().unwrap();
                let is_true = if round_up { read >= value } else { read <= value };
                prop_assert!(is_true, "{} for {}", text, value);
                let column = Column::new("d", ColumnType::Decimal { precision: 38, scale: scale as u8 });
                let statistics = format!(r#"{{"minValues": {{"d": {text}}}}}"#);
                prop_assert!(survive_doubles(&statistics, &[column]));
            }
        }
    }
}
