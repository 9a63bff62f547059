-- For each of the tables $1, a number that differs once relations.sql or listing.sql may say something
-- else of it. Each catalog row that they read adds a hash of its xmin, which every change renews.
WITH RECURSIVE tree (root, oid, relkind) AS (
    SELECT oid, oid, relkind FROM pg_class WHERE oid = ANY ($1)
  UNION ALL
    SELECT t.root, c.oid, c.relkind
    FROM tree t JOIN pg_inherits i ON i.inhparent = t.oid JOIN pg_class c ON c.oid = i.inhrelid
    WHERE t.relkind = 'p'
), every (oids) AS (
    SELECT array_agg(oid) FROM tree
), hashes (oid, hash) AS (
    -- The size counts only roughly, for the order of copies.
    SELECT oid, hashoidextended(xmin::text::oid, hashoidextended(oid, length(relpages::text)))
    FROM pg_class WHERE oid = ANY ((TABLE every)::oid[])
  UNION ALL
    SELECT attrelid, hashoidextended(xmin::text::oid, attnum)
    FROM pg_attribute WHERE attrelid = ANY ((TABLE every)::oid[]) AND attnum >= -1
  UNION ALL
    SELECT indrelid, hashoidextended(xmin::text::oid, hashoidextended(indexrelid, indisvalid::int))
    FROM pg_index WHERE indrelid = ANY ((TABLE every)::oid[]) AND indisunique
  UNION ALL
    SELECT inhparent, hashoidextended(xmin::text::oid, hashoidextended(inhrelid, -1))
    FROM pg_inherits WHERE inhparent = ANY ((TABLE every)::oid[])
  UNION ALL
    SELECT prrelid, hashoidextended(xmin::text::oid, hashoidextended(oid, -2))
    FROM pg_publication_rel WHERE prrelid = ANY ((TABLE every)::oid[])
)
SELECT oid, bit_xor(hash), NULL::oid FROM hashes GROUP BY oid
UNION ALL
SELECT oid, 0, root FROM tree WHERE oid <> root
