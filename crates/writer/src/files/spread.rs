//! Gathers each partition's rows, so that it gets one file however its rows are scattered.
//!
//! Rows wait in memory, and are split many at a time. Those of a partition that has no open file are set aside
//! in a nameless file in the cache directory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use deltalake::arrow::compute::concat_batches;
use deltalake::arrow::ipc::reader::StreamReader;
use deltalake::arrow::ipc::writer::StreamWriter;
use waldelta_model::Partitioning;

use super::partition;
use crate::destination::Destination;
use crate::error::WriterError;
use crate::log::PartitionValues;
use crate::rows::Rows;

const MOST_BYTES_ASIDE: u64 = 1 << 30;

pub(super) type Share = (PartitionValues, Rows);

pub(super) struct Spread {
    destination: Destination,
    partition_by: Vec<Partitioning>,
    waiting: Vec<Rows>,
    waiting_bytes: usize,
    /// The file, and its length. None while nothing is set aside.
    file: Option<(File, u64)>,
    aside: BTreeMap<PartitionValues, Vec<Range<u64>>>,
}

impl Spread {
    pub(super) fn new(destination: &Destination, partition_by: &[Partitioning]) -> Self {
        let (waiting, waiting_bytes, file, aside) = Default::default();
        let (destination, partition_by) = (destination.clone(), partition_by.to_vec());
        Self { destination, partition_by, waiting, waiting_bytes, file, aside }
    }

    /// Returns the earlier rows, split, if these would make too many wait. Splitting takes two copies.
    pub(super) fn push(&mut self, rows: &Rows) -> Result<Vec<Share>, WriterError> {
        let is_due = self.waiting_bytes + rows.bytes() > self.destination.owner.row_group_bytes / 3;
        let shares = if is_due { self.split_waiting()? } else { Vec::new() };
        self.waiting_bytes += rows.bytes();
        self.waiting.push(rows.clone());
        Ok(shares)
    }

    pub(super) fn split_waiting(&mut self) -> Result<Vec<Share>, WriterError> {
        self.waiting_bytes = 0;
        let all = match &std::mem::take(&mut self.waiting)[..] {
            [] => return Ok(Vec::new()),
            [only] => only.clone(),
            all => Rows(concat_batches(all[0].0.schema_ref(), all.iter().map(|rows| &rows.0))?),
        };
        partition::split(&all, &self.partition_by)
    }

    pub(super) fn set_aside(
        &mut self,
        partition: PartitionValues,
        rows: &Rows,
    ) -> Result<(), WriterError> {
        let mut writer = StreamWriter::try_new(Vec::new(), rows.0.schema_ref())?;
        writer.write(&rows.0)?;
        let place =
            self.append(&writer.into_inner()?).map_err(|e| self.destination.cache_error(&e))?;
        self.aside.entry(partition).or_default().push(place);
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<Range<u64>> {
        let (file, length) = match &mut self.file {
            Some(file) => file,
            none => {
                std::fs::create_dir_all(&self.destination.cache)?;
                none.insert((tempfile::tempfile_in(&self.destination.cache)?, 0))
            }
        };
        file.write_all_at(bytes, *length)?;
        let start = std::mem::replace(length, *length + bytes.len() as u64);
        Ok(start..*length)
    }

    /// Whether all that was set aside should now be taken.
    pub(super) fn is_full(&self) -> bool {
        self.file.as_ref().is_some_and(|(_, length)| *length >= MOST_BYTES_ASIDE)
    }

    pub(super) fn partitions_aside(&self) -> Vec<PartitionValues> {
        self.aside.keys().cloned().collect()
    }

    /// Passes on the partition's rows that were set aside, in their order.
    pub(super) fn take(
        &mut self,
        partition: &PartitionValues,
        mut consume: impl FnMut(&Rows) -> Result<(), WriterError>,
    ) -> Result<(), WriterError> {
        let Some(((file, _), places)) = self.file.as_ref().zip(self.aside.remove(partition)) else {
            return Ok(());
        };
        for place in places {
            let mut bytes = vec![0; (place.end - place.start) as usize];
            file.read_exact_at(&mut bytes, place.start)
                .map_err(|e| self.destination.cache_error(&e))?;
            for batch in StreamReader::try_new(&bytes[..], None)? {
                consume(&Rows(batch?))?;
            }
        }
        self.file.take_if(|_| self.aside.is_empty());
        Ok(())
    }
}
