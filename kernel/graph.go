package kernel

import (
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/keelson/keelson/lifecycle"
)

// graph draws services, which are in start order, as DOT. The order itself comes
// first as comments, so that one output serves both a reader and Graphviz.
func graph(program string, services []lifecycle.ServiceStatus) string {
	var b strings.Builder
	b.WriteString("// Start order. Each phase waits for the one before. Within a phase, services\n")
	b.WriteString("// start together, except where one is after another. The stop is the reverse.\n//\n")
	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	for i, s := range services {
		line := fmt.Sprintf("// %3d\t%v\t%s", i+1, s.Phase, s.Name)
		if len(s.After) > 0 {
			line += " (after " + strings.Join(s.After, ", ") + ")"
		}
		fmt.Fprintln(table, strings.NewReplacer("\n", " ", "\r", " ", "\f", " ").Replace(line))
	}
	table.Flush()

	fmt.Fprintf(&b, "\ndigraph %s {\n\trankdir=LR; compound=true;\n\tnode [shape=box, style=rounded];\n", dotID(program))
	for i, s := range services {
		if i == 0 || s.Phase != services[i-1].Phase {
			fmt.Fprintf(&b, "\tsubgraph cluster_%v {\n\t\tlabel=%q;\n", s.Phase, s.Phase)
		}
		fmt.Fprintf(&b, "\t\t%s;\n", dotID(s.Name))
		if i+1 == len(services) || s.Phase != services[i+1].Phase {
			b.WriteString("\t}\n")
		}
	}
	for _, s := range services {
		for _, need := range s.After {
			fmt.Fprintf(&b, "\t%s -> %s;\n", dotID(need), dotID(s.Name))
		}
	}
	for i := 1; i < len(services); i++ {
		from, to := services[i-1], services[i]
		if from.Phase == to.Phase {
			continue
		}
		fmt.Fprintf(&b, "\t%s -> %s [style=dashed, ltail=cluster_%v, lhead=cluster_%v];\n", dotID(from.Name), dotID(to.Name), from.Phase, to.Phase)
	}
	return b.String() + "}\n"
}

func dotID(name string) string {
	return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`).Replace(name) + `"`
}
