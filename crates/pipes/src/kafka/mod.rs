//! This module reads a Kafka topic. The table's position has the next offset of each partition, under the topic's
//! name and id. So a topic that is made anew has no offsets there, and that is a gap, as expired offsets are.

mod client;
mod fetched;
mod messages;
mod queue;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::Offset;
use waldelta_writer::Position;

use self::client::{Client, Offsets};
use self::fetched::Fetcher;
use self::messages::Decoder;
use crate::definition::{KafkaInput, Start};
use crate::error::{Error, Result};
use crate::shape::Parcel;
use crate::source::{Intake, Source, TURN};
use crate::step::{Rejected, Step};

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// While messages are plenty, a turn takes this long.
const LONGEST_TURN: Duration = Duration::from_millis(250);

/// Where a partition is read from, given the table's offset in it, and the broker's first and last.
#[derive(Debug, PartialEq)]
enum Resumption {
    At(i64),
    /// The records from the table's offset up to the broker's first have expired.
    Expired,
    /// The broker has less than the table.
    Shortened,
}

fn resumption(offset: i64, first: i64, end: i64) -> Resumption {
    match offset {
        _ if offset < first => Resumption::Expired,
        _ if offset > end => Resumption::Shortened,
        _ => Resumption::At(offset),
    }
}

/// Those of the broker's partitions that are not being read yet. None if one that is being read has gone.
fn new_partitions(listed: &[i32], read: &Offsets) -> Option<Vec<i32>> {
    let (known, new): (BTreeSet<_>, _) = listed.iter().partition(|it| read.contains_key(it));
    (known.len() == read.len()).then(|| Vec::from_iter(new))
}

pub(crate) struct Topic {
    input: KafkaInput,
    client: Arc<Client>,
    id: u128,
    /// As the table had it at the start.
    stored: Position,
    /// What has been passed on, and what of that has been committed. Both are empty until reading starts.
    next: Offsets,
    committed: Offsets,
    ends: Offsets,
    decoder: Decoder,
    interval: Duration,
    commit_at: Instant,
    look_at: Instant,
}

impl Topic {
    pub(crate) fn open(
        input: &KafkaInput,
        group: &str,
        stored: Position,
        interval: Duration,
    ) -> Result<Self> {
        let client = Arc::new(Client::new(input, group)?);
        client.partitions()?;
        let (id, decoder, now) =
            (client.topic_id()?, Decoder::new(input.schema_registry.as_deref())?, Instant::now());
        let (next, committed, ends) = Default::default();
        Ok(Self {
            input: input.clone(),
            client,
            id,
            stored,
            next,
            committed,
            ends,
            decoder,
            interval,
            commit_at: now,
            look_at: now,
        })
    }

    fn name(&self, id: u128) -> String {
        format!("{}@{id:032x}", self.input.topic)
    }

    /// A broker that is upgraded gives its topics ids.
    fn stored_offset(&self, partition: i32) -> Option<i64> {
        let has_no_id =
            |(input, _): (&str, u64)| !input.contains('@') || input.starts_with(&self.name(0));
        let id = if self.stored.iter().all(has_no_id) { 0 } else { self.id };
        self.stored.offset(&format!("{}/{partition}", self.name(id))).map(|it| it as i64)
    }

    fn position(&self) -> Position {
        self.next
            .iter()
            .map(|(partition, &offset)| {
                (format!("{}/{partition}", self.name(self.id)), offset as u64)
            })
            .collect()
    }

    fn is_new_table(&self) -> bool {
        self.stored.iter().all(|(input, _)| !input.contains('@'))
    }

    fn starts(&self, partitions: &[i32], firsts: &Offsets) -> Result<Offsets> {
        let clamped = |offset: i64| {
            firsts.iter().map(move |(&it, &first)| (it, offset.min(self.ends[&it]).max(first)))
        };
        Ok(match self.input.start {
            Start::Earliest => firsts.clone(),
            Start::Latest => clamped(i64::MAX).collect(),
            Start::Offset(offset) => clamped(offset).collect(),
            Start::Time(time) => clamped(i64::MAX)
                .chain(self.client.offsets_at(partitions, Offset::Offset(time))?)
                .collect(),
        })
    }

