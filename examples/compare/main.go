// Compare runs Keelson, its peers and the floor side by side, and prints a Markdown
// table of medians, allocations and ratios. Arguments choose the rows whose names
// contain them. It exits 1 if a target is missed.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
)

func main() {
	rounds := flag.Int("rounds", 7, "samples of each contender")
	only := flag.Int("row", -1, "run the row of this number in this process, as for profiling")
	profile := flag.String("cpuprofile", "", "with -row, write a CPU profile to this file")
	flag.Parse()
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(a.group, b.group) })
	if *only >= 0 {
		os.Exit(runRow(rows[*only], *rounds, *profile))
	}

	fmt.Printf("%s %s/%s, %d cores, medians of %d rounds\n\n", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0), *rounds)
	fmt.Println("| # | Work | Keelson | Others | Ratio | Target |\n|---|---|---|---|---|---|")
	code := 0
	for i, r := range rows {
		if flag.NArg() > 0 && !slices.ContainsFunc(flag.Args(), func(part string) bool { return strings.Contains(r.name, part) }) {
			continue
		}
		// A process each, or one row's dead goroutines would weigh on the next.
		fmt.Printf("| %d ", i)
		cmd := exec.Command(must(os.Executable()), "-row", strconv.Itoa(i), "-rounds", strconv.Itoa(*rounds))
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if cmd.Run() != nil {
			code = 1
		}
	}
	os.Exit(code)
}
