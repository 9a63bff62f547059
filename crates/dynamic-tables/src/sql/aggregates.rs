//! Aggregate functions, in terms of a few that the refresh knows.
//!
//! An average is a sum and a count, so it accumulates. An aggregate that needs all values, or their order,
//! collects them in an array, and is a scalar function of that.

use std::cmp::Ordering as Order;

use super::select::Ordering;
use super::statistics::{float_sum, float_variance, of_pairs};
use crate::error::{Error, Result};
use crate::functions::{
    QUOTIENT_SCALE, arithmetic, array_from_key, call, equality_key, order, sort_key, to_jsonb,
};
use crate::plan::{Call, Ids};
use crate::values::decimal::{self, narrow, shift, wide};
use crate::values::{Cell, Form, Interval, Numeric, Scalar, Type, Var};

const STATISTICS: [&str; 6] =
    ["stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop"];
const OF_PAIRS: [&str; 12] = [
    "corr",
    "covar_pop",
    "covar_samp",
    "regr_slope",
    "regr_intercept",
    "regr_count",
    "regr_r2",
    "regr_avgx",
    "regr_avgy",
    "regr_sxx",
    "regr_syy",
    "regr_sxy",
];
const OTHERS: [&str; 18] = [
    "count",
    "sum",
    "avg",
    "min",
    "max",
    "any_value",
    "bool_and",
    "bool_or",
    "every",
    "array_agg",
    "string_agg",
    "jsonb_agg",
    "percentile_cont",
    "percentile_disc",
    "mode",
    "bit_and",
    "bit_or",
    "bit_xor",
];

pub(super) fn is_aggregate(name: &str) -> bool {
    STATISTICS.contains(&name) || OF_PAIRS.contains(&name) || OTHERS.contains(&name)
}

/// The calls of one aggregate or window, and the projection that gives them their arguments.
#[derive(Clone, Default)]
pub(super) struct Collector {
    pub(super) items: Vec<(Var, Scalar)>,
    pub(super) calls: Vec<Call>,
}

impl Collector {
    pub(super) fn argument(&mut self, value: Scalar, ids: &Ids) -> Var {
        if let Some((var, _)) = self.items.iter().find(|(_, known)| *known == value) {
            return var.clone();
        }
        let item = ids.item(value);
        self.items.push(item.clone());
        item.0
    }

    /// A call that is there already is not added again.
    pub(super) fn add(&mut self, call: Call) -> Scalar {
        let is_same =
            |known: &&Call| **known == Call { output: known.output.clone(), ..call.clone() };
        let output = self.calls.iter().find(is_same).unwrap_or(&call).output.clone();
        self.calls.extend((output == call.output).then_some(call));
        output.scalar()
    }

    /// For a value that is the same in all rows of a group.
    pub(super) fn choose(&mut self, value: Scalar, output: Var, ids: &Ids) {
        let name = if matches!(value.ty, Type::Array(_)) || value.ty.is_float() {
            "first_value"
        } else {
            "min"
        };
        let argument = self.argument(value, ids);
        self.calls.push(Call::new(output, name, [argument]));
    }

    /// Passes on a column that the group's key decides.
    pub(super) fn carry(&mut self, var: Var, ids: &Ids) {
        self.choose(var.scalar(), var, ids);
    }
}

/// One call of an aggregate function in the SQL.
pub(super) struct Aggregation<'a> {
    pub(super) collector: &'a mut Collector,
    pub(super) ids: &'a Ids,
    pub(super) free_scale: u8,
    pub(super) distinct: bool,
    pub(super) filter: Option<Scalar>,
    pub(super) order: Vec<Ordering>,
    pub(super) frame: Frame,
}

/// The rows of one result. Those of a window come in its order, which is then kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Frame {
    Group,
    /// A window's frame that starts with its partition.
    Growing,
    /// A window's frame that rows also leave. DataFusion subtracts those, which is not exact for floats.
    Sliding,
}

