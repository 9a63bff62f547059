//! Maps Postgres's types to column types.

use std::collections::{BTreeSet, HashMap};

use serde::Deserialize;
use waldelta_model::{ColumnType, EnumLabel, Oid};

use crate::{SourceError, Sql};

/// Arrays nested deeper than this, through domains, are kept as text.
const DEEPEST_ARRAY: usize = 8;
const MAX_DECIMAL_DIGITS: i32 = 38;

#[derive(Deserialize)]
struct Type {
    oid: Oid,
    base: Oid,
    base_typmod: i32,
    delimiter: u8,
    element: Option<Oid>,
    labels: Option<Vec<EnumLabel>>,
    parts: Vec<Oid>,
    /// Fraction digits and locale, for `money`.
    currency: Option<(u8, String)>,
}

pub(super) struct Types(HashMap<Oid, Type>);

pub(super) struct Resolved {
    pub(super) scalar_oid: Oid,
    pub(super) column_type: ColumnType,
    pub(super) labels: Option<Vec<EnumLabel>>,
    pub(super) inner_types: String,
}

fn numeric(typmod: i32) -> ColumnType {
    // The scale is 11 bits, signed. It may be negative, or larger than the precision.
    let (precision, scale) = ((typmod - 4) >> 16, (((typmod - 4) & 0x7ff) ^ 1024) - 1024);
    let digits = precision.max(scale).max(precision - scale);
    if typmod < 4 || digits > MAX_DECIMAL_DIGITS {
        return ColumnType::String;
    }
    ColumnType::Decimal { precision: digits as u8, scale: scale.max(0) as u8 }
}

impl Types {
    pub(super) async fn read(sql: &Sql, oids: BTreeSet<Oid>) -> Result<Self, SourceError> {
        let types =
            sql.records::<Type>(include_str!("types.sql"), &[&Vec::from_iter(oids)]).await?;
        Ok(Self(types.into_iter().map(|found| (found.oid, found)).collect()))
    }

    fn under_domains(&self, mut oid: Oid, mut typmod: i32) -> (Oid, i32) {
        while let Some(domain) = self.0.get(&oid).filter(|found| found.base != 0) {
            (oid, typmod) = (domain.base, domain.base_typmod);
        }
        (oid, typmod)
    }

    fn map(&self, oid: Oid, typmod: i32, depth: usize) -> (Oid, ColumnType) {
        let (oid, typmod) = self.under_domains(oid, typmod);
        let found = self.0.get(&oid);
        if let Some(element) = found.and_then(|array| self.0.get(&array.element?))
            && depth < DEEPEST_ARRAY
        {
            let (scalar_oid, inner) = self.map(element.oid, typmod, depth + 1);
            return (
                scalar_oid,
                ColumnType::Array { element: inner.into(), delimiter: element.delimiter },
            );
        }
        let column_type = match (oid, found.and_then(|money| money.currency.as_ref())) {
            (_, Some(&(scale, _))) => ColumnType::Money { scale },
            (16, _) => ColumnType::Boolean,
            (17, _) => ColumnType::Binary,
            (21, _) => ColumnType::Short,
            (23, _) => ColumnType::Integer,
            (20 | 26, _) => ColumnType::Long,
            (700, _) => ColumnType::Float,
            (701, _) => ColumnType::Double,
            (1082, _) => ColumnType::Date,
            (1114, _) => ColumnType::TimestampNtz,
            (1184, _) => ColumnType::Timestamp,
            (1700, _) => numeric(typmod),
            _ => ColumnType::String,
        };
        (oid, column_type)
    }

    /// A digest of all that DDL can change about the text of a value of this type.
    fn digest(&self, oid: Oid) -> String {
        let (mut facts, mut seen, mut queue) = (String::new(), BTreeSet::new(), vec![oid]);
        while let Some(oid) = queue.pop() {
            let Some(found) = self.0.get(&oid).filter(|_| seen.insert(oid)) else { continue };
            queue.extend(found.parts.iter().chain(&found.element).chain([&found.base]));
            facts.extend(found.parts.iter().map(|part| format!("{oid}:{part},")));
            facts.extend(
                found
                    .labels
                    .iter()
                    .flatten()
                    .map(|label| format!("{}:{},", label.xmin, label.label)),
            );
            facts.extend(found.currency.iter().map(|(_, locale)| locale.as_str()));
        }
        if facts.is_empty() {
            facts
        } else {
            format!("{:08x}-{}", crc32fast::hash(facts.as_bytes()), facts.len())
        }
    }

    pub(super) fn resolve(&self, oid: Oid, typmod: i32) -> Resolved {
        let (scalar_oid, column_type) = self.map(oid, typmod, 0);
        let labels =
            self.0.get(&self.under_domains(oid, typmod).0).and_then(|base| base.labels.clone());
        let is_text = *column_type.scalar() == ColumnType::String;
        let inner_types =
            if is_text && labels.is_none() { self.digest(oid) } else { String::new() };
        Resolved { scalar_oid, column_type, labels, inner_types }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_numeric_is_a_decimal_only_if_all_its_values_fit() {
        let typmod = |precision: i32, scale: i32| (precision << 16 | scale & 0x7ff) + 4;
        let decimal = |precision, scale| ColumnType::Decimal { precision, scale };
        assert_eq!(numeric(typmod(38, 4)), decimal(38, 4));
        assert_eq!(numeric(typmod(5, -2)), decimal(7, 0));
        assert_eq!(numeric(typmod(3, 5)), decimal(5, 5));
        for unfit in [-1, typmod(39, 0), typmod(37, -2), typmod(3, 39)] {
            assert_eq!(numeric(unfit), ColumnType::String);
        }
    }
}
