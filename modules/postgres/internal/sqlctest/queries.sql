-- name: Add :one
INSERT INTO notes (text) VALUES ($1) RETURNING *;

-- name: AddEach :batchone
INSERT INTO notes (text) VALUES ($1) RETURNING id;

-- name: AddMany :copyfrom
INSERT INTO notes (text) VALUES ($1);

-- name: Get :one
SELECT * FROM notes WHERE id = $1;

-- name: List :many
SELECT text FROM notes ORDER BY id;

-- name: Remove :execrows
DELETE FROM notes WHERE text = $1;
