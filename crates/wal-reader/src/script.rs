//! The script with which an administrator sets a pipeline up, so that its role need own no table.
//!
//! Each statement that could fail a second time is conditional. That also lets an administrator who
//! may not alter a replication role run the script once the role exists.

use std::collections::BTreeSet;

use waldelta_model::{Oid, printable_identifier, quote_identifier, quote_literal};

use crate::provider::Provider;
use crate::stream::MOST_TEMPORARY_BYTES;
use crate::{Operations, Publications, SourceError, Sql, Table};

pub(crate) fn dollar_quoted(text: &str) -> String {
    let mut tag = "$waldelta$".to_owned();
    while text.contains(&tag) {
        tag.insert(1, '_');
    }
    format!("{tag}{text}{tag}")
}

pub(crate) fn block(declarations: &str, lines: &[String]) -> String {
    let body = format!(" {declarations}BEGIN\n  {}\nEND ", lines.join("\n  "));
    format!("DO {};", dollar_quoted(&body))
}

fn unless(condition: &str, statements: &str) -> String {
    format!("IF NOT {condition} THEN\n    {statements}\n  END IF;")
}

/// The statements that let the administrator hand the publications over.
///
/// Only a member of a role can hand a publication over to it. From Postgres 16 on, an administrator
/// cannot join a role that somebody else made, as Neon's console does. It can make another, though,
/// and give that one to both.
fn join_owner(name: &str, publisher: &str, database: &str, version: u32) -> Vec<String> {
    let ([role, group], [role_text, group_text]) =
        ([name, publisher].map(printable_identifier), [name, publisher].map(quote_literal));
    if version < 16 {
        let join = format!("GRANT {role} TO CURRENT_USER;");
        return vec![unless(&format!("pg_has_role({role_text}, 'USAGE')"), &join)];
    }
    let exists = format!("EXISTS (SELECT FROM pg_roles WHERE rolname = {group_text})");
    let lines = [
        format!("IF {} THEN", acts_as(&role_text)),
        "  NULL;".into(),
        format!("ELSIF pg_has_role({role_text}, 'MEMBER WITH ADMIN OPTION') THEN"),
        format!("  GRANT {role} TO CURRENT_USER WITH SET TRUE, INHERIT TRUE;"),
        "ELSE".into(),
        "  -- We may not join that role, so both join a new one, which owns the publications."
            .into(),
        format!("  IF NOT {exists} THEN CREATE ROLE {group} NOLOGIN; END IF;"),
        format!("  GRANT {group} TO CURRENT_USER, {role} WITH SET TRUE, INHERIT TRUE;"),
        format!("  GRANT CREATE ON DATABASE {database} TO {group};"),
        "END IF;".into(),
    ];
    lines.into()
}

/// The statements that let the role read a backlog in bulk. They keep a limit that it has, and do nothing if the
/// administrator may not set one.
fn limit_temporary_files(name: &str) -> [String; 6] {
    let has_limit = format!(
        "EXISTS (SELECT FROM pg_roles, unnest(rolconfig) setting\n    WHERE rolname = {} AND starts_with(setting, 'temp_file_limit='))",
        quote_literal(name)
    );
    let (role, gibibytes) = (printable_identifier(name), MOST_TEMPORARY_BYTES >> 30);
    [
        "-- A large backlog is read through a temporary file, but only if that has a limit.".into(),
        format!("IF current_setting('temp_file_limit') = '-1' AND NOT {has_limit} THEN"),
        format!("  BEGIN ALTER ROLE {role} SET temp_file_limit = '{gibibytes}GB';"),
        "  EXCEPTION WHEN insufficient_privilege THEN NULL;".into(),
        "  END;".into(),
        "END IF;".into(),
    ]
}

/// An SQL condition, from Postgres 16 on: the administrator can give objects to the role, and alter them afterwards.
fn acts_as(role_text: &str) -> String {
    format!("pg_has_role({role_text}, 'USAGE') AND pg_has_role({role_text}, 'SET')")
}

impl Publications {
    /// The role that owns the publications where the pipeline's own role cannot be given them.
    fn publisher(&self) -> String {
        // A name has at most 63 bytes.
        format!("{:.53}_publisher", self.name)
    }

    fn hand_over(&self, publication: &str, role: &str, version: u32) -> String {
        let to = |owner: &str| {
            format!("ALTER PUBLICATION {publication} OWNER TO {};", printable_identifier(owner))
        };
        match version {
            ..16 => to(role),
            _ => format!(
                "IF {} THEN {}\n    ELSE {} END IF;",
                acts_as(&quote_literal(role)),
                to(role),
                to(&self.publisher())
            ),
        }
    }

