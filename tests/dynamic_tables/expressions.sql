-- One expression on each line, over the table in test_functions.py.
-- Numbers
i + 1
i - b
i * 2.5
b / 7
b % 7
-i
- 2 ^ 2
sm + sm
i / 2.0
1 / 3.0
n * n
n / 7
n % 0.3
n + free
free * free * 3
free / 3
free > 2
r * 2
r + r
f / 3
f - n
i & 6
i | 1
i << 2
abs(i)
abs(n)
abs(f)
sign(n)
sign(f)
round(n)
round(n, 1)
round(n, -1)
round(free, 2)
round(f)
round(i)
round(f::numeric, 2)
trunc(n)
trunc(n, 1)
trunc(f)
ceil(n)
ceiling(f)
floor(n)
floor(i / 2.0)
mod(i, 4)
gcd(i, 12)
lcm(sm, 4)
sqrt(abs(n))
sqrt(abs(f))
power(sm, 2)
power(1.1, 2)
2 ^ sm
exp(1.5)
ln(abs(n) + 1)
log(abs(f) + 1)
sin(f) + cos(f) + atan2(f, 2)
degrees(pi())
greatest(i, b, 2)
least(n, 1.555)
greatest(t, 'b')
nullif(i, 7)
coalesce(n, 0)
coalesce(t, v, 'none')
num_nulls(i, t)
1e3
9223372036854775808
-2147483648
-- Casts
2.5::int
2.7::int
n::int
n::bigint
f::int
2.5::float8::int
n::numeric(6,1)
n::float8
n::real
i::numeric
i::text
n::text
f::text
r::text
1e20::float8::text
0.00001::float8::text
r::numeric
flag::text
flag::int
i::boolean
' 12 '::int
'1.250'::numeric
'NaN'::float8
'yes'::boolean
t::varchar(2)
t::char(4)
c::text
d::text
d::timestamp
ts::date
ts::text
ts::time
ts::timestamptz
tz::text
tz::timestamp
tm::text
iv::text
u::text
'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid
'9999-12-31'::timestamp
'2026-03-01T10:20:30.5+02:00'::timestamptz
'20260301'::date
date '2026-02-28' + 1
'{"b": 1.0, "a": [1e2, "é\n"], "aa": null, "b": 2}'::jsonb
'{1,NULL,3}'::int[]
'{"a b",c}'::text[]::text
ints::text
ints::bigint[]
bytes::text
'\x00ff'::bytea
mood::text
ci::text
-- Comparisons and conditions
i BETWEEN 1 AND 7
i NOT BETWEEN sm AND b
i IN (1, 7, NULL)
i NOT IN (1, 2)
(i, t) < (7, 'c')
(i, sm) = (7, 3)
i IS DISTINCT FROM 7 AND flag
i IS NOT DISTINCT FROM NULL OR flag
flag IS NOT TRUE
flag IS UNKNOWN
NOT flag OR i > 3
i <> 0 AND 10 / i > 1
CASE WHEN i <> 0 THEN 10 / i ELSE -1 END
CASE i WHEN 7 THEN 'seven' WHEN 0 THEN 'none' END
CASE WHEN flag THEN n ELSE i END
n = '12.345'
f = 0
r = 0.1
f > 'Infinity'
c = 'ab'
c = 'ab      '
c = t
c = v
c < 'ab!'
c LIKE 'ab'
c LIKE 'ab%'
u = 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'
mood = 'sad'
d < ts
tz > '2026-01-01'
iv = '24 hours'
iv < interval '1 mon'
tm > '12:00'
i = ANY (ints)
i <> ALL (ints)
i > ANY (ints)
i = ANY ('{7,8}')
t = ANY (ARRAY['ab', 'x'])
ints = ARRAY[7, 2]
-- Text
t || '!' || i
c || '|'
t || NULL
concat(t, i, flag, NULL, c, d)
concat_ws('-', t, NULL, n)
length(t)
length(c)
octet_length(t)
char_length(v)
upper(v)
lower('ABC')
initcap('hello wORLD-x 1a')
reverse(t)
trim(v)
trim(BOTH 'a' FROM t)
trim(LEADING 'a' FROM t)
ltrim(v)
rtrim(t, 'b')
btrim(t, 'ab')
substring(t FROM 2 FOR 3)
substring(t, 0, 2)
substr(t, -1, 4)
substring(t FROM '[a-z]+')
substring(t FROM '(\d+)')
left(t, 2)
left(t, -1)
right(t, 2)
right(t, -1)
lpad(t, 5, 'xy')
rpad(t, 3)
lpad(i::text, 4, '0')
position('b' IN t)
strpos(t, '')
replace(t, 'a', 'AA')
replace(t, '', 'x')
translate(t, 'ab', 'X')
repeat(t, 2)
split_part(t, ' ', 2)
split_part(t, 'b', -1)
starts_with(t, 'a')
ascii(t)
chr(233)
md5(t)
encode(sha256(bytes), 'hex')
t LIKE '_b%'
t NOT LIKE '%\%%'
t LIKE '%!%%' ESCAPE '!'
t ILIKE 'AB%'
t ~ '^a|\d$'
t !~* 'B'
regexp_replace(t, '([a-z])', '<\1\&>', 'g')
regexp_replace(t, '\s+', '_')
regexp_match(t, '(a)(x)?')
regexp_split_to_array(t, '\s+')
string_to_array(t, ' ')
-- Dates and times
d - 30
d - date '2000-01-01'
d + interval '1 month'
d + tm
ts + '1 day 2 hours'
ts - iv
tz + iv * 2
ts - timestamp '2026-01-01 12:00'
tz - d
tm + interval '13 hours'
iv / 7
iv * 1.5
-iv
iv + interval '-1 year 3 min'
interval '90' minute
interval '1.5 weeks'
justify_hours(iv)
age(ts, '2024-02-29 13:00')
age('2024-03-31', d)
extract(year FROM d)
extract(quarter FROM ts)
extract(week FROM d)
extract(isoyear FROM d)
extract(dow FROM d)
extract(isodow FROM tz)
extract(doy FROM ts)
extract(hour FROM tm)
extract(second FROM ts)
extract(milliseconds FROM ts)
extract(epoch FROM d)
extract(epoch FROM tz)
extract(epoch FROM iv)
extract(day FROM iv)
extract(century FROM d)
date_part('month', d)
date_part('epoch', ts)
date_trunc('week', ts)
date_trunc('month', d)
date_trunc('quarter', tz)
date_trunc('hour', ts)
date_trunc('day', tz, 'Asia/Kolkata')
date_bin('15 minutes', ts, '2001-01-01')
date_bin('7 days', tz, '2030-01-01')
date(ts)
tz AT TIME ZONE 'America/New_York'
ts AT TIME ZONE 'Europe/Berlin'
timestamp '2026-10-25 02:30' AT TIME ZONE 'Europe/Berlin'
timezone('UTC', tz)
(tz AT TIME ZONE 'UTC')::date
make_date(2026, 2, 28)
make_timestamp(2026, 1, 2, 3, 4, 5.5)
to_timestamp(1700000000.25)
to_char(d, 'YYYY-MM-DD')
to_char(ts, 'HH24:MI:SS.MS "at" HH12 am')
to_char(tz, 'Day, FMDD FMMonth Mon DY IYYY-IW Q')
to_date('31/01/2026', 'DD/MM/YYYY')
to_timestamp('2026-01-31 13:05', 'YYYY-MM-DD HH24:MI')
current_date - current_date
-- JSON
doc -> 'user'
doc ->> 'n'
doc -> 'user' ->> 'name'
doc -> 'tags' -> -1
doc #> '{tags,0}'
doc #>> '{user,name}'
doc['user']
(doc ->> 'n')::numeric * 2
(doc -> 'n')::int
doc ? 'tags'
doc ?| ARRAY['n', 'x']
doc @> '{"tags": ["b"]}'
doc @> '{"n": 1.5}'
jsonb_typeof(doc -> 'n')
jsonb_array_length(doc -> 'tags')
jsonb_extract_path_text(doc, 'user', 'name')
jsonb_build_object('i', i, 'at', tz, 't', t, 'n', n, 'all', ints)
jsonb_build_array(flag, d, NULL)
to_jsonb(t)
plain ->> 'a'
plain::jsonb
-- Arrays
ARRAY[i, b]
ints[1]
ints[2:]
cardinality(ints)
array_length(ints, 1)
ints || 5
array_append(ints, NULL)
ints || ints
ints @> '{2}'
ints && ARRAY[i]
array_position(ints, 2)
array_remove(ints, 2)
array_to_string(ints, '-')
-- Rarer functions
asinh(f)
acosh(abs(f) + 1)
atanh(1 / (abs(f) + 2))
cot(f + 1)
log(2, abs(n))
factorial(abs(i))
overlay(t PLACING 'é!' FROM 2)
overlay(t PLACING v FROM 1 FOR 3)
bit_length(t)
to_hex(i)
to_hex(b)
sha224(bytes)
sha384(bytes)
sha512(bytes)
encode(sha512(bytes), 'base64')
decode(encode(sha512(bytes), 'base64'), 'base64')
decode(encode(bytes, 'base64'), 'base64')
decode(md5(t), 'hex')
array_positions(ints, 2)
array_positions(ints, NULL)
array_replace(ints, 2, i)
array_replace(ints, NULL, 0)
array_ndims(ints)
doc->'tags'->>-1
loose
upper(loose COLLATE "C")
c::bytea
bytes || bytes
reverse(bytes)
overlay(bytes PLACING bytes FROM 2)
overlay(bytes PLACING '\x0a' FROM 1 FOR i)
b << i
b >> i
gcd(n, 2.5)
lcm(n, i)
gcd(b, sm)
round(n, sm)
trunc(n, i)
power(10.0, 8)
round(power(n, 8), 6)
power(-2.0, 41)
power(0.01, -5.5)
round(power(abs(n), abs(n)), 2)
round(exp(20.0 + sm), 4)
round(log(1.0000001, abs(n)), 4)
-- Regular expressions
t SIMILAR TO 'a%'
t NOT SIMILAR TO '(a|b)_'
t SIMILAR TO '%0#%%' ESCAPE '#'
t SIMILAR TO '[[:alpha:]_]+.?'
c SIMILAR TO 'ab'
regexp_replace(t, 'a|ab', 'x')
regexp_replace(t, '(a|ab)(c|bcd)?', '<\1>', 'g')
regexp_replace(t, 'a.*?0', 'x')
regexp_replace(t, '\s*', '-', 'g')
regexp_replace(t, '[[:digit:]]', '-', 2, 2)
regexp_replace(t, 'B', '-', 1, 0, 'i')
regexp_replace(t, '%', '.', 'q')
regexp_count(t, '\d', 6)
regexp_count(t, 'x*')
regexp_instr(t, '0')
regexp_instr(t, '(\d)(\d)', 1, 1, 1, '', 2)
regexp_substr(t, '\w+', 1, 2)
regexp_substr(t, '(\w)(\d)', 7, 1, '', 2)
t ~ '\A\x61'
t ~* '(?c)AB'
-- Arrays and rows
ints < ARRAY[3]
greatest(ints, ARRAY[1, NULL])
ARRAY[t, v] >= ARRAY['a', 'z']
array_dims(ints)
array_lower(ints, 1)
array_reverse(ints)
array_sort(ints)
array_sort(ints, true)
array_sort(ints, false, true)
array_position(ints || ints, 2, 3)
array_to_string(ints, ',', '*')
string_to_array(t, ' ', 'b7')
(i, flag) IS NULL
(i, flag) IS NOT NULL
ROW(i, sm) > ROW(7, 2)
-- Times
ts::timestamp(0)
ts::timestamp(1)
tz::timestamptz(3)
tm::time(0)::text
INTERVAL '1.5' SECOND
INTERVAL '-1.5' DAY
tz AT TIME ZONE '+02'
ts AT TIME ZONE '-5:30'
tz AT TIME ZONE 'UTC+3'
tz AT TIME ZONE 'Japan'
date_trunc('hour', tm)
date_trunc('year', iv)
date_trunc('minutes', iv)
date_trunc(CASE WHEN flag THEN 'mon' ELSE 'millennium' END, ts)
date_part('y', ts)
extract(millennium FROM d)
to_char(tz, 'HH24 TZ OF tz')
to_char(ts, 'HH24 TZ OF')
to_char(tm, 'HH12:MI:SS.MS am')
-- Exact powers, small shifts, and long or divided patterns
floor(power(10.0, 21))
power(1e21, 1) = 1e21
power(1.000000001, 1e10)
power(-1.0, 9007199254740993)
power(sm * 1.0, 0)
round(log(1.000000000001, 1.00000001), 10)
exp(-200.0)
sm << 14
sm >> i
t SIMILAR TO '%#"b#"%' ESCAPE '#'
t ~ '^\w{1,255}$'
regexp_count(repeat('<a>b', 50000), '<.*?>')
ARRAY(SELECT unnest(ints))
