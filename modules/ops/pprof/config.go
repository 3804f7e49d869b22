package pprof

// Config is this module's part of the section "ops".
type Config struct {
	Pprof bool `help:"serve profiles under /debug/pprof/ to anyone who can reach ops.listen"`
}