    fn statements(
        &self,
        operations: Operations,
        tables: &[(Operations, Table)],
        role: &str,
        version: u32,
    ) -> String {
        let name = self.name_for(operations);
        let (quoted, literal) = (quote_identifier(&name), quote_literal(&name));
        let create = [
            format!("CREATE PUBLICATION {quoted} WITH {};", Self::parameters(operations, version)),
            format!("{};", Self::mark_as_prepared(&name)),
            self.hand_over(&quoted, role, version),
        ];
        let own = tables
            .iter()
            .filter(|(wanted, _)| *wanted == operations)
            .flat_map(|(_, table)| &table.to_publish);
        let members = BTreeSet::from_iter(
            own.map(|(_, name)| format!("\n    {}", quote_literal(&name.to_sql()))),
        );
        let add = format!(
            "FOREACH member IN ARRAY ARRAY[{}\n  ]::regclass[] LOOP\n    \
             CONTINUE WHEN EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid\n      \
             WHERE pubname = {literal} AND prrelid = member);\n    \
             EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s', {literal}, member);\n  END LOOP;",
            Vec::from_iter(members.iter().map(String::as_str)).join(",")
        );
        let exists = format!("EXISTS (SELECT FROM pg_publication WHERE pubname = {literal})");
        let refusal = quote_literal(&format!(
            "the publication {name} was not made for waldelta. Give the pipeline another name"
        ));
        let refuse = format!(
            "IF {} THEN\n    RAISE USING MESSAGE = {refusal};\n  END IF;",
            Self::is_foreign(&name)
        );
        let lines = Vec::from_iter(
            [unless(&exists, &create.join("\n    ")), refuse]
                .into_iter()
                .chain((!members.is_empty()).then_some(add)),
        );
        block("DECLARE member regclass; ", &lines)
    }

    /// Without `role`, a script is for the connected one, unless that is an administrator's.
    pub async fn role_to_set_up<'a>(
        sql: &'a Sql,
        role: Option<&'a str>,
    ) -> Result<&'a str, SourceError> {
        let query = "SELECT rolsuper OR rolcreaterole FROM pg_roles WHERE rolname = session_user";
        let is_administrator = sql.value(query, &[]).await?;
        Ok(role.unwrap_or(if is_administrator { "waldelta" } else { sql.server.user() }))
    }

    pub async fn script(
        &self,
        sql: &Sql,
        role: Option<&str>,
        tables: &[(Operations, Table)],
    ) -> Result<String, SourceError> {
        let name = Self::role_to_set_up(sql, role).await?;
        let (role, literal, provider) =
            (printable_identifier(name), quote_literal(name), Provider::of(sql).await?);
        let has = |attribute: &str| {
            format!("(SELECT {attribute} FROM pg_roles WHERE rolname = {literal})")
        };
        let refuse = |advice: String| format!("RAISE USING MESSAGE = {};", quote_literal(&advice));
        let (version, database) = (
            sql.server.version,
            sql.value::<String>("SELECT current_database()::text", &[]).await?,
        );
        let database = printable_identifier(&database);
        let mut attributes = vec![
            unless(&format!("EXISTS {}", has("oid")), &format!("CREATE ROLE {role} LOGIN;")),
            unless(
                &has(provider.may_replicate()),
                &provider.grant_replication(name, version).unwrap_or_else(refuse),
            ),
        ];
        attributes.extend(limit_temporary_files(name));
        if self.is_own {
            attributes.push("-- Only a member of a role can hand a publication over to it.".into());
            attributes.extend(join_owner(name, &self.publisher(), &database, version));
        }
        let members = || tables.iter().flat_map(|(_, table)| &table.members);
        let oids: Vec<Oid> = members().map(|(oid, _)| *oid).collect();
        if sql
            .value(
                "SELECT EXISTS (SELECT FROM pg_class WHERE oid = ANY ($1) AND relrowsecurity)",
                &[&oids],
            )
            .await?
        {
            attributes.push("-- Row-level security would hide rows from the copy.".into());
            attributes.push(unless(
                &has("rolsuper OR rolbypassrls"),
                &format!("ALTER ROLE {role} BYPASSRLS;"),
            ));
        }

        let create = if self.is_own { ", CREATE" } else { "" };
        let names = || members().map(|(_, name)| name);
        let schemas = BTreeSet::from_iter(names().map(|name| {
            format!("GRANT USAGE ON SCHEMA {} TO {role};", printable_identifier(&name.schema))
        }));
        let reads = BTreeSet::from_iter(names().map(|name| {
            let [schema, table] =
                [&name.schema, &name.table].map(|part| printable_identifier(part));
            format!("GRANT SELECT ON {schema}.{table} TO {role};")
        }));
        let grants = [format!("GRANT CONNECT{create} ON DATABASE {database} TO {role};")]
            .into_iter()
            .chain(schemas)
            .chain(reads);
        let mut parts = vec![
            "-- Lets waldelta replicate. Run it as a superuser, or as an administrator who owns the tables. When the\n\
             -- selection changes, print it anew and run that. It sets no password: use psql's \\password for that.\n\
             SET search_path = pg_catalog, pg_temp;"
                .into(),
            block("", &attributes),
            Vec::from_iter(grants).join("\n"),
        ];
        parts.extend(
            Operations::BOTH
                .into_iter()
                .filter(|_| self.is_own)
                .map(|operations| self.statements(operations, tables, name, version)),
        );
        Ok(parts.join("\n\n"))
    }
}
