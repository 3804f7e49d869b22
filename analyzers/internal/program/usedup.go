package program

import (
	"slices"
	"strings"
)

// usedUp returns what a generation uses up and does not replace.
func (m *model) usedUp(bodies []*Body) []Use {
	var uses []Use
	usesOldContext := false
	for _, b := range bodies {
		for _, e := range b.Effects {
			// Of the parameters, only a receiver is the same in the next generation.
			outlives := e.Ref.Param == 0 || e.Ref.Param == 1 && b.obj != nil && b.obj.Signature().Recv() != nil
			if e.Kind == UsesUp && outlives {
				uses = append(uses, Use{Effect: e, Body: b})
			}
			usesOldContext = usesOldContext || e.Kind == UsesContext && outlives
		}
	}
	if len(uses) == 0 {
		return nil
	}
	var written []string
	for _, b := range bodies {
		written = slices.Concat(written, b.summary.writes, m.written(func(string) bool { return true }, b.summary.reaches...))
	}

	// An unconfirmed use is reported only with further evidence.
	confirmed := func(u Use) bool {
		switch u.Resource {
		case Once: // the service itself calls Do, and not a helper
			return u.Body.Syntax != nil && u.Body.Syntax.Pos() <= u.Use && u.Use < u.Body.Syntax.End()
		case Channel: // the service's own work waits on the channel
			return slices.ContainsFunc(u.Ref.keys(), func(key string) bool { return slices.Contains(written, awaited(key)) })
		case Cancel: // the service uses a context that outlives the generation
			return usesOldContext
		}
		// A server whose listener is closed, and that is not shut down, can serve again.
		return !slices.Contains(written, closesListener) || slices.ContainsFunc(uses, func(o Use) bool { return !o.Unconfirmed && sameValue(u, o) })
	}
	var found []Use
	for _, u := range uses {
		if m.replaced(u.Effect, written) || u.Unconfirmed && !confirmed(u) {
			continue
		}
		u.Made = m.madeAt(u.Ref)
		if u.Body.recv != nil && u.Ref.Param == 1 && !u.Made.IsValid() {
			u.Made = u.Body.recv.Pos()
		}
		i := slices.IndexFunc(found, func(o Use) bool { return u.Resource != Registry && sameValue(u, o) })
		if i < 0 {
			found = append(found, u)
		} else if stops(found[i].Name) && !stops(u.Name) { // the start is the line that fails
			found[i] = u
		}
	}
	return found
}

func stops(call string) bool {
	return slices.ContainsFunc([]string{"Close", "Stop", "Shutdown"}, func(s string) bool { return strings.Contains(call, s) })
}

// sameValue also matches uses from two bodies, which reach a variable or a field by
// different paths.
func sameValue(a, b Use) bool {
	if a.Body == b.Body {
		return a.Ref.equal(b.Ref)
	}
	ka, kb := a.Ref.keys(), b.Ref.keys()
	if len(ka) == 0 || len(kb) == 0 {
		return a.Resource == b.Resource
	}
	return ka[len(ka)-1] == kb[len(kb)-1]
}

// replaced reports whether the written keys may give e a new value to work on.
func (m *model) replaced(e Effect, written []string) bool {
	for _, key := range slices.Concat(e.Guards, e.Ref.keys()) {
		whole := key[:strings.LastIndexByte(key, '.')+1] + load.Name
		if slices.Contains(written, key) || slices.Contains(written, whole) {
			return true
		}
		if slices.Contains(e.Ref.Path, element) && m.changesLater(key) {
			return true
		}
	}
	return false
}

// changesLater reports whether anything but a constructor writes the key. A list that
// others add to does not hold the same values in each generation.
func (m *model) changesLater(key string) bool {
	for _, store := range m.stores[key] {
		if !m.isNew(store.Parent(), store.Addr) {
			return true
		}
	}
	return false
}
