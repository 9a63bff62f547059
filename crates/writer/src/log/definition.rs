//! A table's protocol, schema and properties: what we write, and what we refuse.

use std::time::SystemTime;

use deltalake::arrow::datatypes::DataType;
use serde_json::{Value, json};
use waldelta_model::{Column, ColumnType, Mode, Origin, RESCUED, Role, TableLayout, TableSchema};

use super::actions::{Metadata, Protocol, millis};
use super::for_readers::FeedState;
use super::properties::TableProperties;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::rows::arrow_type;

const PIPELINE_PROPERTY: &str = "waldelta.pipeline";
const FORMAT_PROPERTY: &str = "waldelta.format";
/// A plain mirror has the first, so that releases which know no other can go on with it. A table has
/// the third while files have dropped columns, which such a release would show again under a name that returns.
const FORMATS: [&str; 3] = ["1", "2", "3"];
const MODE_PROPERTY: &str = "waldelta.mode";
const VECTORS_PROPERTY: &str = "delta.enableDeletionVectors";
const ROLE: &str = "waldelta.role";
const EARLIER_FORMS: &str = "waldelta.earlier_forms";
const ORIGIN: &str = "waldelta.origin";
const FORMER_NAME: &str = "waldelta.former_name";
const MASK: &str = "waldelta.mask";
const SOURCE_NAME: &str = "waldelta.source_name";

/// Features that ask nothing more of us, as long as no property or column turns them on.
const HONOURED_FEATURES: [&str; 7] = [
    "changeDataFeed",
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
        DataType::Struct(fields) => {
            let fields = fields.iter().map(|field| {
                json!({"name": field.name(), "type": delta_type(field.data_type()), "nullable": true, "metadata": {}})
            });
            json!({"type": "struct", "fields": Vec::from_iter(fields)})
        }
        _ => json!("string"),
    }
}

fn column_type(delta: &Value) -> Option<ColumnType> {
    use ColumnType::*;
    if let Some(element) = delta.get("elementType") {
        return Some(Array { element: column_type(element)?.into(), delimiter: b',' });
    }
    if let Some(fields) = delta["fields"].as_array() {
        let field = |it: &Value| Some((it["name"].as_str()?.to_owned(), column_type(&it["type"])?));
        return fields.iter().map(field).collect::<Option<_>>().map(Struct);
    }
    if let Some(arguments) = delta.as_str()?.strip_prefix("decimal(") {
        let (precision, scale) = arguments.strip_suffix(')')?.split_once(',')?;
        return Some(Decimal {
            precision: precision.parse().ok()?,
            scale: scale.trim().parse().ok()?,
        });
    }
    let plain = [
        Boolean,
        Short,
        Integer,
        Long,
        Float,
        Double,
        Date,
        Timestamp,
        TimestampNtz,
        Binary,
        String,
    ];
    plain.into_iter().find(|candidate| delta_type(&arrow_type(candidate)) == *delta)
}

fn field(column: &Column) -> Value {
    let renamed = column.name != column.source_name;
    let mut metadata = if renamed { json!({SOURCE_NAME: column.source_name}) } else { json!({}) };
    if let Some(name) = &column.former_name {
        metadata[FORMER_NAME] = json!(name);
    }
    if let Some(mask) = &column.mask {
        metadata[MASK] = json!(mask);
    }
    match column.role {
        Role::Source => {}
        Role::Added => metadata[ROLE] = json!("added"),
        Role::Dropped => metadata[ROLE] = json!("dropped"),
    }
    if !column.earlier_forms.is_empty() {
        metadata[EARLIER_FORMS] =
            json!(Vec::from_iter(column.earlier_forms.iter().cloned()).join(","));
    }
    if let Some(Origin { table, attnum }) = column.origin {
        metadata[ORIGIN] = json!(format!("{table}.{attnum}"));
    }
    let data_type = delta_type(&arrow_type(&column.column_type));
    json!({"name": column.name, "type": data_type, "nullable": true, "metadata": metadata})
}

/// The `protocol` and `metaData` actions that are in force.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Definition {
    pub(crate) protocol: Protocol,
    pub(crate) metadata: Metadata,
}

