//! `verify`: computes a dynamic table's query afresh, at the versions that its newest commit records, and
//! compares the two in bounded memory.
//!
//! Rows are hashed into buckets. A sum of floats depends on the order of its terms, so floats are not
//! hashed, and each bucket's are compared within a tolerance.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use waldelta_model::Target;
use waldelta_writer::{Difference, DifferenceKind, WriterError};

use crate::engine::{Engine, Shared};
use crate::error::{Error, Result};
use crate::full::{Effort, Joins, Moment, Request};
use crate::graph::{Graph, Node};
use crate::lake::{Reader, index_keys};
use crate::plan::{Input, Scan};
use crate::refresh::{Compiled, FIRST_SCALE, SCALE_PROPERTY, TIME, Tables, offset_name};
use crate::service::locate;
use crate::values::{Batch, Cell, Scalar, Type, Var, cast};

const BUCKETS: usize = 1 << 16;
const TOLERANCE: f64 = 1e-9;
const LISTED: usize = 100;
const MOST_SAMPLED: usize = 100_000;

#[derive(Default)]
pub struct Comparison {
    pub version: u64,
    pub query_rows: u64,
    pub lake_rows: u64,
    pub equal: bool,
    pub columns_differ: bool,
    pub damage: Option<String>,
    pub differences: Vec<Difference>,
}

#[derive(Clone, Copy, Default)]
struct Bucket {
    rows: u64,
    hashes: u64,
    /// The floats' sum, with weights that follow from each row's hash, and the sum of their sizes.
    floats: (f64, f64),
}

impl Bucket {
    fn equals(&self, other: &Self) -> bool {
        let is_near =
            (self.floats.0 - other.floats.0).abs() <= TOLERANCE * self.floats.1.max(other.floats.1);
        (self.rows, self.hashes) == (other.rows, other.hashes) && is_near
    }
}

/// Each row's hash, which leaves out its finite floats.
fn hashes(batch: &Batch, vars: &[Var]) -> Result<Vec<u64>> {
    let hashed = |var: &Var| match var.ty.is_float() {
        true => Scalar::strict("kind", Type::Float8, [var.scalar()], |c| {
            Ok(if c[0].float().is_finite() { 0.0 } else { c[0].float() })
        }),
        false => var.scalar(),
    };
    // With two arrays the keys are hashes, even for a lone integer.
    let values =
        vars.iter().map(hashed).chain([Scalar::null(Type::Bool)]).map(|value| value.array(batch));
    Ok(index_keys(&values.collect::<Result<Vec<_>>>()?)?
        .into_iter()
        .map(|key| key as u64)
        .collect())
}

type Side<'a> = &'a dyn Fn(&mut dyn FnMut(Batch) -> Result<()>) -> Result<()>;

fn tally(side: Side<'_>, vars: &[Var]) -> Result<Vec<Bucket>> {
    let mut buckets = vec![Bucket::default(); BUCKETS];
    side(&mut |batch| {
        let floats =
            batch.arrays(&Vec::from_iter(vars.iter().filter(|var| var.ty.is_float()).cloned()))?;
        for (row, hash) in hashes(&batch, vars)?.into_iter().enumerate() {
            let bucket = &mut buckets[hash as usize % BUCKETS];
            (bucket.rows, bucket.hashes) = (bucket.rows + 1, bucket.hashes.wrapping_add(hash));
            for (column, value) in (1..)
                .zip(floats.iter().map(|array| Cell::at(array, row).float()))
                .filter(|it| it.1.is_finite())
            {
                // Scaled down, so that large values cannot overflow the sums.
                let weighted = value
                    * (1.0 + f64::from(hash.rotate_left(7 * column) as u16) / 65_536.0)
                    / 1e12;
                bucket.floats = (bucket.floats.0 + weighted, bucket.floats.1 + weighted.abs());
            }
        }
        Ok(())
    })?;
    Ok(buckets)
}

