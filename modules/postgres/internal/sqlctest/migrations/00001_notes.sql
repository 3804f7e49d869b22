-- +goose Up
CREATE TABLE notes (id bigserial PRIMARY KEY, text text NOT NULL);

-- +goose Down
DROP TABLE notes;
