//! Reads a backlog with one SQL call, on a temporary copy of the slot.
//!
//! A WAL sender makes a system call for each message, which costs more than decoding does. The SQL function
//! collects its whole result in a temporary file, and sends that in large packets. Only `temp_file_limit`
//! bounds that file, since compressed values can be far larger than their WAL. So without the limit nothing
//! is read in bulk.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::BytesMut;
use waldelta_model::{Lsn, Oid, quote_literal};

use super::progress::Progress;
use super::splice::Splice;
use super::subscription::{Subscription, is_mended};
use super::text::{Printer, printable};
use crate::connection::{Wire, frames, parse, server_error};
use crate::slot::with_status;
use crate::{SourceError, split_binary_row};

pub(crate) const MOST_TEMPORARY_BYTES: u64 = 2 << 30;
/// The most WAL that one call reads, including what it only passes over.
const MOST_WAL_BYTES: u64 = 2 << 30;
/// So much WAL can be read again for next to nothing.
const SLIGHT_WAL_BYTES: u64 = 64 << 20;
/// More than a record of WAL has, but for a commit of millions of subtransactions.
const RECORD_MARGIN: u64 = 16 << 20;
const MARK_WITHIN: Duration = Duration::from_millis(200);

/// The temporary files that a call may write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allowance {
    pub(crate) bytes: u64,
    /// The WAL whose messages are expected to fit.
    wal_bytes: u64,
    /// Whether the role may set the limit itself.
    may_set: bool,
}

impl Allowance {
    /// The SQL for the arguments of [`Allowance::new`].
    pub(crate) fn columns(major_version: u32) -> String {
        let may_set = match major_version {
            ..15 => "current_setting('is_superuser')::bool",
            _ => "has_parameter_privilege('temp_file_limit', 'SET')",
        };
        format!(
            "current_setting('server_version_num')::int4, pg_size_bytes(current_setting('temp_file_limit')), {may_set}"
        )
    }

    /// `limit` is negative if there is none. The error says why nothing can be read in bulk.
    pub(crate) fn new(
        version_number: u32,
        limit: i64,
        may_set: bool,
    ) -> Result<Self, &'static str> {
        let bytes = match u64::try_from(limit) {
            _ if !is_mended(version_number) => Err("this minor release is from before May 2025"),
            Ok(0) => Err("temp_file_limit is 0"),
            Ok(bytes) => Ok(bytes.min(MOST_TEMPORARY_BYTES)),
            Err(_) if may_set => Ok(MOST_TEMPORARY_BYTES),
            Err(_) => Err("the role has no temp_file_limit, which `waldelta init --sql` sets"),
        }?;
        Ok(Self { bytes, wal_bytes: bytes, may_set })
    }

    /// A call has failed, probably by its size. After a few, no call is worth making any more.
    pub(super) fn note_failure(&mut self) {
        self.wal_bytes /= 2;
    }

    /// A smaller backlog is not worth a call.
    pub(super) fn least_backlog(self) -> u64 {
        self.bytes / 32
    }
}

#[derive(Clone, Copy, Debug)]
struct Outlook {
    restart: Lsn,
    confirmed: Lsn,
    /// The end of the WAL, or less if a standby that the slot must wait for has less.
    readable: Lsn,
    free_slots: i64,
    /// Whether a transaction that is being streamed has yet to end.
    is_any_running: bool,
}

/// A standby that is behind can have its WAL up to the end of a page, in the midst of a record. A call would
/// read that record whole, and a failover would then lose it.
fn surely_whole(standby: Lsn) -> Lsn {
    if standby.0.is_multiple_of(8192) {
        Lsn(standby.0.saturating_sub(RECORD_MARGIN))
    } else {
        standby
    }
}

impl Outlook {
    /// How far one call is to read, if one is worth making.
    fn reach(&self, progress: &Progress, allowance: Allowance) -> Option<Lsn> {
        let until = (self.readable.0)
            .min(self.restart.0.saturating_add(MOST_WAL_BYTES))
            .min(self.confirmed.0.saturating_add(allowance.wal_bytes));
        let done = progress.position.max(progress.decoded);
        let (gain, repeated) = (Lsn(until).bytes_since(done), done.bytes_since(self.restart));
        // A new sender that started in the midst of a large transaction would write that to the source's disk.
        // One that begins after `done` cannot be foreseen, but then costs at most this call's WAL.
        let ends_open =
            progress.open.is_empty() || !self.is_any_running && until == self.readable.0;
        let is_worthwhile =
            gain >= allowance.least_backlog() && repeated <= SLIGHT_WAL_BYTES + 2 * gain;
        // One slot stays free for a copy.
        (ends_open && is_worthwhile && self.free_slots >= 2).then_some(Lsn(until))
    }
}

/// A connection on which a backlog may be read.
pub(super) struct Bulk<'a> {
    wire: Wire,
    subscription: &'a Subscription,
    allowance: Allowance,
    /// The WAL sender that holds the slot.
    holder: i32,
    slot: String,
    is_complete: bool,
    pub(super) bytes: u64,
}

