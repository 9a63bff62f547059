//! Stored values as Postgres would write them: the way back, for casting and masking retained rows.

use std::io::Write;

use chrono::DateTime;
use deltalake::arrow::array::{Array, AsArray};
use deltalake::arrow::datatypes::{DataType, Float32Type, Float64Type, TimestampMicrosecondType};
use deltalake::arrow::error::ArrowError;
use deltalake::arrow::util::display::array_value_to_string;

/// `scientific` is Rust's shortest form. Postgres uses an exponent from `digits` digits on.
fn float(scientific: &str, plain: &str, digits: i32) -> String {
    match scientific.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>()))
    {
        Some((mantissa, Ok(exponent))) if !(-4..digits).contains(&exponent) => {
            format!("{mantissa}e{exponent:+03}")
        }
        _ => plain.replace("inf", "Infinity"),
    }
}

fn quoted(element: &[u8], out: &mut Vec<u8>) {
    let is_special = |byte: &u8| b"{},\"\\ \t\n\r\x0b\x0c".contains(byte);
    if !element.is_empty()
        && !element.eq_ignore_ascii_case(b"null")
        && !element.iter().any(is_special)
    {
        return out.extend(element);
    }
    out.push(b'"');
    for &byte in element {
        out.extend(b"\"\\".contains(&byte).then_some(b'\\'));
        out.push(byte);
    }
    out.push(b'"');
}

/// Appends the text of a value that is not NULL.
pub(crate) fn write(column: &dyn Array, row: usize, out: &mut Vec<u8>) -> Result<(), ArrowError> {
    match column.data_type() {
        DataType::Utf8 => out.extend(column.as_string::<i32>().value(row).as_bytes()),
        DataType::Boolean => out.push(if column.as_boolean().value(row) { b't' } else { b'f' }),
        DataType::Binary => write!(out, "\\x{}", array_value_to_string(column, row)?)?,
        DataType::Float32 => {
            let value = column.as_primitive::<Float32Type>().value(row);
            out.extend(float(&format!("{value:e}"), &value.to_string(), 6).as_bytes());
        }
        DataType::Float64 => {
            let value = column.as_primitive::<Float64Type>().value(row);
            out.extend(float(&format!("{value:e}"), &value.to_string(), 15).as_bytes());
        }
        DataType::Timestamp(_, zone) => {
            let micros = column.as_primitive::<TimestampMicrosecondType>().value(row);
            let time = DateTime::from_timestamp_micros(micros).unwrap_or_default();
            let time = time.format("%Y-%m-%d %H:%M:%S%.6f").to_string();
            out.extend(time.trim_end_matches('0').trim_end_matches('.').as_bytes());
            out.extend(zone.iter().flat_map(|_| b"+00"));
        }
        DataType::List(_) => {
            let elements = column.as_list::<i32>().value(row);
            out.push(b'{');
            for element in 0..elements.len() {
                out.extend((element > 0).then_some(b','));
                if elements.is_null(element) {
                    out.extend(b"NULL");
                } else {
                    let mut text = Vec::new();
                    write(&elements, element, &mut text)?;
                    quoted(&text, out);
                }
            }
            out.push(b'}');
        }
        _ => out.extend(array_value_to_string(column, row)?.as_bytes()),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use waldelta_model::ColumnType::{self, *};

    use crate::postgres::values::ColumnBuilder;

    #[test]
    fn a_stored_value_gives_back_the_text_that_it_came_from() {
        let array = |element| Array { element: Box::new(element), delimiter: b',' };
        let cases: [(ColumnType, &[&str]); 10] = [
            (Boolean, &["t", "f"]),
            (Long, &["-7"]),
            (Float, &["0.1", "100000", "1e+06", "-Infinity"]),
            (
                Double,
                &["0", "-0", "0.0001", "1e-05", "123456789012345", "1.5e+15", "1e+300", "NaN"],
            ),
            (Decimal { precision: 6, scale: 2 }, &["-0.50", "10.00"]),
            (Date, &["0001-01-01"]),
            (Timestamp, &["2024-01-02 03:04:00+00", "2024-01-02 03:04:50.12+00"]),
            (TimestampNtz, &["1969-12-31 23:59:59.000001"]),
            (Binary, &["\\x00ff", "\\x"]),
            (array(String), &["{}", r#"{a,NULL,"NULL","","b c","\"\\"}"#]),
        ];
        for (column_type, texts) in cases {
            for text in texts {
                let (mut builder, mut written) = (ColumnBuilder::new(&column_type), Vec::new());
                builder.push(text.as_bytes());
                super::write(&builder.finish().unwrap(), 0, &mut written).unwrap();
                assert_eq!(str::from_utf8(&written), Ok(*text));
            }
        }
    }
}
