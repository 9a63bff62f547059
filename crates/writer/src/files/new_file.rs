//! What every new data file needs, however its columns are encoded: a name, a writer, and an `add` action.

use std::time::SystemTime;

use deltalake::arrow::datatypes::SchemaRef;
use deltalake::parquet::arrow::ArrowWriter;
use deltalake::parquet::arrow::arrow_writer::ArrowWriterOptions;
use deltalake::parquet::file::metadata::ParquetMetaData;
use deltalake::parquet::file::properties::WriterProperties;
use uuid::Uuid;
use waldelta_model::TableSchema;
use waldelta_storage::Upload;

use super::{StagedFile, statistics};
use crate::destination::{Destination, Reservation};
use crate::error::WriterError;
use crate::log::{Add, CHANGE_FOLDER, PartitionValues, millis};

/// What a file's name says of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Plain,
    /// Sorted by `cluster_by`.
    Sorted,
    /// Sorted, and as large as sorted files get.
    FullySorted,
    /// A huge value, and few other rows. Merging such files would only make them again.
    Huge,
    Changes,
}

impl FileKind {
    fn prefix(self) -> String {
        match self {
            Self::Plain => "wd-".into(),
            Self::Sorted => "wd-sorted-".into(),
            Self::FullySorted => "wd-full-".into(),
            Self::Huge => "wd-huge-".into(),
            Self::Changes => format!("{CHANGE_FOLDER}/wd-"),
        }
    }

    pub(crate) fn of(add: &Add) -> Self {
        let named = [Self::Sorted, Self::FullySorted, Self::Huge]
            .into_iter()
            .find(|kind| add.path.starts_with(&kind.prefix()));
        named.unwrap_or(Self::Plain)
    }
}

/// The time column of `dedupe`, which gets statistics even if it is not among the first columns.
pub(super) fn time_column(schema: &TableSchema) -> Option<&str> {
    schema.window.as_ref().map(|window| &*schema.columns[window.time].name)
}

pub(super) struct NewFile {
    pub(super) fields: SchemaRef,
    pub(super) partition: PartitionValues,
    reservation: Reservation,
}

impl NewFile {
    pub(super) fn create(
        destination: &Destination,
        kind: FileKind,
        partition: &PartitionValues,
        fields: SchemaRef,
        properties: WriterProperties,
    ) -> Result<(Self, ArrowWriter<Upload>), WriterError> {
        let reservation =
            destination.reserve(format!("{}{}.parquet", kind.prefix(), Uuid::new_v4()));
        let options =
            ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        let upload = destination.folder.upload(&reservation.name);
        let parquet = ArrowWriter::try_new_with_options(upload, fields.clone(), options)?;
        Ok((Self { fields, partition: partition.clone(), reservation }, parquet))
    }

    pub(super) fn name(&self) -> &str {
        &self.reservation.name
    }

    /// Call once `footer` has been written to `upload`.
    pub(super) fn stage(
        self,
        upload: &mut Upload,
        footer: &ParquetMetaData,
        time_column: Option<&str>,
    ) -> Result<StagedFile, WriterError> {
        let (size, stats) =
            (upload.finish()?, statistics::of_file(&self.fields, footer, time_column));
        let mut add = Add::new(self.name().to_owned(), size, millis(SystemTime::now()), stats);
        add.partition_values = self.partition;
        Ok(StagedFile::new(add, footer.file_metadata().num_rows() as u32, self.reservation))
    }
}
