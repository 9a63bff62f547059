//! Each case is a run of events, and what the target must be afterwards.

use waldelta_model::{OnSchemaChange, RowKey, Shaping, Storage, TableName, TableOptions};
use waldelta_wal_reader::Unfit;

use super::*;
use crate::runtime::blocking;

pub(super) fn options(mode: Mode) -> TableOptions {
    TableOptions { shaping: Shaping { mode, ..Shaping::default() }, ..TableOptions::default() }
}

fn definition(oid: Oid) -> Arc<TableDef> {
    Arc::new(TableDef {
        oid,
        name: TableName { schema: "s".into(), table: "t".into() },
        columns: Vec::new(),
        last_attnum: 0,
        dropped_columns: 0,
        key: RowKey::WholeRow,
        key_constraint: None,
        storage: Storage::Heap { relfilenode: 1 },
        membership: String::new(),
    })
}

pub(super) fn covered(mode: Mode, position: Lsn) -> Covered {
    Covered {
        definition: definition(1),
        shaping: options(mode).shaping,
        position,
        timeline: 1,
        stalled: None,
    }
}

pub(super) fn resumed(is_restart: bool) -> Event {
    Event::Resumed {
        is_restart,
        has_other_source: false,
        has_same_options: true,
        takes_new_tables: true,
    }
}

/// The events that a word stands for, in a table of this mode.
pub(super) fn events(word: &str, mode: Mode) -> Vec<Event> {
    let resync = |discards_history, is_named| Event::Resync { discards_history, is_named };
    vec![match word {
        "copy" => {
            return ["start", "read", "stage", "catch_up", "commit"]
                .iter()
                .flat_map(|it| events(it, mode))
                .collect();
        }
        "start" => Event::CopyStarted,
        "read" => Event::CopyRead,
        "stage" => Event::CopyStaged,
        "catch_up" => Event::CaughtUp,
        "commit" => Event::Committed(covered(mode, Lsn(50))),
        "outage" => Event::WriteFailed(Remedy::Replay, "outage".into()),
        "damage" => Event::WriteFailed(Remedy::Rebuild, "damage".into()),
        "lose" => Event::CopyLost("lost".into()),
        "give_way" => Event::CopyGaveWay("lock".into()),
        "disconnect" => Event::Disconnected,
        "reconnect" => resumed(false),
        "restart" => resumed(true),
        "ddl" => Event::SchemaChanged("ddl".into()),
        "drop" => Event::Unfit(Unfit::Unsupported("gone".into())),
        "revoke" => Event::Unfit(Unfit::Forbidden("no grant".into())),
        "seen" => Event::Seen(definition(1)),
        "seen_other" => Event::Seen(definition(2)),
        "ignore" => Event::Ignored,
        "fail" => Event::Failed("fault".into(), Retry::OnRestart),
        "resync" => resync(false, true),
        "repair" => resync(false, false),
        "discard" => resync(true, false),
        "keep_partition" => Event::PartitionsLeft(vec![7], Lsn(20)),
        "checkpoint" => Event::Checkpointed,
        "doubt" => Event::Doubted,
        "forget" => Event::RowsGivenUp,
        "release" => Event::WalReleased,
        "drain" => Event::DrainStarted(Lsn(200)),
        "drained" => Event::Drained,
        other => panic!("{other} is no event"),
    }]
}

/// The state's name, and what else the target has. A word such as `3*lose` is repeated, and `mode=history`
/// and `stop` change the options.
fn outcome(mode: Mode, run: &str) -> String {
    let (mut life, mut options) = (Lifecycle::default(), options(mode));
    for word in run.split(' ') {
        let (times, word) =
            word.split_once('*').map_or((1, word), |(n, word)| (n.parse().unwrap(), word));
        match word {
            "stop" => options.on_schema_change = OnSchemaChange::Stop,
            "pause" => options.paused = true,
            "mode=mirror" => options.shaping.mode = Mode::Mirror,
            _ => {
                let once = Vec::from_iter(word.split('+').flat_map(|word| events(word, mode)));
                for event in std::iter::repeat_n(once, times).flatten() {
                    let facts = Facts {
                        options: &options,
                        is_named: false,
                        is_in_lake: true,
                        checkpoint: Lsn(100),
                    };
                    life = step(life, event, facts).0;
                }
            }
        }
    }
    let state = match &life.state {
        State::Resting(Rest::Failed { retry, .. }) => format!("Failed({retry:?})"),
        State::Resting(rest) => format!("{rest:?}").split(' ').next().unwrap().to_owned(),
        state => format!("{state:?}").split([' ', '(']).next().unwrap().to_owned(),
    };
    let hold = life.retained_wal.as_ref();
    assert!(hold.is_none_or(|hold| hold.lsn == Lsn(100)));
    let marks = [
        (hold.is_some(), " wal"),
        (hold.is_some_and(|hold| hold.may_lack_rows), " doubt"),
        (!life.kept_partitions.is_empty(), " kept"),
        (life.consent.is_some(), " consent"),
    ];
    marks.into_iter().filter(|(has, _)| *has).fold(state, |text, (_, mark)| text + mark)
}

fn check(mode: Mode, cases: &[(&str, &str)]) {
    for (run, expected) in cases {
        assert_eq!(outcome(mode, run), *expected, "{run}");
    }
}

#[test]
fn only_a_table_that_has_gone_with_all_its_changes_is_given_up() {
    check(
        Mode::History,
        &[
            ("copy forget", "Streaming"),
            ("copy drop forget", "Skipped wal"),
            ("copy drop drain drained forget restart seen", "Waiting consent"),
            ("copy drop drain drained forget seen copy", "Streaming"),
        ],
    );
}

