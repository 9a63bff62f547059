//! Drives [`step`] and [`Progress`] through seeded runs of changes, DDL, slow and failing commits, and
//! crashes, against a model of source, lake and checkpoint. After each move:
//!
//! - A Delta table has each transaction up to its position once, and no other.
//! - The slot is behind the checkpoint, which is behind each table that it says is up to date.
//! - The slot keeps the WAL for all that a history lacks.
//! - A version that a cut would take is the source's table at the end of that batch.

use std::collections::VecDeque;

use waldelta_model::TableName;
use waldelta_state::Retained;

use super::tests::{covered, events, options, resumed};
use super::*;

const MODES: [Mode; 3] = [Mode::Mirror, Mode::History, Mode::Append];

/// Transactions are numbered from 1, and each ends at its number. A table's rows are those that changed it.
type Rows = Vec<u64>;

/// What a crash leaves.
#[derive(Default)]
struct Durable {
    /// For each transaction, which tables it changed.
    wal: Vec<[bool; 3]>,
    /// For each table and version: its position and its rows.
    lake: [Vec<(u64, Rows)>; 3],
    checkpoint: u64,
    records: [Option<TargetRecord>; 3],
    slot: u64,
}

impl Durable {
    fn source(&self, table: usize, at: u64) -> Rows {
        (1..=at).filter(|&lsn| self.wal[lsn as usize - 1][table]).collect()
    }

    fn head(&self, table: usize) -> (u64, Rows) {
        self.lake[table].last().cloned().unwrap_or_default()
    }

    fn has_all(&self, table: usize, until: u64) -> bool {
        self.head(table).1.starts_with(&self.source(table, until))
    }
}

#[derive(Default)]
struct Table {
    life: Lifecycle,
    progress: Progress,
    /// What its next commit would hold, and the position up to which it skips transactions.
    rows: Rows,
    position: u64,
    is_dirty: bool,
    commits: VecDeque<(BatchNumber, u64, Rows)>,
    spool: Option<Rows>,
    snapshot: u64,
}

struct Model {
    seed: u64,
    durable: Durable,
    tables: [Table; 3],
    /// The last transaction that this connection has sent.
    sent: u64,
    checkpoint: u64,
    /// The end of each batch of this connection.
    batches: Vec<u64>,
    cuts: usize,
}

