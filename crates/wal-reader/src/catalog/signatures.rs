//! Tells cheaply which tables may have changed, so that only those need be described.
//!
//! Read a signature before the description that it is to stand for. A change between the two then
//! makes the next signature differ.

use std::collections::HashMap;

use waldelta_model::Oid;

use super::{Catalog, NamePattern};
use crate::SourceError;
use crate::delegation::FUNCTION;

/// Hashes of what descriptions depend on, besides each table's own catalog rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SharedSignature {
    /// The role's privileges, the administrator's function, the publications' settings, and which tables belong to extensions.
    pub access: String,
    /// The types that were asked about, and all enums.
    pub types: String,
    /// Which tables the publications list.
    pub members: String,
}

/// A table that a listing would have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    pub oid: Oid,
    pub hash: i64,
}

impl Catalog<'_> {
    /// Differs once any transaction that wrote has ended.
    pub async fn transactions_signature(&self) -> Result<String, SourceError> {
        self.sql.value("SELECT pg_current_snapshot()::text", &[]).await
    }

    pub async fn shared_signature(&self, types: &[Oid]) -> Result<SharedSignature, SourceError> {
        let schemas = match self.sql.server.version {
            ..15 => "NULL",
            _ => "(SELECT string_agg(oid::text, ' ' ORDER BY oid) FROM pg_publication_namespace)",
        };
        // Most sources have no type that can be altered, and planning this part is most of a start's first poll.
        let described = match types {
            [] => "cardinality($1::oid[])".into(),
            _ => format!(
                "(SELECT string_agg(t::text, ' ' ORDER BY t.oid) FROM ({}) t)",
                include_str!("types.sql")
            ),
        };
        let query = format!(
            "SELECT md5(concat_ws('/', {schemas},
                (SELECT string_agg(concat(oid, rolsuper, rolbypassrls), ' ' ORDER BY oid) FROM pg_roles
                    WHERE pg_has_role(oid, 'USAGE') AND (rolname = current_user OR current_setting('is_superuser') = 'off')),
                (SELECT string_agg(oid || '.' || xmin, ' ' ORDER BY oid) FROM pg_publication WHERE pubname = ANY ($2::text[]::name[])),
                (SELECT sum(hashoidextended(oid, xmin::text::int8)) FROM pg_proc WHERE proname = '{FUNCTION}'),
                (SELECT sum(hashoidextended(objid, refobjid::int8)) FROM pg_depend WHERE refclassid = 'pg_extension'::regclass
                    AND deptype = 'e' AND classid IN ('pg_class'::regclass, 'pg_namespace'::regclass)))),
            md5(concat_ws('/', {described},
                (SELECT sum(hashoidextended(oid, xmin::text::int8)) FROM pg_enum))),
            (SELECT concat(sum(hashoidextended(r.oid, 0))) FROM pg_publication_rel r
                WHERE r.prpubid = ANY (ARRAY(SELECT oid FROM pg_publication WHERE pubname = ANY ($2::text[]::name[]))))"
        );
        let rows = self.sql.query(&query, &[&types, &self.publications.names()]).await?;
        let row = rows.first().ok_or(SourceError::Malformed("a result has no row"))?;
        let (access, types, members) = (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        Ok(SharedSignature { access, types, members })
    }

    /// Of the tables that [`Catalog::list`] would give, in no order. A table's covers its partitions.
    pub async fn signatures(
        &self,
        patterns: &[NamePattern],
    ) -> Result<Vec<Signature>, SourceError> {
        let select =
            format!("SELECT c.oid, hashoidextended(n.oid, n.xmin::text::int8) {}", super::LISTED);
        let mut tables = HashMap::<Oid, i64>::new();
        for (condition, names) in super::conditions(patterns) {
            for row in self.sql.query(&format!("{select} AND {condition}"), &[&names]).await? {
                tables.insert(row.try_get(0)?, row.try_get(1)?);
            }
        }
        self.add_own_signatures(tables).await
    }

    /// Of those of these tables that still exist, in no order.
    pub async fn signatures_of(&self, oids: &[Oid]) -> Result<Vec<Signature>, SourceError> {
        let query = format!(
            "SELECT c.oid, hashoidextended(n.oid, n.xmin::text::int8) {} AND c.oid = ANY ($1)",
            super::LISTED
        );
        let rows = self.sql.query(&query, &[&oids]).await?;
        let tables = rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?)));
        self.add_own_signatures(tables.collect::<Result<_, SourceError>>()?).await
    }

    /// `tables` has the signature of each table's schema.
    async fn add_own_signatures(
        &self,
        mut tables: HashMap<Oid, i64>,
    ) -> Result<Vec<Signature>, SourceError> {
        let oids = Vec::from_iter(tables.keys().copied());
        let (mut own, mut partitions) = (HashMap::<Oid, i64>::new(), Vec::<(Oid, Oid)>::new());
        for row in self.sql.query(include_str!("signatures.sql"), &[&oids]).await? {
            match row.try_get(2)? {
                Some(root) => partitions.push((root, row.try_get(0)?)),
                None => drop(own.insert(row.try_get(0)?, row.try_get(1)?)),
            }
        }
        for (root, part) in partitions.into_iter().chain(oids.iter().map(|&oid| (oid, oid))) {
            if let Some(hash) = tables.get_mut(&root) {
                // Odd factors keep equal hashes of two partitions from cancelling out.
                let part =
                    own.get(&part).map_or(0, |hash| hash.wrapping_mul(i64::from(part) * 2 + 1));
                *hash = hash.wrapping_add(part);
            }
        }
        Ok(tables.into_iter().map(|(oid, hash)| Signature { oid, hash }).collect())
    }
}
