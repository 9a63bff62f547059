-- One row for each pipeline. `body` is the same JSON as in the lake, and `revision` is what
-- compare-and-swap compares.
CREATE TABLE waldelta.checkpoints (
    name text PRIMARY KEY,
    revision bigint NOT NULL,
    body text NOT NULL
);

-- What operators have asked of a pipeline's writer.
CREATE TABLE waldelta.requests (
    name text NOT NULL,
    id text NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (name, id)
);
