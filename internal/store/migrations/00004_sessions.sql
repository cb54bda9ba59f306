-- +goose Up

-- A browser that has signed in to the console. credential is the hash of the token that it showed.
CREATE TABLE sessions (hash TEXT PRIMARY KEY, credential TEXT NOT NULL, expires BIGINT NOT NULL);
