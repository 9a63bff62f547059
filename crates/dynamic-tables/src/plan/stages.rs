//! Cuts a query into stages, each of which is one Delta table.
//!
//! Filters, projections, joins, unions and `unnest` need no memory: their changes follow from their
//! inputs' changes and lookups. An aggregate, a window or a limit needs its last result. So each of those
//! ends a stage, and what is above it scans that stage's table like any other. The last stage is the
//! dynamic table itself, and the others are hidden.

use std::collections::HashMap;

use xxhash_rust::xxh3::Xxh3;

use super::{Aggregate, Call, Ids, Input, Limit, Rel, Scan, Window};
use crate::values::{ID_MARK, Scalar, Type, Var};

/// How a stage's table follows its inputs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Method {
    /// The changes of its operators are its own.
    Changes,
    /// It is an aggregate of counts, exact sums and extremes, to which the changes are added.
    Accumulate,
    /// It ends in a chain of operators that keep some keys apart, and the keys that changed are computed
    /// again. Each key is a column at the bottom of the chain, and one at its top.
    ByKey(Vec<(Var, Var)>),
    /// It is a limit, whose rows are merged with the inserts unless one of them was deleted.
    Top,
    /// Every refresh computes it all, for this reason.
    Full(&'static str),
}

#[derive(Clone, Debug)]
pub(crate) struct Stage {
    /// A digest of the operators, and so of all stages below.
    pub(crate) name: String,
    pub(crate) rel: Rel,
    pub(crate) method: Method,
    /// By their names in Delta. It has at least the columns that its method reads back.
    pub(crate) columns: Vec<(String, Var)>,
}

/// Ids count by their first use, so a column that an input gains, and that the query does not read, changes nothing.
fn digest(description: &str) -> String {
    let (mut hasher, mut numbers) = (Xxh3::new(), HashMap::new());
    for (at, part) in description.split(ID_MARK).enumerate() {
        let next = numbers.len() as u64;
        match at % 2 {
            0 => hasher.update(part.as_bytes()),
            _ => hasher.update(&numbers.entry(part).or_insert(next).to_le_bytes()),
        }
    }
    format!("{:032x}", hasher.digest128())
}

impl Stage {
    fn new(rel: Rel, method: Method, columns: Vec<(String, Var)>) -> Self {
        let timed_join =
            |it: &&Rel| matches!(it, Rel::Join(join) if join.on.iter().any(Scalar::uses_time));
        let method = match rel.all().iter().any(timed_join) {
            true => Method::Full("an outer join or a subquery has the time in its condition"),
            false => method,
        };
        Self { name: digest(&format!("{rel:?} {columns:?}")), rel, method, columns }
    }

    /// The operator below all that need their last result. Only its changes are worked out.
    pub(crate) fn base(&self) -> &Rel {
        let lowest = self
            .rel
            .all()
            .into_iter()
            .rfind(|rel| matches!(rel, Rel::Aggregate(_) | Rel::Window(_) | Rel::Limit(_)));
        lowest.map_or(&self.rel, |rel| rel.inputs()[0])
    }

    /// The stage's operators on other rows than those of its base.
    pub(crate) fn with_base(&self, other: Rel) -> Rel {
        let depth = self.rel.all().into_iter().position(|rel| std::ptr::eq(rel, self.base()));
        let mut rel = self.rel.clone();
        let place = (0..depth.unwrap_or(0)).fold(&mut rel, |rel, _| rel.inputs_mut().remove(0));
        *place = other;
        rel
    }
}

/// Operators that are not yet in a stage.
struct Open {
    rel: Rel,
    method: Method,
}

struct Cutter<'a> {
    ids: &'a Ids,
    stages: Vec<Stage>,
}

/// Adds what a later refresh needs: the size of each group, and how many values each sum has.
fn with_counts(mut aggregate: Aggregate, ids: &Ids) -> Aggregate {
    let sums =
        aggregate.calls.iter().filter(|call| call.name == "sum").map(|call| call.args.clone());
    for args in Vec::from_iter([Vec::new()].into_iter().chain(sums)) {
        if !aggregate.calls.iter().any(|call| call.name == "count" && call.args == args) {
            aggregate.calls.push(Call::new(ids.var(Type::Int8), "count", args));
        }
    }
    aggregate
}

