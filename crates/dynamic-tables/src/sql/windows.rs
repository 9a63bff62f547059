//! Window functions and their frames.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use sqlparser::ast::{self, Ident, NamedWindowExpr, WindowSpec, WindowType};

use super::aggregates::{Aggregation, Collector, Frame};
use super::expression::Expressions;
use super::parse::name_of;
use super::select::{Ordering, key_columns, sort_columns};
use crate::error::{Error, Result};
use crate::functions::{equality_key, resolve_literal, sort_key, unify};
use crate::plan::{Call, Ids, Rel, Window};
use crate::values::calendar::DAY;
use crate::values::{Batch, Op, Scalar, Type, Var};

/// The calls that share a partition, an order and a frame.
struct Group {
    partition: Vec<Scalar>,
    order: Vec<Ordering>,
    sees_ties: bool,
    frame: WindowFrame,
    collector: Collector,
}

#[derive(Default)]
pub(super) struct Windows(Vec<Group>);

impl Windows {
    pub(super) fn columns(&self) -> impl Iterator<Item = &Var> {
        self.0.iter().flat_map(|group| &group.collector.calls).map(|call| &call.output)
    }

    /// All that the windows compute from their input.
    pub(super) fn values(&mut self) -> impl Iterator<Item = &mut Scalar> {
        self.0.iter_mut().flat_map(|group| {
            let arguments = group.collector.items.iter_mut().map(|(_, value)| value);
            group
                .partition
                .iter_mut()
                .chain(group.order.iter_mut().map(|item| &mut item.value))
                .chain(arguments)
        })
    }

    pub(super) fn apply(self, rel: Rel, ids: &Ids) -> Result<Rel> {
        self.0.into_iter().try_fold(
            rel,
            |rel, Group { partition, order, sees_ties, frame, collector }| {
                let (rel, partition) = key_columns(rel.extend(collector.items), partition, ids)?;
                let (rel, order) = sort_columns(rel, order, ids)?;
                let calls = collector.calls.into_iter().map(|call| (call, frame.clone())).collect();
                Ok(Rel::Window(Window { input: rel.into(), partition, order, sees_ties, calls }))
            },
        )
    }
}

/// The window with what it inherits from named ones.
fn resolve(expressions: &Expressions<'_>, over: &WindowType) -> Result<WindowSpec> {
    let named = |name: &Ident| WindowSpec {
        window_name: Some(name.clone()),
        partition_by: Vec::new(),
        order_by: Vec::new(),
        window_frame: None,
    };
    let mut spec = match over {
        WindowType::WindowSpec(spec) => spec.clone(),
        WindowType::NamedWindow(name) => named(name),
    };
    // A definition can use only those before it.
    for definition in expressions.named_windows.iter().rev() {
        if spec.window_name.as_ref().is_some_and(|name| name_of(name) == name_of(&definition.0)) {
            let base = match &definition.1 {
                NamedWindowExpr::WindowSpec(spec) => spec.clone(),
                NamedWindowExpr::NamedWindow(name) => named(name),
            };
            spec = WindowSpec {
                window_name: base.window_name,
                partition_by: [base.partition_by, spec.partition_by].concat(),
                order_by: [base.order_by, spec.order_by].concat(),
                window_frame: spec.window_frame.or(base.window_frame),
            };
        }
    }
    match &spec.window_name {
        Some(name) => Err(Error::sql(format!("window {:?} does not exist", name.value))),
        None => Ok(spec),
    }
}

/// Brings the sort key and the offsets of a `RANGE` frame to one numeric type.
fn measure(key: &mut Scalar, offsets: Vec<Scalar>) -> Result<Vec<Scalar>> {
    if !key.ty.is_moment() {
        let wide = Scalar::null(if key.ty.is_float() { Type::Float8 } else { Type::Int8 });
        let mut all = unify("RANGE", [offsets, vec![wide, key.clone()]].concat())?;
        *key = all.remove(all.len() - 1);
        return Ok(all);
    }
    let unit = if key.ty == Type::Date { DAY } else { 1 };
    *key =
        Scalar::strict("microseconds", Type::Int8, [key.clone()], move |c| Ok(c[0].int() * unit));
    let micros = |offset: Scalar| {
        let offset = resolve_literal(offset, &Type::Interval)?;
        let interval = offset
            .as_constant()
            .filter(|it| offset.ty == Type::Interval && !it.is_null())
            .map(|it| it.interval());
        let span =
            interval.filter(|it| it.months == 0).and_then(|it| i64::try_from(it.span()).ok());
        let span = span.ok_or_else(|| {
            Error::sql("the offset of a RANGE over time must be a constant interval without months")
        })?;
        Ok(Scalar::constant(span, Type::Int8))
    };
    offsets.into_iter().map(micros).collect()
}

