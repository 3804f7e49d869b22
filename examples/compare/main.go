// Compare runs Keelson, its peers and the floor side by side, and prints a Markdown
// table of medians, allocations and ratios. Arguments choose the rows whose names
// contain them; the longest rows run only then. A missed target is marked in the table, and is not an error.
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
	rounds := flag.Int("rounds", 9, "samples of each contender")
	only := flag.Int("row", -1, "run the row of this number in this process, as for profiling")
	profile := flag.String("cpuprofile", "", "with -row, write a CPU profile to this file")
	serve := flag.String("serve", "", "be the server of an overload row, as that row asks")
	flag.Parse()
	if *serve != "" {
		serveUnderLoad(*serve)
		return
	}
	slices.SortStableFunc(rows, func(a, b row) int { return cmp.Compare(a.group, b.group) })
	if *only >= 0 {
		runRow(rows[*only], *rounds, *profile)
		return
	}

	fmt.Printf("%s %s/%s, %d cores, medians of %d rounds\n\n", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0), *rounds)
	fmt.Println("| # | Work | Keelson | Others | Ratio | Target |\n|---|---|---|---|---|---|")
	for i, r := range rows {
		named := slices.ContainsFunc(flag.Args(), func(part string) bool { return strings.Contains(r.name, part) })
		if !named && (flag.NArg() > 0 || r.onlyByName()) {
			continue
		}
		// A process each, or one row's dead goroutines would weigh on the next.
		fmt.Printf("| %d ", i)
		cmd := exec.Command(must(os.Executable()), "-row", strconv.Itoa(i), "-rounds", strconv.Itoa(*rounds))
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		check(cmd.Run())
	}
}
