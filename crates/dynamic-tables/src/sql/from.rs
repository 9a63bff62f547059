//! The `FROM` clause: tables, subqueries, functions and joins.

use sqlparser::ast::{
    self, JoinConstraint, JoinOperator, ObjectName, Spanned, TableAlias, TableFactor,
    TableWithJoins,
};

use super::calls::{function_name, plain_arguments};
use super::expression::Expressions;
use super::parse::{name_of, parts_of, placed};
use super::scope::{Name, Scope};
use super::{Binder, Descendants, Relation, query, unsupported};
use crate::error::{Error, Result};
use crate::functions::{call, compare, ordinality, set_returning, unify};
use crate::plan::{self, Ids, Input, JoinKind, Rel, Scan, SortKey};
use crate::values::{Comparison, Form, Numeric, Scalar, Type};

/// Rows with their names.
pub(super) struct Source {
    pub(super) rel: Rel,
    pub(super) names: Vec<Name>,
    /// Of a lone subquery with `ORDER BY`. Postgres's users count on it, though SQL does not promise it.
    pub(super) order: Vec<SortKey>,
}

impl Source {
    fn of(relation: Relation, table: &[String], ids: &Ids) -> Result<Self> {
        let (rel, columns, order) = relation.settle(ids)?;
        let names =
            columns.into_iter().map(|(name, var)| Name::new(table, name, var.scalar())).collect();
        Ok(Self { rel, names, order })
    }

    fn aliased(mut self, alias: Option<&TableAlias>) -> Result<Self> {
        let Some(alias) = alias else { return Ok(self) };
        self.names.retain(|name| !name.is_merged);
        if alias.columns.len() > self.names.iter().filter(|name| name.is_in_star).count() {
            return Err(Error::sql("an alias names more columns than there are"));
        }
        for (name, new) in self.names.iter_mut().filter(|name| name.is_in_star).zip(&alias.columns)
        {
            name.name = name_of(&new.name);
        }
        for name in &mut self.names {
            name.table = vec![name_of(&alias.name)];
        }
        Ok(self)
    }
}

pub(super) fn bind(
    binder: &Binder<'_>,
    from: &[TableWithJoins],
    outer: &Scope<'_>,
) -> Result<Source> {
    let mut all = Source { rel: Rel::single(), names: Vec::new(), order: Vec::new() };
    for (number, item) in from.iter().enumerate() {
        let next = joins(binder, item, &all.names, outer)?;
        if number == 0 {
            all = next;
            continue;
        }
        let rel = Binder::within_size(plan::apply(
            all.rel,
            JoinKind::Inner,
            next.rel,
            Vec::new(),
            binder.ids,
        )?)?;
        all = Source { rel, names: [all.names, next.names].concat(), order: Vec::new() };
    }
    Ok(all)
}

/// `before` are the names that `LATERAL` can use.
fn joins(
    binder: &Binder<'_>,
    item: &TableWithJoins,
    before: &[Name],
    outer: &Scope<'_>,
) -> Result<Source> {
    let mut left = factor(binder, &item.relation, before, outer)?;
    for next in &item.joins {
        let right = factor(binder, &next.relation, &[before, &left.names].concat(), outer)?;
        left = join(binder, left, right, &next.join_operator, outer)
            .map_err(|error| placed(error, next.span()))?;
    }
    Ok(left)
}

/// The conditions of `USING`, and the merged columns.
fn using(
    names: &[String],
    left: &mut [Name],
    right: &mut [Name],
    is_right: bool,
    is_full: bool,
) -> Result<(Vec<Scalar>, Vec<Name>)> {
    let merge = |side: &mut [Name], name: &String| {
        let mut found = side.iter_mut().filter(|it| it.name == *name && !it.is_merged);
        match (found.next(), found.next()) {
            (Some(one), None) => {
                one.is_merged = true;
                Ok(one.value.clone())
            }
            _ => {
                Err(Error::sql(format!("each side of USING must have exactly one column {name:?}")))
            }
        }
    };
    let (mut on, mut merged) = (Vec::new(), Vec::new());
    for name in names {
        let both = vec![merge(left, name)?, merge(right, name)?];
        on.push(compare(Comparison::Equal, both[0].clone(), both[1].clone())?);
        let value = match is_full {
            true => call("coalesce", both)?,
            false => unify("USING", both)?.swap_remove(usize::from(is_right)),
        };
        merged.push(Name::new(&[], name.clone(), value));
    }
    Ok((on, merged))
}