/// Flips the bits of a negative float so that all sort as integers, or flips them back.
fn sortable(bits: i64) -> i64 {
    if bits < 0 { bits ^ i64::MAX } else { bits }
}

impl Aggregation<'_> {
    /// For a function that passes over NULL, so that the filter can go into its argument.
    fn simple(&mut self, name: &'static str, args: Vec<Scalar>, ty: Type) -> Scalar {
        let filtered =
            args.into_iter().map(|arg| self.filter.iter().cloned().fold(arg, Scalar::only_if));
        let args = Vec::from_iter(filtered.map(|arg| self.collector.argument(arg, self.ids)));
        let distinct = self.distinct && !matches!(name, "min" | "max");
        self.collector.add(Call { distinct, ..Call::new(self.ids.var(ty), name, args) })
    }

    fn count(&mut self, value: Scalar) -> Scalar {
        self.simple("count", vec![value], Type::Int8)
    }

    /// The sum, and the count of its values.
    fn sum(&mut self, value: Scalar) -> Result<(Scalar, Scalar)> {
        let (own, result) = match &value.ty {
            Type::Int2 | Type::Int4 => (Type::Int8, Type::Int8),
            Type::Float4 | Type::Float8 => (Type::Float8, Type::Float8),
            Type::Interval if !self.distinct => {
                let part = |at: usize| {
                    let ty = Type::Numeric(Numeric::new(19, 0, Form::Fixed));
                    Scalar::strict(&format!("part {at}"), ty, [value.clone()], move |c| {
                        Ok(c[0].interval().parts()[at])
                    })
                };
                let (months, (days, _), (micros, count)) =
                    (self.sum(part(0))?.0, self.sum(part(1))?, self.sum(part(2))?);
                let whole =
                    |c: &[Cell<'_>]| Interval::new(c[0].decimal(), c[1].decimal(), c[2].decimal());
                return Ok((
                    Scalar::strict("from parts", Type::Interval, [months, days, micros], whole),
                    count,
                ));
            }
            ty => match ty.exact() {
                Some(it) => (
                    Type::Numeric(it),
                    Type::Numeric(Numeric::new(it.whole_digits() + 12, it.scale, it.form)),
                ),
                None => return Err(Error::sql(format!("{ty} cannot be summed or averaged"))),
            },
        };
        let value = value.cast(&own)?;
        let sum = if own.is_float() && self.frame == Frame::Sliding {
            self.of_present("sum", value.clone(), &[], |all, _| Ok(float_sum(all).into()))?
        } else {
            self.simple("sum", vec![value.clone()], result)
        };
        Ok((sum, self.count(value)))
    }

    fn extreme(&mut self, name: &'static str, value: Scalar) -> Result<Scalar> {
        let (ty, key) = (value.ty.clone(), sort_key(value.clone())?);
        if let Type::Array(element) = ty {
            return Ok(array_from_key(self.simple(name, vec![key], Type::Bytea), *element));
        }
        if !ty.is_float() {
            return Ok(self.simple(name, vec![value], ty));
        }
        let bits = Scalar::strict("to bits", Type::Int8, [key], |c| {
            Ok(sortable(c[0].float().to_bits() as i64))
        });
        let extreme = self.simple(name, vec![bits], Type::Int8);
        Ok(Scalar::strict("from bits", ty, [extreme], |c| {
            Ok(f64::from_bits(sortable(c[0].int()) as u64))
        }))
    }

    fn statistic(&mut self, name: &str, value: Scalar) -> Result<Scalar> {
        let (is_sample, is_root) = (!name.ends_with("_pop"), name.starts_with("stddev"));
        let Some(own) = value.ty.exact().filter(|_| !self.distinct) else {
            if !value.ty.is_float() || self.distinct {
                return Err(Error::sql(format!("{name} takes numbers, and no DISTINCT")));
            }
            let name = if is_sample { "var_samp" } else { "var_pop" };
            let value = value.cast(&Type::Float8)?;
            let variance = match self.frame {
                Frame::Sliding if is_sample => {
                    self.of_present(name, value, &[], |all, _| Ok(float_variance(all, 1)))?
                }
                Frame::Sliding => {
                    self.of_present(name, value, &[], |all, _| Ok(float_variance(all, 0)))?
                }
                Frame::Group | Frame::Growing => self.simple(name, vec![value], Type::Float8),
            };
            return if is_root {
                call("sqrt", vec![call("abs", vec![variance])?])
            } else {
                Ok(variance)
            };
        };
        let value = value.cast(&Type::Numeric(own))?;
        let (squares, _) =
            self.sum(arithmetic("*", value.clone(), value.clone(), self.free_scale)?)?;
        let (sum, count) = self.sum(value)?;
        let (places, scale) = (2 * i32::from(own.scale), own.scale.max(QUOTIENT_SCALE));
        let (raised, wanted) =
            (places - i32::from(squares.ty.scale()), i32::from(scale) * (1 + i32::from(is_root)));
        let ty = Type::Numeric(Numeric::widest(scale, Form::Rounded));
        Ok(Scalar::strict(name, ty, [count, sum, squares], move |c| {
            let (count, sum) = (c[0].decimal(), wide(c[1].decimal()));
            let all = shift(wide(c[2].decimal()), raised)?
                .checked_mul(wide(count))
                .ok_or_else(decimal::overflow)?;
            let spread = shift((all - sum * sum).max(wide(0)), wanted - places)?;
            let Ok(variance) =
                decimal::quotient(spread, wide(count * (count - i128::from(is_sample))))
            else {
                return Ok(None);
            };
            narrow(if is_root { decimal::root(variance) } else { variance }).map(Some)
        }))
    }

    fn of_pairs(&mut self, name: &'static str, args: Vec<Scalar>) -> Result<Scalar> {
        let args: Vec<_> =
            args.into_iter().map(|arg| arg.cast(&Type::Float8)).collect::<Result<_>>()?;
        match name {
            "regr_count" => Ok(self.simple(name, args, Type::Int8)),
            _ if self.frame == Frame::Sliding => {
                let arrays =
                    args.into_iter().map(|arg| self.collected(arg)).collect::<Result<Vec<_>>>()?;
                Ok(Scalar::strict(name, Type::Float8, arrays, move |c| {
                    Ok(of_pairs(name, c[0].list(), c[1].list()))
                }))
            }
            // DataFusion has NULL for a constant y, which Postgres takes for a perfect fit.
            "regr_r2" => {
                let sums = ["regr_sxx", "regr_syy", "regr_sxy"]
                    .map(|name| self.simple(name, args.clone(), Type::Float8));
                Ok(Scalar::strict(name, Type::Float8, sums, |c| {
                    let (xx, yy, xy) = (c[0].float(), c[1].float(), c[2].float());
                    Ok((xx != 0.0).then(|| if yy == 0.0 { 1.0 } else { xy * xy / (xx * yy) }))
                }))
            }
            _ => Ok(self.simple(name, args, Type::Float8)),
        }
    }

    /// All values as an array, in the call's order. Ties, and a call with no order, go by the value.
    fn collected(&mut self, value: Scalar) -> Result<Scalar> {
        if matches!(value.ty, Type::Array(_)) {
            return Err(Error::sql("arrays of several dimensions are not supported"));
        }
        if self.distinct {
            sort_key(value.clone())?;
        }
        let filter = self.filter.clone().map(|filter| self.collector.argument(filter, self.ids));
        let keys = self
            .order
            .iter()
            .map(|item| sort_key(item.value.clone()))
            .collect::<Result<Vec<_>>>()?;
        let mut arrays = Vec::new();
        for value in keys.into_iter().chain([value.clone()]) {
            let (output, argument) =
                (self.ids.var(value.ty.clone().array()), self.collector.argument(value, self.ids));
            arrays.push(self.collector.add(Call {
                filter: filter.clone(),
                ..Call::new(output, "array_agg", [argument])
            }));
        }
        let directions = self
            .order
            .iter()
            .map(|item| (item.descending, item.nulls_first))
            .chain([(false, false)]);
        let (directions, distinct, is_window) =
            (Vec::from_iter(directions), self.distinct, self.frame != Frame::Group);
        let name = format!("sorted {directions:?} {distinct} {is_window}");
        Ok(Scalar::strict(&name, value.ty.array(), arrays, move |arrays| {
            let values = arrays[arrays.len() - 1].list();
            let by_key = |one: usize, two: usize| {
                let key = |(array, &(descending, nulls_first)): (&Cell<'_>, &(bool, bool))| match (
                    &array.list()[one],
                    &array.list()[two],
                ) {
                    (one, two) if one.is_null() || two.is_null() => {
                        (one.is_null() != nulls_first).cmp(&(two.is_null() != nulls_first))
                    }
                    (one, two) if descending => order(two, one),
                    (one, two) => order(one, two),
                };
                arrays
                    .iter()
                    .zip(&directions)
                    .map(key)
                    .find(|it| *it != Order::Equal)
                    .unwrap_or(Order::Equal)
            };
            let mut rows = Vec::from_iter(0..values.len());
            if !is_window {
                rows.sort_by(|&one, &two| by_key(one, two));
            }
            rows.dedup_by(|one, two| distinct && by_key(*one, *two) == Order::Equal);
            Ok(Some(Vec::from_iter(rows.into_iter().map(|row| values[row].clone())))
                .filter(|it| !it.is_empty()))
        }))
    }

    /// A function of the values that are not NULL, in order, and of the call's other arguments.
    fn of_present(
        &mut self,
        name: &str,
        value: Scalar,
        others: &[Scalar],
        body: fn(&[&Cell<'_>], &[Cell<'_>]) -> Result<Cell<'static>>,
    ) -> Result<Scalar> {
        if others.iter().any(|it| it.as_constant().is_none()) {
            return Err(Error::sql(format!(
                "{name} needs a constant for its separator or its fraction"
            )));
        }
        let ty = value.ty.clone();
        Ok(Scalar::lenient(name, ty, [&[self.collected(value)?], others].concat(), move |c| {
            let present = Vec::from_iter(c[0].list().iter().filter(|it| !it.is_null()));
            if present.is_empty() { Ok(Cell::Null) } else { body(&present, &c[1..]) }
        }))
    }

    fn ordered_set(&mut self, name: &str, args: &[Scalar]) -> Result<Scalar> {
        let ([Ordering { value, .. }], true) =
            (&self.order[..], args.len() == usize::from(name != "mode"))
        else {
            return Err(Error::sql(format!("write {name}(…) WITHIN GROUP (ORDER BY x)")));
        };
        let (value, args) = (
            value.clone(),
            args.iter().map(|arg| arg.clone().cast(&Type::Float8)).collect::<Result<Vec<_>>>()?,
        );
        if args.iter().any(|it| {
            !it.as_constant().is_some_and(|it| !it.is_null() && (0.0..=1.0).contains(&it.float()))
        }) {
            return Err(Error::sql("a percentile must be a constant between 0 and 1"));
        }
        match name {
            "mode" => self.of_present(name, value, &[], |all, _| {
                let longest = all.chunk_by(|one, two| one == two).rev().max_by_key(|run| run.len());
                Ok(longest.map_or(Cell::Null, |run| run[0].clone().owned()))
            }),
            "percentile_disc" => self.of_present(name, value, &args, |all, c| {
                Ok(all[((c[0].float() * all.len() as f64).ceil() as usize).max(1) - 1]
                    .clone()
                    .owned())
            }),
            _ => {
                let value =
                    if value.ty == Type::Interval { value } else { value.cast(&Type::Float8)? };
                self.of_present(name, value, &args, |all, c| {
                    let place = c[0].float() * (all.len() - 1) as f64;
                    let (low, high) = (all[place.floor() as usize], all[place.ceil() as usize]);
                    Ok(match low {
                        _ if low == high => low.clone().owned(),
                        Cell::Float(low) => (low + place.fract() * (high.float() - low)).into(),
                        _ => high
                            .interval()
                            .plus(low.interval(), -1)?
                            .scaled(|it| it * place.fract())?
                            .plus(low.interval(), 1)?
                            .into(),
                    })
                })
            }
        }
    }

    /// `count(*)` has no arguments.
    pub(super) fn bind(&mut self, name: &str, args: Vec<Scalar>) -> Result<Scalar> {
        if name.starts_with("percentile") || name == "mode" {
            return self.ordered_set(name, &args);
        }
        let known =
            |arg: Scalar| if arg.ty == Type::Unknown { arg.cast(&Type::Text) } else { Ok(arg) };
        let mut args = args.into_iter().map(known).collect::<Result<Vec<_>>>()?;
        if self.distinct && matches!(name, "count" | "sum" | "avg") {
            args = args.into_iter().map(equality_key).collect::<Result<_>>()?;
        }
        Ok(match (name, &args[..]) {
            ("count", []) if self.filter.is_some() => {
                self.count(Scalar::constant(true, Type::Bool))
            }
            ("count", [] | [_]) => self.simple("count", args, Type::Int8),
            ("sum", [value]) if value.ty == Type::Float4 => {
                self.sum(value.clone())?.0.cast(&Type::Float4)?
            }
            ("sum", [value]) => self.sum(value.clone())?.0,
            ("avg", [value]) => {
                let (sum, count) = self.sum(value.clone())?;
                arithmetic(
                    "/",
                    sum,
                    count.cast(&Type::Numeric(Numeric::new(19, 0, Form::Fixed)))?,
                    self.free_scale,
                )?
            }
            ("min", [value]) => self.extreme("min", value.clone())?,
            ("max", [value]) => self.extreme("max", value.clone())?,
            ("any_value", [value]) if value.ty.has_order() => self.extreme("min", value.clone())?,
            ("bool_and" | "every", [value]) if value.ty == Type::Bool => {
                self.simple("min", args, Type::Bool)
            }
            ("bool_or", [value]) if value.ty == Type::Bool => self.simple("max", args, Type::Bool),
            ("array_agg", [value]) => self.collected(value.clone())?,
            ("jsonb_agg", [value]) => to_jsonb(self.collected(value.clone())?)?,
            ("string_agg", [value, separator]) if value.ty.is_text() && separator.ty.is_text() => {
                self.of_present(name, value.clone().cast(&Type::Text)?, &args[1..], |all, c| {
                    Ok(Vec::from_iter(all.iter().map(|it| it.text())).join(c[0].text()).into())
                })?
            }
            ("bit_and", [value]) if value.ty.is_integer() => {
                self.of_present(name, value.clone(), &[], |all, _| {
                    Ok(all.iter().fold(-1, |bits, it| bits & it.int()).into())
                })?
            }
            ("bit_or", [value]) if value.ty.is_integer() => {
                self.of_present(name, value.clone(), &[], |all, _| {
                    Ok(all.iter().fold(0, |bits, it| bits | it.int()).into())
                })?
            }
            ("bit_xor", [value]) if value.ty.is_integer() => {
                self.of_present(name, value.clone(), &[], |all, _| {
                    Ok(all.iter().fold(0, |bits, it| bits ^ it.int()).into())
                })?
            }
            (_, [value]) if STATISTICS.contains(&name) => self.statistic(name, value.clone())?,
            (_, [_, _])
                if let Some(name) = OF_PAIRS.into_iter().find(|it| *it == name)
                    && args.iter().all(|arg| arg.ty.is_number())
                    && !self.distinct =>
            {
                self.of_pairs(name, args)?
            }
            _ => {
                let types = Vec::from_iter(args.iter().map(|arg| arg.ty.to_string())).join(", ");
                return Err(Error::sql(format!(
                    "the aggregate {name}({types}) does not exist, or waldelta does not have it"
                )));
            }
        })
    }
}
