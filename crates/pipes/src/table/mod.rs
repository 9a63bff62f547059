//! This module writes a pipe's two tables: its rows, and its rejected records.

mod definition;
mod loader;
mod rejected;
mod rows;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use deltalake::arrow::array::{BooleanArray, RecordBatch};
use waldelta_model::{Column, PIPE_JSON_PROPERTY};
use waldelta_state::Tenure;
use waldelta_storage::Folder;
use waldelta_writer::{
    Destination, Effort, Head, Owner, Position, TableWriter, Version, WriterError, check_ownership,
};

pub(crate) use self::definition::Change;
use self::definition::{Definition, PROPERTY};
pub(crate) use self::loader::Loader;
use self::rejected::RejectedTable;
use self::rows::RowWriter;
use self::upkeep::Upkeep;

use crate::definition::{Input, Pipe};
use crate::error::{Error, Result};
use crate::shape::{Columns, Parcel, Shaper, as_configured, fold, is_left_out, span, stored_name};
use crate::step::{Step, rescued_in};

/// Where pipes write.
#[derive(Clone)]
pub(crate) struct Site {
    pub(crate) lake: Folder,
    pub(crate) owner: Arc<Owner>,
    pub(crate) tenure: Tenure,
}

/// A pipe's table as last committed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Standing {
    pub(crate) head: Option<Head>,
    pub(crate) rejected: u64,
}

/// Passes a version's live rows to `consume`, with `columns` and then `_rescued`.
fn read_rows(
    version: &Version,
    columns: &[Column],
    mut consume: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let mut failure = None;
    let read = version.files().try_for_each(|file| {
        version.read(file, columns, true, |rows| {
            consume(rows)
                .map_err(|error| failure = Some(error))
                .map_err(|()| WriterError::Abandoned)
        })
    });
    failure.map_or(read.map_err(Error::from), Err)
}

/// What the lake has of a pipe.
pub(crate) struct Stored {
    destination: Destination,
    version: Option<Version>,
    columns: Vec<Column>,
    definition: Option<Definition>,
}

impl Stored {
    pub(crate) fn find(pipe: &Pipe, site: &Site) -> Result<Self> {
        let destination = Destination::new(site.owner.clone(), &site.lake, &pipe.target());
        let version = Version::open(&destination, None)?;
        let text = version
            .as_ref()
            .filter(|it| it.pipeline() == Some(site.owner.pipeline))
            .and_then(|it| it.property(PROPERTY));
        let definition = text
            .map(Definition::parse)
            .transpose()
            .map_err(|found| WriterError::NewerFormat { found })?;
        if definition.is_none() {
            check_ownership(&destination)?;
        }
        if version.is_some() && definition.is_none() {
            return Err(WriterError::ForeignFolder {
                location: site.lake.child(pipe.target().as_str()).location().into(),
            }
            .into());
        }
        let mut columns = version.as_ref().map(Version::columns).transpose()?.unwrap_or_default();
        columns.retain(|column| column.origin.is_some());
        Ok(Self { destination, version, columns, definition })
    }

    fn row_writer(&self, pipe: &Pipe, position: Position) -> RowWriter {
        let mut rows = RowWriter::new(
            self.destination.clone(),
            self.version.as_ref().map(|it| it.number),
            position,
        );
        let is_hidden = |it: &Column| {
            is_left_out(pipe, &it.name) || as_configured(pipe, it.clone()).mask.is_some()
        };
        rows.hidden = self.columns.iter().map(|it| (it.name.clone(), is_hidden(it))).collect();
        rows
    }

    pub(crate) fn rows(&self) -> u64 {
        self.version.as_ref().map_or(0, Version::rows)
    }

    /// It fails if the table cannot go on under these options.
    pub(crate) fn change(&self, pipe: &Pipe) -> Result<Change> {
        // Without rows, its offsets may still have passed records that were rejected.
        let has_read = self.version.as_ref().is_some_and(|it| it.number > 0)
            && !matches!(pipe.input, Input::Http { .. });
        match self.definition.as_ref().map(|stored| stored.change_to(pipe, &self.columns)) {
            Some(Change::Reload(option)) if self.rows() > 0 || has_read => {
                Err(Error::Stopped(format!(
                    "{option} has changed, and the table's rows lack what that needs. Restore it, or run `waldelta resync {}`",
                    pipe.name
                )))
            }
            Some(Change::None) | None => Ok(Change::None),
            Some(_) => Ok(Change::Rewrite),
        }
    }

    /// Also refuses a table whose rows another engine has changed since our last commit.
    pub(crate) fn position(&self) -> Result<Position> {
        let Some(version) = &self.version else { return Ok(Position::default()) };
        let problem = "another engine has changed its table's rows. `waldelta resync --discard-history` loads it afresh";
        let offsets =
            version.offsets_at(version.number)?.ok_or_else(|| Error::Stopped(problem.into()))?;
        Ok(offsets.into_iter().collect())
    }
}