impl<'a> Bulk<'a> {
    pub(super) async fn connect(
        subscription: &'a Subscription,
        allowance: Allowance,
        holder: i32,
        patience: Duration,
    ) -> Result<Self, SourceError> {
        let mut wire = subscription.server.wire(false).await?;
        wire.patience = patience;
        let slot = quote_literal(&format!("waldelta_backlog_{}", uuid::Uuid::new_v4().simple()));
        Ok(Self { wire, subscription, allowance, holder, slot, is_complete: false, bytes: 0 })
    }

    /// It fails unless `holder` has the slot, which also shows that this is the same server. A copy of the slot
    /// would not wait for the standbys that the slot itself waits for, so those are looked at here.
    async fn outlook(&mut self, open: &BTreeSet<u32>) -> Result<Outlook, SourceError> {
        let open = Vec::from_iter(open.iter().map(u32::to_string)).join(",");
        let query = format!(
            "SELECT restart_lsn, confirmed_flush_lsn,
                pg_current_wal_flush_lsn(), (
                    SELECT min(coalesce(standby.restart_lsn, '0/0'))
                    FROM regexp_split_to_table(lower(concat_ws(',', current_setting('synchronized_standby_slots', true),
                        current_setting('pg_failover_slots.standby_slot_names', true))), '[^a-z0-9_]+') name
                    LEFT JOIN pg_replication_slots standby ON standby.slot_name = name WHERE name <> ''),
                current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots), {}
             FROM pg_replication_slots WHERE slot_name = {} AND active_pid = {}",
            with_status(&format!("'{{{open}}}'"), "in progress"),
            quote_literal(&self.subscription.slot),
            self.holder
        );
        let row = self.wire.query(&query).await?.pop().and_then(|row| row.try_into().ok());
        let [restart, confirmed, flushed, standby, free_slots, running]: [String; 6] =
            row.ok_or(SourceError::SlotInUse)?;
        let standby =
            if standby.is_empty() { Lsn(u64::MAX) } else { surely_whole(parse(&standby)?) };
        Ok(Outlook {
            restart: parse(&restart)?,
            confirmed: parse(&confirmed)?,
            readable: standby.min(parse(&flushed)?),
            free_slots: parse(&free_slots)?,
            is_any_running: running == "t",
        })
    }

    /// How far a call is to read. None if the WAL sender is to go on.
    pub(super) async fn plan(&mut self, progress: &Progress) -> Result<Option<Lsn>, SourceError> {
        let outlook = self.outlook(&progress.open).await?;
        let until = outlook.reach(progress, self.allowance);
        if until != Some(outlook.readable) {
            return Ok(until);
        }
        // Decoding can start only at a record of the running transactions, which the server writes every 15 s,
        // and when a slot is created. With one after the backlog, the next sender need not read that again.
        let slot = &self.slot;
        let mark = format!(
            "SELECT pg_create_logical_replication_slot({slot}, 'pgoutput', true); SELECT pg_drop_replication_slot({slot})"
        );
        self.wire.try_for(MARK_WITHIN, &mark).await;
        Ok(self.outlook(&progress.open).await?.reach(progress, self.allowance))
    }

    /// None unless every published column has a type that we can print.
    async fn printer(&mut self) -> Result<Option<Printer>, SourceError> {
        let names =
            Vec::from_iter(self.subscription.publications.iter().map(|it| quote_literal(it)));
        let has_schemas = match self.subscription.server.version {
            ..15 => "false",
            _ => "oid IN (SELECT pnpubid FROM pg_publication_namespace)",
        };
        let query = format!(
            "WITH own AS (SELECT * FROM pg_publication WHERE pubname IN ({}))
             SELECT oid, typtype FROM pg_type WHERE oid IN (
                 SELECT atttypid FROM own JOIN pg_publication_rel ON prpubid = own.oid
                 JOIN pg_attribute ON attrelid = prrelid AND attnum > 0 AND NOT attisdropped)
             UNION ALL SELECT 0, 'b' FROM own WHERE puballtables OR {has_schemas}",
            names.join(", ")
        );
        let mut enums = BTreeSet::new();
        for row in self.wire.query(&query).await? {
            let oid: Oid = parse(row.first().map_or("", String::as_str))?;
            if row.last().is_some_and(|kind| kind == "e") {
                enums.insert(oid);
            } else if printable(oid).is_none() {
                return Ok(None);
            }
        }
        Ok(Some(Printer::new(enums)))
    }

    /// Starts the call for the transactions that end in `(from, until]`. The last may end just after that.
    pub(super) async fn start(&mut self, from: Lsn, until: Lsn) -> Result<Splice, SourceError> {
        // The backend must not outlast a client that has died or frozen.
        let mut settings = String::from(
            "SET work_mem = '4MB'; SET tcp_user_timeout = '2min'; SET client_connection_check_interval = '1s'",
        );
        if self.allowance.may_set {
            settings += &format!("; SET temp_file_limit = {}", self.allowance.bytes >> 10);
        }
        let (own, slot) = (quote_literal(&self.subscription.slot), self.slot.clone());
        let copy = format!(
            "{settings}; SELECT lsn FROM pg_copy_logical_replication_slot({own}, {slot}, true)"
        );
        let [copied] = self.wire.query_row(&copy).await?;
        if parse::<Lsn>(&copied)? > from {
            return Err(SourceError::SlotInUse);
        }
        let (printer, mut options) = (self.printer().await?, self.subscription.options());
        options.push(("binary", printer.is_some().to_string()));
        let option = |(name, value): (_, String)| format!("'{name}', {}", quote_literal(&value));
        let options = Vec::from_iter(options.into_iter().map(option)).join(", ");
        let call = format!(
            "COPY (SELECT data FROM pg_logical_slot_peek_binary_changes({slot}, '{until}', NULL, {options}))
             TO STDOUT (FORMAT binary); SELECT pg_drop_replication_slot({slot})"
        );
        self.wire.start(&call).await?;
        Ok(Splice::new(from, printer))
    }

    /// The next messages, as frames. None once there are no more.
    pub(super) async fn next(
        &mut self,
        splice: &mut Splice,
    ) -> Result<Option<BytesMut>, SourceError> {
        while !self.is_complete {
            let mut bytes = self.wire.receive_bulk().await?;
            self.bytes += bytes.len() as u64;
            // Frames and text are longer than rows and binary values, but not by much in a large value.
            splice.reserve(bytes.len() + (bytes.len() / 2).min(1 << 20));
            let mut values = Vec::new();
            for (tag, body) in frames(&mut bytes) {
                match tag {
                    b'd' => {
                        split_binary_row(body, &mut values)
                            .ok_or(SourceError::Malformed("a backlog's row is cut short"))?;
                        values.iter().flatten().try_for_each(|message| splice.push(message))?;
                    }
                    b'E' => {
                        self.wire.finished();
                        return Err(server_error(body));
                    }
                    b'Z' => {
                        self.wire.finished();
                        self.is_complete = true;
                    }
                    _ => {}
                }
            }
            let frames = splice.take();
            if !frames.is_empty() {
                return Ok(Some(frames));
            }
        }
        Ok(None)
    }

    /// Proves that a new sender continues the stream at `position`. This connection has lasted, so the server is
    /// the same. It would move the sender's start up to the slot's position without a word.
    pub(super) async fn check_holder(
        &mut self,
        holder: i32,
        position: Lsn,
    ) -> Result<(), SourceError> {
        self.holder = holder;
        match self.outlook(&BTreeSet::new()).await?.confirmed <= position {
            true => Ok(()),
            false => Err(SourceError::SlotInUse),
        }
    }

    pub(super) async fn close(self) {
        self.wire.close().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(mebibytes: u64) -> Lsn {
        Lsn(mebibytes << 20)
    }

    #[test]
    fn nothing_is_read_in_bulk_without_a_limit_on_temporary_files() {
        let bytes =
            |limit, may_set| Allowance::new(180_000, limit, may_set).ok().map(|it| it.bytes);
        assert_eq!((bytes(-1, false), bytes(0, true)), (None, None));
        assert_eq!((bytes(4096, false), bytes(4096, true)), (Some(4096), Some(4096)));
        assert_eq!([bytes(-1, true), bytes(1 << 40, false)], [Some(MOST_TEMPORARY_BYTES); 2]);
        assert!(Allowance::new(170_004, 4096, true).is_err());
    }

    #[test]
    fn a_standby_at_the_end_of_a_page_may_lack_the_rest_of_a_record() {
        let positions = [at(100), Lsn(at(100).0 + 8), at(1)];
        assert_eq!(positions.map(surely_whole), [at(84), positions[1], at(0)]);
    }

    #[test]
    fn a_call_is_bounded_and_made_only_where_it_saves_work() {
        let usual = Outlook {
            restart: at(1000),
            confirmed: at(1100),
            readable: at(1500),
            free_slots: 2,
            is_any_running: false,
        };
        let far = Outlook { readable: at(9000), ..usual };
        // The outlook, the limit in MiB, whether a streamed transaction is open, and the reach.
        let cases = [
            (usual, 2048, false, Some(1500)),
            (usual, 2048, true, Some(1500)),
            (usual, 256, false, Some(1356)),
            (far, 2048, false, Some(3048)),
            (far, 2048, true, None),
            (Outlook { is_any_running: true, ..usual }, 2048, true, None),
            (Outlook { readable: at(1170), ..usual }, 2048, false, None),
            (Outlook { readable: at(0), ..usual }, 2048, false, None),
            (Outlook { restart: at(100), ..usual }, 2048, false, None),
            (Outlook { free_slots: 1, ..usual }, 2048, false, None),
        ];
        for (outlook, limit, is_open, expected) in cases {
            let open = BTreeSet::from_iter(is_open.then_some(7));
            let progress = Progress { position: at(1110), open, ..Progress::default() };
            let allowance = Allowance::new(180_000, limit << 20, true).unwrap();
            assert_eq!(
                outlook.reach(&progress, allowance),
                expected.map(at),
                "{outlook:?} {limit}"
            );
        }
    }
}
