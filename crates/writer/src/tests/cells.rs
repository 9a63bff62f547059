//! The writer against a plain map, under random transactions, restarts and maintenance.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::util::display::array_value_to_string;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use waldelta_model::{
    Cell, Column, ColumnType, Lsn, LsnRange, Partitioning, RowKey, TableLayout, TableSchema,
};

use super::destination_in;
use crate::*;

/// Key, a small value and a large one. The large one is a date, so that some values are rescued.
type Row = [Option<String>; 3];

#[derive(Clone, Debug)]
enum Step {
    Insert(u8, Option<u8>, Option<u8>),
    /// The nth row gets a key and a value. Its large value is set, or else left unchanged.
    Update(usize, Option<u8>, Option<u8>, Option<Option<u8>>),
    Delete(usize),
    Truncate,
    Spill,
    Commit,
    Crash(Cache),
    StartCompaction,
    FinishCompaction,
    Vacuum,
}

#[derive(Clone, Copy, Debug)]
enum Cache {
    Kept,
    Deleted,
    Damaged(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let (key, value) = (|| 0..24u8, || proptest::option::weighted(0.8, 0..4u8));
    let large = proptest::option::weighted(0.3, value());
    let new_key = proptest::option::weighted(0.3, key());
    let cache = prop_oneof![
        Just(Cache::Kept),
        Just(Cache::Deleted),
        any::<usize>().prop_map(Cache::Damaged)
    ];
    prop_oneof![
        30 => (key(), value(), value()).prop_map(|(k, v, l)| Step::Insert(k, v, l)),
        30 => (any::<usize>(), new_key, value(), large).prop_map(|(n, k, v, l)| Step::Update(n, k, v, l)),
        10 => any::<usize>().prop_map(Step::Delete),
        1 => Just(Step::Truncate),
        6 => Just(Step::Spill),
        14 => Just(Step::Commit),
        4 => cache.prop_map(Step::Crash),
        4 => Just(Step::StartCompaction),
        3 => Just(Step::FinishCompaction),
        1 => Just(Step::Vacuum),
    ]
}

fn text(value: Option<u8>) -> Option<String> {
    value.map(|value| value.to_string())
}

fn date(value: Option<u8>) -> Option<String> {
    value
        .map(|value| ["2020-01-01", "9999-12-31", "infinity", "12345-01-01"][value as usize].into())
}

fn cells(row: &Row) -> [Cell<'_>; 3] {
    row.each_ref().map(|text| text.as_ref().map_or(Cell::Null, |text| Cell::Text(text.as_bytes())))
}

fn counted(rows: impl IntoIterator<Item = Row>) -> BTreeMap<Row, usize> {
    let mut counts = BTreeMap::new();
    rows.into_iter().for_each(|row| *counts.entry(row).or_default() += 1);
    counts
}

struct Rig {
    destination: Destination,
    schema: Arc<TableSchema>,
    writer: TableWriter,
    changes: Changes,
    compacted: Option<Compacted>,
    committed: Vec<Row>,
    rows: Vec<Row>,
    _directory: tempfile::TempDir,
}

impl Rig {
    fn new(key: RowKey, key_type: ColumnType, layout: TableLayout) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let destination = destination_in(&directory);
        let columns = [("k", key_type), ("v", ColumnType::Long), ("large", ColumnType::Date)]
            .map(|(name, column_type)| Column::new(name, column_type));
        let schema = Arc::new(TableSchema {
            columns: columns.into(),
            key,
            layout,
            mode: Default::default(),
            window: None,
        });
        let mut writer =
            TableWriter::rebuild(&destination, schema.clone(), None, String::new()).unwrap();
        writer.commit(LsnRange { from: Lsn(0), to: Lsn(1) }).unwrap();
        let (changes, committed, rows) = (Changes::new(schema.clone()), vec![], vec![]);
        Self {
            destination,
            schema,
            writer,
            changes,
            compacted: None,
            committed,
            rows,
            _directory: directory,
        }
    }

    fn is_free(&self, key: &Option<String>) -> bool {
        self.schema.key == RowKey::WholeRow || self.rows.iter().all(|row| row[0] != *key)
    }

