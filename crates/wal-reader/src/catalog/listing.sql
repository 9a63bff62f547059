-- What a listing says of the table c in the schema n. The caller adds the rest.
SELECT c.oid::int8, n.nspname AS schema, c.relname AS table, c.relispartition AS is_partition,
    CASE c.relkind WHEN 'p' THEN 1 << 30 ELSE greatest(c.relpages, 0) END AS pages,
    CASE
        -- pg_repack, pg_reorg and pg-osc.
        WHEN n.nspname IN ('repack', 'reorg') AND c.relname ~ '^(log|table)_[0-9]+$'
            OR starts_with(c.relname, 'pgosc_') THEN 'scratch'
        WHEN EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_namespace'::regclass AND d.objid = n.oid
                     AND d.deptype = 'e')
            -- CREATE EXTENSION makes the schema that a control file names, but not as a member. Such a
            -- schema has the extension's name, as `squeeze` has pg_squeeze's.
            OR EXISTS (SELECT FROM pg_extension e WHERE e.extnamespace = n.oid AND NOT e.extrelocatable
                       AND e.extname IN (n.nspname, 'pg_' || n.nspname)) THEN 'in_extension_schema'
        WHEN EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid
                     AND d.deptype = 'e') THEN 'of_extension'
        ELSE 'application'
    END AS purpose
