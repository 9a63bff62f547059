//! Reads a partition's bound as `pg_get_expr` prints it.

use waldelta_model::{BoundValues, Limit};

enum Item<'a> {
    Quoted(String),
    Bare(&'a str),
}

/// The items of the list in parentheses that `text` starts with, and the text after it.
fn list(text: &str) -> Option<(Vec<Item<'_>>, &str)> {
    let (mut items, mut rest) = (Vec::new(), text.strip_prefix('(')?);
    loop {
        if rest.starts_with('\'') {
            let mut parts = Vec::new();
            while let Some(inside) = rest.strip_prefix('\'') {
                let part;
                (part, rest) = inside.split_once('\'')?;
                parts.push(part);
            }
            items.push(Item::Quoted(parts.join("'")));
        } else {
            let bare;
            (bare, rest) = rest.split_at(rest.find([',', ')'])?);
            items.push(Item::Bare(bare));
        }
        match rest.strip_prefix(", ") {
            Some(more) => rest = more,
            None => return Some((items, rest.strip_prefix(')')?)),
        }
    }
}

fn value(item: Item<'_>) -> Option<String> {
    match item {
        Item::Quoted(text) => Some(text),
        Item::Bare(text @ ("true" | "false")) => Some(text.into()),
        Item::Bare(text) => text.parse::<f64>().ok().map(|_| text.into()),
    }
}

fn limits(items: Vec<Item<'_>>) -> Option<Vec<Limit>> {
    let limit = |item| match item {
        Item::Bare("MINVALUE") => Some(Limit::Least),
        Item::Bare("MAXVALUE") => Some(Limit::Greatest),
        item => value(item).map(Limit::Value),
    };
    items.into_iter().map(limit).collect()
}

/// None for a hash, and for whatever else is not understood.
pub(super) fn parse(text: &str) -> Option<BoundValues> {
    if text == "DEFAULT" {
        return Some(BoundValues::Default);
    }
    if let Some((items, "")) = text.strip_prefix("FOR VALUES IN ").and_then(list) {
        let value =
            |item| if let Item::Bare("NULL") = item { Some(None) } else { value(item).map(Some) };
        return items.into_iter().map(value).collect::<Option<_>>().map(BoundValues::List);
    }
    let (from, rest) = list(text.strip_prefix("FOR VALUES FROM ")?)?;
    let (to, _) = list(rest.strip_prefix(" TO ")?)?;
    Some(BoundValues::Range(limits(from)?, limits(to)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_are_read_exactly_or_not_at_all() {
        let (text, limit) = (|it: &str| Some(it.into()), |it: &str| Limit::Value(it.into()));
        assert_eq!(
            parse("FOR VALUES IN ('it''s, (a)', '', NULL, 'NULL', 1.5, true)"),
            Some(BoundValues::List(vec![
                text("it's, (a)"),
                text(""),
                None,
                text("NULL"),
                text("1.5"),
                text("true")
            ]))
        );
        assert_eq!(
            parse("FOR VALUES FROM ('-1', MINVALUE) TO (2, MAXVALUE)"),
            Some(BoundValues::Range(
                vec![limit("-1"), Limit::Least],
                vec![limit("2"), Limit::Greatest]
            ))
        );
        for unknown in [
            "FOR VALUES WITH (modulus 2, remainder 0)",
            "FOR VALUES IN (B'01')",
            "FOR VALUES IN ('a",
        ] {
            assert_eq!(parse(unknown), None);
        }
    }
}
