//! This module is a query as a tree of operators, and the rewrites that make it cheap to refresh. It is pure.
//!
//! [`optimize`] moves conditions down and drops unused columns. [`stages`] then cuts the tree below each
//! operator that must remember its result, so that every stage is one Delta table.

mod conditions;
mod correlation;
mod describe;
mod distinct;
mod operators;
mod stages;
mod tree;
mod unused;

pub(crate) use self::correlation::{apply, exists};
pub(crate) use self::describe::describe;
pub(crate) use self::operators::*;
pub(crate) use self::stages::{Method, Stage, stages};
use crate::values::Var;

/// `wanted` are the columns of `rel` that the caller reads.
pub(crate) fn optimize(rel: Rel, wanted: &[Var], ids: &Ids) -> Rel {
    let rel = conditions::push_down(distinct::count_by_value(rel, ids), Vec::new());
    unused::prune(rel, &wanted.iter().map(|var| var.id).collect())
}