pub(crate) struct Tables {
    rows: RowWriter,
    rejected: RejectedTable,
    upkeep: [Upkeep; 2],
    standing: Standing,
    /// Whether nothing has been pushed since the last commit.
    is_clean: bool,
}

impl Tables {
    fn new(pipe: &Pipe, site: &Site, mut rows: RowWriter) -> Result<Self> {
        let definition = Definition::of(pipe);
        let is_json = |name: &&String| definition.json.contains(&fold(name));
        let names = rows
            .hidden
            .keys()
            .filter(is_json)
            .cloned()
            .chain(pipe.schema.keys().filter(is_json).map(|it| stored_name(it)));
        let json = std::collections::BTreeSet::from_iter(names);
        rows.properties = vec![
            (PROPERTY, serde_json::json!(definition).to_string()),
            (PIPE_JSON_PROPERTY, serde_json::json!(json).to_string()),
        ];
        rows.order_by = pipe.order_by.as_deref().map(fold);
        let rejected = RejectedTable::open(Destination::new(
            site.owner.clone(),
            &site.lake,
            &pipe.rejected_target(),
        ))?;
        let standing = Standing {
            head: rows.writer.as_ref().and_then(TableWriter::head),
            rejected: rejected.len(),
        };
        let retention: Duration = site.owner.retention;
        let upkeep = [(); 2].map(|()| Upkeep::new(site.tenure.clone(), retention));
        Ok(Self { rows, rejected, upkeep, standing, is_clean: true })
    }

