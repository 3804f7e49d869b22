package singleuse

import (
	_ "embed"
	"fmt"

	"golang.org/x/tools/go/analysis"

	"github.com/keelson/keelson/analyzers/internal/program"
	"github.com/keelson/keelson/analyzers/internal/report"
)

//go:embed doc.go
var doc string

// Analyzer reports a service that uses up a value which its next generation needs.
var Analyzer = program.NewAnalyzer("singleuse", doc, find)

const rebuild = "build it in each generation, or register the service with lifecycle.NoRestart()"

// outcomes says, for each resource, what it is called, what goes wrong after a restart and what to do.
var outcomes = map[program.Resource]struct{ what, then, advice string }{
	program.HTTPServer: {"HTTP server", "serving fails at once with http.ErrServerClosed", rebuild},
	program.GRPCServer: {"gRPC server", "Serve fails at once with grpc.ErrServerStopped", rebuild},
	program.NATSServer: {"NATS server", "it is still shut down", rebuild},
	program.Listener:   {"listener", "Accept fails because it is closed", "listen in each generation, or register the service with lifecycle.NoRestart()"},
	program.Connection: {"connection", "every use fails because it is closed", "open it in each generation, or leave closing it to its owner"},
	program.File:       {"file", "every use fails because it is closed", "open it in each generation, or leave closing it to its owner"},
	program.Channel:    {"channel", "closing it or sending on it panics", "make it in each generation, or register the service with lifecycle.NoRestart()"},
	program.Once:       {"sync.Once", "the start that it guards is skipped", "start without it: two generations never overlap"},
	program.Cancel:     {"cancel function", "its context has already ended", "derive the context from the generation's own"},
	program.Command:    {"command", `it fails with "exec: already started"`, rebuild},
	program.Ticker:     {"ticker", "it never ticks", "make it in each generation"},
	program.Marked:     {"single-use value", "it cannot be used again", rebuild},
}

func find(pass *analysis.Pass, p *program.Program) []analysis.Diagnostic {
	var findings []analysis.Diagnostic
	for _, service := range p.Services {
		for _, use := range service.UsedUp {
			if use.Resource == program.Channel && program.InTest(pass, use.Use) {
				continue // tests signal by closing a channel, and a second close fails them anyway
			}
			name := use.Ref.Spell(use.Body)
			findings = append(findings, analysis.Diagnostic{
				Pos:     use.Use,
				Message: message(use, name),
				Related: report.Related(use.Use, use.Made, name+" comes from here"),
			})
		}
	}
	return findings
}

func message(use program.Use, name string) string {
	call := report.Via(use.Name, use.Via)
	if use.Resource == program.Registry {
		return fmt.Sprintf("%s registers collectors with %s in each generation: after a restart, the duplicates are refused with an error or a panic; register them in the constructor", call, name)
	}
	o := outcomes[use.Resource]
	if use.Resource == program.Channel && use.Unconfirmed {
		o.then = "it is still closed, so the work that waits on it stops at once"
	}
	return fmt.Sprintf("%s uses up the %s %s, which outlives the generation: after a restart, %s; %s", call, o.what, name, o.then, o.advice)
}