impl Model {
    fn random(&mut self, below: usize) -> usize {
        self.seed = self.seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.seed >> 33) as usize % below
    }

    fn step(&mut self, number: usize, event: Event) {
        let (table, options) = (&mut self.tables[number], options(MODES[number]));
        let facts = Facts {
            options: &options,
            is_named: false,
            is_in_lake: true,
            checkpoint: Lsn(self.checkpoint),
        };
        table.life = step(table.life.clone(), event, facts).0;
        if !table.life.state().takes_changes() {
            (table.progress, table.is_dirty) = (Progress::default(), false);
            table.commits.clear();
        }
        if !table.life.state().has_copy() {
            table.spool = None;
        }
    }

    fn connect(&mut self, is_restart: bool) {
        (self.sent, self.checkpoint, self.batches) =
            (self.durable.slot, self.durable.checkpoint, Vec::new());
        for number in 0..MODES.len() {
            let life = self.durable.records[number]
                .as_ref()
                .map_or_else(Lifecycle::default, Lifecycle::stored);
            self.tables[number] = Table { life, ..Table::default() };
            self.step(number, resumed(is_restart));
            let (table, version) =
                (&mut self.tables[number], self.durable.lake[number].len() as u64);
            (table.position, table.rows) = self.durable.head(number);
            match table.life.state() {
                State::Streaming(_) => {
                    table.progress = Progress::at(version - 1, Lsn(table.position))
                }
                State::Waiting { .. } if table.life.retained_wal().is_some() => {
                    table.spool = Some(Rows::new())
                }
                _ => {}
            }
            table.is_dirty =
                table.life.state().is_up_to_date() && table.life.retained_wal().is_some();
        }
    }

    fn receive(&mut self) {
        let Some(&changed) = self.durable.wal.get(self.sent as usize) else { return };
        self.sent += 1;
        for (table, _) in self.tables.iter_mut().zip(changed).filter(|(_, is_changed)| *is_changed)
        {
            if self.sent <= self.checkpoint && table.life.retained_wal().is_none() {
                continue;
            }
            table.spool.iter_mut().for_each(|spool| spool.push(self.sent));
            if table.life.state().takes_changes() && self.sent > table.position {
                table.rows.push(self.sent);
                table.is_dirty = true;
            }
        }
    }

    fn close_batch(&mut self) {
        self.batches.push(self.sent);
        let (batch, is_exact) = (self.batches.len() as u64, self.random(2) == 0);
        for table in self.tables.iter_mut().filter(|table| table.is_dirty) {
            table.progress.owe(batch, Lsn::default());
            if table.commits.is_empty() || is_exact && table.life.state().is_up_to_date() {
                table.progress.start_commit().unwrap();
                table.commits.push_back((batch, self.sent.max(table.position), table.rows.clone()));
                table.is_dirty = false;
            }
        }
    }

    fn finish_commit(&mut self, number: usize) {
        let Some((batch, position, rows)) = self.tables[number].commits.pop_front() else { return };
        // A commit that reports a failure may have got through.
        let (gets_through, is_reported) =
            [(false, false), (true, false)].get(self.random(16)).copied().unwrap_or((true, true));
        if gets_through {
            self.durable.lake[number].push((position, rows));
        }
        if !is_reported {
            return self.step(number, Event::WriteFailed(Remedy::Replay, String::new()));
        }
        let version = self.durable.lake[number].len() as u64 - 1;
        self.tables[number].progress.committed(batch, version, Lsn(position), 0);
        self.step(number, Event::Committed(covered(MODES[number], Lsn(position))));
    }

    fn advance_copy(&mut self, number: usize) {
        let (table, durable) = (&mut self.tables[number], &self.durable);
        let is_saved = matches!(
            durable.records[number],
            Some(TargetRecord { status: Status::Copying { .. }, .. })
        );
        let retains_wal = table.life.retained_wal().is_some();
        let events = match table.life.state() {
            State::Waiting { .. } if is_saved && (!retains_wal || table.spool.is_some()) => {
                table.spool.get_or_insert_default();
                table.snapshot = durable.wal.len() as u64;
                vec![Event::CopyStarted, Event::CopyRead]
            }
            State::Copied { .. } if !retains_wal || self.sent >= table.snapshot => {
                // No copy has what a history missed, so all that must come from the retained WAL.
                (table.position, table.rows) = match MODES[number].retains()
                    && !durable.lake[number].is_empty()
                    && retains_wal
                {
                    true => durable.head(number),
                    false => (table.snapshot, durable.source(number, table.snapshot)),
                };
                table
                    .rows
                    .extend(table.spool.iter().flatten().filter(|&&lsn| lsn > table.position));
                table.is_dirty = true;
                vec![Event::CopyStaged, Event::CaughtUp]
            }
            _ => Vec::new(),
        };
        for event in events {
            self.step(number, event);
        }
    }

    fn save(&mut self) {
        let oldest_debt = self.tables.iter().filter_map(|table| table.progress.oldest_debt()).min();
        let committed =
            &self.batches[..oldest_debt.map_or(self.batches.len(), |batch| batch as usize - 1)];
        if self.tables.iter().all(|table| table.life.state().stall_reason().is_none()) {
            self.checkpoint = committed.last().copied().unwrap_or(self.checkpoint);
        }
        self.durable.checkpoint = self.checkpoint;
        self.durable.records = self.tables.each_ref().map(|Table { life, .. }| {
            Some(TargetRecord {
                written_at: None,
                name: TableName { schema: String::new(), table: String::new() },
                version: None,
                rows: None,
                rescued_values: None,
                vacuum_due: None,
                kept_partitions: BTreeMap::new(),
                hidden: None,
                last_covered: None,
                retained: Retained { hold: life.retained_wal().cloned(), ..Retained::default() },
                semantics: Default::default(),
                earlier: None,
                parts: Default::default(),
                copied: None,
                status: life.status(),
            })
        });
        let retained =
            self.tables.iter().filter_map(|table| Some(table.life.retained_wal()?.lsn.0));
        if self.sent >= self.checkpoint {
            self.durable.slot = self.durable.slot.max(retained.fold(self.checkpoint, u64::min));
        }
    }

    fn make_move(&mut self) {
        let (number, is_auditing) = (self.random(MODES.len()), self.sent < self.checkpoint);
        match self.random(100) {
            0..15 => {
                let changed = [(); 3].map(|()| self.random(2) == 0);
                self.durable.wal.push(changed);
            }
            15..45 => self.receive(),
            45..55 if !is_auditing => self.close_batch(),
            55..75 => self.finish_commit(number),
            75..85 if !is_auditing => self.advance_copy(number),
            85..95 => self.save(),
            95..98 => {
                let word = ["ddl", "resync", "fail", "revoke", "seen", "seen", "lose", "outage"]
                    [self.random(8)];
                for event in events(word, MODES[number]) {
                    self.step(number, event);
                }
            }
            98 | 99 => {
                let is_restart = self.random(2) == 0;
                self.connect(is_restart);
            }
            _ => {}
        }
    }

    fn check(&mut self) -> Result<(), &'static str> {
        let ensure = |holds: bool, otherwise| if holds { Ok(()) } else { Err(otherwise) };
        let durable = &self.durable;
        ensure(durable.slot <= durable.checkpoint, "the slot has passed the checkpoint")?;
        for (number, table) in self.tables.iter().enumerate() {
            let (position, rows) = durable.head(number);
            ensure(
                rows == durable.source(number, position),
                "a table is not the source at its position",
            )?;
            match &durable.records[number] {
                Some(TargetRecord { retained: Retained { hold: Some(hold), .. }, .. }) => {
                    ensure(durable.slot <= hold.lsn.0, "the slot has passed retained WAL")?;
                    ensure(
                        durable.has_all(number, hold.lsn.0),
                        "the retained WAL starts too late",
                    )?;
                }
                Some(TargetRecord { status: Status::Streaming(_), .. }) => ensure(
                    durable.has_all(number, durable.checkpoint),
                    "the checkpoint claims a missed change",
                )?,
                _ => {}
            }
            // The WAL is retained from the first commit that the loop has heard of.
            let is_safe = table.life.state().is_up_to_date() || table.life.retained_wal().is_some();
            let was_safe = durable.records[number]
                .as_ref()
                .is_some_and(|record| record.last_known().is_some());
            ensure(
                is_safe || !was_safe || !MODES[number].retains(),
                "a history has let go of the WAL",
            )?;
            for (batch, &end) in
                (1..).zip(&self.batches).filter(|_| table.life.state().is_up_to_date())
            {
                if let Some(version) = table.progress.version_at(batch, Lsn(end)) {
                    self.cuts += 1;
                    ensure(
                        durable.lake[number][version as usize].1 == durable.source(number, end),
                        "a cut is wrong",
                    )?;
                }
            }
        }
        Ok(())
    }
}

#[test]
fn no_run_of_faults_loses_or_repeats_a_transaction() {
    let (mut commits, mut cuts) = (0, 0);
    for seed in 1..=150 {
        let (durable, tables, batches) = Default::default();
        let mut model = Model { seed, durable, tables, sent: 0, checkpoint: 0, batches, cuts: 0 };
        for number in 0..600 {
            model.make_move();
            assert_eq!(model.check(), Ok(()), "seed {seed}, move {number}");
        }
        commits += model.durable.lake.iter().map(Vec::len).sum::<usize>();
        cuts += model.cuts;
    }
    assert!(
        commits > 1000 && cuts > 10_000,
        "the runs did too little: {commits} commits, {cuts} cuts"
    );
}
