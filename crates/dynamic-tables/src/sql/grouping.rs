//! `GROUP BY`. Several grouping sets are a union of one aggregate for each.

use sqlparser::ast::{Expr, GroupByExpr, Spanned};

use super::expression::Expressions;
use super::parse::{name_of, placed};
use super::select::output_for;
use super::{Binder, unsupported};
use crate::error::{Error, Result};
use crate::functions::equality_key;
use crate::plan::{Call, Ids, Rel};
use crate::values::{Scalar, Type, Var};

const MOST_SETS: usize = 64;

/// An aggregate by `keys`. `arguments` defines the columns that `calls` name.
pub(super) fn group(
    input: Rel,
    keys: Vec<(Var, Scalar)>,
    mut arguments: Vec<(Var, Scalar)>,
    mut calls: Vec<Call>,
    ids: &Ids,
) -> Result<Rel> {
    let mut vars = Vec::new();
    for (var, value) in keys {
        let key = equality_key(value.clone())?;
        // Equal intervals can be written differently, and one of them stands for the group.
        if value.ty == Type::Interval {
            let (span, written) = (ids.item(key), ids.item(value));
            vars.push(span.0.clone());
            calls.push(Call::new(var, "min", [written.0.clone()]));
            arguments.extend([span, written]);
        } else {
            vars.push(var.clone());
            arguments.push((var, key));
        }
    }
    Ok(input.project(arguments).aggregate(vars, calls))
}

fn is_same(one: &Scalar, two: &Scalar) -> bool {
    one.op == two.op && one.args == two.args && one.ty.arrow() == two.ty.arrow()
}

#[derive(Default)]
pub(super) struct Grouping {
    keys: Vec<Scalar>,
    /// Positions in `keys`.
    sets: Vec<Vec<usize>>,
}

impl Grouping {
    pub(super) fn is_empty(&self) -> bool {
        self.sets.is_empty()
    }

    pub(super) fn uses(&self, var: &Var) -> bool {
        self.keys.iter().any(|key| key.uses_any(std::slice::from_ref(var)))
    }

    pub(super) fn bind(
        expressions: &mut Expressions<'_>,
        clause: &GroupByExpr,
        outputs: &[(String, Scalar)],
    ) -> Result<Self> {
        let items = match clause {
            GroupByExpr::Expressions(items, modifiers) if modifiers.is_empty() => items,
            _ => return unsupported("this form of GROUP BY"),
        };
        let mut grouping =
            Self { sets: Vec::from_iter((!items.is_empty()).then(Vec::new)), ..Self::default() };
        for item in items {
            let mut bind = |lists: &[Vec<Expr>]| {
                let mut list = |list: &Vec<Expr>| {
                    list.iter().map(|it| grouping.key(expressions, it, outputs)).collect()
                };
                lists.iter().map(&mut list).collect::<Result<Vec<Vec<_>>>>()
            };
            let own = match item {
                Expr::GroupingSets(sets) => bind(sets)?,
                Expr::Rollup(lists) => {
                    let lists = bind(lists)?;
                    (0..=lists.len()).rev().map(|count| lists[..count].concat()).collect()
                }
                Expr::Cube(lists) => {
                    let lists = bind(lists)?;
                    let subset = |mask: usize| {
                        lists.iter().zip(0..7).filter(move |(_, bit)| mask >> bit & 1 == 0)
                    };
                    (0..1 << lists.len().min(7))
                        .map(|mask| subset(mask).flat_map(|(list, _)| list.clone()).collect())
                        .collect()
                }
                Expr::Tuple(list) => bind(std::slice::from_ref(list))?,
                _ => bind(&[vec![item.clone()]])?,
            };
            if grouping.sets.len() * own.len() > MOST_SETS {
                return Err(placed(
                    Error::sql(format!("there are more than {MOST_SETS} grouping sets")),
                    item.span(),
                ));
            }
            grouping.sets = grouping
                .sets
                .iter()
                .flat_map(|set| own.iter().map(move |more| [&set[..], more].concat()))
                .collect();
        }
        Ok(grouping)
    }

