//! The settings with which Parquet files are written, so that every engine reads them rightly.

use deltalake::arrow::datatypes::{DataType, Field, Schema};
use deltalake::parquet::basic::{Compression, ZstdLevel};
use deltalake::parquet::file::metadata::{KeyValue, ParquetMetaData};
use deltalake::parquet::file::properties::{
    EnabledStatistics, WriterProperties, WriterPropertiesBuilder,
};
use deltalake::parquet::schema::types::ColumnPath;

/// Spark takes a file with no such key for one of its own from before 3.0, which used the Julian
/// calendar, and refuses or shifts its old dates.
const SPARK_VERSION: (&str, &str) = ("org.apache.spark.version", "3.0.0");

pub(crate) fn has_calendar_key(footer: &ParquetMetaData) -> bool {
    let mut keys = footer.file_metadata().key_value_metadata().into_iter().flatten();
    keys.any(|pair| pair.key == SPARK_VERSION.0)
}

/// What all our Parquet files need for other engines to read them rightly.
///
/// They have no column index, which is what statistics for each page would write. Trino misnumbers
/// rows when it skips pages by that index, and so applies deletion vectors to the wrong ones. Our own
/// reads of single rows need only the offset index.
pub(crate) fn portable_properties(schema: &Schema) -> WriterPropertiesBuilder {
    let calendar = KeyValue::new(SPARK_VERSION.0.into(), SPARK_VERSION.1.to_owned());
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_key_value_metadata(Some(vec![calendar]));
    // Parquet's bounds leave NaN out, while SQL engines sort it last: they would hide rows.
    for (path, _) in leaves(schema).filter(|(_, leaf)| leaf.is_floating()) {
        properties = properties.set_column_statistics_enabled(path, EnabledStatistics::None);
    }
    properties
}

/// The path and the type of each of Parquet's columns, which are the innermost values.
fn leaves(schema: &Schema) -> impl Iterator<Item = (ColumnPath, &DataType)> {
    schema.fields().iter().flat_map(|field| leaves_of(field, Vec::new()))
}

pub(super) fn leaves_of(field: &Field, mut path: Vec<String>) -> Vec<(ColumnPath, &DataType)> {
    path.push(field.name().clone());
    match field.data_type() {
        DataType::List(element) => leaves_of(element, [path, vec!["list".into()]].concat()),
        DataType::Struct(fields) => {
            fields.iter().flat_map(|field| leaves_of(field, path.clone())).collect()
        }
        leaf => vec![(ColumnPath::new(path), leaf)],
    }
}

/// For a table's own files. A dictionary is of no use where values seldom repeat.
///
/// `huge` names the columns with a huge value. A dictionary, statistics and compression would each hold
/// another copy or two of it in memory.
pub(super) fn data_file_properties(
    schema: &Schema,
    unique_column: Option<&String>,
    huge: &[String],
) -> WriterProperties {
    let mut properties = portable_properties(schema)
        .set_dictionary_page_size_limit(64 << 10)
        .set_data_page_size_limit(512 << 10);
    for (path, leaf) in leaves(schema) {
        let seldom_repeats = leaf.is_floating() || matches!(leaf, DataType::Timestamp(..));
        let is_huge = path.parts().first().is_some_and(|name| huge.contains(name));
        if is_huge {
            properties = properties
                .set_column_statistics_enabled(path.clone(), EnabledStatistics::None)
                .set_column_compression(path.clone(), Compression::UNCOMPRESSED);
        }
        if seldom_repeats || is_huge || unique_column == path.parts().first() {
            properties = properties.set_column_dictionary_enabled(path, false);
        }
    }
    properties.build()
}