fn join(
    binder: &Binder<'_>,
    mut left: Source,
    mut right: Source,
    operator: &JoinOperator,
    outer: &Scope<'_>,
) -> Result<Source> {
    use JoinOperator::*;
    let (kind, constraint, is_right) = match operator {
        Join(on) | Inner(on) | CrossJoin(on) => (JoinKind::Inner, on, false),
        Left(on) | LeftOuter(on) => (JoinKind::Left, on, false),
        Right(on) | RightOuter(on) => (JoinKind::Left, on, true),
        FullOuter(on) => (JoinKind::Full, on, false),
        _ => return unsupported("this kind of join"),
    };
    let is_shown = |name: &&Name| name.is_in_star && !name.is_merged;
    let shared: Vec<String> = match constraint {
        JoinConstraint::Using(names) => names.iter().flat_map(parts_of).collect(),
        JoinConstraint::Natural => {
            let names = left.names.iter().filter(is_shown).map(|it| it.name.clone());
            names
                .filter(|name| right.names.iter().filter(is_shown).any(|it| it.name == *name))
                .collect()
        }
        JoinConstraint::None if !matches!(operator, CrossJoin(_)) => {
            return Err(Error::sql("a JOIN needs ON or USING"));
        }
        _ => Vec::new(),
    };
    let (mut on, merged) =
        using(&shared, &mut left.names, &mut right.names, is_right, kind == JoinKind::Full)?;
    let scope = Scope::inside(outer, [merged, left.names, right.names].concat());
    let mut expressions = Expressions::new(binder, &scope);
    if let JoinConstraint::On(condition) = constraint {
        on = expressions.conditions(condition)?;
    }
    expressions.refuse_aggregates("JOIN conditions")?;
    let left_columns = left.rel.columns();
    let is_lateral = right.rel.any_scalar(|it| it.uses_any(&left_columns));
    if is_lateral && (is_right || kind == JoinKind::Full) {
        return Err(Error::sql("a LATERAL input must be joined by INNER or LEFT JOIN"));
    }
    let (left, right) = if is_right { (right.rel, left.rel) } else { (left.rel, right.rel) };
    let subqueries = &mut expressions.subqueries;
    let rel = match kind {
        _ if subqueries.is_empty() => plan::apply(left, kind, right, on, binder.ids)?,
        JoinKind::Inner => subqueries.filter(
            plan::apply(left, kind, right, Vec::new(), binder.ids)?,
            on,
            binder.ids,
        )?,
        _ => {
            let (left, right) = subqueries.attach_to_sides(left, right, binder.ids)?;
            plan::apply(left, kind, right, on, binder.ids)?
        }
    };
    Ok(Source { rel: Binder::within_size(rel)?, names: scope.names.clone(), order: Vec::new() })
}

fn factor(
    binder: &Binder<'_>,
    factor: &TableFactor,
    before: &[Name],
    outer: &Scope<'_>,
) -> Result<Source> {
    let lateral = Scope::inside(outer, before.into());
    let bound = binder.nested(|| match factor {
        TableFactor::Table { sample: Some(_), .. }
        | TableFactor::Derived { sample: Some(_), .. } => unsupported("TABLESAMPLE"),
        TableFactor::Table { name, alias, args: None, with_hints, .. } if with_hints.is_empty() => {
            table(binder, name, outer)?.aliased(alias.as_ref())
        }
        TableFactor::Table {
            name,
            alias,
            args: Some(ast::TableFunctionArgs { args, .. }),
            with_ordinality,
            ..
        }
        | TableFactor::Function { name, alias, args, with_ordinality, .. } => function(
            binder,
            &function_name(name)?,
            plain_arguments(args)?,
            *with_ordinality,
            alias.as_ref(),
            &lateral,
        ),
        TableFactor::UNNEST { alias, array_exprs, with_ordinality, with_offset: false, .. } => {
            function(
                binder,
                "unnest",
                array_exprs.iter().collect(),
                *with_ordinality,
                alias.as_ref(),
                &lateral,
            )
        }
        TableFactor::Derived { lateral: is_lateral, subquery, alias, .. } => {
            let relation =
                query::bind(binder, subquery, if *is_lateral { &lateral } else { outer })?;
            Source::of(relation, &[], binder.ids)?.aliased(alias.as_ref())
        }
        TableFactor::NestedJoin { table_with_joins, alias } => {
            joins(binder, table_with_joins, before, outer)?.aliased(alias.as_ref())
        }
        _ => unsupported("this kind of table"),
    });
    bound.map_err(|error| placed(error, factor.span()))
}

