-- The types $1, and all types inside them.
WITH RECURSIVE used (oid) AS (
    SELECT unnest($1::oid[])
  UNION
    SELECT inside.oid FROM used JOIN pg_type t USING (oid), LATERAL (
        SELECT t.typbasetype UNION ALL SELECT t.typelem
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
    ) inside (oid) WHERE inside.oid <> 0
)
SELECT t.oid::int8, t.typbasetype::int8 AS base, t.typtypmod AS base_typmod, ascii(t.typdelim::text) AS delimiter,
    CASE WHEN t.typinput = 'array_in'::regproc THEN t.typelem::int8 END AS element,
    CASE WHEN t.typtype = 'e' THEN
        (SELECT coalesce(json_agg(json_build_object('label', enumlabel, 'xmin', xmin::text::int8) ORDER BY oid), '[]')
            FROM pg_enum WHERE enumtypid = t.oid) END AS labels,
    -- A composite's attributes, with zero for a dropped one, or a range's subtype.
    ARRAY(SELECT atttypid::int8 FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 ORDER BY attnum)
        || ARRAY(SELECT rngsubtype::int8 FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) AS parts,
    CASE WHEN t.oid = 'money'::regtype THEN
        json_build_array(scale(0::money::numeric), current_setting('lc_monetary')) END AS currency
FROM used JOIN pg_type t USING (oid)
