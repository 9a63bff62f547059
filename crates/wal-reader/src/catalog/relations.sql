-- The tables $1 and all their partitions, as the publication $2 sees them. Nothing here takes a
-- lock on a user's table, so DDL cannot hold it up.
WITH RECURSIVE tree (root, oid, relkind, attached, parent) AS (
    SELECT oid, oid, relkind, 0::int8, 0::oid FROM pg_class WHERE oid = ANY ($1)
  UNION ALL
    SELECT t.root, c.oid, c.relkind, i.xmin::text::int8, t.oid
    FROM tree t JOIN pg_inherits i ON i.inhparent = t.oid JOIN pg_class c ON c.oid = i.inhrelid
    WHERE t.relkind = 'p'
)
SELECT t.root::int8, c.oid::int8, t.parent::int8, t.attached, n.nspname AS schema, c.relname AS table,
    c.relkind AS kind, c.relpersistence = 'p' AS is_logged, c.relispartition AS is_partition,
    c.relfilenode::int8, c.relreplident AS identity, c.relnatts AS last_attnum,
    (SELECT json_build_object('attnums', partattrs::int2[], 'classes', partclass::oid[]::int8[],
            'collations', partcollation::oid[]::int8[]) FROM pg_partitioned_table WHERE partrelid = c.oid) AS partition_key,
    -- Zero for the relation keeps this from locking it.
    pg_get_expr(c.relpartbound, 0) AS bound,
    pg_has_role(c.relowner, 'USAGE') AS is_owned,
    coalesce(has_schema_privilege(n.oid, 'USAGE'), true) AS may_use_schema,
    coalesce(has_table_privilege(c.oid, 'SELECT'), true) AS may_select,
    c.relkind = 'r' AND coalesce(has_column_privilege(c.oid, -1::int2, 'SELECT'), true) AS may_select_ctid,
    c.relrowsecurity AND row_security_active(c.oid) AS hides_rows,
    EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid
            AND d.deptype = 'e') AS is_of_extension,
    (SELECT json_build_object('schema', hn.nspname, 'table', h.relname)
        FROM pg_inherits i JOIN pg_class h ON h.oid = i.inhrelid JOIN pg_namespace hn ON hn.oid = h.relnamespace
        WHERE c.relkind = 'r' AND c.relhassubclass AND i.inhparent = c.oid AND h.relpersistence <> 't'
        LIMIT 1) AS inheriting_table,
    -- CREATE TABLE ... PARTITION OF writes inherited and system columns in one command. ATTACH
    -- rewrites the inherited ones.
    c.relispartition AND EXISTS (
        SELECT FROM pg_attribute own JOIN pg_attribute system ON system.attrelid = own.attrelid AND system.attnum = -1
        WHERE own.attrelid = c.oid AND own.attnum > 0 AND own.attinhcount > 0 AND own.xmin = system.xmin
            AND own.cmin = system.cmin AND own.xmin::text::int8 = t.attached) AS born_attached,
    (SELECT coalesce(json_agg(json_build_object(
            'attnum', attnum, 'name', attname, 'type_oid', atttypid::int8, 'typmod', atttypmod,
            'xmin', xmin::text::int8, 'is_dropped', attisdropped, 'has_missing', atthasmissing,
            'missing', array_to_string(attmissingval, ''), 'generated', attgenerated,
            'is_collated', attcollation > 100
                AND NOT (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation),
            'may_select', coalesce(has_column_privilege(c.oid, attnum, 'SELECT'), true)) ORDER BY attnum), '[]')
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0) AS attributes,
    (SELECT coalesce(json_agg(json_build_object(
            'attnums', (indkey::int2[])[0:indnkeyatts - 1], 'is_identity', indisreplident,
            'primary_key', (SELECT oid::int8 FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'
                            AND indisprimary))), '[]')
        FROM pg_index WHERE indrelid = c.oid AND indisunique AND indimmediate AND indisvalid
            AND indpred IS NULL AND indexprs IS NULL) AS unique_indexes,
    (SELECT json_build_object('oid', r.oid::int8, 'has_filter', {has_filter}, 'attnums', {column_list})
        FROM pg_publication_rel r WHERE r.prrelid = c.oid AND r.prpubid = $2) AS listing,
    {schema_listing} AS schema_listing
FROM tree t JOIN pg_class c ON c.oid = t.oid JOIN pg_namespace n ON n.oid = c.relnamespace
ORDER BY t.root, c.oid
