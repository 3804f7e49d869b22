package subjects_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/keelson/keelson/modules/bus/internal/subjects"
)

func everyOf(tokens []string, depth int) []string {
	all := tokens
	if depth > 1 {
		all = append([]string{}, tokens...)
		for _, rest := range everyOf(tokens, depth-1) {
			for _, token := range tokens {
				all = append(all, token+"."+rest)
			}
		}
	}
	return all
}

func TestCoversAndOverlapAgreeWithTheSubjectsMatched(t *testing.T) {
	literals := everyOf([]string{"a", "b", "c"}, 4)
	matched := map[string][]bool{}
	for _, pattern := range everyOf([]string{"a", "b", "*", ">"}, 3) {
		if valid := subjects.Check(pattern, true) == nil; valid == strings.Contains(pattern, ">.") {
			t.Errorf("%q: valid is %v", pattern, valid)
		} else if valid {
			re := regexp.MustCompile("^" + strings.NewReplacer(".", `\.`, "*", `[^.]+`, ">", ".+").Replace(pattern) + "$")
			for _, literal := range literals {
				matched[pattern] = append(matched[pattern], re.MatchString(literal))
			}
		}
	}
	for a, inA := range matched {
		for b, inB := range matched {
			covers, overlap := true, false
			for i := range literals {
				covers, overlap = covers && (inA[i] || !inB[i]), overlap || inA[i] && inB[i]
			}
			if subjects.Covers(a, b) != covers || subjects.Overlap(a, b) != overlap {
				t.Errorf("%q and %q: want covers %v, overlap %v", a, b, covers, overlap)
			}
		}
	}
}
