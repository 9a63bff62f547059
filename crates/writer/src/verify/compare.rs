//! Compares two sets of rows in bounded memory: first by sums of row hashes over buckets of keys,
//! and then row by row within the buckets that differ.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltalake::arrow::util::display::array_value_to_string;
use serde::Serialize;
use uuid::Uuid;
use waldelta_model::TableSchema;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::WriterError;
use crate::index::{Key, KeyDeriver};
use crate::rows::{RowEncoder, Rows};

const BUCKETS: usize = 1 << 16;
/// What one side's [`Sample`] may take.
const SAMPLE_BYTES: usize = 64 << 20;
const SHOWN_CHARACTERS: usize = 80;

#[derive(Clone)]
struct Hashing {
    schema: Arc<TableSchema>,
    keys: KeyDeriver,
    seed: u64,
}

impl Hashing {
    fn bucket(&self, key: Key) -> usize {
        xxh3_64_with_seed(&key.high.to_le_bytes(), self.seed) as usize % BUCKETS
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Bucket {
    rows: u64,
    sum: u64,
}

/// Clone an empty one for each side and thread, since only those hash alike.
#[derive(Clone)]
pub struct Tally {
    hashing: Hashing,
    buckets: Vec<Bucket>,
}

impl Tally {
    pub fn new(schema: Arc<TableSchema>) -> Self {
        let secret = Uuid::new_v4();
        let (keys, seed) = (KeyDeriver::new(&schema, secret), secret.as_u64_pair().0);
        Self { hashing: Hashing { schema, keys, seed }, buckets: vec![Bucket::default(); BUCKETS] }
    }

    pub fn add(&mut self, rows: &Rows) -> Result<(), WriterError> {
        let Hashing { schema, keys, seed } = &self.hashing;
        let (encoder, mut bytes) = (RowEncoder::new(rows), Vec::new());
        for (row, key) in keys.of_rows(rows)?.into_iter().enumerate() {
            let hash =
                xxh3_64_with_seed(encoder.encode(row, 0..schema.columns.len(), &mut bytes), *seed);
            let bucket = &mut self.buckets[self.hashing.bucket(key)];
            *bucket = Bucket { rows: bucket.rows + 1, sum: bucket.sum.wrapping_add(hash) };
        }
        Ok(())
    }

    pub fn merge(&mut self, other: Tally) {
        for (own, other) in self.buckets.iter_mut().zip(other.buckets) {
            *own = Bucket { rows: own.rows + other.rows, sum: own.sum.wrapping_add(other.sum) };
        }
    }

    pub fn rows(&self) -> u64 {
        self.buckets.iter().map(|bucket| bucket.rows).sum()
    }

    /// Empty samples that together cover every bucket in which the two differ.
    pub fn samples(&self, other: &Tally) -> Vec<Sample> {
        let schema = &self.hashing.schema;
        let row_bytes = 160 + 8 * schema.columns.len() + 64 * self.hashing.keys.columns.len();
        let (mut samples, mut room) = (Vec::<Sample>::new(), 0);
        for (number, (own, other)) in self.buckets.iter().zip(&other.buckets).enumerate() {
            if own == other {
                continue;
            }
            let bytes = own.rows.max(other.rows) as usize * row_bytes;
            if bytes > room {
                let hashing = self.hashing.clone();
                samples.push(Sample { hashing, buckets: Vec::new(), rows: BTreeMap::new() });
                room = SAMPLE_BYTES;
            }
            room = room.saturating_sub(bytes);
            if let Some(sample) = samples.last_mut() {
                sample.buckets.push(number);
            }
        }
        samples
    }
}

#[derive(Clone)]
struct SampledRow {
    key_text: Vec<String>,
    copies: u64,
}

/// The rows of some buckets: by key and the hash of each column.
#[derive(Clone)]
pub struct Sample {
    hashing: Hashing,
    /// Sorted.
    buckets: Vec<usize>,
    rows: BTreeMap<(Key, Vec<u64>), SampledRow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DifferenceKind {
    Changed,
    /// Only the source has the row.
    Missing,
    /// Only the lake has the row, or this copy of it.
    Extra,
}

#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub kind: DifferenceKind,
    pub key: BTreeMap<String, String>,
    /// Those that differ in a changed row.
    pub columns: Vec<String>,
}

/// A value of a key, for people to read.
pub(crate) fn key_text(rows: &Rows, column: usize, row: usize) -> String {
    let text = match rows.rescued(row).remove(rows.0.schema_ref().field(column).name()) {
        Some(text) => text,
        None if rows.0.column(column).is_null(row) => "NULL".into(),
        None => array_value_to_string(rows.0.column(column), row).unwrap_or_default(),
    };
    text.chars().take(SHOWN_CHARACTERS).collect()
}

impl Sample {
    pub fn add(&mut self, rows: &Rows) -> Result<(), WriterError> {
        let Hashing { schema, keys, seed } = &self.hashing;
        let (encoder, mut bytes) = (RowEncoder::new(rows), Vec::new());
        for (row, key) in keys.of_rows(rows)?.into_iter().enumerate() {
            if self.buckets.binary_search(&self.hashing.bucket(key)).is_err() {
                continue;
            }
            let hash =
                |c: usize| xxh3_64_with_seed(encoder.encode(row, c..c + 1, &mut bytes), *seed);
            let hashes = (0..schema.columns.len()).map(hash).collect();

            let texts = || {
                schema.key_columns().into_iter().map(|column| key_text(rows, column, row)).collect()
            };
            let sampled = self.rows.entry((key, hashes));
            sampled.or_insert_with(|| SampledRow { key_text: texts(), copies: 0 }).copies += 1;
        }
        Ok(())
    }

    pub fn merge(&mut self, other: Sample) {
        for (identity, row) in other.rows {
            let copies = row.copies;
            self.rows.entry(identity).and_modify(|own| own.copies += copies).or_insert(row);
        }
    }

    /// How `lake` differs from this sample of the source. Equal rows are reported once.
    pub fn differences(mut self, mut lake: Sample) -> Vec<Difference> {
        for (identity, source) in &mut self.rows {
            if let Some(stored) = lake.rows.get_mut(identity) {
                let matched = source.copies.min(stored.copies);
                (source.copies, stored.copies) = (source.copies - matched, stored.copies - matched);
            }
        }
        lake.rows.retain(|_, row| row.copies > 0);
        let Hashing { schema, keys, .. } = &self.hashing;
        let difference = |kind, row: SampledRow, columns| {
            let names = keys.columns.iter().map(|column| column.source_name.clone());
            Difference { kind, key: names.zip(row.key_text).collect(), columns }
        };
        let mut differences = Vec::new();
        for ((key, hashes), row) in self.rows.into_iter().filter(|(_, row)| row.copies > 0) {
            let same_key = lake.rows.range((key, Vec::new())..).next().map(|(id, _)| id.clone());
            let Some(stored) = same_key.filter(|(stored_key, _)| *stored_key == key) else {
                differences.push(difference(DifferenceKind::Missing, row, Vec::new()));
                continue;
            };
            let changed = schema.columns.iter().zip(hashes.iter().zip(&stored.1));
            let columns = changed.filter(|(_, (a, b))| a != b).map(|(c, _)| c.source_name.clone());
            differences.push(difference(DifferenceKind::Changed, row, columns.collect()));
            lake.rows.remove(&stored);
        }
        let extra =
            lake.rows.into_values().map(|row| difference(DifferenceKind::Extra, row, Vec::new()));
        differences.extend(extra);
        differences
    }
}
