//! A table's protocol, schema and properties: what we write, and what we refuse.

use std::time::SystemTime;

use deltalake::arrow::datatypes::DataType;
use serde_json::{Value, json};
use waldelta_model::{Column, ColumnType, RESCUED, TableSchema};

use super::{Metadata, Protocol, millis};
use crate::values::arrow_type;
use crate::{Destination, WriterError};

const PIPELINE_PROPERTY: &str = "waldelta.pipeline";
const FORMAT_PROPERTY: &str = "waldelta.format";
const FORMAT: &str = "1";
const SOURCE_NAME: &str = "waldelta.source_name";

/// Features that ask nothing more of us, as long as no property or column turns them on.
const HONOURED_FEATURES: [&str; 6] = [
    "deletionVectors",
    "timestampNtz",
    "appendOnly",
    "invariants",
    "vacuumProtocolCheck",
    "variantType",
];

fn delta_type(data_type: &DataType) -> Value {
    match data_type {
        DataType::Boolean => json!("boolean"),
        DataType::Int16 => json!("short"),
        DataType::Int32 => json!("integer"),
        DataType::Int64 => json!("long"),
        DataType::Float32 => json!("float"),
        DataType::Float64 => json!("double"),
        DataType::Decimal128(precision, scale) => json!(format!("decimal({precision},{scale})")),
        DataType::Date32 => json!("date"),
        DataType::Timestamp(_, Some(_)) => json!("timestamp"),
        DataType::Timestamp(_, None) => json!("timestamp_ntz"),
        DataType::Binary => json!("binary"),
        DataType::List(element) => {
            json!({"type": "array", "elementType": delta_type(element.data_type()), "containsNull": true})
        }
        _ => json!("string"),
    }
}

fn field(column: &Column) -> Value {
    let renamed = column.name != column.source_name;
    let metadata = if renamed { json!({SOURCE_NAME: column.source_name}) } else { json!({}) };
    let data_type = delta_type(&arrow_type(&column.column_type));
    json!({"name": column.name, "type": data_type, "nullable": true, "metadata": metadata})
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Definition {
    pub(crate) protocol: Protocol,
    pub(crate) metadata: Metadata,
}

impl Definition {
    pub(crate) fn new(destination: &Destination) -> Self {
        let configuration = [
            (PIPELINE_PROPERTY, destination.owner.pipeline.to_string()),
            (FORMAT_PROPERTY, FORMAT.into()),
            ("delta.enableDeletionVectors", "true".into()),
            // The log is ours to clean, together with the data files that it names.
            ("delta.enableExpiredLogCleanup", "false".into()),
        ];
        let metadata = Metadata {
            id: uuid::Uuid::new_v4().to_string(),
            name: None,
            description: None,
            format: json!({"provider": "parquet", "options": {}}),
            schema_string: String::new(),
            partition_columns: Vec::new(),
            configuration: configuration.map(|(key, value)| (key.to_owned(), value)).into(),
            created_time: Some(millis(SystemTime::now())),
        };
        let protocol =
            Protocol { min_reader_version: 3, min_writer_version: 7, ..Default::default() };
        Self { protocol, metadata }
    }

    fn fields(&self) -> Vec<Value> {
        let schema: Option<Value> = serde_json::from_str(&self.metadata.schema_string).ok();
        schema.and_then(|schema| schema["fields"].as_array().cloned()).unwrap_or_default()
    }

    pub(crate) fn has_rescued(&self) -> bool {
        self.fields().iter().any(|field| field["name"] == RESCUED)
    }

    /// How many of `schema`'s columns the table lacks, or None if its own are not the first ones.
    pub(crate) fn columns_short_of(&self, schema: &TableSchema) -> Option<usize> {
        let stored: Vec<_> = self.fields().into_iter().filter(|f| f["name"] != RESCUED).collect();
        let alike = |(stored, wanted): (&Value, Value)| {
            ["name", "type", "nullable"].iter().all(|&key| stored[key] == wanted[key])
        };
        let prefix = stored.iter().zip(schema.columns.iter().map(field)).all(alike);
        schema.columns.len().checked_sub(stored.len()).filter(|_| prefix)
    }

    /// The same table with other columns. Comments that somebody put on a column stay.
    pub(crate) fn with_columns(&self, schema: &TableSchema, rescued: bool) -> Self {
        let name = || RESCUED.to_owned();
        let rescued = rescued.then(|| Column {
            name: name(),
            source_name: name(),
            column_type: ColumnType::String,
        });
        let stored = self.fields();
        let with_comment = |mut field: Value| {
            let same = stored.iter().find(|stored| stored["name"] == field["name"]);
            if let Some(comment) = same.and_then(|same| same["metadata"].get("comment")) {
                field["metadata"]["comment"] = comment.clone();
            }
            field
        };
        let fields = schema.columns.iter().chain(&rescued).map(field).map(with_comment);
        let mut next = self.clone();
        next.metadata.schema_string =
            json!({"type": "struct", "fields": fields.collect::<Vec<_>>()}).to_string();

        let naive = |column: &Column| *column.column_type.scalar() == ColumnType::TimestampNtz;
        let needed =
            [Some("deletionVectors"), schema.columns.iter().any(naive).then_some("timestampNtz")];
        for feature in needed.into_iter().flatten().map(str::to_owned) {
            for list in [&mut next.protocol.reader_features, &mut next.protocol.writer_features] {
                if !list.contains(&feature) {
                    list.push(feature.clone());
                }
            }
        }
        next
    }

    /// Refuses a schema that would make the table unloadable.
    pub(crate) fn validate(&self) -> Result<(), WriterError> {
        let parsed = serde_json::from_str::<deltalake::StructType>(&self.metadata.schema_string);
        parsed.map(drop).map_err(|error| WriterError::Unsupported {
            feature: format!("a schema that Delta readers refuse ({error})"),
        })
    }

    /// Refuses a table that is not ours, or that we cannot write correctly.
    pub(crate) fn check_writable(&self, destination: &Destination) -> Result<(), WriterError> {
        let properties = &self.metadata.configuration;
        if properties.get(PIPELINE_PROPERTY) != Some(&destination.owner.pipeline.to_string()) {
            let location = destination.folder.location().to_owned();
            return Err(WriterError::ForeignFolder { location });
        }
        if let Some(found) = properties.get(FORMAT_PROPERTY).filter(|found| *found != FORMAT) {
            return Err(WriterError::NewerFormat { found: found.clone() });
        }
        let refused_property = |(key, value): &(&String, &String)| match key.as_str() {
            "delta.setTransactionRetentionDuration" => true,
            "delta.appendOnly" | "delta.enableChangeDataFeed" => value.eq_ignore_ascii_case("true"),
            _ => false,
        };
        let features = self.protocol.writer_features.iter();
        let refused = (properties.iter().find(refused_property))
            .map(|(key, _)| format!("the property {key}"))
            .or_else(|| {
                let feature =
                    features.into_iter().find(|f| !HONOURED_FEATURES.contains(&f.as_str()));
                feature.map(|feature| format!("the feature {feature}"))
            })
            .or_else(|| self.metadata.partition_columns.first().map(|_| "partitions".into()))
            .or_else(|| {
                let invariant = |field: &Value| field["metadata"].get("delta.invariants").is_some();
                self.fields().iter().any(invariant).then(|| "column invariants".into())
            });
        refused.map_or(Ok(()), |feature| Err(WriterError::Unsupported { feature }))
    }
}
