-- Whether a label of one of the names $1 may have had another name in changes that the slot $2 still
-- decodes. Nothing in a row says that it was updated. But the slot keeps the row's older version, and
-- currtid2 leads from there to the present one.
WITH successors AS MATERIALIZED (
    SELECT currtid2('pg_catalog.pg_enum', place) AS present, place
    FROM (SELECT current_setting('block_size')::int) block (bytes),
        generate_series(0, pg_relation_size('pg_enum') / bytes - 1) page,
        -- A row takes at least this many bytes.
        generate_series(1, bytes / 28) line,
        LATERAL (SELECT format('(%s,%s)', page, line)::tid) address (place)
)
SELECT EXISTS (
    SELECT FROM successors JOIN pg_enum e ON e.ctid = present
    WHERE present <> place AND e.enumlabel::text = ANY ($1::text[])
        AND age(e.xmin) <= (SELECT age(catalog_xmin) FROM pg_replication_slots WHERE slot_name = $2::text)
)