fn frame(
    expressions: &mut Expressions<'_>,
    frame: Option<&ast::WindowFrame>,
    order: &mut [Ordering],
) -> Result<WindowFrame> {
    use ast::WindowFrameBound::{CurrentRow, Following, Preceding};
    let Some(frame) =
        frame.filter(|it| !order.is_empty() || it.units == ast::WindowFrameUnits::Rows)
    else {
        return Ok(WindowFrame::new((!order.is_empty()).then_some(false)));
    };
    let bounds = [&frame.start_bound, frame.end_bound.as_ref().unwrap_or(&CurrentRow)];
    if matches!(
        bounds,
        [Following(None), _]
            | [_, Preceding(None)]
            | [CurrentRow, Preceding(_)]
            | [Following(_), Preceding(_) | CurrentRow]
    ) {
        return Err(Error::sql("a frame cannot start after its end"));
    }
    let mut offsets = Vec::new();
    for bound in bounds {
        if let Preceding(Some(offset)) | Following(Some(offset)) = bound {
            offsets.push(expressions.bind(offset)?);
        }
    }
    let units = match frame.units {
        ast::WindowFrameUnits::Rows => WindowFrameUnits::Rows,
        ast::WindowFrameUnits::Groups => WindowFrameUnits::Groups,
        ast::WindowFrameUnits::Range => WindowFrameUnits::Range,
    };
    let offsets = match order {
        _ if units != WindowFrameUnits::Range || offsets.is_empty() => {
            offsets.into_iter().map(|it| it.cast(&Type::Int8)).collect::<Result<_>>()?
        }
        [key] => measure(&mut key.value, offsets)?,
        _ => return Err(Error::sql("RANGE with an offset needs exactly one ORDER BY column")),
    };
    let mut offsets = offsets.into_iter();
    let mut value = |offset: &Option<_>| {
        let Some(offset) = offset.as_ref().and_then(|_| offsets.next()) else {
            return Ok(ScalarValue::UInt64(None));
        };
        let cell = offset.as_constant().filter(|it| {
            !it.is_null() && it.decimal() >= 0 && it.float() >= 0.0 && offset.ty.is_number()
        });
        let cell = cell.ok_or_else(|| {
            Error::sql("a frame's offset must be a constant that is not negative")
        })?;
        match units {
            WindowFrameUnits::Range => {
                Ok(ScalarValue::try_from_array(&offset.array(&Batch::new(Vec::new(), 1))?, 0)?)
            }
            _ => Ok::<_, Error>(ScalarValue::UInt64(Some(cell.int() as u64))),
        }
    };
    let [start, end] = bounds.map(|bound| match bound {
        CurrentRow => Ok(WindowFrameBound::CurrentRow),
        Preceding(offset) => value(offset).map(WindowFrameBound::Preceding),
        Following(offset) => value(offset).map(WindowFrameBound::Following),
    });
    let (start, end) = (start?, end?);
    let is_empty = match (&start, &end) {
        (WindowFrameBound::Following(first), WindowFrameBound::Following(last)) => first > last,
        (WindowFrameBound::Preceding(first), WindowFrameBound::Preceding(last)) => first < last,
        _ => false,
    };
    if is_empty && !start.is_unbounded() && !end.is_unbounded() {
        return Err(Error::sql("a frame cannot start after its end"));
    }
    Ok(WindowFrame::new_bounds(units, start, end))
}