/// The rows of these buckets that one side has more often than the other.
fn differences(
    sides: [Side<'_>; 2],
    columns: &[(String, Var)],
    buckets: &[usize],
) -> Result<Vec<Difference>> {
    let (vars, mut counts) = (
        Vec::from_iter(columns.iter().map(|(_, var)| var.clone())),
        BTreeMap::<Vec<String>, i64>::new(),
    );
    for (side, weight) in sides.into_iter().zip([1, -1]) {
        side(&mut |batch| {
            for (row, _) in hashes(&batch, &vars)?
                .into_iter()
                .enumerate()
                .filter(|(_, hash)| buckets.contains(&(*hash as usize % BUCKETS)))
            {
                let text = |var: &Var| match Cell::at(batch.column(var.id)?, row) {
                    Cell::Null => Ok("NULL".into()),
                    cell => cast::format(&cell, &var.ty).map(|text| format!("{text:.80}")),
                };
                if counts.len() < MOST_SAMPLED {
                    *counts.entry(vars.iter().map(text).collect::<Result<_>>()?).or_default() +=
                        weight;
                }
            }
            Ok(())
        })?;
    }
    let difference = |(row, count): (Vec<String>, i64)| Difference {
        kind: if count > 0 { DifferenceKind::Missing } else { DifferenceKind::Extra },
        key: columns.iter().map(|(name, _)| name.clone()).zip(row).collect(),
        columns: Vec::new(),
    };
    Ok(counts.into_iter().filter(|(_, count)| *count != 0).take(LISTED).map(difference).collect())
}

fn compare(shared: &Shared, node: &Node, effort: &Effort) -> Result<Option<Comparison>> {
    let gone = |target: &Target| {
        Error::Waiting(format!("a version of {target} that is needed is gone. Run it again"))
    };
    let head = shared.source(node.target()).version(None)?.ok_or_else(|| gone(node.target()))?;
    let mut result =
        Comparison { version: head.number, lake_rows: head.rows(), ..Comparison::default() };
    let Some(offsets) = head.offsets_at(head.number)? else {
        return Ok(Some(Comparison {
            damage: Some("another engine changed its rows".into()),
            ..result
        }));
    };
    let (checkpoint, mut tables) = (super::checkpoint(shared)?, Tables::new());
    let mut moment =
        Moment { now: offsets.get(TIME).map_or(0, |&time| time as i64), ..Moment::default() };
    for reference in &node.statement.references {
        let target = locate(shared, checkpoint.as_deref(), reference)?
            .ok_or_else(|| reference.not_found())?
            .target()
            .clone();
        let (source, input) = (shared.source(&target), Input::Table(target.clone()));
        let number = source
            .version(None)?
            .and_then(|newest| offsets.get(&offset_name(&input, &newest)).copied());
        let version = source
            .version(Some(number.ok_or_else(|| gone(&target))?))?
            .ok_or_else(|| gone(&target))?;
        tables.insert(reference.parts.clone(), super::describe(shared, &target, &version)?);
        moment.versions.insert(input, version);
    }
    let scale =
        head.property(SCALE_PROPERTY).and_then(|scale| scale.parse().ok()).unwrap_or(FIRST_SCALE);
    let compiled = Compiled::new(&node.definition, &node.statement, &tables, scale)?;
    if compiled.whole.any_scalar(Scalar::is_volatile) {
        return Ok(None);
    }
    if !compiled.has_made(&head) {
        return Ok(Some(Comparison { columns_differ: true, ..result }));
    }
    let columns = compiled.outputs.clone();
    let (vars, reader) = (
        Vec::from_iter(columns.iter().map(|(_, var)| var.clone())),
        Reader::new(
            &Scan { input: Input::Table(node.target().clone()), columns: columns.clone() },
            head.clone(),
        )?,
    );
    let joins = std::cell::Cell::new(Joins::Hashed);
    let computed: Side<'_> = &|consume| {
        let request = Request {
            rel: &compiled.whole,
            order: &[],
            moment: &moment,
            joins: joins.get(),
            given: None,
        };
        shared.executor.run(request, effort)?.try_for_each(|batch| consume(batch?))
    };
    let stored: Side<'_> =
        &|consume| head.files().try_for_each(|file| reader.scan(file, &mut *consume));
    let expected = match tally(computed, &vars) {
        Err(Error::Memory) => {
            joins.set(Joins::Sorted);
            tally(computed, &vars)
        }
        other => other,
    }?;
    result.query_rows = expected.iter().map(|bucket| bucket.rows).sum();
    let found = tally(stored, &vars)?;
    let differing =
        Vec::from_iter((0..BUCKETS).filter(|&at| !expected[at].equals(&found[at])).take(LISTED));
    result.equal = differing.is_empty();
    if !result.equal {
        result.differences = differences([computed, stored], &columns, &differing)?;
    }
    Ok(Some(result))
}

impl Engine {
    /// None for a table whose query has another answer each time.
    pub async fn verify(
        &self,
        graph: &Graph,
        target: &Target,
        stop: CancellationToken,
    ) -> Result<Option<Comparison>> {
        let node = graph
            .nodes
            .iter()
            .find(|node| node.target() == target)
            .cloned()
            .ok_or(Error::Interrupted)?;
        self.blocking(move |shared| {
            match compare(shared, &node, &Effort::new(shared.limits.timeout, stop, Arc::default()))
            {
                Err(Error::Writer(error)) if matches!(*error, WriterError::Damaged { .. }) => {
                    Ok(Some(Comparison {
                        damage: Some(error.to_string()),
                        ..Comparison::default()
                    }))
                }
                result => result,
            }
        })
        .await
    }
}