impl Cutter<'_> {
    /// Makes a stage of the operators if they need one. `shown` are the columns that the operators above use,
    /// without the counts and keys that the stage adds for itself.
    fn end_stage(&mut self, Open { rel, method }: Open, shown: Vec<Var>) -> Rel {
        if method == Method::Changes { rel } else { self.store(rel, method, shown) }
    }

    /// Adds a stage, and returns a scan of its table.
    fn store(&mut self, mut rel: Rel, method: Method, shown: Vec<Var>) -> Rel {
        // A Delta table needs a column.
        if rel.columns().is_empty() {
            let present = vec![self.ids.item(Scalar::constant(true, Type::Bool))];
            match &mut rel {
                Rel::Limit(limit) => *limit.input = limit.input.clone().project(present),
                _ => rel = rel.project(present),
            }
        }
        let mut columns = Vec::from_iter(
            rel.columns().into_iter().zip(1..).map(|(var, number)| (format!("c{number}"), var)),
        );
        let stage = Stage::new(rel, method, columns.clone());
        columns.retain(|(_, var)| shown.contains(var));
        let input = Input::State(stage.name.clone());
        if self.stages.iter().all(|other| other.name != stage.name) {
            self.stages.push(stage);
        }
        Rel::Scan(Scan { input, columns })
    }

    /// Cuts a tree, and ends its top stage too.
    fn cut_whole(&mut self, rel: Rel) -> Rel {
        let shown = rel.columns();
        let open = self.cut(rel);
        self.end_stage(open, shown)
    }

    /// Cuts a tree from the bottom up, and leaves its top stage open for the operator above.
    fn cut(&mut self, mut rel: Rel) -> Open {
        let keeps_apart = match &rel {
            Rel::Aggregate(Aggregate { keys, .. })
            | Rel::Window(Window { partition: keys, .. }) => Some(keys.clone()),
            _ => None,
        };
        let is_unary = keeps_apart.is_some() || matches!(rel, Rel::Filter(..) | Rel::Project(..));
        if !is_unary {
            return self.cut_below(rel);
        }
        let is_timeless = !rel.scalars().into_iter().any(Scalar::uses_time);
        let input = rel.inputs_mut().remove(0);
        let shown = input.columns();
        match self.cut(std::mem::replace(input, Rel::single())) {
            Open { rel: below, method: Method::ByKey(mut keys) }
                if is_timeless
                    && keeps_apart.is_none_or(|own| {
                        keys.iter().all(|(_, top)| own.iter().any(|it| it.id == top.id))
                    }) =>
            {
                *input = below;
                if let Rel::Project(_, items) = &mut rel {
                    for (_, top) in &mut keys {
                        match items.iter().find(|(_, value)| *value == top.scalar()) {
                            Some((var, _)) => *top = var.clone(),
                            None => {
                                items.push(self.ids.item(top.scalar()));
                                *top = items[items.len() - 1].0.clone();
                            }
                        }
                    }
                }
                Open { rel, method: Method::ByKey(keys) }
            }
            below => {
                *input = self.end_stage(below, shown);
                self.with_method(rel)
            }
        }
    }

    /// Ends the stages of all inputs, so that this operator starts a new one.
    fn cut_below(&mut self, rel: Rel) -> Open {
        let mut rel = rel.map_inputs(|input| self.cut_whole(input));
        // When one of a limit's rows goes, all its input is read, which must then not be a join.
        if let Rel::Limit(Limit { input, .. }) = &mut rel
            && input.all().iter().any(|rel| matches!(rel, Rel::Join(_)))
        {
            **input = self.store((**input).clone(), Method::Changes, input.columns());
        }
        self.with_method(rel)
    }

    /// For an operator whose inputs are closed.
    fn with_method(&self, rel: Rel) -> Open {
        let by = |keys: &[Var]| {
            Method::ByKey(keys.iter().map(|key| (key.clone(), key.clone())).collect())
        };
        let method = match rel {
            Rel::Aggregate(aggregate) if aggregate.calls.iter().all(Call::accumulates) => {
                return Open {
                    rel: Rel::Aggregate(with_counts(aggregate, self.ids)),
                    method: Method::Accumulate,
                };
            }
            Rel::Aggregate(Aggregate { ref keys, .. })
            | Rel::Window(Window { partition: ref keys, .. }) => by(keys),
            Rel::Limit(_) => Method::Top,
            _ => Method::Changes,
        };
        Open { rel, method }
    }
}

/// The output's columns as those of the last stage, if that stage could be the output itself.
fn as_renaming(rel: &Rel, columns: &[(String, Var)], last: &Stage) -> Option<Vec<(String, Var)>> {
    match rel {
        Rel::Project(input, items) => {
            let below = |(name, var): &(String, Var)| {
                Some((name.clone(), var.scalar().substitute(items).as_column()?))
            };
            as_renaming(input, &columns.iter().map(below).collect::<Option<Vec<_>>>()?, last)
        }
        Rel::Scan(scan) if scan.input == Input::State(last.name.clone()) => {
            let is_shown = |(_, var): &(String, Var)| columns.iter().any(|(_, shown)| shown == var);
            last.columns.iter().all(is_shown).then(|| columns.to_vec())
        }
        _ => None,
    }
}

/// Each stage comes after those that it reads. The last has `columns`.
pub(crate) fn stages(
    rel: Rel,
    columns: Vec<(String, Var)>,
    is_always_full: bool,
    ids: &Ids,
) -> Vec<Stage> {
    let is_recursive = rel.all().iter().any(|rel| matches!(rel, Rel::Recursive(..)));
    let reasons = [
        (is_always_full, "refresh is \"full\""),
        (is_recursive, "it has a recursive query"),
        (rel.any_scalar(Scalar::is_volatile), "it has a volatile function"),
    ];
    if let Some((_, reason)) = reasons.into_iter().find(|(applies, _)| *applies) {
        return vec![Stage::new(rel, Method::Full(reason), columns)];
    }
    let (mut cutter, shown) = (Cutter { ids, stages: Vec::new() }, rel.columns());
    let last = match cutter.cut(rel) {
        Open { rel, method: Method::ByKey(keys) }
            if keys.iter().all(|(_, top)| columns.iter().any(|(_, var)| var == top)) =>
        {
            Stage::new(rel, Method::ByKey(keys), columns)
        }
        open => {
            let rel = cutter.end_stage(open, shown);
            let renamed = cutter.stages.last().and_then(|last| as_renaming(&rel, &columns, last));
            match renamed.and_then(|columns| Some((cutter.stages.pop()?, columns))) {
                Some((last, columns)) => Stage::new(last.rel, last.method, columns),
                None => Stage::new(rel, Method::Changes, columns),
            }
        }
    };
    cutter.stages.push(last);
    cutter.stages
}