#[test]
fn a_finished_copy_outlasts_faults_in_writing_it() {
    check(
        Mode::Mirror,
        &[
            ("copy", "Streaming"),
            ("start lose", "Waiting"),
            ("start disconnect", "Copying"),
            ("start read outage", "Copied"),
            ("start read stage disconnect", "Copied"),
            ("start read stage catch_up outage", "Copied"),
            ("start read stage catch_up outage stage catch_up commit", "Streaming"),
            ("start read 19*outage", "Copied"),
            ("start read 20*outage", "Waiting"),
            ("start read stage catch_up damage", "Waiting"),
            ("start read commit", "Copied"),
            ("start read stage commit", "Replaying"),
        ],
    );
}

#[test]
fn a_copy_that_never_gets_through_fails_its_table() {
    check(
        Mode::Mirror,
        &[
            ("9*start+ddl", "Waiting"),
            ("10*start+ddl", "Failed(OnRestart)"),
            ("20*ddl", "Waiting"),
            ("4*start+give_way", "Waiting"),
            ("5*start+give_way", "Failed(OnRestart)"),
            ("4*start+give_way copy ddl 4*start+give_way", "Waiting"),
            ("5*start+give_way resync start give_way", "Waiting"),
            ("50*start+lose", "Waiting"),
        ],
    );
}

#[test]
fn a_mirror_comes_back_through_a_copy_and_retains_no_wal() {
    check(
        Mode::Mirror,
        &[
            ("copy outage", "Stalled"),
            ("copy outage commit", "Stalled"),
            ("copy outage ddl", "Waiting"),
            ("copy ddl", "Waiting"),
            ("copy stop ddl", "Failed(WhenRebuildsAreAllowed)"),
            ("copy stop ddl seen drop restart", "Failed(WhenRebuildsAreAllowed)"),
            ("copy drop", "Skipped"),
            ("copy drop drain", "Skipped"),
            ("copy drop seen", "Waiting"),
            ("copy stop drop seen_other", "Failed(WhenRebuildsAreAllowed)"),
            ("copy revoke", "Failed(WhenMended)"),
            ("copy revoke seen", "Waiting"),
            ("copy fail seen reconnect", "Failed(OnRestart)"),
            ("copy fail restart", "Waiting"),
            ("copy pause seen", "Skipped"),
            ("ignore seen drop", "Ignored"),
            ("ignore resync", "Waiting"),
        ],
    );
}

#[test]
fn the_rows_of_kept_partitions_go_only_when_an_operator_names_the_table() {
    check(
        Mode::Mirror,
        &[
            ("copy keep_partition checkpoint", "Streaming kept"),
            ("copy keep_partition ddl", "Failed(Never) kept"),
            ("copy keep_partition repair", "Streaming kept"),
            ("copy keep_partition resync", "Waiting"),
        ],
    );
    check(Mode::Append, &[("copy keep_partition checkpoint", "Streaming")]);
    check(
        Mode::History,
        &[
            ("copy keep_partition ddl", "Waiting wal kept"),
            ("copy keep_partition ddl copy", "Streaming"),
        ],
    );
}

#[test]
fn a_history_retains_the_wal_whenever_it_is_out_of_date() {
    check(
        Mode::History,
        &[
            ("start lose", "Waiting"),
            ("copy outage", "Stalled"),
            ("copy ddl", "Waiting wal"),
            ("copy ddl start read stage catch_up", "Committing wal"),
            ("copy ddl copy", "Streaming"),
            ("copy ddl restart", "Waiting wal"),
            ("copy pause seen", "Skipped wal"),
            ("copy fail", "Failed(OnRestart) wal"),
            ("copy fail restart", "Streaming wal"),
            ("copy fail restart release", "Streaming wal"),
            ("copy fail restart commit", "Streaming"),
            ("copy fail release", "Failed(OnRestart)"),
            ("copy ddl start read release", "Waiting"),
            ("copy resync", "Waiting wal doubt"),
            ("copy discard", "Waiting consent"),
            ("copy discard copy", "Streaming"),
            ("copy mode=mirror restart", "Failed(OnRestart) wal"),
            ("copy mode=mirror restart resync drop", "Failed(OnRestart) wal"),
            ("copy mode=mirror restart discard", "Waiting consent"),
        ],
    );
}

#[test]
fn a_copy_that_reads_no_rows_starts_again_once_rows_may_be_missing() {
    check(
        Mode::Append,
        &[
            ("copy ddl start doubt", "Waiting wal doubt"),
            ("copy ddl start read stage catch_up doubt", "Waiting wal doubt"),
            ("copy ddl doubt start doubt", "Copying wal doubt"),
        ],
    );
    check(Mode::History, &[("copy ddl start doubt", "Copying wal doubt")]);
}

#[test]
fn the_last_changes_of_a_dropped_history_are_drained() {
    check(
        Mode::History,
        &[
            ("copy drop", "Skipped wal"),
            ("copy drop drain", "Draining wal"),
            ("copy drop drain drop commit", "Draining"),
            ("copy drop drain drained", "Skipped"),
            ("copy drop drain commit seen", "Waiting wal"),
            ("copy drop drain damage", "Failed(Never) wal"),
            ("copy revoke drain", "Failed(WhenMended) wal"),
        ],
    );
}

#[tokio::test]
async fn a_panic_in_the_writer_fails_the_table_with_the_reason() {
    let error = blocking::<()>(|| panic!("row {} is out of range", 7)).await.unwrap_err();
    assert_eq!(Remedy::of(&error), Remedy::Fail(Retry::OnRestart));
    assert!(error.to_string().contains("row 7 is out of range"), "{error}");
}