    /// What Postgres sends of an old row.
    fn identity(&self, row: &Row) -> Row {
        if self.schema.key == RowKey::WholeRow { row.clone() } else { [row[0].clone(), None, None] }
    }

    fn update(&mut self, n: usize, key: Option<u8>, value: Option<u8>, large: Option<Option<u8>>) {
        let old = self.rows[n].clone();
        let key = Some(text(key)).filter(|key| key.is_some() && self.is_free(key));
        let new = [key.unwrap_or(old[0].clone()), text(value), large.map_or(old[2].clone(), date)];
        let mut sent = cells(&new);
        if large.is_none() && old[2].is_some() {
            sent[2] = Cell::Unchanged;
        }
        let identity = self.identity(&old);
        let sends_old = self.schema.key == RowKey::WholeRow || new[0] != old[0];
        self.changes.update(sends_old.then_some(&cells(&identity)), &sent);
        self.rows[n] = new;
    }

    fn spill(&mut self) {
        let changes = std::mem::replace(&mut self.changes, Changes::new(self.schema.clone()));
        self.writer.stage(changes).unwrap();
    }

    fn crash(&mut self, cache: Cache) {
        let head = self.writer.head().unwrap();
        let runs = std::fs::read_dir(&self.destination.cache).into_iter().flatten();
        for path in runs.map(|entry| entry.unwrap().path()) {
            let mut bytes = std::fs::read(&path).unwrap();
            match cache {
                Cache::Kept => continue,
                Cache::Deleted => std::fs::remove_file(path).unwrap(),
                Cache::Damaged(bit) => {
                    let length = bytes.len();
                    bytes[bit / 8 % length] ^= 1 << (bit % 8);
                    std::fs::write(path, bytes).unwrap();
                }
            }
        }
        self.writer = TableWriter::resume(&self.destination, self.schema.clone(), 0).unwrap();
        assert_eq!(self.writer.head(), Some(head));
        (self.changes, self.compacted) = (Changes::new(self.schema.clone()), None);
        self.rows = self.committed.clone();
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Insert(key, value, large) if self.is_free(&text(Some(key))) => {
                let row = [text(Some(key)), text(value), date(large)];
                self.changes.insert(&cells(&row));
                self.rows.push(row);
            }
            Step::Update(n, key, value, large) if !self.rows.is_empty() => {
                self.update(n % self.rows.len(), key, value, large);
            }
            Step::Delete(n) if !self.rows.is_empty() => {
                let old = self.rows.swap_remove(n % self.rows.len());
                self.changes.delete(&cells(&self.identity(&old)));
            }
            Step::Insert(..) | Step::Update(..) | Step::Delete(_) => {}
            Step::Truncate => {
                self.changes.truncate();
                self.rows.clear();
            }
            Step::Spill => self.spill(),
            Step::Commit => {
                self.spill();
                let from = self.writer.head().unwrap().position;
                let head = self.writer.commit(LsnRange { from, to: Lsn(from.0 + 1) }).unwrap();
                assert_eq!(head.rows, self.rows.len() as u64);
                self.committed = self.rows.clone();
                self.assert_equal();
            }
            Step::Crash(cache) => self.crash(cache),
            Step::StartCompaction if self.compacted.is_none() => {
                let planned = self.writer.plan_compaction(Effort::Thorough).unwrap();
                self.compacted = planned.map(|compaction| compaction.run(|| false).unwrap());
            }
            Step::StartCompaction => {}
            Step::FinishCompaction => {
                if let Some(compacted) = self.compacted.take() {
                    self.writer.finish_compaction(compacted).unwrap();
                    self.assert_equal();
                }
            }
            Step::Vacuum => {
                Vacuum::plan(&self.destination, true, u64::MAX).unwrap().execute().unwrap();
                self.assert_equal();
            }
        }
    }

    fn assert_equal(&self) {
        let table = TableVersion::open(&self.destination, None).unwrap();
        let mut found = Vec::new();
        for file in 0..table.file_count() {
            let collect = |rows: Rows| {
                for row in 0..rows.len() {
                    found.push([0, 1, 2].map(|column| {
                        let array = rows.0.column(column);
                        let value =
                            array.is_valid(row).then(|| array_value_to_string(array, row).unwrap());
                        rows.rescued(row).remove(&self.schema.columns[column].name).or(value)
                    }));
                }
                Ok(())
            };
            table.read(file, &self.schema, collect).unwrap();
        }
        assert_eq!(counted(found), counted(self.committed.clone()));
    }
}

