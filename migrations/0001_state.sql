-- One row for each pipeline. `body` is the same JSON as in the lake, and `revision` is what
-- compare-and-swap compares.
CREATE TABLE waldelta.checkpoints (
    name text PRIMARY KEY,
    revision bigint NOT NULL,
    body text NOT NULL
);

-- A pipeline's requests, cuts and consumers.
CREATE TABLE waldelta.records (
    name text NOT NULL,
    kind text NOT NULL,
    id text COLLATE "C" NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (name, kind, id)
);
