-- +goose Up

-- One row each.
CREATE TABLE authority (id INTEGER PRIMARY KEY CHECK (id = 1), certificate TEXT NOT NULL, private_key TEXT NOT NULL);
CREATE TABLE fleet (id INTEGER PRIMARY KEY CHECK (id = 1), revision BIGINT NOT NULL, generation BIGINT NOT NULL, moves TEXT NOT NULL);
INSERT INTO fleet VALUES (1, 0, 0, '[]');

-- A revision is kept as the operator's own text.
CREATE TABLE revisions (revision BIGINT PRIMARY KEY, files TEXT NOT NULL);
CREATE TABLE history (position BIGINT PRIMARY KEY, event TEXT NOT NULL);

-- Every program that a device may be running is kept as it was issued, since a later version may compile differently.
CREATE TABLE programs (hash TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE devices (name TEXT PRIMARY KEY, state TEXT NOT NULL);
CREATE TABLE live_groups (name TEXT PRIMARY KEY, state TEXT NOT NULL);

-- Secrets are stored as hashes.
CREATE TABLE credentials (kind TEXT NOT NULL, name TEXT NOT NULL, hash TEXT NOT NULL UNIQUE, PRIMARY KEY (kind, name));
CREATE TABLE invitations (hash TEXT PRIMARY KEY, device TEXT NOT NULL, expires BIGINT NOT NULL, replaces BOOLEAN NOT NULL, used_by TEXT NOT NULL);
