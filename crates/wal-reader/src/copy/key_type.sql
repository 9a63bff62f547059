-- The type to which a key's text is cast so that an index finds it, and the operator for equality if that is
-- an extension's. A cast to a domain can fail for its check, and one to an extension's type for lack of a
-- privilege. Both results are empty if there is no safe cast.
WITH RECURSIVE types (oid) AS (
    SELECT atttypid FROM pg_attribute WHERE attrelid = {leaf} AND attname = {column}
  UNION ALL
    SELECT typbasetype FROM types JOIN pg_type USING (oid) WHERE typtype = 'd'
)
SELECT format_type(oid, -1), '' FROM types WHERE oid < 16384
UNION ALL
SELECT format_type(t.oid, -1), format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
FROM types JOIN pg_type t USING (oid)
    JOIN pg_opclass c ON c.opcintype = t.oid AND c.opcdefault
    JOIN pg_am m ON m.oid = c.opcmethod AND m.amname = 'btree'
    JOIN pg_amop a ON (a.amopfamily, a.amoplefttype, a.amoprighttype, a.amopstrategy) = (c.opcfamily, t.oid, t.oid, 3)
    JOIN pg_operator o ON o.oid = a.amopopr
WHERE t.oid >= 16384 AND t.typarray <> 0
    AND has_schema_privilege(t.typnamespace, 'USAGE') AND has_schema_privilege(o.oprnamespace, 'USAGE')
UNION ALL
SELECT '', ''
LIMIT 1