fn row(key: u8, value: u8) -> Row {
    [text(Some(key)), text(Some(value)), None]
}

impl Rig {
    fn copy_of(&self, rows: &[Row]) -> StagedCopy {
        let mut builder = RowBuilder::new(&self.schema.columns);
        for row in rows {
            builder.push(|column| cells(row)[column]);
        }
        let mut output = FileWriter::for_copy(&self.destination, &self.schema);
        output.write(&builder.finish().unwrap()).unwrap();
        let files = output.finish().unwrap();
        StagedCopy { files, snapshot: Default::default(), rescued_values: 0 }
    }

    /// Starts a rebuild with a new writer, and stages `copy` and then an update.
    fn stage_copy(&mut self, copy: StagedCopy, updated: &Row) -> Result<(), WriterError> {
        self.writer =
            TableWriter::rebuild(&self.destination, self.schema.clone(), None, String::new())?;
        let mut changes = Changes::copying(self.schema.clone(), copy);
        changes.update(None, &cells(updated));
        self.writer.stage(changes)
    }
}

#[test]
fn a_copy_can_be_staged_again_until_it_is_committed() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _runtime = runtime.enter();
    let range = |to| LsnRange { from: Lsn(0), to: Lsn(to) };
    for copy_on_write in [false, true] {
        let layout = TableLayout { copy_on_write, ..Default::default() };
        let mut rig = Rig::new(RowKey::Unique(vec![0]), ColumnType::Integer, layout);
        let copy = rig.copy_of(&[row(1, 0), row(2, 0), row(3, 0)]);

        // One writer is dropped uncommitted. The next loses its version to another writer, but only
        // after it has ended a row of the copy or, with `copy_on_write`, rewritten the file.
        rig.stage_copy(copy.clone(), &row(1, 1)).unwrap();
        let mut rival = TableWriter::resume(&rig.destination, rig.schema.clone(), 0).unwrap();
        rig.stage_copy(copy.clone(), &row(2, 2)).unwrap();
        rival.commit(range(2)).unwrap();
        assert!(matches!(rig.writer.commit(range(3)), Err(WriterError::Conflict { .. })));
        rig.writer = rival;
        rig.apply(Step::Vacuum);

        rig.stage_copy(copy.clone(), &row(3, 3)).unwrap();
        rig.writer.commit(range(3)).unwrap();
        rig.committed = vec![row(1, 0), row(2, 0), row(3, 3)];
        rig.assert_equal();

        // The table now has the copy's file, unless it was rewritten.
        let again = rig.stage_copy(copy, &row(1, 1));
        assert_eq!(matches!(again, Err(WriterError::Altered { .. })), !copy_on_write);
        let destination = rig.destination.clone();
        drop(rig);
        assert!(destination.staged().is_empty());
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn the_table_equals_a_plain_map_after_each_commit(
        kind in 0..3,
        options in any::<[bool; 4]>(),
        steps in proptest::collection::vec(step(), 1..160),
    ) {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _runtime = runtime.enter();
        let by_value = Partitioning { name: "v".into(), column: 1, unit: None };
        let layout = TableLayout {
            partition_by: Vec::from_iter(options[0].then_some(by_value)),
            cluster_by: Vec::from_iter(options[1].then_some(2)),
            copy_on_write: options[2],
            change_feed: options[3],
        };
        let mut rig = match kind {
            0 => Rig::new(RowKey::Unique(vec![0]), ColumnType::Integer, layout),
            1 => Rig::new(RowKey::Unique(vec![0]), ColumnType::String, layout),
            _ => Rig::new(RowKey::WholeRow, ColumnType::Integer, layout),
        };
        for step in steps.into_iter().chain([Step::Commit]) {
            rig.apply(step);
        }
    }
}