fn with_scale(ty: &Type, scale: u8) -> Type {
    match ty {
        Type::Array(element) => with_scale(element, scale).array(),
        _ => Type::Numeric(Numeric::widest(scale, Form::Padded)),
    }
}

fn table(binder: &Binder<'_>, name: &ObjectName, scope: &Scope<'_>) -> Result<Source> {
    let parts = parts_of(name);
    if let [name] = &parts[..]
        && let Some(relation) = scope.table(name)
    {
        return Source::of(relation.clone(), &parts, binder.ids);
    }
    let table = (binder.tables)(&parts)
        .ok_or_else(|| Error::sql(format!("the lake has no table {:?}", parts.join("."))))?;
    match (table.descendants, binder.only.borrow().contains(&name.span().start)) {
        (Descendants::LeftOut, false) => {
            return Err(Error::sql(format!(
                "other tables inherit from {name}, and the lake has only its own rows. Write ONLY {name}"
            )));
        }
        (Descendants::Included, true) => return unsupported("ONLY on a table that has parts"),
        _ => {}
    }
    let qualifier = if parts.len() == 1 { [vec!["public".into()], parts].concat() } else { parts };
    let vars = Vec::from_iter(table.columns.iter().map(|column| match column.has_free_scale {
        true => binder.ids.var(with_scale(&column.ty, binder.free_scale)),
        false => binder.ids.var(column.ty.clone()),
    }));
    let pairs = || table.columns.iter().zip(&vars);
    let key = Vec::from_iter(pairs().filter(|(column, _)| column.is_in_key).map(|(_, var)| var.id));
    let names = pairs().map(|(column, var)| Name {
        is_in_star: column.is_in_star,
        key: key.clone(),
        is_of_partial_table: table.is_partial,
        ..Name::new(&qualifier, column.name.clone(), var.scalar())
    });
    let columns = pairs().map(|(column, var)| (column.stored_name.clone(), var.clone())).collect();
    let rel = Rel::Scan(Scan { input: Input::Table(table.target.clone()), columns });
    Ok(Source { rel, names: names.collect(), order: Vec::new() })
}

/// Adds a row for each element of the arrays. Returns the elements too.
pub(super) fn unnest(rel: Rel, arrays: Vec<Scalar>, ids: &Ids) -> (Rel, Vec<Scalar>) {
    let items = Vec::from_iter(arrays.into_iter().map(|array| ids.item(array)));
    let element = |ty: &Type| {
        ids.var(if let Type::Array(element) = ty { (**element).clone() } else { ty.clone() })
    };
    let pairs = Vec::from_iter(items.iter().map(|(array, _)| (array.clone(), element(&array.ty))));
    let elements = pairs.iter().map(|(_, element)| element.scalar()).collect();
    (Rel::Unnest(rel.extend(items).into(), pairs), elements)
}

fn function(
    binder: &Binder<'_>,
    name: &str,
    args: Vec<&ast::Expr>,
    has_ordinality: bool,
    alias: Option<&TableAlias>,
    scope: &Scope<'_>,
) -> Result<Source> {
    let mut expressions = Expressions::new(binder, scope);
    let args = args.into_iter().map(|arg| expressions.bind(arg)).collect::<Result<Vec<_>>>()?;
    expressions.refuse_aggregates("FROM")?;
    let input = expressions.subqueries.attach(Rel::single(), &args, binder.ids)?;
    let Some(mut columns) = set_returning(name, &args)? else {
        return unsupported(&format!("the function {name} in FROM"));
    };
    let table = alias.map_or(name.into(), |alias| name_of(&alias.name));
    if let [(own, _)] = &mut columns[..]
        && own == name
    {
        *own = table.clone();
    }
    let is_scalar = columns.len() == 1;
    if has_ordinality {
        let arrays = Vec::from_iter(columns.iter().map(|(_, array)| array.clone()));
        columns.push(("ordinality".into(), ordinality(arrays)));
    }
    let (names, arrays): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let (rel, elements) = unnest(input, arrays, binder.ids);
    let qualifier = [table.clone()];
    let names = names
        .into_iter()
        .zip(elements)
        .map(|(name, value)| Name::new(&qualifier, name, value))
        .collect();
    let mut source = Source { rel, names, order: Vec::new() }.aliased(alias)?;
    // The alias of a function with one column stands for that column too.
    if is_scalar && source.names.iter().all(|name| name.name != table) {
        source.names.push(Name {
            is_in_star: false,
            ..Name::new(&[], table, source.names[0].value.clone())
        });
    }
    Ok(source)
}
