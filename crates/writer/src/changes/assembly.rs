//! Makes one copy of files that were read at several snapshots, maybe by several processes.

use std::collections::HashMap;
use std::sync::Arc;

use deltalake::arrow::array::ArrayRef;
use serde::{Deserialize, Serialize};
use waldelta_model::{Column, Role, Stamp, TableSchema};

use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{Donor, FileWriter, Files, StagedFile, scan, transplant};
use crate::index::KeyDeriver;
use crate::log::Add;
use crate::rows::Rows;
use crate::threads::block_on;

/// What another process must know of a staged file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedFile {
    add: Add,
    rows: u32,
    has_rescued: bool,
}

impl SavedFile {
    pub fn of(file: &StagedFile) -> Self {
        Self { add: file.add.clone(), rows: file.rows, has_rescued: file.has_rescued }
    }

    pub fn rows(&self) -> u64 {
        self.rows.into()
    }
}

/// The files that a table's folder has.
pub struct FolderListing {
    destination: Destination,
    sizes: HashMap<String, u64>,
}

impl FolderListing {
    pub fn of(destination: &Destination) -> Result<Self, WriterError> {
        let sizes = block_on(destination.folder.list())?.into_iter().map(|it| (it.name, it.size));
        Ok(Self { destination: destination.clone(), sizes: sizes.collect() })
    }

    /// None if the file is gone, or has another size.
    pub fn stage(&self, saved: &SavedFile) -> Option<StagedFile> {
        self.sizes.get(&saved.add.path).filter(|&&size| size == saved.add.size)?;
        let reservation = self.destination.reserve(saved.add.path.clone());
        Some(StagedFile {
            has_rescued: saved.has_rescued,
            ..StagedFile::new(saved.add.clone(), saved.rows, reservation)
        })
    }
}

pub struct Assembly {
    destination: Destination,
    schema: Arc<TableSchema>,
    /// The snapshot that the whole copy stands for.
    snapshot: Stamp,
    files: Files,
}

impl Assembly {
    pub fn new(destination: &Destination, schema: Arc<TableSchema>, snapshot: Stamp) -> Self {
        Self { destination: destination.clone(), schema, snapshot, files: Files::none(destination) }
    }

    fn keys(&self) -> KeyDeriver {
        KeyDeriver::new(&self.schema, self.destination.owner.pipeline)
    }

    /// Files of an earlier snapshot are written again if their rows say which snapshot they are of.
    pub fn add(&mut self, files: &[StagedFile], is_earlier: bool) -> Result<(), WriterError> {
        let mut stamps = Rows::nulls(&self.schema.columns, 1)?;
        stamps.stamp(&self.schema, |_| self.snapshot)?;
        let donor = |(column, value): (&Column, &ArrayRef)| match column.role == Role::Added
            && value.is_valid(0)
        {
            true => Donor::Constant(value.clone(), Default::default()),
            false => Donor::Column(column.name.clone()),
        };
        let donors = Vec::from_iter(self.schema.columns.iter().zip(stamps.0.columns()).map(donor));
        if !is_earlier || donors.iter().all(|donor| matches!(donor, Donor::Column(_))) {
            self.files.extend(files.to_vec());
            return Ok(());
        }
        // A stamp may decide a row's partition.
        let is_partitioned = !self.schema.layout.partition_by.is_empty();
        for file in files {
            let new = if is_partitioned {
                None
            } else {
                transplant(&self.destination, &file.add, &self.schema, &donors)?
            };
            let new = match new {
                Some(new) => vec![StagedFile { run: file.run.clone(), ..new }],
                None => self.stamped(file)?,
            };
            self.files.extend(new);
        }
        Ok(())
    }

    fn stamped(&self, file: &StagedFile) -> Result<Vec<StagedFile>, WriterError> {
        let mut output = FileWriter::for_copy(&self.destination, &self.schema);
        scan::read_file(&self.destination, &file.add, &self.schema.columns, None, |mut rows| {
            rows.stamp(&self.schema, |_| self.snapshot)?;
            output.write(&rows)
        })?;
        output.finish()
    }

    /// Leaves out every row so far that has the key of one of `rows`.
    pub fn supersede(&mut self, rows: &Rows) -> Result<(), WriterError> {
        let keys = self.keys();
        let mut wanted = keys.of_rows(rows)?;
        // A row that moved between two snapshots is there twice.
        while !wanted.is_empty() {
            let found = self.files.delete_if_present(&keys, &wanted)?;
            wanted = wanted
                .into_iter()
                .zip(found)
                .filter_map(|(key, found)| found.map(|_| key))
                .collect();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<StagedFile>, WriterError> {
        match self.schema.mode.only_grows() {
            // Such a table has no deletion vectors.
            true => self.files.rewrite(&self.schema, |file| !file.deleted.is_empty())?,
            false => self.files.load_all(&self.keys())?,
        }
        Ok(self.files.into_staged())
    }
}
