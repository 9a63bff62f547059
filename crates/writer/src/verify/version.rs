//! One version of a table, as `verify` reads it.

use waldelta_model::TableSchema;

use super::compare::{Difference, DifferenceKind, key_text};
use crate::destination::Destination;
use crate::error::WriterError;
use crate::files::{FileView, deletion_vector, scan};
use crate::index::KeyDeriver;
use crate::log::{self, Commit, Definition, Snapshot, TableProperties};
use crate::maintenance::TableView;
use crate::modes::Lookup;
use crate::rows::Rows;
use crate::schema::{has_comparable_keys, with_stored};
use crate::threads::block_on;

pub struct TableVersion {
    pub version: u64,
    /// Set if a file has another size than the log says. It is still read, as it is.
    pub damage: Option<String>,
    destination: Destination,
    definition: Definition,
    properties: TableProperties,
    files: Vec<FileView>,
}

impl TableVersion {
    /// `version`, with whatever other engines committed directly after it: readers see that too.
    pub fn open(destination: &Destination, version: Option<u64>) -> Result<Self, WriterError> {
        let mut version = version;
        while let Some(next) = version.map(|version| version + 1)
            && block_on(Commit::read(destination, next))?.is_some_and(|c| c.provenance.is_none())
        {
            version = Some(next);
        }
        let snapshot = Snapshot::load(destination, version)?;
        let Snapshot { version, definition, properties, files: stored, .. } =
            snapshot.ok_or_else(|| WriterError::damaged("there is no Delta log"))?;
        let listed = block_on(destination.folder.list())?;
        let descriptors: Vec<_> =
            stored.iter().map(|(add, _)| add.deletion_vector.as_ref()).collect();
        let (vectors, mut files, mut damage) =
            (deletion_vector::read(destination, &descriptors)?, Vec::new(), None);
        for ((mut add, rows), deleted) in stored.into_iter().zip(vectors) {
            let name = log::stored_name(&add.path);
            if let Ok(found) = listed.binary_search_by(|entry| entry.name.cmp(&name))
                && std::mem::replace(&mut add.size, listed[found].size) != add.size
            {
                damage = Some(format!("{name} has been overwritten"));
            }
            let rows = rows.map_or_else(|| scan::count_rows(destination, &add), Ok)? as u32;
            files.push(FileView { add, rows, deleted });
        }
        Ok(Self {
            version,
            damage,
            destination: destination.clone(),
            definition,
            properties,
            files,
        })
    }

    pub fn has_columns_of(&self, schema: &TableSchema) -> bool {
        self.definition.columns_short_of(schema) == Some(0)
    }

    pub fn columns(&self) -> Result<Vec<waldelta_model::Column>, WriterError> {
        self.definition.columns()
    }

    /// Leaves out closed versions, tombstones and superseded entries.
    pub fn current_rows(self, schema: &TableSchema) -> Result<Self, WriterError> {
        let (destination, properties) = (self.destination.clone(), self.properties.clone());
        let view =
            TableView { destination, schema: schema.clone().into(), properties, files: self.files };
        let past = view.past_rows()?;
        let mut files = view.files;
        files.iter_mut().zip(past).for_each(|(file, past)| file.deleted |= past);
        Ok(Self { files, ..self })
    }

    /// How many rows have this value in this column.
    pub fn count(
        &self,
        column: &waldelta_model::Column,
        value: &str,
        format: crate::rows::TextFormat,
    ) -> Result<u64, WriterError> {
        let (columns, test) =
            (std::slice::from_ref(column), crate::maintenance::has_value(column, value, format)?);
        let count = |file: &FileView| {
            Ok((scan::select(&self.destination, &file.add, columns, &test)? - &file.deleted).len())
        };
        self.files.iter().map(count).sum()
    }

    pub fn file_count(&self) -> usize {
        self.files.len()
    }

    pub fn rows(&self) -> u64 {
        self.files.iter().map(|file| file.live().len()).sum()
    }

    /// Passes the rows of one of the files to `consume`.
    pub fn read(
        &self,
        file: usize,
        schema: &TableSchema,
        consume: impl FnMut(Rows) -> Result<(), WriterError>,
    ) -> Result<(), WriterError> {
        let FileView { add, deleted, .. } = &self.files[file];
        scan::read_live_rows(&self.destination, add, deleted, &schema.columns, consume)
    }

    /// The keys of an `append` table: those of `dedupe`, or else the primary one. None if not all rows have them.
    pub fn keys(&self, schema: &TableSchema) -> Result<Option<KeySet>, WriterError> {
        if !has_comparable_keys(&*with_stored(schema, &self.definition.own_columns()?, true)?) {
            return Ok(None);
        }
        let positions = schema
            .window
            .as_ref()
            .map_or_else(|| schema.key_columns(), |window| window.key.clone());
        let (keys, mut lookup) = (
            KeyDeriver::over(schema, positions.clone(), self.destination.owner.pipeline),
            Lookup::default(),
        );
        lookup.open(&self.destination, self.files.iter().map(|file| &file.add).zip(0..), &keys)?;
        Ok(Some(KeySet { keys, positions, lookup, files: self.files.clone() }))
    }
}

pub struct KeySet {
    keys: KeyDeriver,
    positions: Vec<usize>,
    lookup: Lookup,
    files: Vec<FileView>,
}

impl KeySet {
    /// The first `most` of the source's rows whose key the table lacks.
    pub fn missing(&self, rows: &Rows, most: usize) -> Result<Vec<Difference>, WriterError> {
        let found = self.lookup.newest(&self.keys.of_rows(rows)?, |entry| {
            !self.files[entry.file as usize].deleted.contains(entry.row)
        });
        let difference = |row: usize| {
            let named = self.keys.columns.iter().zip(&self.positions);
            let key = named
                .map(|(column, &position)| {
                    (column.source_name.clone(), key_text(rows, position, row))
                })
                .collect();
            Difference { kind: DifferenceKind::Missing, key, columns: Vec::new() }
        };
        Ok((0..rows.len()).filter(|&row| found[row].is_none()).take(most).map(difference).collect())
    }
}
