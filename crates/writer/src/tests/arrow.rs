//! The writer as a source other than Postgres uses it: from Arrow alone, under named inputs.

use std::sync::Arc;

use deltalake::arrow::array::{
    ArrayRef, AsArray, BooleanArray, Int32Array, Int64Array, RecordBatch, StringArray,
};
use deltalake::arrow::datatypes::Int64Type;
use deltalake::arrow::util::display::array_value_to_string;
use serde_json::{Value, json};
use waldelta_model::{
    Column, ColumnType, Lsn, LsnRange, Mode, RowKey, Stamp, TableLayout, TableSchema,
};

use super::destination_in;
use crate::Operation::{Delete, Insert, Replace, Update};
use crate::*;

fn schema(mode: Mode) -> Arc<TableSchema> {
    let own = [Column::new("id", ColumnType::Long), Column::new("name", ColumnType::String)];
    let (columns, key) =
        ([own.into(), mode.added_columns(false)].concat(), RowKey::Unique(vec![0]));
    let layout = TableLayout { copy_on_write: mode == Mode::Append, ..Default::default() };
    Arc::new(TableSchema { columns, key, layout, mode, window: None })
}

fn batch(columns: &[(&str, ArrayRef)]) -> RecordBatch {
    RecordBatch::try_from_iter(columns.to_vec()).unwrap()
}

fn ids(ids: &[i64]) -> (&'static str, ArrayRef) {
    ("id", Arc::new(Int64Array::from(ids.to_vec())))
}

/// In another order than the table's, since columns go by name.
fn rows(keys: &[i64], names: &[&str]) -> RecordBatch {
    batch(&[("name", Arc::new(StringArray::from(names.to_vec()))), ids(keys)])
}

/// All in one transaction.
fn changes(
    mode: Mode,
    transaction: u64,
    operations: &[Operation],
    new: RecordBatch,
    old: &[i64],
) -> ArrowChanges {
    let stamp = Stamp { lsn: Lsn(transaction), time: transaction as i64 };
    let operations = operations.iter().map(|&operation| (operation, stamp));
    ArrowChanges::new(schema(mode), operations, Some(&new), Some(&batch(&[ids(old)]))).unwrap()
}

/// The current rows, sorted, each as `id=name`.
fn current_rows(destination: &Destination, mode: Mode) -> Vec<String> {
    let (schema, mut found) = (schema(mode), Vec::new());
    let table = TableVersion::open(destination, None).unwrap().current_rows(&schema).unwrap();
    for file in 0..table.file_count() {
        let collect = |rows: Rows| {
            let text =
                |column, row| array_value_to_string(rows.as_arrow().column(column), row).unwrap();
            found.extend((0..rows.len()).map(|row| format!("{}={}", text(0, row), text(1, row))));
            Ok(())
        };
        table.read(file, &schema, collect).unwrap();
    }
    found.sort();
    found
}

/// The actions of one kind in a commit.
fn logged(directory: &tempfile::TempDir, version: u64, kind: &str) -> Vec<Value> {
    let path = directory.path().join(format!("lake/t/_delta_log/{version:020}.json"));
    let lines = std::fs::read_to_string(path).unwrap();
    let actions = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    actions.filter_map(|action| action.get(kind).cloned()).collect()
}

fn at(offsets: &[(&str, u64)]) -> Position {
    offsets.iter().copied().collect()
}

fn create(destination: &Destination, mode: Mode) -> TableWriter {
    TableWriter::open_for_copy(destination, schema(mode), None, String::new()).unwrap()
}

#[test]
fn a_table_is_written_from_arrow_under_two_inputs_and_reopened() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _runtime = runtime.enter();
    for mode in [Mode::Mirror, Mode::SoftDelete, Mode::History, Mode::Changelog] {
        let directory = tempfile::tempdir().unwrap();
        let destination = destination_in(&directory);
        let mut writer = create(&destination, mode);
        let first = rows(&[0, 1, 2, 3], &["kept", "a", "b", "c"]);
        writer.stage_arrow(changes(mode, 1, &[Insert; 4], first, &[])).unwrap();
        writer.commit_at(&at(&[("orders/0", 2), ("orders/1", 1)])).unwrap();

        let second = rows(&[1, 4, 5], &["A", "b", "new"]);
        let second = changes(mode, 2, &[Update, Replace, Delete, Update], second, &[2, 3]);
        writer.stage_arrow(second.tolerating_absent_rows()).unwrap();
        writer.commit_at(&at(&[("orders/1", 5)])).unwrap();
        assert_eq!(
            logged(&directory, 1, "txn"),
            [
                json!({"appId": "test-0/orders/0", "version": 2}),
                json!({"appId": "test-0/orders/1", "version": 5})
            ]
        );

        // The position must outlast a compaction, and the removal of the commits that set it.
        let compaction = writer.plan_compaction(Effort::Purge).unwrap().unwrap();
        writer.finish_compaction(compaction.run(|| false).unwrap()).unwrap();
        Vacuum::plan(&destination, true, u64::MAX).unwrap().execute().unwrap();
        assert!(!has_version(&destination, 1).unwrap());

        let mut writer = TableWriter::resume(&destination, schema(mode), 0).unwrap();
        assert_eq!(*writer.position(), at(&[("orders/0", 2), ("orders/1", 5)]), "{mode:?}");
        assert_eq!(current_rows(&destination, mode), ["0=kept", "1=A", "4=b", "5=new"], "{mode:?}");

        let third = changes(mode, 3, &[Insert], rows(&[9], &["z"]), &[]);
        writer.stage_arrow(third.after_truncate(Stamp { lsn: Lsn(3), time: 3 })).unwrap();
        writer.commit_at(&at(&[("orders/0", 4)])).unwrap();
        assert_eq!(current_rows(&destination, mode), ["9=z"], "{mode:?}");

        let back = writer.commit_at(&at(&[("orders/0", 9), ("orders/1", 4)]));
        assert!(matches!(back, Err(WriterError::Altered { .. })));
    }
}

