//! Finds the data files that some readers get wrong. Earlier releases wrote such files, and other
//! engines' compactions can. [`crate::files`] says what each reader needs.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use deltalake::parquet::basic::{LogicalType, TimeUnit, Type};
use deltalake::parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use deltalake::parquet::file::statistics::Statistics;

use super::view::TableView;
use crate::error::WriterError;
use crate::files::{has_calendar_key, scan, statistics};
use crate::threads::two_at_a_time;

/// 1900-01-01, in days since 1970. From then on, Spark's old and new calendars agree on dates and times.
const CALENDARS_AGREE_FROM: i64 = -25_567;

fn may_hold_ancient_time(chunk: &ColumnChunkMetaData) -> bool {
    let units_in_a_day = match chunk.column_descr().logical_type_ref() {
        Some(LogicalType::Date) => 1,
        Some(LogicalType::Timestamp(timestamp)) => match timestamp.unit {
            TimeUnit::MILLIS => 86_400_000,
            TimeUnit::MICROS => 86_400_000_000,
            TimeUnit::NANOS => 86_400_000_000_000,
        },
        _ => return chunk.column_type() == Type::INT96,
    };
    let earliest = match chunk.statistics() {
        Some(all) if all.null_count_opt() == Some(chunk.num_values() as u64) => return false,
        Some(Statistics::Int32(days)) => days.min_opt().map(|&days| i64::from(days)),
        Some(Statistics::Int64(times)) => times.min_opt().copied(),
        _ => None,
    };
    earliest.is_none_or(|earliest| earliest < CALENDARS_AGREE_FROM * units_in_a_day)
}

fn has_misleading_footer(footer: &ParquetMetaData, may_get_vector: bool) -> bool {
    let chunks = || footer.row_groups().iter().flat_map(|group| group.columns());
    may_get_vector && chunks().any(|chunk| chunk.column_index_offset().is_some())
        || !has_calendar_key(footer) && chunks().any(may_hold_ancient_time)
}

impl TableView {
    /// The paths of the files that must be written again for every reader to read them rightly, or to be
    /// rid of a dropped column. It reads each file's footer, and gives up with [`WriterError::Abandoned`] once `cancelled` says so.
    pub fn misread_files(
        &self,
        cancelled: impl Fn() -> bool + Sync,
    ) -> Result<HashSet<String>, WriterError> {
        let found = Mutex::new(HashSet::new());
        two_at_a_time(self.files.iter().map(|file| &file.add).collect(), |add| {
            if cancelled() {
                return Err(WriterError::Abandoned);
            }
            let stats = add.stats.as_deref().unwrap_or_default();
            let footer = scan::footer(&self.destination, add)?;
            let leaves = footer.file_metadata().schema_descr().columns().iter();
            let mut names = leaves.map(|leaf| leaf.path().parts()[0].to_lowercase());
            if names.any(|name| self.properties.stale_columns.contains(&name))
                || has_misleading_footer(&footer, !self.schema.layout.copy_on_write)
                || !statistics::survive_doubles(stats, &self.schema.columns)
            {
                found.lock().unwrap_or_else(PoisonError::into_inner).insert(add.path.clone());
            }
            Ok(())
        })?;
        Ok(found.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}
