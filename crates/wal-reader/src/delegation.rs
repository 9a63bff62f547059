//! Only its owner can publish a table. For tables that are created later, the administrator delegates just that,
//! through one SECURITY DEFINER function. It trusts its caller with nothing: it has its own copy of the
//! selection, and checks the replica identity itself.
//!
//! The function also grants SELECT. Default privileges would do so for tables that are not selected too.

use std::collections::BTreeSet;

use waldelta_model::{Oid, TableName, printable_identifier, quote_identifier, quote_literal};

use crate::script::{block, dollar_quoted};
use crate::{NamePattern, Operations, Publications, SourceError, Sql};

pub(crate) const FUNCTION: &str = "waldelta_publish";

/// The tables that the function takes.
#[derive(Default)]
pub struct Coverage {
    pub selected: Vec<NamePattern>,
    /// Those of them whose inheriting tables are replicated too.
    pub parents: Vec<NamePattern>,
    pub excluded: Vec<NamePattern>,
}

/// An SQL array for `LIKE ANY`.
fn likes<'a>(patterns: impl IntoIterator<Item = &'a NamePattern>) -> String {
    let like = |pattern: &NamePattern| match pattern {
        NamePattern::Exact(name) => quote_literal(&NamePattern::escape(&name.to_string())),
        NamePattern::Like(like) => quote_literal(like),
    };
    format!("ARRAY[{}]::text[]", Vec::from_iter(patterns.into_iter().map(like)).join(", "))
}

pub struct Delegation<'a>(pub &'a Publications);

impl Delegation<'_> {
    fn schema(&self) -> String {
        // A name has at most 63 bytes.
        format!("{:.57}_admin", self.0.name)
    }

    fn function(&self) -> String {
        format!("{}.{FUNCTION}", quote_identifier(&self.schema()))
    }

    fn body(&self, role: &str, coverage: &Coverage) -> String {
        let (named, globs): (Vec<_>, Vec<_>) =
            coverage.selected.iter().partition(|it| matches!(it, NamePattern::Exact(_)));
        // The template has no other braces. One pass keeps users' text from being taken for a blank.
        let fill = |(number, part): (usize, &str)| match part {
            _ if number % 2 == 0 => part.to_owned(),
            "all" => quote_literal(&self.0.name_for(Operations::All)),
            "inserts" => quote_literal(&self.0.name_for(Operations::Inserts)),
            "named" => likes(named.iter().copied()),
            "globs" => likes(globs.iter().copied()),
            "parents" => likes(&coverage.parents),
            "excluded" => likes(&coverage.excluded),
            _ => quote_literal(role),
        };
        include_str!("delegation.sql").split(['{', '}']).enumerate().map(fill).collect()
    }

    /// The part of the administrator's script that installs the function, or with None removes it.
    pub fn script(&self, role: &str, coverage: Option<&Coverage>) -> String {
        let (schema, function) = (quote_identifier(&self.schema()), self.function());
        let signature = format!("{function}(regclass, boolean, boolean)");
        let (grantee, drop) = (printable_identifier(role), format!("DROP FUNCTION {signature};"));
        let drop = format!(
            "IF to_regprocedure({}) IS NOT NULL THEN {drop} END IF;",
            quote_literal(&signature)
        );
        let Some(coverage) = coverage else { return block("", &[drop]) };
        let lines = [
            format!(
                "IF to_regnamespace({}) IS NULL THEN CREATE SCHEMA {schema}; END IF;",
                quote_literal(&schema)
            ),
            drop,
            format!(
                "CREATE FUNCTION {function}(member regclass, inserts_only boolean, is_trial boolean) RETURNS boolean\n  \
                 LANGUAGE plpgsql STRICT SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {};",
                dollar_quoted(&format!("\n{}", self.body(role, coverage)))
            ),
            format!("REVOKE ALL ON FUNCTION {signature} FROM PUBLIC;"),
            format!("GRANT USAGE ON SCHEMA {schema} TO {grantee};"),
            format!("GRANT EXECUTE ON FUNCTION {signature} TO {grantee};"),
        ];
        format!(
            "-- Lets the role publish and read the selected tables that are created later, and no others.\n\
             -- `waldelta init --sql --existing-only` leaves this out.\n{}",
            block("", &lines)
        )
    }

    /// Those of these relations that the function would take, if they have an identity. This locks none.
    pub(crate) async fn admitted(
        &self,
        sql: &Sql,
        relations: &[Oid],
        operations: Operations,
    ) -> Result<BTreeSet<Oid>, SourceError> {
        // Any other function of that name would run with our privileges.
        let is_installed = "SELECT EXISTS (SELECT FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
            WHERE nspname = $1::text AND proname = $2::text AND prosecdef AND proargtypes = '2205 16 16'
            AND has_schema_privilege(n.oid, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE'))";
        if relations.is_empty() || !sql.value(is_installed, &[&self.schema(), &FUNCTION]).await? {
            return Ok(BTreeSet::new());
        }
        let query = format!(
            "SELECT id FROM unnest($1::oid[]) id WHERE {}(id::regclass, $2::boolean, true)",
            self.function()
        );
        let inserts_only = operations == Operations::Inserts;
        Ok(BTreeSet::from_iter(sql.values(&query, &[&relations, &inserts_only]).await?))
    }

    /// The statements that add those of these tables that the role does not own, and the other tables.
    pub(crate) async fn split<'t>(
        &self,
        sql: &Sql,
        tables: &[&'t TableName],
        operations: Operations,
    ) -> Result<(Vec<String>, Vec<&'t TableName>), SourceError> {
        let query = "SELECT (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE nspname = in_schema::name AND relname = title::name AND NOT pg_has_role(relowner, 'USAGE'))
            FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS t (in_schema, title, place) ORDER BY place";
        let (schemas, names): (Vec<_>, Vec<_>) =
            tables.iter().map(|it| (&it.schema, &it.table)).unzip();
        let unowned: Vec<Option<Oid>> = sql.values(query, &[&schemas, &names]).await?;
        let admitted = self
            .admitted(sql, &Vec::from_iter(unowned.iter().flatten().copied()), operations)
            .await?;
        let (mut calls, mut others) = (Vec::new(), Vec::new());
        for (&table, oid) in tables.iter().zip(unowned) {
            match oid.filter(|oid| admitted.contains(oid)) {
                Some(oid) => calls.push(format!(
                    "SELECT {}({oid}::oid::regclass, {}, false)",
                    self.function(),
                    operations == Operations::Inserts
                )),
                None => others.push(table),
            }
        }
        Ok((calls, others))
    }
}
