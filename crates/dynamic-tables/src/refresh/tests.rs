//! How queries are cut into stages, and which tables read which. The answers are compared with Postgres's
//! in the end-to-end tests.

use waldelta_model::{DynamicTable, Shard, TargetLag};

use super::{Compiled, FIRST_SCALE, Tables};
use crate::graph::Graph;
use crate::plan::Method;
use crate::sql::{Statement, Table, TableColumn};
use crate::values::Type;

fn definition(name: &str, sql: &str) -> DynamicTable {
    let (refresh, options) = Default::default();
    let target = format!("public/{name}").try_into().unwrap();
    DynamicTable {
        name: name.into(),
        target,
        sql: sql.into(),
        lag: TargetLag::Manual,
        refresh,
        options,
    }
}

/// The table `t` has the float `f`, the timestamp `at`, and these integers.
fn compile(sql: &str, integers: &[&str]) -> Compiled {
    let others = [("f", Type::Float8), ("at", Type::TimestampTz)];
    let columns = integers.iter().map(|&name| (name, Type::Int4)).chain(others);
    let column = |(name, ty): (&str, Type)| TableColumn {
        name: name.into(),
        stored_name: name.into(),
        ty,
        has_free_scale: false,
        is_in_star: true,
        is_in_key: false,
    };
    let target = "public/t".to_owned().try_into().unwrap();
    let table = Table {
        target,
        columns: columns.map(column).collect(),
        is_partial: false,
        descendants: crate::sql::Descendants::None,
    };
    let tables = Tables::from([(vec!["t".into()], table)]);
    let statement = Statement::parse(sql).unwrap();
    Compiled::new(&definition("result", sql), &statement, &tables, FIRST_SCALE).unwrap()
}

#[test]
fn each_operator_gets_the_cheapest_method_that_is_right_for_it() {
    let cases = [
        ("SELECT k + 1 AS x FROM t WHERE v > 0 UNION ALL SELECT v FROM t", "changes"),
        ("SELECT a.k FROM t a LEFT JOIN t b ON a.k = b.v", "changes"),
        ("SELECT k FROM t WHERE at > now() - interval '1 day'", "changes"),
        ("SELECT k, count(*) FROM t GROUP BY k", "accumulate"),
        ("SELECT k, avg(v), max(v) FROM t GROUP BY k", "accumulate changes"),
        ("SELECT count(DISTINCT v) FROM t", "accumulate accumulate changes"),
        ("SELECT k, sum(f) FROM t GROUP BY k", "by-key"),
        ("SELECT k, rank() OVER (PARTITION BY k ORDER BY v) FROM t", "by-key"),
        ("SELECT k, v FROM t ORDER BY v LIMIT 3", "top"),
        ("SELECT k, random() FROM t", "full"),
        (
            "WITH RECURSIVE r (n) AS (SELECT k FROM t UNION SELECT n / 2 FROM r) SELECT n FROM r",
            "full",
        ),
    ];
    let found = cases.map(|(sql, _)| {
        let stages = compile(sql, &["k", "v"]).stages;
        let names = stages.iter().map(|stage| match stage.method {
            Method::Changes => "changes",
            Method::Accumulate => "accumulate",
            Method::ByKey(_) => "by-key",
            Method::Top => "top",
            Method::Full(_) => "full",
        });
        (sql, Vec::from_iter(names).join(" "))
    });
    assert_eq!(found, cases.map(|(sql, methods)| (sql, methods.to_owned())));
}

#[test]
fn a_plan_keeps_its_digest_unless_its_answer_can_change() {
    let digest = |sql, integers| compile(sql, integers).stages.pop().unwrap().name;
    let sql = "SELECT k, sum(v) FROM t WHERE v > 1 GROUP BY k";
    let first = digest(sql, &["k", "v"]);
    assert_eq!(first, digest(sql, &["k", "v", "new"]));
    assert_eq!(first, digest("select k, SUM(v) from t where v>1 group by 1 -- again", &["k", "v"]));
    assert_ne!(first, digest("SELECT k, sum(v) FROM t WHERE v > 2 GROUP BY k", &["k", "v"]));
    assert_ne!(first, digest("SELECT k, sum(k) FROM t WHERE v > 1 GROUP BY k", &["k", "v"]));
}

#[test]
fn tables_follow_those_that_they_read_and_stay_in_one_shard_with_them() {
    let mut tables = Vec::new();
    for n in 0..20 {
        tables.push(definition(&format!("top{n}"), &format!("SELECT FROM left{n}, right{n}")));
        tables.push(definition(&format!("left{n}"), "SELECT FROM t"));
        tables.push(definition(&format!("right{n}"), "SELECT FROM t"));
    }
    let graph = Graph::new(&tables).unwrap();
    let mut all = Vec::new();
    for number in 1..=3 {
        let share = graph.share(Some(Shard { number, count: 3 }));
        let names = Vec::from_iter(share.tables().map(|table| table.name.clone()));
        assert!(!names.is_empty());
        for (at, name) in names.iter().enumerate() {
            if let Some(n) = name.strip_prefix("top") {
                assert!(
                    ["left", "right"]
                        .iter()
                        .all(|side| names[..at].contains(&format!("{side}{n}")))
                );
            }
        }
        all.extend(names);
    }
    all.sort();
    all.dedup();
    assert_eq!(all.len(), tables.len());
}
