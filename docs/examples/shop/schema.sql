-- The source tables that the dynamic tables in this folder read.
CREATE TABLE stores (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE customers (id bigint PRIMARY KEY, email text NOT NULL);
CREATE TABLE orders (
    id bigint PRIMARY KEY,
    store_id int NOT NULL,
    customer_id bigint,
    status text NOT NULL,
    created_at timestamptz NOT NULL
);
CREATE TABLE order_lines (
    order_id bigint,
    line int,
    quantity int NOT NULL,
    price numeric(10, 2) NOT NULL,
    PRIMARY KEY (order_id, line)
);
-- A client that retries sends the same event_id again. user_id is known only after a login.
CREATE TABLE events (
    id bigserial PRIMARY KEY,
    event_id text NOT NULL,
    anonymous_id text NOT NULL,
    user_id bigint,
    page text NOT NULL,
    at timestamptz NOT NULL
);
