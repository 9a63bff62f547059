-- One query a line. test_functions.py compares each with Postgres.
SELECT * FROM sample
SELECT id, i + 1, upper(v), i::text, 1::int, CASE WHEN flag THEN 1 END, (SELECT max(b) FROM sample) FROM sample
SELECT sum(sm) a, sum(b) b, avg(i) c, avg(n) d, sum(free) e, max(free) f, sum(r) g, avg(f) h, sum(iv) i, avg(iv) j FROM sample
SELECT min(f) a, max(r) b, min(t) c, max(d) d, min(iv) e, bool_and(flag) f, bool_or(flag) g, max(c) h, bit_or(i) i FROM sample
SELECT stddev(n) a, var_pop(i) b, stddev_pop(f) c, variance(sm) d, corr(i, n) e, regr_count(i, f) f, regr_slope(f, i) g FROM sample
SELECT count(*) a, count(DISTINCT i) b, count(DISTINCT f) c, count(DISTINCT iv) d, sum(DISTINCT n) e, count(doc) f FROM sample
SELECT count(*) a, sum(i) b, max(t) c, array_agg(i) d, string_agg(t, ',') e, stddev(n) f FROM sample WHERE id < 0
SELECT array_agg(i ORDER BY t DESC) a, array_agg(DISTINCT i) b, string_agg(t, '|' ORDER BY id) FILTER (WHERE flag) c, jsonb_agg(doc ORDER BY id) d FROM sample
SELECT percentile_cont(0.4) WITHIN GROUP (ORDER BY n) a, percentile_disc(0.5) WITHIN GROUP (ORDER BY d DESC) b, mode() WITHIN GROUP (ORDER BY i) c FROM sample
SELECT f, count(*) FROM sample GROUP BY f
SELECT extract(epoch FROM iv), count(*) FROM sample GROUP BY iv
SELECT mood, c, count(*) FROM sample GROUP BY 1, 2
SELECT s.id, s.t, s.doc, s.ints, s.f, count(o.id) FROM sample s LEFT JOIN sample o ON o.i = s.i GROUP BY s.id
SELECT i, flag, grouping(i, flag), count(*) FROM sample GROUP BY CUBE (i, flag)
SELECT i + 1 AS x, sum(sum(n)) OVER (ORDER BY i + 1) FROM sample GROUP BY x HAVING count(*) > 0 ORDER BY x DESC
SELECT i, (SELECT count(*) FROM sample o WHERE o.i = s.i) FROM sample s GROUP BY i
SELECT 1 AS one FROM sample HAVING max(i) IN (SELECT i FROM sample)
SELECT id, ntile(2) OVER w a, lead(t, 2) OVER w b, percent_rank() OVER w c, cume_dist() OVER w d, nth_value(i, 2) OVER w e, last_value(i) OVER w f FROM sample WINDOW w AS (ORDER BY id)
SELECT id, dense_rank() OVER (ORDER BY i DESC) a, avg(n) OVER (PARTITION BY i) b, count(*) FILTER (WHERE flag) OVER () c, array_agg(id) OVER (ORDER BY id ROWS 1 PRECEDING) d FROM sample
SELECT id, count(*) OVER (ORDER BY d RANGE interval '1 day' PRECEDING) a, sum(i) OVER (ORDER BY i GROUPS BETWEEN CURRENT ROW AND 1 FOLLOWING) b, sum(free) OVER (ORDER BY n DESC RANGE 12 PRECEDING) c, max(f) OVER (ORDER BY id ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING) d FROM sample
SELECT id FROM sample ORDER BY free DESC NULLS LAST, iv, id
SELECT id FROM sample ORDER BY i DESC NULLS LAST FETCH FIRST 1 ROW WITH TIES
SELECT id FROM sample ORDER BY id LIMIT 0
SELECT id FROM (SELECT * FROM sample ORDER BY id DESC) s LIMIT 2
SELECT id FROM sample ORDER BY id OFFSET 3
SELECT i FROM sample UNION SELECT n FROM sample UNION ALL SELECT NULL ORDER BY 1
SELECT i FROM sample EXCEPT ALL SELECT 7
SELECT i FROM sample INTERSECT ALL SELECT s.i FROM sample s, (VALUES (1), (2)) v
SELECT * FROM (SELECT id, i FROM sample) a FULL JOIN (SELECT id + 2 AS id, t FROM sample) b USING (id)
SELECT * FROM (SELECT id, i FROM sample) a NATURAL JOIN (SELECT i, t FROM sample) b
SELECT a.id, b.id AS other FROM sample a LEFT JOIN sample b ON b.n > a.n AND b.id IN (SELECT id FROM sample WHERE flag)
SELECT a.id, b.id AS other FROM sample a JOIN sample b ON a.c = b.v OR a.ints = b.ints
SELECT a.id, b.id AS other FROM public.sample a JOIN sample b ON a.iv = b.iv
SELECT id, EXISTS (SELECT FROM sample o WHERE o.i = s.i AND o.id <> s.id), (SELECT t FROM sample o WHERE o.id = s.id + 1), ARRAY(SELECT o.id FROM sample o WHERE o.i = s.i ORDER BY 1 DESC) FROM sample s
SELECT id FROM sample s WHERE EXISTS (SELECT FROM sample m WHERE m.id > s.id AND EXISTS (SELECT FROM sample o WHERE o.i = s.i AND o.id = m.id))
SELECT id, e, nr FROM sample, unnest(ints) WITH ORDINALITY u (e, nr)
SELECT id, unnest(ints), generate_series(1, 2) FROM sample
SELECT id, tag FROM sample, jsonb_array_elements_text(doc -> 'tags') tag
SELECT id, e.key, e.value FROM sample LEFT JOIN LATERAL jsonb_each(doc) e ON true
SELECT day::date, count(id) FROM generate_series(date '2026-01-29', '2026-02-01', '1 day') day LEFT JOIN sample ON d = day GROUP BY 1
WITH RECURSIVE up (k, path) AS (SELECT 1, 'a'::text UNION ALL SELECT id, path || id FROM up JOIN sample ON id = k + 1) SELECT * FROM up
WITH RECURSIVE ring AS (SELECT 1 AS k UNION SELECT k % 3 + 1 FROM ring) SELECT * FROM ring
WITH sample AS (SELECT id FROM sample WHERE id < 3), twice AS (SELECT a.id FROM sample a, sample b) SELECT * FROM twice
SELECT count(*) FROM sample a, sample b
SELECT count(*) FROM (SELECT FROM sample LIMIT 2) s
VALUES (1, 'a'), (2.5, NULL)
SELECT id, "Mixed Case" FROM odd
SELECT id, sum(x) OVER w a, avg(x) OVER w b, stddev(x) OVER w c, var_pop(x) OVER w d FROM (VALUES (1, 1e20::float8), (2, 2), (3, 3), (4, 'NaN'), (5, 'Infinity'), (6, 0.1), (7, NULL), (8, NULL), (9, 2.5)) v (id, x) WINDOW w AS (ORDER BY id ROWS 1 PRECEDING)
SELECT id, sum(f) FILTER (WHERE flag) OVER (ORDER BY id ROWS BETWEEN 1 FOLLOWING AND 2 FOLLOWING) FROM sample
SELECT regr_r2(7, id) a, regr_r2(id, 7) b, regr_r2(n, id) c, corr(7, id) d FROM sample
SELECT x IN (0.1, 0.2) a, x IN (0.1) b, x NOT IN (0.1, 5) c, x IN (0.1, 0.2::float8) d FROM (VALUES (0.1::real)) v (x)
SELECT sum(cash::numeric / 3) a, sum(cash + cash)::numeric b, max(cash::numeric * 0.3333) c FROM odd
SELECT count(*) FROM (SELECT random() AS x FROM sample ORDER BY x LIMIT 3) r WHERE x + x < 2
SELECT id FROM sample WHERE EXISTS (SELECT FROM odd WHERE odd.id = sample.i)
SELECT p.id, c.id AS child FROM ONLY parent p LEFT JOIN ONLY public.child c ON true
SELECT loose COLLATE "C" AS exact, count(*) FROM sample GROUP BY 1
SELECT id FROM sample ORDER BY ints DESC, id
SELECT max(ints) a, min(ints) b, max(ARRAY[t, NULL]) c, min(ARRAY[n, 1]) d, max(ARRAY[bytes]) e, max(ARRAY[d]) f, bit_xor(i) g FROM sample
SELECT count(DISTINCT (i, flag)) a, count(DISTINCT (n, f, iv, ints)) b, count((t, v)) c FROM sample
SELECT id, corr(i, f) OVER w a, covar_pop(i, f) OVER w b, covar_samp(i, n) OVER w c, regr_slope(i, n) OVER w d, regr_intercept(f, n) OVER w e, regr_r2(i, f) OVER w f, regr_avgx(i, f) OVER w g, regr_sxy(i, f) OVER w h FROM sample WINDOW w AS (ORDER BY id ROWS 2 PRECEDING)
SELECT string_agg(t, ',') a, array_agg(id) b FROM (SELECT * FROM sample ORDER BY id DESC) s
SELECT id, generate_series(1, unnest(ints)) a, unnest(ints) b FROM sample
SELECT unnest(ints) + 1 AS e, count(*) FROM sample GROUP BY e
SELECT unnest(ints), generate_series(1, count(*)) FROM sample GROUP BY unnest(ints)
SELECT string_agg(e, ' ') FROM (SELECT id, regexp_split_to_table('the quick brown fox', ' ') e FROM sample WHERE id < 3 ORDER BY id) s
SELECT id, array_agg(e), jsonb_agg(e + 1) FROM sample, unnest(ints) e WHERE id IN (SELECT unnest(ARRAY[1, 3])) GROUP BY id
SELECT x, row_number() OVER (), lag(x) OVER () FROM unnest(ARRAY[9, 3, 5]) x
SELECT array_agg(x), row_number() OVER () FROM unnest(ARRAY[9, 3, 5]) x
SELECT id, (SELECT string_agg(e::text, '-') FROM unnest(ints) e) FROM sample
