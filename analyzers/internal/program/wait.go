package program

import (
	"go/types"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// waits returns the effect of a receive that only the end of a context or of a server
// can complete. It returns nothing if the function can succeed without the receive.
func (s *summarizer) waits(instr ssa.Instruction, channels ...ssa.Value) []Effect {
	e := Effect{Kind: Waits, Name: "waiting for the context to end", Pos: instr.Pos(), Use: instr.Pos()}
	for _, ch := range channels {
		if key := s.keyOf(loadedFrom(ch)); stopName.MatchString(key) {
			s.writes = append(s.writes, awaited(key))
		}
	}
	var ctx ssa.Value
	forServer := false
	for _, ch := range channels {
		switch {
		case ctx == nil && doneOf(ch) != nil:
			ctx = doneOf(ch)
		case s.carriesServeError(ch) && !closesBefore(instr):
			e.Name, forServer = "waiting for a server to end", true
		default:
			return nil
		}
	}
	if avoidable(instr) {
		return nil
	}
	if forServer && s.library && mayFailAfter(instr) {
		// To its callers, a framework that waits for its server's goroutine is a server.
		return []Effect{{Kind: Serves, Name: "a server", ErrorUse: Returned, Pos: e.Pos, Use: e.Use}}
	}
	return s.until(instr, ctx, e)
}

// avoidable reports whether its function can succeed without running instr.
func avoidable(instr ssa.Instruction) bool {
	fn := instr.Parent()
	return has(fn, func(ret *ssa.Return) bool { return ret.Block() != fn.Recover && !precedes(instr, ret) && !fails(ret) })
}

// carriesServeError reports whether ch is the function's own channel, on which its
// goroutines send nothing but what their servers end with.
func (s *summarizer) carriesServeError(ch ssa.Value) bool {
	if t, ok := ch.Type().Underlying().(*types.Chan); !ok || !isError(t.Elem()) {
		return false
	}
	made := s.localOrigins(ch)
	if len(made) != 1 || made[0].Parent() != s.fn {
		return false
	}
	isIt := func(v ssa.Value) bool {
		return types.Identical(v.Type(), ch.Type()) && slices.Contains(s.localOrigins(v), made[0])
	}
	served := false
	for _, fn := range append([]*ssa.Function{s.fn}, s.fn.AnonFuncs...) {
		for send := range instructions[*ssa.Send](fn) {
			if call, _ := resultOf(send.X); isIt(send.Chan) {
				served = call != nil && s.doesInline(call, Serves)
				if !served {
					return false
				}
			}
		}
		passesItOn := has(fn, func(call ssa.CallInstruction) bool {
			return !isBuiltin(call, "close") && slices.ContainsFunc(call.Common().Args, func(arg ssa.Value) bool { return isIt(unwrap(arg)) })
		})
		if passesItOn {
			return false
		}
	}
	return served
}

// closesBefore reports whether the function may have ended a server by the time of wait.
func closesBefore(wait ssa.Instruction) bool {
	return has(wait.Parent(), func(call *ssa.Call) bool {
		callee := calleeOf(call)
		return callee != nil && stops(callee.Name()) && !precedes(wait, call)
	})
}
