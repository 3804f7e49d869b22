package lib

import (
	"context"
	"database/sql"

	"github.com/keelson/keelson/lifecycle"
)

type Migration struct{ db *sql.DB }

func NewMigration() *Migration { return &Migration{} }

func (m *Migration) Run(ctx context.Context, _ func()) error { return m.db.PingContext(ctx) }

type Seed struct{ Migration }

func NewSeed() *Seed { return &Seed{} }

func (*Seed) LifecycleOptions() []lifecycle.Option { return []lifecycle.Option{lifecycle.Task()} }
