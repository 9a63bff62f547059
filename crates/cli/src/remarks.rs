//! Prints what is said of many tables once for each cause, and not once for each table.

use std::collections::HashMap;

const MOST_NAMES: usize = 8;
const MOST_FIXES: usize = 3;

pub(crate) struct Remark<'a> {
    /// A state or a level.
    pub(crate) label: String,
    pub(crate) subject: &'a str,
    pub(crate) cause: &'a str,
    pub(crate) fix: Option<&'a str>,
}

pub(crate) fn names(all: &[&str]) -> String {
    match all.split_at_checked(MOST_NAMES) {
        Some((first, others @ [_, ..])) => {
            format!("{} and {} more", first.join(", "), others.len())
        }
        _ => all.join(", "),
    }
}

/// The groups are in the order of their first members.
pub(crate) fn grouped<T, K: Eq + std::hash::Hash>(
    all: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<T>>::new());
    for one in all {
        let place = *places.entry(key(&one)).or_insert(groups.len());
        match groups.get_mut(place) {
            Some(group) => group.push(one),
            None => groups.push(vec![one]),
        }
    }
    groups
}

/// Sentences that all fixes start with are given once. The rest has each table's own name in it.
fn fixes(group: &[Remark<'_>]) -> Vec<String> {
    let all = Vec::from_iter(group.iter().filter_map(|it| it.fix));
    let Some(&first) = all.first() else { return Vec::new() };
    if all.iter().all(|&fix| fix == first) {
        return vec![first.into()];
    }
    let starts = first.match_indices(". ").map(|(end, _)| &first[..end + 2]);
    let shared = starts.take_while(|start| all.iter().all(|fix| fix.starts_with(start))).last();
    let shared = shared.filter(|_| all.len() > MOST_FIXES).unwrap_or_default();
    let own = all.iter().take(MOST_FIXES).map(|fix| fix[shared.len()..].to_owned());
    let more = (all.len() > MOST_FIXES)
        .then(|| format!("Likewise for {} more, which --json lists.", all.len() - MOST_FIXES));
    Some(shared.trim_end().to_owned())
        .filter(|it| !it.is_empty())
        .into_iter()
        .chain(own)
        .chain(more)
        .collect()
}

pub(crate) fn lines<'a>(remarks: impl IntoIterator<Item = Remark<'a>>) -> Vec<String> {
    let mut lines = Vec::new();
    for group in grouped(remarks, |it| (it.label.clone(), it.cause)) {
        let (Remark { label, cause, .. }, subjects) =
            (&group[0], Vec::from_iter(group.iter().map(|it| it.subject)));
        lines.push(format!("{label:8} {}: {cause}", names(&subjects)));
        lines.extend(fixes(&group).into_iter().map(|fix| format!("{:8} {fix}", "")));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_is_given_once_however_many_tables_have_it() {
        let own =
            Vec::from_iter((0..20).map(|n| (format!("t{n}"), format!("Ask. Or grant t{n};"))));
        let mut all = Vec::from_iter(own.iter().map(|(subject, fix)| Remark {
            label: "skipped".into(),
            subject,
            cause: "no grant",
            fix: Some(fix),
        }));
        all.insert(1, Remark { label: "failed".into(), subject: "u", cause: "broken", fix: None });
        let expected = [
            "skipped  t0, t1, t2, t3, t4, t5, t6, t7 and 12 more: no grant",
            "         Ask.",
            "         Or grant t0;",
            "         Or grant t1;",
            "         Or grant t2;",
            "         Likewise for 17 more, which --json lists.",
            "failed   u: broken",
        ];
        assert_eq!(lines(all), expected);
    }
}
