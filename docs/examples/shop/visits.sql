-- A visit ends after 30 minutes without an event. A late event can join two visits into one, and a
-- login gives the user all earlier events of that browser.
WITH resolved AS (
    SELECT e.event_id, e.page, e.at, coalesce(e.user_id, i.user_id) AS user_id,
           coalesce('user ' || coalesce(e.user_id, i.user_id), 'browser ' || e.anonymous_id) AS visitor
    FROM silver.events e
    LEFT JOIN silver.identities i USING (anonymous_id)
), gaps AS (
    SELECT *, at - lag(at) OVER (PARTITION BY visitor ORDER BY at, event_id) AS gap
    FROM resolved
), numbered AS (
    SELECT *, count(*) FILTER (WHERE gap IS NULL OR gap > interval '30 minutes')
              OVER (PARTITION BY visitor ORDER BY at, event_id) AS visit
    FROM gaps
)
SELECT visitor, max(user_id) AS user_id, min(at) AS started_at, max(at) AS ended_at,
       count(*) AS events, (array_agg(page ORDER BY at, event_id))[1] AS landing_page
FROM numbered
GROUP BY visitor, visit
