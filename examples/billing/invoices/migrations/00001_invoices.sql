-- +goose Up
CREATE TABLE invoices (
    id        text PRIMARY KEY,
    customer  text NOT NULL,
    cents     bigint NOT NULL,
    issued_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    state     text NOT NULL DEFAULT 'issued'
);

-- These two have no unique key. It is the inbox that gives each invoice one row in each.
CREATE TABLE bookings (invoice text NOT NULL REFERENCES invoices, booked_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE reminders (invoice text NOT NULL REFERENCES invoices, sent_at timestamptz NOT NULL DEFAULT now());

CREATE TABLE payments (number bigint PRIMARY KEY, invoice text NOT NULL);
CREATE TABLE daily_totals (day date PRIMARY KEY, cents numeric NOT NULL);

-- +goose Down
DROP TABLE daily_totals, payments, reminders, bookings, invoices;