impl Definition {
    pub(crate) fn new(destination: &Destination) -> Self {
        let configuration = [
            (PIPELINE_PROPERTY, destination.owner.pipeline.to_string()),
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
            Protocol { min_reader_version: 1, min_writer_version: 7, ..Default::default() };
        Self { protocol, metadata }
    }

    fn fields(&self) -> Vec<Value> {
        let schema: Option<Value> = serde_json::from_str(&self.metadata.schema_string).ok();
        schema.and_then(|schema| schema["fields"].as_array().cloned()).unwrap_or_default()
    }

    pub(crate) fn has_rescued(&self) -> bool {
        self.fields().iter().any(|field| field["name"] == RESCUED)
    }

    /// All of the table's columns but `_rescued`.
    pub(crate) fn columns(&self) -> Result<Vec<Column>, WriterError> {
        let column = |field: &Value| {
            let (name, text) =
                (field["name"].as_str()?, |key: &str| field["metadata"][key].as_str());
            let origin = |(table, attnum): (&str, &str)| {
                Some(Origin { table: table.parse().ok()?, attnum: attnum.parse().ok()? })
            };
            Some(Column {
                name: name.into(),
                source_name: text(SOURCE_NAME).unwrap_or(name).into(),
                column_type: column_type(&field["type"])?,
                former_name: text(FORMER_NAME).map(Into::into),
                mask: text(MASK).map(Into::into),
                role: match text(ROLE) {
                    Some("added") => Role::Added,
                    Some("dropped") => Role::Dropped,
                    _ => Role::Source,
                },
                earlier_forms: text(EARLIER_FORMS)
                    .into_iter()
                    .flat_map(|all| all.split(','))
                    .map(Into::into)
                    .collect(),
                origin: text(ORIGIN).and_then(|text| text.split_once('.')).and_then(origin),
            })
        };
        let columns: Option<_> =
            self.fields().iter().filter(|field| field["name"] != RESCUED).map(column).collect();
        columns.ok_or_else(|| WriterError::Unsupported { feature: "a column type".into() })
    }

    /// The columns of a table that retains rows, without the derived partition columns.
    pub(crate) fn own_columns(&self) -> Result<Vec<Column>, WriterError> {
        let is_own = |column: &Column| column.role != Role::Source || column.origin.is_some();
        Ok(self.columns()?.into_iter().filter(is_own).collect())
    }

    pub(crate) fn mode(&self) -> Mode {
        let name = self.metadata.configuration.get(MODE_PROPERTY);
        name.and_then(|name| serde_json::from_value(json!(name)).ok()).unwrap_or_default()
    }

    pub(crate) fn is_copy_on_write(&self) -> bool {
        !self.metadata.configuration.contains_key(VECTORS_PROPERTY)
    }

    /// How many of `schema`'s source columns the table lacks. None if its own are not the first ones, or
    /// it is laid out otherwise.
    pub(crate) fn columns_short_of(&self, schema: &TableSchema) -> Option<usize> {
        let is_added = |f: &Value| {
            f["name"] == RESCUED
                || f["metadata"].get(ROLE).is_some()
                || schema.derived_columns().any(|c| f["name"] == *c.name)
        };
        let stored: Vec<_> = self.fields().into_iter().filter(|field| !is_added(field)).collect();
        let alike = |(stored, wanted): (&Value, Value)| {
            let number = |field: &Value| {
                Some(field["metadata"][ORIGIN].as_str()?.split_once('.')?.1.to_owned())
            };
            let origins = number(stored).zip(number(&wanted));
            ["name", "type", "nullable"].iter().all(|&key| stored[key] == wanted[key])
                && origins.is_none_or(|(stored, wanted)| stored == wanted)
        };
        let fits = stored.iter().zip(schema.source_columns().iter().map(field)).all(alike)
            && self.is_laid_out_as(schema);
        schema.source_columns().len().checked_sub(stored.len()).filter(|_| fits)
    }

    /// Whether it has the mode, the added columns, the partitions and the change feed of `schema`.
    pub(crate) fn is_laid_out_as(&self, schema: &TableSchema) -> bool {
        let added = self.fields().into_iter().filter(|field| field["metadata"][ROLE] == "added");
        let partitions = schema.layout.partition_by.iter().map(|p| &p.name);
        self.mode() == schema.mode
            && added
                .map(|field| field["name"].clone())
                .eq(schema.columns_that_are(Role::Added).map(|column| json!(column.name)))
            && self.metadata.partition_columns.iter().eq(partitions)
            && (self.feed_state() != FeedState::Off) == schema.layout.change_feed
    }

    /// The same table with other columns and layout. Comments that somebody put on a column stay.
    pub(crate) fn with_columns(
        &self,
        schema: &TableSchema,
        rescued: bool,
        own: &TableProperties,
    ) -> Self {
        let rescued = rescued.then(|| Column::new(RESCUED, ColumnType::String));
        let added: Vec<_> = schema.derived_columns().chain(rescued).collect();
        let stored = self.fields();
        let with_comment = |mut field: Value| {
            let same = stored.iter().find(|stored| stored["name"] == field["name"]);
            if let Some(comment) = same.and_then(|same| same["metadata"].get("comment")) {
                field["metadata"]["comment"] = comment.clone();
            }
            field
        };
        let fields = schema.columns.iter().chain(&added).map(field).map(with_comment);
        let mut next = self.clone();
        next.metadata.schema_string =
            json!({"type": "struct", "fields": fields.collect::<Vec<_>>()}).to_string();

        let TableLayout { partition_by, copy_on_write, change_feed, .. } = &schema.layout;
        next.metadata.partition_columns = partition_by.iter().map(|p| p.name.clone()).collect();
        let properties = &mut next.metadata.configuration;
        properties.remove(VECTORS_PROPERTY);
        properties.extend((!copy_on_write).then(|| (VECTORS_PROPERTY.into(), "true".into())));
        let format = if own.stale_columns.is_empty() { usize::from(!schema.is_plain()) } else { 2 };
        properties.insert(FORMAT_PROPERTY.into(), FORMATS[format].into());
        properties.remove(MODE_PROPERTY);
        properties.extend(
            schema.mode.retains().then(|| (MODE_PROPERTY.into(), schema.mode.name().into())),
        );
        own.to_configuration(schema.is_plain(), properties);

        // A feature is never dropped: older versions may need it.
        let naive = schema
            .columns
            .iter()
            .any(|c| c.column_type.leaves().contains(&&ColumnType::TimestampNtz));
        let features = [
            ("deletionVectors", !copy_on_write),
            ("timestampNtz", naive),
            ("changeDataFeed", *change_feed),
        ];
        for (feature, _) in features.into_iter().filter(|&(_, needed)| needed) {
            if next.protocol.writer_features.iter().all(|known| known != feature) {
                next.protocol.writer_features.push(feature.into());
                if feature != "changeDataFeed" {
                    next.protocol.min_reader_version = 3;
                    next.protocol.reader_features.push(feature.into());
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

    pub(crate) fn pipeline(&self) -> Option<uuid::Uuid> {
        self.metadata.configuration.get(PIPELINE_PROPERTY)?.parse().ok()
    }

    fn check_format(&self) -> Result<(), WriterError> {
        match self.metadata.configuration.get(FORMAT_PROPERTY) {
            Some(found) if !FORMATS.contains(&found.as_str()) => {
                Err(WriterError::NewerFormat { found: found.clone() })
            }
            _ => Ok(()),
        }
    }

    /// Refuses a table that no pipeline writes, or whose files we would misread.
    pub(crate) fn check_readable(&self, destination: &Destination) -> Result<(), WriterError> {
        if self.pipeline().is_none() {
            return Err(WriterError::ForeignFolder {
                location: destination.folder.location().to_owned(),
            });
        }
        if self
            .metadata
            .configuration
            .get("delta.columnMapping.mode")
            .is_some_and(|mode| mode != "none")
        {
            return Err(WriterError::Unsupported { feature: "column mapping".into() });
        }
        self.check_format()
    }

    /// Refuses a table that is not ours, or that we cannot write correctly.
    pub(crate) fn check_writable(&self, destination: &Destination) -> Result<(), WriterError> {
        let properties = &self.metadata.configuration;
        if self.pipeline() != Some(destination.owner.pipeline) {
            let location = destination.folder.location().to_owned();
            return Err(WriterError::ForeignFolder { location });
        }
        self.check_format()?;
        let refused_property = |(key, value): &(&String, &String)| match key.as_str() {
            "delta.setTransactionRetentionDuration" => true,
            "delta.appendOnly" => value.eq_ignore_ascii_case("true"),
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
            .or_else(|| {
                let invariant = |field: &Value| field["metadata"].get("delta.invariants").is_some();
                self.fields().iter().any(invariant).then(|| "column invariants".into())
            });
        refused.map_or(Ok(()), |feature| Err(WriterError::Unsupported { feature }))
    }
}
