//! The places that rows have in the arrays which they were unnested from.
//!
//! Postgres reads such rows in that order, and queries rely on it, as `array_agg(x) FROM unnest(…) x` does.

use crate::error::Result;
use crate::functions::{array_of, ordinality};
use crate::plan::{Ids, JoinKind, Rel};
use crate::values::{Type, Var};

/// How many of its inputs have their rows passed on one by one.
fn passed_inputs(rel: &Rel) -> usize {
    match rel {
        Rel::Filter(..) | Rel::Project(..) | Rel::Unnest(..) | Rel::Limit(_) | Rel::Window(_) => 1,
        Rel::Join(join)
            if matches!(join.kind, JoinKind::Inner | JoinKind::Left | JoinKind::Full) =>
        {
            2
        }
        Rel::Join(_) => 1,
        _ => 0,
    }
}

fn has_elements(rel: &Rel) -> bool {
    matches!(rel, Rel::Unnest(..))
        || rel.inputs().into_iter().take(passed_inputs(rel)).any(has_elements)
}

/// A column for [`add`] to fill, if any of the rows come from an array.
pub(super) fn column_for(rel: &Rel, ids: &Ids) -> Option<Var> {
    has_elements(rel).then(|| ids.var(Type::Int8.array()))
}

/// Gives each unnesting a column that counts its rows, and returns those columns, the outermost first.
fn number(rel: &mut Rel, ids: &Ids) -> Vec<Var> {
    let count = passed_inputs(rel);
    let mut numbers = Vec::from_iter(
        rel.inputs_mut().into_iter().take(count).flat_map(|input| number(input, ids)),
    );
    match rel {
        Rel::Project(_, items) => items.extend(numbers.iter().map(Var::passed_on)),
        Rel::Unnest(input, arrays) => {
            let item =
                ids.item(ordinality(arrays.iter().map(|(array, _)| array.scalar()).collect()));
            let own = ids.var(Type::Int8);
            arrays.push((item.0.clone(), own.clone()));
            **input = std::mem::replace(&mut **input, Rel::single()).extend(vec![item]);
            numbers.push(own);
        }
        _ => {}
    }
    numbers
}

pub(super) fn add(mut rel: Rel, column: Var, ids: &Ids) -> Result<Rel> {
    let numbers = array_of(number(&mut rel, ids).iter().map(Var::scalar).collect())?;
    let numbers = numbers.cast(&column.ty)?;
    Ok(rel.extend(vec![(column, numbers)]))
}
