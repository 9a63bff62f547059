//! Says in words how each stage and operator is refreshed, for `explain`.

use super::{Input, JoinKind, Method, Rel, Stage};
use crate::values::Scalar;

fn operator(rel: &Rel, stage: &Stage, stages: &[Stage]) -> Option<String> {
    let is_timed = rel.scalars().into_iter().any(Scalar::uses_time);
    let (what, how): (String, _) = match rel {
        Rel::Scan(scan) => match &scan.input {
            Input::Table(target) => {
                let names = Vec::from_iter(
                    scan.columns.iter().map(|(name, _)| name.escape_debug().to_string()),
                );
                (format!("scan {target} ({})", names.join(", ")), "reads the changed rows")
            }
            Input::State(name) => {
                let number = stages.iter().position(|stage| stage.name == *name)? + 1;
                (format!("scan hidden table {number}"), "reads the changed rows")
            }
        },
        Rel::Values(..) | Rel::WorkTable(..) => return None,
        Rel::Filter(..) | Rel::Project(..) if is_timed => {
            ("expression with the time".into(), "also visits the rows that the time affects")
        }
        Rel::Project(..) => return None,
        Rel::Filter(..) => ("filter".into(), "applied to the changes"),
        Rel::Union(..) => ("union all".into(), "applied to the changes"),
        Rel::Unnest(..) => ("unnest".into(), "applied to the changes"),
        Rel::Join(join) => {
            let kind = match join.kind {
                JoinKind::Inner => "inner join",
                JoinKind::Left => "left join",
                JoinKind::Full => "full join",
                JoinKind::Semi | JoinKind::Mark(_) => "semi join",
                JoinKind::Anti => "anti join",
            };
            match join.keys().left.is_empty() {
                true => (kind.into(), "has no key, so a change on one side reads all of the other"),
                false => (kind.into(), "finds partners through an index"),
            }
        }
        Rel::Aggregate(aggregate) => {
            let mut names = Vec::from_iter(aggregate.calls.iter().map(|call| call.name));
            names.sort_unstable();
            names.dedup();
            let how = match stage.method {
                Method::Accumulate => "adds the changes to the stored groups",
                _ => "computes the groups that changed",
            };
            (format!("aggregate ({})", names.join(", ")), how)
        }
        Rel::Window(_) => ("window".into(), "computes the partitions that changed"),
        Rel::Limit(_) => {
            ("limit".into(), "merges inserts, and reads its input if one of its rows goes")
        }
        Rel::Recursive(..) => ("recursive query".into(), ""),
    };
    Some(match &stage.method {
        Method::Full(_) => what,
        Method::ByKey(keys)
            if keys.is_empty() && matches!(rel, Rel::Window(_) | Rel::Aggregate(_)) =>
        {
            format!("{what}: has one group, so any change reads all of its input")
        }
        _ => format!("{what}: {how}"),
    })
}

fn walk(rel: &Rel, stage: &Stage, stages: &[Stage], depth: usize, lines: &mut Vec<String>) {
    let line = operator(rel, stage, stages).map(|line| format!("{}{line}", "  ".repeat(depth)));
    let depth = depth + usize::from(line.is_some());
    lines.extend(line);
    for input in rel.inputs() {
        walk(input, stage, stages, depth, lines);
    }
}

/// The table first, and then its hidden tables.
pub(crate) fn describe(stages: &[Stage]) -> Vec<String> {
    let mut lines = Vec::new();
    for (number, stage) in stages.iter().enumerate().rev() {
        let title = if number + 1 == stages.len() {
            "result".into()
        } else {
            format!("hidden table {}", number + 1)
        };
        lines.push(match stage.method {
            Method::Full(reason) => format!("{title}: full, since {reason}"),
            _ => format!("{title}: incremental"),
        });
        walk(&stage.rel, stage, stages, 1, &mut lines);
    }
    lines
}
