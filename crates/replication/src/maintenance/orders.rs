//! An operator's `maintain`, from its request to its answer.

use std::collections::{BTreeMap, VecDeque};

use waldelta_model::Target;
use waldelta_state::{Answer, Ask, Request};
use waldelta_writer::{Effort, Removal};

use crate::lifecycle::BatchNumber;
use crate::tables::TableId;

pub(super) struct Order {
    pub(super) request: Request,
    /// It has the deletions that came before the request, which are among what is to be erased.
    pub(super) batch: BatchNumber,
    pub(super) to_start: VecDeque<TableId>,
    /// Tables whose jobs the next connection is to take up again.
    pub(super) deferred: Vec<TableId>,
    unfinished: usize,
    results: BTreeMap<Target, Result<usize, String>>,
    rows_removed: BTreeMap<Target, u64>,
}

impl Order {
    pub(super) fn new(request: Request, tables: Vec<TableId>, batch: BatchNumber) -> Self {
        let (results, rows_removed) = Default::default();
        Self {
            request,
            batch,
            unfinished: tables.len(),
            to_start: tables.into(),
            deferred: Vec::new(),
            results,
            rows_removed,
        }
    }

    pub(super) fn effort(&self) -> Effort {
        match self.request.ask {
            Ask::Maintain { purge: true, .. } => Effort::Purge,
            _ => Effort::Thorough,
        }
    }

    pub(super) fn erasures(&self, target: &Target) -> Vec<Removal> {
        let Ask::Maintain { erase, .. } = &self.request.ask else { return Vec::new() };
        let own = erase.iter().filter(|erasure| erasure.target == *target);
        let removals = own.flat_map(|erasure| {
            erasure.values.iter().map(|value| Removal::Matching {
                column: erasure.column.clone(),
                value: value.clone(),
                is_gone: erasure.is_gone,
            })
        });
        removals.collect()
    }

    pub(super) fn note(
        &mut self,
        target: Target,
        result: Result<usize, String>,
        rows_removed: u64,
    ) {
        self.results.insert(target.clone(), result);
        self.rows_removed.insert(target, rows_removed);
        self.unfinished -= 1;
    }

    pub(super) fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    pub(super) fn into_answer(self) -> (Request, Answer) {
        (
            self.request,
            Answer::Maintained { results: self.results, rows_removed: self.rows_removed },
        )
    }
}