    /// Opens them to go on, after it has brought the table into the form that the options now ask for.
    pub(crate) fn open(
        pipe: &Arc<Pipe>,
        site: &Site,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<(Self, Columns)> {
        let stored = Stored::find(pipe, site)?;
        let position = stored.position()?;
        if stored.change(pipe)? == Change::Rewrite {
            return Self::rewrite(pipe, site, &stored, position, is_stopped);
        }
        let columns = Columns::new(pipe.clone(), stored.columns.clone())?;
        let existing = stored.version.as_ref().filter(|_| !stored.columns.is_empty());
        let mut rows = stored.row_writer(pipe, position);
        if existing.is_some() {
            rows.resume(columns.schema().map_err(|problem| Error::Stopped(problem.clone()))?)?;
        }
        let mut own = Self::new(pipe, site, rows)?;
        if let Ok(schema) = columns.schema() {
            own.rows.shape(schema)?;
        }
        // Readers and SQL find the table with its declared columns before any record comes.
        if stored.version.is_none()
            || columns.schema().is_ok() && columns.all().len() > stored.columns.len()
        {
            own.commit(&Position::default())?;
        }
        Ok((own, columns))
    }

    /// Opens them so that the next commit replaces all their rows. It keeps only the offsets of `position`.
    pub(crate) fn replace(
        pipe: &Arc<Pipe>,
        site: &Site,
        stored: &Stored,
        position: Position,
    ) -> Result<(Self, Columns)> {
        let columns = Columns::new(pipe.clone(), Vec::new())?;
        let mut own = Self::new(pipe, site, stored.row_writer(pipe, position))?;
        if let Ok(schema) = columns.schema() {
            own.rows.shape(schema)?;
        }
        own.rejected.delete_having("")?;
        own.is_clean = false;
        Ok((own, columns))
    }

    fn rewrite(
        pipe: &Arc<Pipe>,
        site: &Site,
        stored: &Stored,
        position: Position,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<(Self, Columns)> {
        tracing::info!(pipe = %pipe.name, "its options have changed; rewriting its table");
        let kept =
            stored.columns.iter().filter(|it| !is_left_out(pipe, &it.name) && stored.rows() > 0);
        let mut columns = Columns::new(pipe.clone(), kept.cloned().collect())?;
        let mut own = Self::new(pipe, site, stored.row_writer(pipe, position))?;
        match columns.schema() {
            Ok(schema) => drop(own.rows.shape(schema)?),
            Err(problem) if stored.rows() > 0 => return Err(Error::Stopped(problem.clone())),
            Err(_) => {}
        }
        let hiding = |it: &waldelta_model::Shaping| {
            (it.columns.clone(), it.exclude_columns.clone(), it.mask.clone())
        };
        let (before, now) =
            (stored.definition.as_ref().map(|it| hiding(&it.shaping)), &pipe.options.shaping);
        if now.hides_any() && before != Some(hiding(now)) {
            own.rejected.withhold_records()?;
        }
        own.rows.are_distinct = true;
        let emit = &mut |step| match step {
            _ if is_stopped() => Err(Error::Interrupted),
            Step::Rejected(all) => Err(Error::Stopped(format!(
                "its table has a row that the new options would reject: {}",
                all[0].reason
            ))),
            step => own.push(step),
        };
        let mut shaper = Shaper {
            pipe,
            columns: &mut columns,
            parcel: Parcel::File { name: "its table", tag: 0 },
            deletes: false,
            emit,
        };
        if let Some(version) = &stored.version {
            read_rows(version, &stored.columns, |rows| shaper.own_rows(&rows, &stored.columns))?;
        }
        own.commit(&Position::default())?;
        own.rows.are_distinct = false;
        Ok((own, columns))
    }

    pub(crate) fn position(&self) -> &Position {
        &self.rows.position
    }

    pub(crate) fn standing(&self) -> Standing {
        Standing {
            head: self.rows.writer.as_ref().and_then(TableWriter::head).or(self.standing.head),
            ..self.standing
        }
    }

    /// How many rows the table will have after the next commit.
    pub(crate) fn staged_rows(&mut self) -> Result<u64> {
        self.rows.stage()?;
        Ok(self.rows.writer.as_ref().map_or(0, TableWriter::staged_rows))
    }

    pub(crate) fn push(&mut self, step: Step) -> Result<()> {
        self.is_clean = false;
        match step {
            Step::Rows(batch) => self.rows.push(batch),
            Step::Rejected(all) => self.rejected.push(&all),
            Step::Delete(Some(span)) => self
                .rows
                .delete(std::slice::from_ref(&span.column), |rows| span.contains(rows))
                .map(drop),
            Step::Delete(None) => {
                self.rows.delete(&[], |rows| Ok(vec![true; rows.num_rows()].into())).map(drop)
            }
        }
    }

    pub(crate) fn commit(&mut self, offsets: &Position) -> Result<()> {
        self.rejected.commit(offsets)?;
        self.standing =
            Standing { head: Some(self.rows.commit(offsets)?), rejected: self.rejected.len() };
        self.is_clean = true;
        Ok(())
    }

    fn each(&mut self) -> impl Iterator<Item = (&mut Upkeep, &mut RowWriter)> {
        self.upkeep.iter_mut().zip([&mut self.rows, &mut self.rejected.rows])
    }

    pub(crate) fn tend(&mut self) -> Result<()> {
        if self.is_clean {
            self.each().try_for_each(|(upkeep, rows)| upkeep.tend(rows))
        } else {
            Ok(())
        }
    }

    /// For a process that is about to end: finishes the routine work that is due.
    pub(crate) fn settle(&mut self) -> Result<()> {
        self.tend()?;
        self.each().try_for_each(|(upkeep, rows)| upkeep.settle(rows))
    }

    /// Removes the rows that have a value in a column, or rescued for it, and the rejected records that have its text.
    /// None if nothing here knows that column.
    pub(crate) fn erase(&mut self, pipe: &Pipe, name: &str, value: &str) -> Result<Option<u64>> {
        let schema = self.rows.writer.as_ref().map(TableWriter::schema);
        let column =
            schema.iter().flat_map(|it| &it.columns).find(|it| fold(&it.name) == fold(name));
        let hasher = pipe
            .hasher
            .as_ref()
            .filter(|it| column.is_some_and(|column| column.mask.as_ref() == Some(&it.mask)));
        let stored = hasher.map_or(value.into(), |it| {
            String::from_utf8_lossy(&(it.hash)(value.as_bytes())).into_owned()
        });
        let equal = column.and_then(|column| span(pipe, column, [Some(&*stored); 2], true).ok());
        let test =
            |rows: &RecordBatch| {
                let own = equal.as_ref().map(|span| span.contains(rows)).transpose()?;
                let is_rescued = |row| {
                    rescued_in(rows, row).iter().any(|it| fold(it.0) == fold(name) && it.1 == value)
                };
                Ok(BooleanArray::from_iter((0..rows.num_rows()).map(|row| {
                    Some(own.as_ref().is_some_and(|it| it.value(row)) || is_rescued(row))
                })))
            };
        let mut removed = self.rows.delete(&Vec::from_iter(column.cloned()), test)?;

        for text in [value, &stored].into_iter().filter(|text| !text.is_empty()) {
            removed += self.rejected.delete_having(text)?;
        }
        let is_known = column.is_some() || removed > 0 || is_left_out(pipe, name);
        self.commit(&Position::default()).map(|()| is_known.then_some(removed))
    }

    /// Call after a commit. Returns how many files it deleted.
    pub(crate) fn maintain(&mut self, effort: Effort) -> Result<usize> {
        self.each().map(|(upkeep, rows)| upkeep.run(rows, effort)).sum()
    }
}
