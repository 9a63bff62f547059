DECLARE
  publication pg_publication;
  readable oid[];
  partitions oid[];
  relation record;
BEGIN
  SELECT * INTO publication FROM pg_publication
    WHERE pubname = CASE WHEN inserts_only THEN {inserts} ELSE {all} END;

  WITH RECURSIVE parts (oid) AS (
    SELECT member::oid
    UNION SELECT inhrelid FROM parts JOIN pg_inherits ON inhparent = parts.oid
      JOIN pg_class c ON c.oid = inhrelid AND c.relispartition)
  SELECT array_agg(oid) INTO partitions FROM parts;

  -- A table is selected by its own name, as a partition of a selected table, or as an heir under `children`.
  WITH RECURSIVE lineage (oid, is_direct) AS (
    SELECT member::oid, true
    UNION SELECT inhparent, is_direct AND relispartition FROM lineage JOIN pg_class c USING (oid)
      JOIN pg_inherits ON inhrelid = c.oid)
  SELECT partitions || array_agg(CASE WHEN is_direct THEN c.oid ELSE member::oid END) INTO readable
    FROM lineage JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace,
      concat(nspname, '.', relname) title
    WHERE (title LIKE ANY ({named}) OR NOT relispartition AND title LIKE ANY ({globs}))
      AND (is_direct OR title LIKE ANY ({parents}))
      AND NOT title LIKE ANY ({excluded})
    HAVING count(*) > 0;

  IF (SELECT bool_and(c.oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence = 'p'
        AND pg_has_role(publication.pubowner, 'USAGE') AND pg_has_role(relowner, 'USAGE')
        AND (pg_has_role(nspowner, 'USAGE')
          OR has_schema_privilege(n.oid, 'USAGE') AND has_schema_privilege({role}, n.oid, 'USAGE'))
        AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'))
      FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = ANY (readable)) IS NOT TRUE THEN
    IF is_trial THEN RETURN false; END IF;
    RAISE insufficient_privilege USING MESSAGE = format('%s is not a selected table that %I can publish', member, current_user);
  END IF;
  IF is_trial THEN RETURN true; END IF;

  -- This locks the table, so it stays as the checks below find it. An error undoes it.
  EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s', publication.pubname, member);
  IF NOT EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = publication.oid AND prrelid = member) THEN
    RAISE undefined_table USING MESSAGE = 'another table has taken the name';
  END IF;

  -- Postgres would refuse the UPDATEs of such a table. A root needs a primary key, for the partitions to come.
  IF (publication.pubupdate OR publication.pubdelete) AND EXISTS (
      SELECT FROM pg_class c WHERE c.oid = ANY (partitions) AND CASE
        WHEN relkind = 'r' AND relreplident = 'f'
          THEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v')
        ELSE NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND indisvalid AND CASE
          WHEN relkind = 'p' OR relreplident = 'd' THEN indisprimary ELSE relreplident = 'i' AND indisreplident END)
        END) THEN
    RAISE insufficient_privilege USING MESSAGE = format('%s has no usable replica identity', member);
  END IF;

  FOR relation IN SELECT oid::regclass AS name, relnamespace FROM pg_class WHERE oid = ANY (readable) LOOP
    IF NOT has_schema_privilege({role}, relation.relnamespace, 'USAGE') THEN
      EXECUTE format('GRANT USAGE ON SCHEMA %s TO %I', relation.relnamespace::regnamespace, {role});
    END IF;
    IF NOT has_table_privilege({role}, relation.name, 'SELECT') THEN
      -- A GRANT takes no lock of its own, and could then make concurrent DDL fail.
      EXECUTE format('LOCK TABLE ONLY %1$s IN SHARE UPDATE EXCLUSIVE MODE; GRANT SELECT ON %1$s TO %2$I', relation.name, {role});
    END IF;
  END LOOP;
  RETURN true;
END
