// Package eventlog is a chain plugin that logs the events that reach it.
package eventlog

import (
	"go.uber.org/zap"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/modules/chain"
)

// New returns the synchronous plugin "log". It logs changes of the chain's state at
// info, and payloads and plugins' own commands at debug. A payload that is a
// zapcore.ObjectMarshaler or a fmt.Stringer decides what is shown of it.
func New[T any](log kernel.Logger) chain.Plugin[T] {
	return chain.Plugin[T]{Name: "log", Handle: func(e chain.Event[T], link *chain.Link[T]) {
		level, message := zap.DebugLevel, "chain event"
		switch e.Command {
		case chain.Connected, chain.Disconnected, chain.Swept, chain.Cold:
			level, message = zap.InfoLevel, "chain "+string(e.Command)
		}
		if log.Core().Enabled(level) {
			log.Log(level, message, fields(e)...)
		}
		link.Next(e)
	}}
}

func fields[T any](e chain.Event[T]) []zap.Field {
	what := zap.String("command", string(e.Command))
	if e.Command == "" {
		what = zap.Any("payload", e.Payload)
	}
	all := []zap.Field{what, zap.Bool("connected", e.Connected), zap.Bool("warm", e.Warm), zap.NamedError("cause", e.Cause)}
	if e.DroppedBy != "" {
		all = append(all, zap.String("droppedBy", e.DroppedBy))
	}
	return all
}