#[test]
fn an_lsn_is_one_txn_action_and_a_rebuild_forgets_other_inputs() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _runtime = runtime.enter();
    let (directory, mode) = (tempfile::tempdir().unwrap(), Mode::Mirror);
    let destination = destination_in(&directory);
    let reopened = || TableWriter::resume(&destination, schema(mode), 0).unwrap();
    create(&destination, mode).commit_at(&at(&[("events", 3)])).unwrap();
    assert_eq!(stored_position(&destination).unwrap(), None);

    let mut output = FileWriter::for_copy(&destination, &schema(mode));
    output.write(&Rows::from_arrow(&schema(mode), &rows(&[1], &["a"])).unwrap()).unwrap();
    let files = output.finish().unwrap();
    let copy = StagedCopy { files, snapshot: Stamp::default(), rescued_values: 0 };
    let mut writer = create(&destination, mode);
    writer.stage_arrow(ArrowChanges::copying(schema(mode), copy).unwrap()).unwrap();
    writer.commit(LsnRange { from: Lsn(0), to: Lsn(7) }).unwrap();
    assert_eq!(logged(&directory, 1, "txn"), [json!({"appId": "test-0", "version": 7})]);
    assert_eq!(logged(&directory, 1, "metaData")[0]["configuration"].get("waldelta.inputs"), None);
    assert_eq!(*reopened().position(), Lsn(7).into());
    assert_eq!(reopened().head().unwrap().position, Lsn(7));
    assert_eq!(current_rows(&destination, mode), ["1=a"]);

    create(&destination, mode).commit_at(&at(&[("events", 1)])).unwrap();
    assert_eq!(*reopened().position(), at(&[("events", 1)]));
}

#[test]
fn batches_that_do_not_fit_the_table_or_the_operations_are_refused() {
    let name = || ("name", Arc::new(StringArray::from(vec!["a"])) as ArrayRef);
    let narrow = ("id", Arc::new(Int32Array::from(vec![1])) as ArrayRef);
    let null = ("id", Arc::new(Int64Array::from(vec![None])) as ArrayRef);
    let cases = [
        (Mode::Mirror, Insert, vec![ids(&[1])], "\"name\" is missing"),
        (Mode::Mirror, Insert, vec![narrow, name()], "is Int32, and not Int64"),
        (Mode::Mirror, Insert, vec![null, name()], "has a NULL"),
        (Mode::Mirror, Insert, vec![ids(&[1]), name(), ("x", name().1)], "\"x\" is not among"),
        (Mode::Mirror, Replace, vec![ids(&[1]), name()], "need 1 new and 1 old rows"),
        (Mode::Append, Update, vec![ids(&[1]), name()], "only inserts"),
    ];
    for (mode, operation, columns, expected) in cases {
        let operations = [(operation, Stamp::default())];
        let refused = ArrowChanges::new(schema(mode), operations, Some(&batch(&columns)), None);
        let message = refused.err().unwrap().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn rows_that_are_deleted_while_their_files_are_joined_stay_deleted() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _runtime = runtime.enter();
    let (directory, mode) = (tempfile::tempdir().unwrap(), Mode::Append);
    let destination = destination_in(&directory);
    let (mut writer, mut end) = (create(&destination, mode), 0);
    for (number, count) in (0..).zip([33_000, 9, 33_000, 33_000, 9, 33_000, 9, 33_000]) {
        let (keys, mut output) = (Vec::from_iter(end..end + count), writer.file_writer());
        let new = rows(&keys, &vec!["a"; keys.len()]);
        output.write(&Rows::from_arrow(&schema(mode), &new).unwrap()).unwrap();
        writer.stage_written(output).unwrap();
        writer.commit_at(&at(&[("events", number)])).unwrap();
        end += count;
    }

    let compacted = writer.plan_compaction(Effort::Routine).unwrap().unwrap().run(|| false);
    let doomed = [0, 33_001, 70_000];
    let is_doomed = |rows: &RecordBatch| {
        let ids = rows.column(0).as_primitive::<Int64Type>();
        Ok(BooleanArray::from_unary(ids, |id| doomed.contains(&id)))
    };
    writer.stage_deletion(&schema(mode).columns[..1], is_doomed).unwrap();
    writer.commit_at(&at(&[("events", 9)])).unwrap();
    let version = writer.finish_compaction(compacted.unwrap()).unwrap().unwrap().version;

    let rows_of = |add: Value| {
        serde_json::from_str::<Value>(add["stats"].as_str().unwrap()).unwrap()["numRecords"].clone()
    };
    let sizes = Vec::from_iter(logged(&directory, version, "add").into_iter().map(rows_of));
    // The deletion has replaced two large files and a small one. The other large ones are joined.
    assert_eq!(sizes, [3 * 33_000, 2 * 9]);
    let kept = (0..end).filter(|id| !doomed.contains(id));
    let mut expected = Vec::from_iter(kept.map(|id| format!("{id}=a")));
    expected.sort();
    assert!(current_rows(&destination, mode) == expected);
}
