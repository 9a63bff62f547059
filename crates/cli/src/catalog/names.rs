//! The schema and name under which an engine knows each table.

use std::collections::HashMap;

use waldelta_model::{TableName, Target};

use super::Dialect;

/// A table in its usual folder has the source's name. Any other is named after its folder.
pub(super) fn natural(source: &TableName, target: &Target) -> TableName {
    let (schema, table) = match target.as_str().split_once('/') {
        _ if *target == Target::default_for(source) => return source.clone(),
        Some((schema, rest)) => (schema.into(), rest.replace('/', "_")),
        None => (source.schema.clone(), target.to_string()),
    };
    TableName { schema, table }
}

fn with_hash(name: &str, of: &str) -> String {
    format!("{name}_{:08x}", crc32fast::hash(of.as_bytes()))
}

impl Dialect {
    /// No dialect gets a control character, which would reach the terminal.
    fn refuses(self, character: char) -> bool {
        character.is_control()
            || match self {
                Self::Spark | Self::Athena | Self::Bigquery => {
                    !character.is_ascii_alphanumeric() && character != '_'
                }
                Self::Databricks => " ./".contains(character),
                // It starts the name of a metadata table, as in `orders$history`.
                Self::Trino => character == '$',
                Self::Duckdb | Self::Clickhouse | Self::Snowflake => false,
            }
    }

    fn valid(self, name: &str) -> String {
        match name.contains(|character| self.refuses(character)) {
            true => with_hash(&name.replace(|character| self.refuses(character), "_"), name),
            false => name.into(),
        }
    }

    /// The same for two names that the engine takes for one.
    fn identity(self, name: &TableName) -> [String; 2] {
        let parts = [&name.schema, &name.table];
        parts.map(|part| match self {
            Self::Clickhouse | Self::Bigquery => part.clone(),
            Self::Snowflake => part.to_uppercase(),
            _ => part.to_lowercase(),
        })
    }

    /// A valid name for each source table and target, and no two alike. Of tables that would share a
    /// name, one keeps it only if it alone lies in its usual folder.
    pub(super) fn names(self, tables: &[(&TableName, &Target)]) -> Vec<TableName> {
        let valid = |&(source, target): &(&TableName, &Target)| {
            let TableName { schema, table } = natural(source, target);
            TableName { schema: self.valid(&schema), table: self.valid(&table) }
        };
        let mut names = Vec::from_iter(tables.iter().map(valid));
        let mut claims: HashMap<[String; 2], Vec<usize>> = HashMap::new();
        for (position, name) in names.iter().enumerate() {
            claims.entry(self.identity(name)).or_default().push(position);
        }
        for mut rivals in claims.into_values().filter(|rivals| rivals.len() > 1) {
            let is_usual =
                |&rival: &usize| *tables[rival].1 == Target::default_for(tables[rival].0);
            if rivals.iter().filter(|rival| is_usual(rival)).count() == 1 {
                rivals.retain(|rival| !is_usual(rival));
            }
            for rival in rivals {
                names[rival].table = with_hash(&names[rival].table, tables[rival].1.as_str());
            }
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each table of `public` is a name, or `name>target`. Hashes are shown as `#`.
    fn names(dialect: Dialect, tables: &[&str]) -> Vec<String> {
        let table = |text: &&str| {
            let (name, target) = text.split_once('>').map_or((*text, None), |(n, t)| (n, Some(t)));
            let source = TableName { schema: "public".into(), table: name.into() };
            let target =
                target.map_or(Target::default_for(&source), |t| t.to_owned().try_into().unwrap());
            (source, target)
        };
        let tables = Vec::from_iter(tables.iter().map(table));
        let named =
            dialect.names(&Vec::from_iter(tables.iter().map(|(source, target)| (source, target))));
        let shown = |name: TableName| match name.table.rsplit_once('_') {
            Some((start, hash)) if hash.len() == 8 => format!("{start}#"),
            _ => name.table,
        };
        named.into_iter().map(shown).collect()
    }

    #[test]
    fn only_names_that_the_engine_refuses_or_confuses_are_changed() {
        assert_eq!(names(Dialect::Spark, &["a b", "a_b", "größe"]), ["a_b#", "a_b", "gr__e#"]);
        assert_eq!(names(Dialect::Databricks, &["a b", "a-b"]), ["a_b#", "a-b"]);
        assert_eq!(names(Dialect::Trino, &["a$b", "a b"]), ["a_b#", "a b"]);
        assert_eq!(names(Dialect::Duckdb, &["T", "t", "\x1bu"]), ["T#", "t#", "_u#"]);
        assert_eq!(names(Dialect::Clickhouse, &["T", "t", "u>t"]), ["T", "t", "t#"]);
    }
}
