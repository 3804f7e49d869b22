package ops

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/keelson/keelson/kernel"
	"github.com/keelson/keelson/kernel/config"
	"github.com/keelson/keelson/modules/ops/internal/status"
	"github.com/keelson/keelson/probes"
)

// controlCommand runs a control of the running instance. It asks that instance which
// controls it has, so it needs to know none of them.
func controlCommand(ctx context.Context, store *config.Store, args []string) error {
	c := newClient(store)
	c.token = config.Secret(store.Text("ops.admin-token"))
	if c.token == "" {
		return fmt.Errorf("%w: set ops.admin-token, or ops.admin-token-file, as the running instance has it", kernel.ErrUsage)
	}
	_, body, err := c.get(ctx, "/controls")
	if err != nil {
		return err
	}
	var controls []probes.Control
	if err := json.Unmarshal(body, &controls); err != nil {
		return fmt.Errorf("what answers at %s gave no list of controls: %w", c.listen, err)
	}
	if len(args) == 0 {
		return printControls(controls)
	}

	control, err := findControl(controls, args[0])
	if err != nil {
		return fmt.Errorf("%w: %w (with no arguments, this command lists the controls)", kernel.ErrUsage, err)
	}
	form, err := formOf(control, args[1:])
	if err != nil {
		return err
	}
	if control.Confirm != "" && !confirmed(strings.Join(args, " ")+": "+control.Confirm) {
		return errors.New("not confirmed, so nothing was done")
	}
	resp, err := c.send(ctx, http.MethodPost, "/controls/"+control.Name, form)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return printReply(resp.Body)
}

// watchTime is how long an instance may take to notice by itself that a file has changed.
const watchTime = 2 * time.Second

// reloadCommand usually runs just after an edit. If that has changed the token or the
// address, the instance cannot be asked until it has noticed the edit by itself.
func reloadCommand(ctx context.Context, store *config.Store, _ []string) error {
	err := controlCommand(ctx, store, []string{"reload"})
	if errors.Is(err, errOtherToken) || errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, os.ErrNotExist) {
		time.Sleep(watchTime)
		err = controlCommand(ctx, store, []string{"reload"})
	}
	return err
}

func printControls(controls []probes.Control) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, control := range controls {
		fmt.Fprintf(table, "%s\t%s\n", status.Printable(usage(control)), status.Printable(control.Help))
	}
	return table.Flush()
}

func formOf(control probes.Control, args []string) (url.Values, error) {
	params := control.Params
	if len(args) > len(params) || len(args) < len(params) && !params[len(args)].Optional {
		return nil, fmt.Errorf("%w: %s", kernel.ErrUsage, usage(control))
	}
	form := url.Values{}
	for i, arg := range args {
		form.Set(params[i].Name, arg)
	}
	return form, nil
}

func confirmed(question string) bool {
	fmt.Fprintf(os.Stderr, "%s [y/N] ", status.Printable(question))
	answer, _ := bufio.NewReader(os.Stdin).ReadString('\n') // no input means no
	answer = strings.ToLower(strings.TrimSpace(answer))
	return answer == "y" || answer == "yes"
}

// printReply sends progress to stderr, and the answer to stdout.
func printReply(body io.Reader) error {
	lines := json.NewDecoder(body)
	for {
		var line controlLine
		if err := lines.Decode(&line); err != nil {
			return fmt.Errorf("the reply ended early, and the work may be partly done: %w", err)
		}
		switch {
		case line.Error != "":
			return errors.New(status.Printable(line.Error))
		case line.Answer != nil:
			printAnswer(*line.Answer)
			return nil
		}
		fmt.Fprintln(os.Stderr, status.Printable(line.Progress))
	}
}

func printAnswer(answer probes.Answer) {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	for _, item := range answer.Items {
		for _, field := range item.Fields {
			fmt.Fprintf(table, "%s\t%s\n", status.Printable(field.Name), status.Printable(field.Value))
		}
		fmt.Fprintln(table)
	}
	fmt.Fprintln(table, status.Printable(answer.Message))
	for _, action := range answer.Actions {
		fmt.Fprintf(table, "  %s:\t%s\n", status.Printable(cmp.Or(action.Label, action.Control)), status.Printable(commandLine(action)))
	}
}

var plainWord = regexp.MustCompile(`^[\w./:@+-]+$`)

// commandLine returns the command that runs an action, quoted so that it can be pasted into a shell.
func commandLine(action probes.Action) string {
	words := []string{"control", action.Control}
	if slices.ContainsFunc(action.Args, func(arg string) bool { return strings.HasPrefix(arg, "-") }) {
		words = append(words, "--") // or it would be read as a flag
	}
	for _, arg := range action.Args {
		if !plainWord.MatchString(arg) {
			arg = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		}
		words = append(words, arg)
	}
	return strings.Join(words, " ")
}