    /// Where to read these partitions from, and the gaps on the way there.
    fn plan(&self, partitions: &[i32]) -> Result<(Offsets, Vec<Rejected>)> {
        let firsts = self.client.offsets_at(partitions, Offset::Beginning)?;
        if self.is_new_table() && self.next.is_empty() {
            return Ok((self.starts(partitions, &firsts)?, Vec::new()));
        }
        let (mut offsets, mut gaps, name) = (Offsets::new(), Vec::new(), self.name(self.id));
        if self.next.is_empty() && self.stored_offset(0).is_none() {
            let reason =
                "the topic was made anew, or is another one than the table was loaded from".into();
            gaps.push(Rejected { origin: name.clone(), reason, record: None });
        }
        for (&partition, &first) in &firsts {
            let offset = self.stored_offset(partition).unwrap_or(0);
            offsets.insert(partition, match resumption(offset, first, self.ends[&partition]) {
                Resumption::At(offset) => offset,
                Resumption::Expired => {
                    let reason = format!("offsets {offset} to {} of partition {partition} expired before they were read", first - 1);
                    gaps.push(Rejected { origin: format!("{name}, partition {partition}, gap from {offset}"), reason, record: None });
                    first
                }
                Resumption::Shortened => return Err(Error::Stopped(format!(
                    "partition {partition} ends before the table's offset {offset}, so the topic has lost records or was made \
                     anew. `waldelta resync --discard-history` loads what it has now"))),
            });
        }
        match gaps.first().filter(|_| !self.input.skips_gaps) {
            Some(Rejected { reason, .. }) => Err(Error::Stopped(format!(
                "{reason}. Set kafka.on_gap = \"skip\" to go on without those records, or run `waldelta resync \
                 --discard-history` to load only what the topic has now"
            ))),
            None => Ok((offsets, gaps)),
        }
    }

    /// Returns the partitions that are not being read yet.
    fn survey(&mut self) -> Result<Vec<i32>> {
        let partitions = self.client.partitions()?;
        let new = new_partitions(&partitions, &self.next)
            .ok_or_else(|| self.client.failed("it has lost a partition"))?;
        self.ends = self.client.offsets_at(&partitions, Offset::End)?;
        self.look_at = Instant::now() + LOOK_EVERY;
        Ok(new)
    }

    /// Fails as the next run would.
    pub(crate) fn check(&mut self) -> Result<()> {
        let partitions = self.survey()?;
        self.plan(&partitions).map(drop)
    }

    /// Takes up new partitions, and commits where they start.
    fn look(&mut self, intake: &mut Intake) -> Result<()> {
        self.check_id()?;
        let partitions = self.survey()?;
        if partitions.is_empty() {
            return Ok(());
        }
        let (offsets, gaps) = self.plan(&partitions)?;
        for gap in &gaps {
            tracing::error!(pipe = %intake.pipe.name, "{}; going on, since kafka.on_gap is \"skip\"", gap.reason);
        }
        if !gaps.is_empty() {
            intake.outlet.send(Step::Rejected(gaps))?;
        }
        self.committed.extend(Vec::from_iter(
            partitions.iter().filter_map(|&it| Some((it, self.stored_offset(it)?))),
        ));
        self.assign(offsets)?;
        self.flush(intake)
    }

    fn check_id(&self) -> Result<()> {
        if self.client.topic_id()? == self.id {
            Ok(())
        } else {
            Err(self.client.failed("it has another id now"))
        }
    }

    fn assign(&mut self, offsets: Offsets) -> Result<()> {
        self.client.assign(&offsets)?;
        self.next.extend(offsets);
        Ok(())
    }

    /// Passes on at least one chunk, and no message at or past `limits`.
    fn read(
        &mut self,
        intake: &mut Intake,
        limits: Option<&Offsets>,
        until: Instant,
    ) -> Result<()> {
        let (name, stop) = (self.name(self.id), intake.outlet.stop.clone());
        let mut fetcher = Fetcher::new(&self.client, self.next.clone(), limits, until);
        intake
            .read(Parcel::Topic(&name), |shaper| self.decoder.pass(&mut fetcher, &stop, shaper))?;
        self.next = fetcher.finish();
        if stop.is_cancelled() { Err(Error::Interrupted) } else { Ok(()) }
    }