fn own_function(
    collector: &mut Collector,
    name: &str,
    args: Vec<Scalar>,
    ids: &Ids,
) -> Result<Scalar> {
    const NAMES: [&str; 11] = [
        "row_number",
        "rank",
        "dense_rank",
        "percent_rank",
        "cume_dist",
        "ntile",
        "lag",
        "lead",
        "first_value",
        "last_value",
        "nth_value",
    ];
    let unknown =
        || Error::sql(format!("the window function {name} does not exist with these arguments"));
    let name = NAMES.into_iter().find(|it| *it == name).ok_or_else(unknown)?;
    let number = |arg: &Scalar| {
        let number = arg.clone().cast(&Type::Int4)?.cast(&Type::Int8)?;
        match number
            .as_constant()
            .is_some_and(|it| !it.is_null() && (it.int() > 0 || matches!(name, "lag" | "lead")))
        {
            true => Ok(number),
            false => Err(Error::sql(format!("the number in {name} must be a positive constant"))),
        }
    };
    let mut add = |ty: Type, value: Option<&Scalar>, constants: Vec<Scalar>| {
        let args = Vec::from_iter(value.map(|value| collector.argument(value.clone(), ids)));
        collector.add(Call { constants, ..Call::new(ids.var(ty), name, args) })
    };
    Ok(match (name, &args[..]) {
        ("row_number" | "rank" | "dense_rank", []) => add(Type::Int8, None, Vec::new()),
        ("percent_rank" | "cume_dist", []) => add(Type::Float8, None, Vec::new()),
        ("ntile", [count]) => add(Type::Int4, None, vec![number(count)?]),
        ("lag" | "lead" | "first_value" | "last_value", [value]) => {
            add(value.ty.clone(), Some(value), Vec::new())
        }
        ("lag" | "lead" | "nth_value", [value, offset]) => {
            add(value.ty.clone(), Some(value), vec![number(offset)?])
        }
        ("lag" | "lead", [value, offset, default]) => {
            let both = unify(name, vec![value.clone(), default.clone()])?;
            let (ty, offset) = (both[0].ty.clone(), vec![number(offset)?]);
            let is_there =
                add(Type::Bool, Some(&Scalar::constant(true, Type::Bool)), offset.clone());
            Scalar {
                op: Op::Case,
                args: vec![is_there, add(ty.clone(), Some(&both[0]), offset), both[1].clone()],
                ty,
            }
        }
        _ => return Err(unknown()),
    })
}

pub(super) fn bind(
    expressions: &mut Expressions<'_>,
    name: &str,
    args: Vec<Scalar>,
    filter: Option<Scalar>,
    over: &WindowType,
) -> Result<Scalar> {
    let spec = resolve(expressions, over)?;
    let partition =
        spec.partition_by.iter().map(|it| expressions.bind(it)).collect::<Result<Vec<_>>>()?;
    let mut order = spec
        .order_by
        .iter()
        .map(|it| Ok(Ordering::of(expressions.bind(&it.expr)?, it)))
        .collect::<Result<Vec<_>>>()?;
    partition.iter().try_for_each(|key| equality_key(key.clone()).map(drop))?;
    order.iter().try_for_each(|item| sort_key(item.value.clone()).map(drop))?;
    let earlier = Vec::from_iter(expressions.windows.columns().cloned());
    if args
        .iter()
        .chain(&partition)
        .chain(order.iter().map(|item| &item.value))
        .any(|it| it.uses_any(&earlier))
    {
        return Err(Error::sql("window function calls cannot be nested"));
    }
    let mut frame = frame(expressions, spec.window_frame.as_ref(), &mut order)?;
    let is_whole = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    let starts_first =
        frame.start_bound.is_unbounded() && frame.end_bound == WindowFrameBound::CurrentRow;
    let sees_ties = match name {
        "rank" | "dense_rank" | "percent_rank" | "cume_dist" => false,
        "row_number" | "ntile" | "lag" | "lead" => true,
        "first_value" if starts_first => true,
        _ if is_whole => {
            matches!(name, "first_value" | "last_value" | "nth_value") || name.ends_with("_agg")
        }
        _ => frame.units == WindowFrameUnits::Rows,
    };
    if sees_ties && order.is_empty() && !expressions.input_order.is_empty() {
        return Err(Error::sql(
            "a window needs an ORDER BY of its own, and does not go by its subquery's",
        ));
    }
    if sees_ties && order.is_empty() {
        order.extend(expressions.position.as_ref().map(Ordering::ascending));
    }
    if is_whole {
        frame = WindowFrame::new(None);
    }
    let extent = if frame.start_bound.is_unbounded() { Frame::Growing } else { Frame::Sliding };
    let (groups, binder) = (&mut expressions.windows.0, expressions.binder);
    let is_alike = |it: &Group| {
        it.partition == partition
            && it.order == order
            && it.sees_ties == sees_ties
            && it.frame == frame
    };
    let at = groups.iter().position(is_alike).unwrap_or(groups.len());
    if at == groups.len() {
        groups.push(Group { partition, order, sees_ties, frame, collector: Collector::default() });
    }
    let (collector, ids, free_scale) = (&mut groups[at].collector, binder.ids, binder.free_scale);
    match super::aggregates::is_aggregate(name) {
        true => Aggregation {
            collector,
            ids,
            free_scale,
            distinct: false,
            filter,
            order: Vec::new(),
            frame: extent,
        }
        .bind(name, args),
        false => own_function(collector, name, args, ids),
    }
}
