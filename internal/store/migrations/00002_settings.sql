-- +goose Up

-- The settings that were made by command, and not in the policy's text.
ALTER TABLE revisions ADD COLUMN settings TEXT NOT NULL DEFAULT '';