    fn has_reached(&self, goal: &Offsets) -> bool {
        goal.iter().all(|(partition, end)| self.next.get(partition).is_none_or(|next| next >= end))
    }
}

impl Source for Topic {
    fn turn(&mut self, intake: &mut Intake) -> Result<()> {
        if self.look_at <= Instant::now() {
            self.look(intake)?;
        }
        self.read(intake, None, self.commit_at.min(Instant::now() + LONGEST_TURN))?;
        if self.commit_at <= Instant::now() { self.flush(intake) } else { Ok(()) }
    }

    fn flush(&mut self, intake: &mut Intake) -> Result<()> {
        self.commit_at = Instant::now() + self.interval;
        if self.next != self.committed {
            // The client would read on in a topic that was made anew and has grown past our offsets.
            self.check_id()?;
            intake.commit(self.position())?;
            self.committed = self.next.clone();
            self.client.show(&self.committed);
        }
        Ok(())
    }

    fn catch_up(&mut self, intake: &mut Intake) -> Result<()> {
        self.look(intake)?;
        let goal = self.ends.clone();
        while !self.has_reached(&goal) {
            self.turn(intake)?;
        }
        self.flush(intake)
    }

    fn replay(&mut self, intake: &mut Intake, is_afresh: bool) -> Result<Position> {
        let partitions = self.survey()?;
        let firsts = self.client.offsets_at(&partitions, Offset::Beginning)?;
        let goal = match is_afresh {
            true => self.ends.clone(),
            false => partitions
                .iter()
                .map(|&it| (it, self.stored_offset(it).unwrap_or(0).min(self.ends[&it])))
                .collect(),
        };
        self.assign(if is_afresh { self.starts(&partitions, &firsts)? } else { firsts })?;
        while !self.has_reached(&goal) {
            if self.look_at <= Instant::now() {
                self.survey()?;
            }
            self.read(intake, Some(&goal), Instant::now() + LONGEST_TURN)?;
        }
        self.check_id()?;
        Ok(if is_afresh { self.position() } else { Position::default() })
    }

    fn loss(&mut self, _: &Intake) -> Result<Option<String>> {
        let partitions = self.survey()?;
        let has_expired = self
            .client
            .offsets_at(&partitions, Offset::Beginning)?
            .values()
            .any(|&first| first > 0);
        let is_other = self.stored_offset(0).is_none()
            || partitions.iter().any(|it| self.stored_offset(*it) > Some(self.ends[it]));
        let reasons = [
            (is_other, "the topic is not the one that it was loaded from"),
            (has_expired, "some of the topic's records have expired"),
            (self.input.start != Start::Earliest, "kafka.start is not \"earliest\""),
        ];
        Ok(reasons.into_iter().find(|it| it.0).map(|it| it.1.into()))
    }

    fn lag(&self) -> Option<u64> {
        let behind = |(partition, end): (&i32, &i64)| {
            Some((end - self.committed.get(partition)?).max(0) as u64)
        };
        Some(self.ends.iter().filter_map(behind).sum())
    }
}

impl Drop for Topic {
    /// Closing waits for a broker that may be down.
    fn drop(&mut self) {
        let client = self.client.clone();
        let _ = std::thread::Builder::new().spawn(move || {
            while Arc::strong_count(&client) > 1 {
                std::thread::sleep(TURN);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_offset_that_the_broker_has_or_reaches_is_resumed() {
        let resumed = [4, 5, 9, 10].map(|offset| resumption(offset, 5, 9));
        assert_eq!(
            resumed,
            [Resumption::Expired, Resumption::At(5), Resumption::At(9), Resumption::Shortened]
        );
    }

    #[test]
    fn an_added_partition_is_new_and_a_lost_one_is_noticed() {
        let read = Offsets::from([(0, 7), (1, 0)]);
        assert_eq!(new_partitions(&[1, 2, 0], &read), Some(vec![2]));
        assert_eq!(new_partitions(&[0, 1], &read), Some(vec![]));
        assert_eq!(new_partitions(&[0, 2], &read), None);
    }
}
