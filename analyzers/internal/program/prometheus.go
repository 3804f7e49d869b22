package program

import (
	"golang.org/x/tools/go/ssa"
)

// failsOnDuplicate reports whether the error of a call of Register is used, by a
// function that does not look for Prometheus's AlreadyRegisteredError.
func failsOnDuplicate(call ssa.CallInstruction) bool {
	if call.Value() == nil || len(*call.Value().Referrers()) == 0 {
		return false
	}
	const tolerated = prometheusPath + ".AlreadyRegisteredError"
	return !has(call.Parent(), func(instr ssa.Instruction) bool {
		switch instr := instr.(type) {
		case *ssa.TypeAssert:
			return typeName(instr.AssertedType) == tolerated
		case *ssa.Call:
			callee := calleeOf(instr)
			return fullName(callee) == "errors.As" || fullName(callee) == "errors.AsType"
		}
		return false
	})
}
