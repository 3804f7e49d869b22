-- +goose Up

-- The identity must keep its cache of 1. With more, a later insert could get a lower position.
-- The table is nearly empty and changes all the time, so it is vacuumed by count and not by share,
-- and is not truncated, which would take a lock that stops the writers.
CREATE TABLE keelson_outbox (
    position   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    id         text NOT NULL,
    subject    text NOT NULL,
    header     text NOT NULL, -- JSON
    data       bytea NOT NULL,
    delay      interval NOT NULL DEFAULT '0'
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);

CREATE TABLE keelson_outbox_set_aside (
    LIKE keelson_outbox,
    reason text NOT NULL,
    PRIMARY KEY (position)
);

CREATE TABLE keelson_inbox (
    handler    text NOT NULL,
    message    bytea NOT NULL, -- the SHA-256 of the subject, a space and the id
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (handler, message)
);
CREATE INDEX ON keelson_inbox (expires_at);

-- +goose Down
DROP TABLE keelson_outbox, keelson_outbox_set_aside, keelson_inbox;
