package program

import (
	"slices"
	"syscall"

	"golang.org/x/tools/go/ssa"
)

// signals returns the effect of a call that listens for SIGINT or SIGTERM, by name
// or by naming no signal.
func (s *summarizer) signals(call ssa.CallInstruction) []Effect {
	callee := calleeOf(call)
	if name := fullName(callee); name != "os/signal.Notify" && name != "os/signal.NotifyContext" {
		return nil
	}
	if wanted := call.Common().Args[1]; !isNil(wanted) && !slices.ContainsFunc(s.origins(wanted), s.isStopSignal) {
		return nil
	}
	return []Effect{{Kind: Signals, Name: shortName(callee), Pos: call.Pos(), Use: call.Pos()}}
}

func (m *model) isStopSignal(v ssa.Value) bool {
	if c, ok := v.(*ssa.Const); ok && typeName(c.Type()) == "syscall.Signal" {
		return c.Int64() == int64(syscall.SIGINT) || c.Int64() == int64(syscall.SIGTERM)
	}
	return m.keyOf(loadedFrom(v)) == "os.Interrupt"
}
