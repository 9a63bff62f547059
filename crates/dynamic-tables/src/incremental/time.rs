//! Which rows the passing of time affects.
//!
//! With `now()` set to the old and to the new time, an expression has two forms. If those differ only in
//! the bounds of comparisons, then only rows between an old and a new bound can have another result.

use super::probe::Probe;
use crate::error::Result;
use crate::lake::is_ordered;
use crate::values::{Batch, Cell, Op, Scalar};

pub(super) struct Passage {
    pub(super) old: Vec<Scalar>,
    pub(super) new: Vec<Scalar>,
    /// Together they find every row that is affected.
    pub(super) probes: Vec<Probe>,
}

fn differences(old: &Scalar, new: &Scalar, probes: &mut Vec<Probe>) {
    if old == new {
        return;
    }
    let bound = |side: usize| match (
        old.args[side].as_constant(),
        new.args[side].as_constant(),
        &new.args[1 - side],
    ) {
        (Some(&Cell::Int(one)), Some(&Cell::Int(two)), key)
            if *key == old.args[1 - side] && is_ordered(&key.ty.arrow()) =>
        {
            Some(Probe::Range(key.clone(), one.min(two)..=one.max(two)))
        }
        _ => None,
    };
    let is_alike = old.op == new.op && old.args.len() == new.args.len() && !new.args.is_empty();
    match new.op {
        Op::Compare(_) if is_alike && let Some(probe) = bound(0).or_else(|| bound(1)) => {
            probes.push(probe)
        }
        _ if is_alike => {
            old.args.iter().zip(&new.args).for_each(|(old, new)| differences(old, new, probes))
        }
        _ => probes.push(Probe::All),
    }
}

impl Passage {
    pub(super) fn new(scalars: Vec<&Scalar>, then: i64, now: i64) -> Result<Self> {
        let mut passage = Self { old: Vec::new(), new: Vec::new(), probes: Vec::new() };
        for scalar in scalars {
            let at = |time| {
                if scalar.uses_time() {
                    scalar.clone().fold(Some(time))
                } else {
                    Ok(scalar.clone())
                }
            };
            let (old, new) = (at(then)?, at(now)?);
            if scalar.uses_time() {
                differences(&old, &new, &mut passage.probes);
            }
            passage.old.push(old);
            passage.new.push(new);
        }
        if passage.probes.iter().any(|probe| matches!(probe, Probe::All)) {
            passage.probes = vec![Probe::All];
        }
        Ok(passage)
    }

    /// For each row, the number of the first probe that finds it.
    pub(super) fn first_probes(&self, batch: &Batch) -> Result<Vec<Option<usize>>> {
        let mut first = vec![None; batch.rows];
        for (number, probe) in self.probes.iter().enumerate() {
            for (first, is_found) in
                first.iter_mut().zip(probe.finds(probe.wanted()?.as_ref(), batch)?)
            {
                *first = first.or(is_found.then_some(number));
            }
        }
        Ok(first)
    }
}
