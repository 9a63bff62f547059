CREATE TABLE products (id bigint PRIMARY KEY, name text NOT NULL, category text NOT NULL);
INSERT INTO products VALUES (1, 'Atlas', 'books'), (2, 'Cookbook', 'books'), (3, 'Kazoo', 'toys');
