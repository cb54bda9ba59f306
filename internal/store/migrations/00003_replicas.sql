-- +goose Up

-- One row: the replica that issues programs. Every write of its term passes through this row.
CREATE TABLE issuer (id INTEGER PRIMARY KEY CHECK (id = 1), term TEXT NOT NULL, beat BIGINT NOT NULL, holder TEXT NOT NULL);
INSERT INTO issuer VALUES (1, '', 0, '{}');
CREATE TABLE replicas (name TEXT PRIMARY KEY, state TEXT NOT NULL, seen BIGINT NOT NULL);

-- Each is JSON that carries the version of its own format.
CREATE TABLE documents (name TEXT PRIMARY KEY, body TEXT NOT NULL);

-- A credential's kind is its role. Times are in milliseconds, and zero for none.
ALTER TABLE credentials ADD COLUMN created BIGINT NOT NULL DEFAULT 0;
ALTER TABLE credentials ADD COLUMN expires BIGINT NOT NULL DEFAULT 0;

ALTER TABLE invitations ADD COLUMN uses BIGINT NOT NULL DEFAULT 1;
ALTER TABLE invitations ADD COLUMN used BIGINT NOT NULL DEFAULT 0;
UPDATE invitations SET used = 1 WHERE used_by <> '';
ALTER TABLE invitations DROP COLUMN used_by;