    /// Here a name is an input's column before it is an output's.
    fn key(
        &mut self,
        expressions: &mut Expressions<'_>,
        expr: &Expr,
        outputs: &[(String, Scalar)],
    ) -> Result<usize> {
        let is_input = matches!(expr, Expr::Identifier(it) if expressions.scope.names.iter().any(|name| name.name == name_of(it)));
        let output = if is_input { None } else { output_for(expr, outputs)? };
        let mut value = output.map_or_else(|| expressions.bind(expr), Ok)?;
        if value.ty == Type::Unknown {
            value = value.cast(&Type::Text)?;
        }
        let checked = match expressions.is_computed_later(&value.substitute(&expressions.sets)) {
            true => Err(Error::sql(
                "GROUP BY cannot have an aggregate, a window function, or one set-returning function inside another",
            )),
            false => equality_key(value.clone()),
        };
        checked.map_err(|error| placed(error, expr.span()))?;
        Ok(self.keys.iter().position(|key| is_same(key, &value)).unwrap_or_else(|| {
            self.keys.push(value);
            self.keys.len() - 1
        }))
    }

    /// Groups `rel`, and has `values` and all that is pending use the result's columns.
    pub(super) fn apply(
        mut self,
        rel: Rel,
        expressions: &mut Expressions<'_>,
        values: Vec<&mut Scalar>,
    ) -> Result<Rel> {
        let Expressions { binder, scope, aggregates, subqueries, windows, sets, groupings, .. } =
            expressions;
        let (ids, inputs) = (binder.ids, rel.columns());
        if self.sets.is_empty() {
            self.sets.push(Vec::new());
        }
        // A column keeps its id, under which subqueries know it.
        let var_for = |key: &Scalar| {
            key.as_column()
                .filter(|var| inputs.contains(var))
                .unwrap_or_else(|| ids.var(key.ty.clone()))
        };
        let keys = Vec::from_iter(self.keys.iter().map(|key| (var_for(key), key.clone())));
        let grouped = |part: &Scalar| {
            keys.iter().find(|(_, key)| is_same(key, part)).map(|(var, _)| var.scalar())
        };
        let needed = Vec::from_iter(
            self.keys.iter().chain(aggregates.items.iter().map(|(_, value)| value)).cloned(),
        );
        let rel = subqueries.attach(rel, &needed, ids)?;
        let mut used = Vec::new();
        let mut regroup = |value: &mut Scalar| {
            *value = value.replace(&grouped);
            used.extend(value.ids());
        };
        values.into_iter().for_each(&mut regroup);
        windows
            .values()
            .chain(sets.iter_mut().map(|(_, array)| array))
            .chain(subqueries.operands())
            .for_each(regroup);
        for var in
            rel.columns().into_iter().filter(|var| keys.iter().all(|(key, _)| key.id != var.id))
        {
            if !used.contains(&var.id) && !subqueries.uses(&var) {
                continue;
            }
            let name = scope.names.iter().find(|name| name.value == var.scalar());
            let is_grouped =
                |id: &u32| self.sets.iter().all(|set| set.iter().any(|&at| keys[at].0.id == *id));
            if !name.is_some_and(|name| !name.key.is_empty() && name.key.iter().all(is_grouped)) {
                let name =
                    name.map_or("a subquery".into(), |name| format!("column {:?}", name.name));
                return Err(Error::sql(format!(
                    "{name} must appear in GROUP BY, or be used in an aggregate"
                )));
            }
            aggregates.carry(var, ids);
        }
        let mut branches = Vec::new();
        for set in &self.sets {
            let (present, absent): (Vec<_>, Vec<_>) =
                (0..keys.len()).partition(|at| set.contains(at));
            let own = present.into_iter().map(|at| keys[at].clone()).collect();
            let mut items = Vec::from_iter(
                absent
                    .into_iter()
                    .map(|at| (keys[at].0.clone(), Scalar::null(keys[at].0.ty.clone()))),
            );
            for (var, args) in groupings.iter() {
                let bit = |mask: i64, arg| match self.keys.iter().position(|key| is_same(key, arg))
                {
                    Some(at) => Ok(mask << 1 | i64::from(!set.contains(&at))),
                    None => Err(Error::sql("the arguments of GROUPING must be in GROUP BY")),
                };
                items.push((
                    var.clone(),
                    Scalar::constant(args.iter().try_fold(0, bit)?, Type::Int4),
                ));
            }
            let branch =
                group(rel.clone(), own, aggregates.items.clone(), aggregates.calls.clone(), ids)?;
            branches.push(branch.extend(items));
        }
        if branches.len() == 1 {
            return Ok(branches.remove(0));
        }
        let results = aggregates
            .calls
            .iter()
            .map(|call| &call.output)
            .chain(groupings.iter().map(|(var, _)| var));
        let columns = Vec::from_iter(keys.iter().map(|(var, _)| var).chain(results).cloned());
        Binder::within_size(Rel::Union(
            columns.clone(),
            branches.into_iter().map(|branch| (branch, columns.clone())).collect(),
        ))
    }
}
